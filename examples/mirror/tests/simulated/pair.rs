//! Two simulated machines with a copy each.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi::block::{BlockDevice, Result, WriteOptions};
use rmi::rdma::Node;
use rmi::sim::{Disk, Machine, Simulation};
use rmi::{CancelToken, Handle};
use rmi_mirror::{DATA_START, Findings, Mirror, Replica, Settings, Shape, State, Status};

pub const SIZE: u64 = 256 << 10;
pub const REGION: u64 = 16 << 10;
pub const TIMEOUT: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(5);

type Job = Box<dyn FnOnce(Arc<Mirror>) + Send>;

/// One machine. The test reaches it only through std's locks, which no crash can leave held.
pub struct Side {
    name: &'static str,
    pub peer: &'static str,
    pub machine: Machine,
    pub disk: Disk,
    pub catch_up_rate: Option<NonZeroU64>,
    jobs: Arc<Mutex<VecDeque<Job>>>,
    /// The test sets it, and the machine clears it when its node has stopped.
    is_stopping: Arc<AtomicBool>,
}

pub fn shape() -> Shape {
    Shape::new("test", SIZE, 512, Some(REGION)).unwrap()
}

/// The first is the owner. Both are started, and up to date.
pub fn pair() -> [Side; 2] {
    let sides = [
        Side::new("east", "west", true),
        Side::new("west", "east", false),
    ];
    sides.iter().for_each(Side::start);
    wait_until_mirrored(&sides);
    sides
}

/// Runs `scenario` on a new pair, for a few seeds.
pub fn check(scenario: fn([Side; 2])) {
    let _limit = rmi_testkit::time_limit();
    Simulation::new()
        .seeds(0..5)
        .check(move || scenario(pair()));
}

/// Until both copies' maps are empty, on their disks too.
pub fn wait_until_clean(sides: &[Side; 2]) {
    let dirty = || sides.each_ref().map(|side| side.status().dirty);
    wait_until(dirty, |dirty| *dirty == [0, 0]);
    rmi::sleep(TIMEOUT / 5);
}

#[track_caller]
pub fn wait_until_mirrored(sides: &[Side; 2]) {
    let look = || sides.each_ref().map(Side::status);
    wait_until(look, |statuses| {
        let has = |state| statuses.iter().any(|it| it.state == state && it.is_serving);
        let is_heard = statuses.iter().all(|it| !it.peer.starts_with("lost"));
        has(State::Owner) && has(State::Follower) && is_heard
    });
}

#[track_caller]
pub fn wait_until<T: std::fmt::Debug>(look: impl Fn() -> T, is_met: impl Fn(&T) -> bool) {
    let deadline = rmi::now() + Duration::from_secs(20);
    while let Some(found) = Some(look()).filter(|found| !is_met(found)) {
        assert!(rmi::now() < deadline, "waited in vain: {found:#?}");
        rmi::sleep(4 * TICK);
    }
}

#[track_caller]
pub fn assert_identical(sides: &[Side; 2]) {
    let [east, west] = sides.each_ref().map(|side| side.raw(DATA_START, SIZE));
    let first = east.iter().zip(&west).position(|(east, west)| east != west);
    assert_eq!(first, None, "the copies differ");
}

impl Side {
    pub fn new(name: &'static str, peer: &'static str, is_owner: bool) -> Self {
        let machine = Machine::new(name);
        let disk = machine.add_disk(shape().disk_size(), 512);
        Replica::create(disk.clone(), shape(), is_owner).unwrap();
        Self {
            name,
            peer,
            machine,
            disk,
            catch_up_rate: None,
            jobs: Arc::default(),
            is_stopping: Arc::default(),
        }
    }

