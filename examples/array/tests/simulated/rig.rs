//! A pool of simulated machines.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi::block::{BlockDevice, Result, WriteOptions};
use rmi::rdma::Node;
use rmi::sim::{Disk, Machine, Simulation};
use rmi::{CancelToken, Handle};
use rmi_array::{Array, Health, Layout, Order, Outcome, Settings, Shape, Space, Status, Store};

pub const BLOCK: u64 = 4096;
pub const TIMEOUT: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(10);

type Job = Box<dyn FnOnce(Arc<Array>) + Send>;

/// One machine. The test reaches it only through std's locks, which no crash can leave held.
pub struct Member {
    pub machine: Machine,
    pub disk: Disk,
    number: usize,
    pub shape: Shape,
    pub settings: Settings,
    jobs: Arc<Mutex<VecDeque<Job>>>,
}

pub struct Pool(pub Vec<Member>);

/// Runs `scenario` on a new pool of three, for a few seeds.
pub fn check(scenario: fn(Pool)) {
    check_with(Layout::TwoPlusOne, 3, scenario);
}

pub fn check_with(layout: Layout, nodes: usize, scenario: fn(Pool)) {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(240));
    let seeds = if cfg!(debug_assertions) { 1 } else { 3 };
    Simulation::new()
        .seeds(0..seeds)
        .check(move || scenario(Pool::new(layout, nodes)));
}

/// Blocks that do not compress, and that follow from their numbers. Number 0 is zeroes.
pub fn blocks(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let block = |number| {
        let mut bytes = vec![0; BLOCK as usize];
        if number > 0 {
            blake3::Hasher::new()
                .update(&u64::to_le_bytes(number))
                .finalize_xof()
                .fill(&mut bytes);
        }
        bytes
    };
    Vec::from_iter(numbers.into_iter().map(block)).concat()
}

#[track_caller]
pub fn wait_until<T: std::fmt::Debug>(look: impl Fn() -> T, is_met: impl Fn(&T) -> bool) -> T {
    let deadline = rmi::now() + Duration::from_secs(30);
    loop {
        match look() {
            found if is_met(&found) => return found,
            found => assert!(rmi::now() < deadline, "waited in vain: {found:#?}"),
        }
        rmi::sleep(10 * TICK);
    }
}

impl std::ops::Deref for Pool {
    type Target = [Member];

    fn deref(&self) -> &[Member] {
        &self.0
    }
}

/// A crash leaks what its machine has, which includes the disk.
impl Drop for Pool {
    fn drop(&mut self) {
        for member in self.iter().filter(|_| !std::thread::panicking()) {
            member.crash();
            member.disk.clear_faults();
            member
                .disk
                .discard(0, member.disk.info().size)
                .and(member.disk.flush())
                .unwrap();
        }
    }
}

impl Pool {
    /// It is healthy, and node 0 is its owner.
    pub fn new(layout: Layout, nodes: usize) -> Self {
        let shape = Shape::new("test", layout, nodes, Shape::LEAST_DISK_BYTES).unwrap();
        let settings = Settings {
            timeout: TIMEOUT,
            patience: 6 * TIMEOUT,
            memory: 128 << 10,
            repair_rate: NonZeroU64::new(20 << 20).unwrap(),
            ..Settings::new((0..nodes).map(|number| format!("node{number}:7000")))
        };
        let member = |number| {
            let machine = Machine::new(&format!("node{number}"));
            let disk = machine.add_disk(shape.disk_bytes(), 512);
            Store::format(&disk, &shape, number, false).unwrap();
            Member {
                machine,
                disk,
                number,
                shape: shape.clone(),
                settings: settings.clone(),
                jobs: Arc::default(),
            }
        };
        let pool = Self((0..nodes).map(member).collect());
        pool.iter().for_each(Member::start);
        pool.wait_until_healthy();
        pool
    }

    #[track_caller]
    pub fn wait_until_healthy(&self) -> Status {
        self[0].wait_for(Health::Healthy)
    }

    /// Cuts one node off from the others, or lets it back.
    pub fn isolate(&self, node: usize, is_cut: bool) {
        let change = if is_cut {
            Machine::partition
        } else {
            Machine::heal
        };
        let others = self.iter().filter(|it| it.number != node);
        others.for_each(|other| change(&self[node].machine, &other.machine));
    }

    pub fn cut_all_power(&self) {
        self.iter().for_each(Member::crash);
        self.iter().for_each(Member::start);
    }
}

impl Member {
    pub fn start(&self) {
        let (disk, settings, jobs) = (
            self.disk.clone(),
            self.settings.clone(),
            Arc::clone(&self.jobs),
        );
        let address = settings.nodes[self.number].clone();
        self.machine.start(2, move || {
            let node = Node::builder()
                .key("a key of sixteen bytes")
                .listen(address)
                .peer_timeout(TIMEOUT)
                .receive_slots(64);
            let array = Array::start(
                Store::open(disk).unwrap(),
                node.build(&Handle::current()).unwrap(),
                settings,
            );
            let array = Arc::new(array.unwrap());
            while !CancelToken::current().wait_timeout(TICK) {
                let jobs = std::mem::take(&mut *jobs.lock().unwrap());
                for (job, array) in jobs.into_iter().zip(std::iter::repeat(Arc::clone(&array))) {
                    rmi::spawn(move || job(array));
                }
            }
        });
    }

