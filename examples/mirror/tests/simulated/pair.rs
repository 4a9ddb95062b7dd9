//! Two simulated machines with a copy each.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi::block::{BlockDevice, Result, WriteOptions};
use rmi::rdma::Node;
use rmi::sim::{Disk, Machine};
use rmi::{CancelToken, Handle};
use rmi_mirror::{DATA_START, Mirror, Replica, Settings, Shape, State, Status};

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
    jobs: Arc<Mutex<VecDeque<Job>>>,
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
        let disk = machine.add_disk(DATA_START + SIZE, 512);
        Replica::create(disk.clone(), shape(), is_owner).unwrap();
        Self {
            name,
            peer,
            machine,
            disk,
            jobs: Arc::default(),
        }
    }

    pub fn start(&self) {
        let (name, disk, jobs) = (self.name, self.disk.clone(), Arc::clone(&self.jobs));
        let settings = Settings {
            timeout: TIMEOUT,
            patience: 5 * TIMEOUT,
            ..Settings::new(format!("{}:7000", self.peer))
        };
        self.machine.start(2, move || {
            let node = Node::builder()
                .key("a key of sixteen bytes")
                .listen(format!("{name}:7000"));
            let node = node
                .peer_timeout(TIMEOUT)
                .receive_slots(16)
                .build(&Handle::current());
            let mirror = Mirror::start(Replica::open(disk).unwrap(), node.unwrap(), settings);
            let mirror = Arc::new(mirror.unwrap());
            while !CancelToken::current().wait_timeout(TICK) {
                let jobs = std::mem::take(&mut *jobs.lock().unwrap());
                for (job, mirror) in jobs.into_iter().zip(std::iter::repeat(Arc::clone(&mirror))) {
                    rmi::spawn(move || job(mirror));
                }
            }
        });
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

    pub fn overwrite(&self, bytes: &[u8]) {
        self.disk
            .write(0, bytes.into(), WriteOptions::new().with_fua(true))
            .unwrap();
    }
}