    pub fn start(&self) {
        let (name, disk, jobs) = (self.name, self.disk.clone(), Arc::clone(&self.jobs));
        let settings = Settings {
            timeout: TIMEOUT,
            request_timeout: 5 * TIMEOUT,
            catch_up_rate: self.catch_up_rate,
            ..Settings::new(format!("{}:7000", self.peer))
        };
        let is_stopping = Arc::clone(&self.is_stopping);
        self.machine.start(2, move || {
            let node = Node::builder()
                .key("a key of sixteen bytes")
                .listen(format!("{name}:7000"));
            let node = node
                .peer_timeout(TIMEOUT)
                .receive_slots(16)
                .build(&Handle::current());
            let replica = Replica::open(disk).unwrap().named(name);
            let mirror = Mirror::start(replica, node.unwrap(), settings);
            let mirror = Arc::new(mirror.unwrap());
            while !CancelToken::current().wait_timeout(TICK) && !is_stopping.load(SeqCst) {
                let jobs = std::mem::take(&mut *jobs.lock().unwrap());
                for (job, mirror) in jobs.into_iter().zip(std::iter::repeat(Arc::clone(&mirror))) {
                    rmi::spawn(move || job(mirror));
                }
            }
            drop(mirror);
            is_stopping.store(false, SeqCst);
        });
    }

    /// A clean stop. No job may be running.
    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        wait_until(|| self.is_stopping.load(SeqCst), |is_stopping| !is_stopping);
        self.crash();
    }

    pub fn crash(&self) {
        self.machine.crash();
        self.jobs.lock().unwrap().clear();
    }

    pub fn spawn(&self, job: impl FnOnce(Arc<Mirror>) + Send + 'static) {
        self.jobs.lock().unwrap().push_back(Box::new(job));
    }

    /// Runs `job` on the machine, and waits for it.
    pub fn run<R: Send + 'static>(&self, job: impl FnOnce(&Mirror) -> R + Send + 'static) -> R {
        let (sender, receiver) = std::sync::mpsc::channel();
        self.spawn(move |mirror| drop(sender.send(job(&mirror))));
        loop {
            rmi::sleep(TICK);
            if let Ok(result) = receiver.try_recv() {
                return result;
            }
        }
    }

    pub fn status(&self) -> Status {
        self.run(Mirror::status)
    }

    #[track_caller]
    pub fn wait_for(&self, state: State) {
        wait_until(|| self.status(), |it| it.state == state);
    }

    /// What the label of a crashed machine says.
    pub fn label(&self) -> Status {
        Replica::open(self.disk.clone()).unwrap().status()
    }

    pub fn promote(&self, force: bool) -> Result<(), String> {
        self.run(move |mirror| mirror.promote(force).map_err(|error| error.to_string()))
    }

    /// Fills a sector durably.
    pub fn write(&self, offset: u64, byte: u8) -> Result<()> {
        let durable = WriteOptions::new().with_fua(true);
        self.run(move |mirror| mirror.write(offset, (&[byte; 512]).into(), durable))
    }

    pub fn read(&self, offset: u64) -> Result<u8> {
        self.run(move |mirror| {
            let mut sector = [0; 512];
            mirror
                .read(offset, (&mut sector).into())
                .map(|()| sector[0])
        })
    }

    pub fn raw(&self, offset: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.disk.read(offset, (&mut bytes).into()).unwrap();
        bytes
    }

    pub fn image(&self) -> Vec<u8> {
        self.raw(0, shape().disk_size())
    }

    pub fn overwrite(&self, offset: u64, bytes: &[u8]) {
        let durable = WriteOptions::new().with_fua(true);
        self.disk.write(offset, bytes.into(), durable).unwrap();
    }

    /// Spoils a sector of the volume, behind the node's back.
    pub fn corrupt(&self, offset: u64) {
        self.overwrite(DATA_START + offset, &[0xEE; 512]);
    }

    /// Replaces a crashed machine's copy with a new one.
    pub fn create_anew(&self, is_owner: bool) {
        self.overwrite(0, &vec![0; DATA_START as usize]);
        self.overwrite(
            DATA_START,
            &vec![9; (shape().disk_size() - DATA_START) as usize],
        );
        Replica::create(self.disk.clone(), shape(), is_owner).unwrap();
    }

    pub fn verify(&self) -> Findings {
        self.run(|mirror| mirror.verify(|_| ())).unwrap()
    }

    #[track_caller]
    pub fn wait_for_problem(&self, part: &str) {
        let is_it = |problem: &String| problem.contains(part);
        wait_until(
            || self.status(),
            |it| it.problem.as_ref().is_some_and(is_it),
        );
    }
}