    pub fn crash(&self) {
        self.machine.crash();
        self.jobs.lock().unwrap().clear();
    }

    pub fn spawn(&self, job: impl FnOnce(Arc<Array>) + Send + 'static) {
        self.jobs.lock().unwrap().push_back(Box::new(job));
    }

    /// Runs `job` on the machine, and waits for it.
    pub fn run<R: Send + 'static>(&self, job: impl FnOnce(&Array) -> R + Send + 'static) -> R {
        let (sender, receiver) = std::sync::mpsc::channel();
        self.spawn(move |array| drop(sender.send(job(&array))));
        loop {
            rmi::sleep(TICK);
            if let Ok(result) = receiver.try_recv() {
                return result;
            }
        }
    }

    /// Tries until the other nodes are ready.
    #[track_caller]
    pub fn promote(&self) {
        wait_until(|| self.run(Array::promote), Result::is_ok).unwrap();
    }

    pub fn status(&self) -> Status {
        self.run(Array::status)
    }

    #[track_caller]
    pub fn wait_for(&self, health: Health) -> Status {
        wait_until(|| self.status(), |it| it.health == health)
    }

    /// Until the cleaner has had nothing to do for a while.
    pub fn settled_space(&self) -> Space {
        let look = || {
            (
                self.status().space,
                rmi::sleep(4 * TIMEOUT),
                self.status().space,
            )
        };
        let is_still = |it: &(Option<Space>, (), Option<Space>)| {
            it.0.zip(it.2)
                .is_some_and(|(a, b)| a.disk_writes == b.disk_writes && !b.is_releasing)
        };
        wait_until(look, is_still).2.unwrap()
    }

    pub fn order(&self, order: Order) -> Result<Outcome> {
        self.run(|array| array.order(order))
    }

    #[track_caller]
    pub fn create(&self, name: &str, blocks: u64) {
        self.order(Order::Create(name.into(), blocks * BLOCK))
            .unwrap();
    }

    /// Returns the number of distinct blocks.
    #[track_caller]
    pub fn audit(&self) -> u64 {
        let Outcome::Audit(audit) = self.order(Order::Check).unwrap() else {
            panic!("that is no audit")
        };
        assert_eq!(audit.problems, [""; 0]);
        audit.blocks
    }

    #[track_caller]
    pub fn scrub(&self) -> Status {
        let start = || self.order(Order::Scrub).unwrap();
        start();
        let look = || {
            Some(self.status())
                .inspect(|it| drop(it.scrub.is_none().then(start)))
                .unwrap()
        };
        wait_until(look, |it| {
            it.scrub.is_some_and(|scrub| scrub.done == scrub.total)
        })
    }

    /// Writes the [`blocks`] of these numbers, from the place `first` on.
    pub fn write(
        &self,
        volume: &'static str,
        first: u64,
        numbers: impl IntoIterator<Item = u64>,
    ) -> Result<()> {
        let bytes = blocks(numbers);
        self.run(move |array| {
            let (volume, offsets) = (array.open(volume)?, (first * BLOCK..).step_by(1 << 20));
            offsets
                .zip(bytes.chunks(1 << 20))
                .try_for_each(|(at, part)| volume.write(at, part.into(), WriteOptions::new()))
        })
    }

    pub fn read(&self, volume: &'static str, first: u64, count: u64) -> Result<Vec<u8>> {
        self.run(move |array| {
            let (volume, mut bytes) = (array.open(volume)?, vec![7; (count * BLOCK) as usize]);
            let mut parts = (first * BLOCK..)
                .step_by(1 << 20)
                .zip(bytes.chunks_mut(1 << 20));
            parts
                .try_for_each(|(at, part)| volume.read(at, part.into()))
                .map(|()| bytes)
        })
    }

    #[track_caller]
    pub fn assert_holds(
        &self,
        volume: &'static str,
        first: u64,
        numbers: impl IntoIterator<Item = u64>,
    ) {
        let expected = blocks(numbers);
        assert!(
            self.read(volume, first, expected.len() as u64 / BLOCK)
                .unwrap()
                == expected,
            "`{volume}` has other bytes"
        );
    }

    pub fn image(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.disk.info().size as usize];
        self.disk.read(0, (&mut bytes).into()).unwrap();
        bytes
    }

    pub fn overwrite(&self, offset: u64, bytes: &[u8]) {
        self.disk
            .write(offset, bytes.into(), WriteOptions::new().with_fua(true))
            .unwrap();
    }

    /// Gives a crashed machine a blank disk.
    pub fn replace_disk(&self) {
        self.disk.clear_faults();
        self.disk.discard(0, self.disk.info().size).unwrap();
        Store::format(&self.disk, &self.shape, self.number, true).unwrap();
    }
}
