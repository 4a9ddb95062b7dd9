//! Simulated machines.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rmi_io::raw::simulated::{FilesOfMachines, Network};
use rmi_runtime::raw::simulation;
use rmi_runtime::{JoinHandle, Runtime, RuntimeBuilder};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::files::MachineFiles;
use crate::{Disk, assert_simulated};

/// A computer in a simulation, with runtimes, disks, files and an address. Clones are the same machine.
///
/// `rmi::net` and `rmi::rdma` reach it by its name or its address, as in `"left:7000"`. No method parks, and each
/// panics outside the simulation that the machine was made in.
///
/// ```
/// # use rmi_sim as sim;
/// # use rmi_runtime as rmi;
/// sim::check(|| {
///     let machine = sim::Machine::new("left");
///     let server = machine.start(1, || rmi::CancelToken::current().wait());
///     machine.crash();
///     assert!(!server.is_finished());
/// });
/// ```
#[derive(Clone)]
pub struct Machine {
    number: usize,
    name: Arc<str>,
    disks: Arc<Mutex<Vec<Disk>>>,
    run: Arc<Run>,
}

/// Each run of a simulation has one.
#[derive(Default)]
struct Run;

struct Main(Machine);

impl Default for Main {
    fn default() -> Self {
        Self(Machine::numbered(0, "main"))
    }
}

fn present_run() -> Option<Arc<Run>> {
    simulation::local::<Arc<Run>>().as_deref().cloned()
}

fn all_files() -> Rc<FilesOfMachines> {
    simulation::local().expect("this is a simulation")
}

/// A crash leaks its machine's descriptors, and the usual soft limit is 1,024.
fn allow_all_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    );
}

impl Machine {
    /// Adds a machine, on which nothing runs yet.
    ///
    /// # Panics
    /// If the name is taken. That of the main thread's machine is `main`.
    #[track_caller]
    pub fn new(name: &str) -> Self {
        assert_simulated("Machine::new");
        let Some(number) = Network::get().and_then(|network| network.add_machine(name)) else {
            panic!("the simulation has a machine `{name}` already");
        };
        all_files().add(number, Rc::new(MachineFiles::default()));
        Self::numbered(number, name)
    }

    /// The machine of the main thread, which can be cut off, and cannot crash.
    #[track_caller]
    pub fn main() -> Self {
        assert_simulated("Machine::main");
        simulation::local::<Main>()
            .expect("this is a simulation")
            .0
            .clone()
    }

    fn numbered(number: usize, name: &str) -> Self {
        Self {
            number,
            name: name.into(),
            disks: Arc::default(),
            run: present_run().unwrap_or_default(),
        }
    }

    #[track_caller]
    fn network(&self) -> Rc<Network> {
        match Network::get()
            .filter(|_| present_run().is_some_and(|run| Arc::ptr_eq(&run, &self.run)))
        {
            Some(network) => network,
            None => panic!("machine `{}` was used outside its simulation", self.name),
        }
    }

    pub(crate) fn number(&self) -> usize {
        self.number
    }

    fn disks(&self) -> MutexGuard<'_, Vec<Disk>> {
        self.disks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Its address, which it keeps across crashes.
    pub fn address(&self) -> IpAddr {
        Network::address_of(self.number)
    }

    /// Gives it a disk of zeroes, which outlasts its crashes.
    ///
    /// # Panics
    /// If `MemoryDevice` refuses the size or the block size.
    #[track_caller]
    pub fn add_disk(&self, size: u64, block_size: u32) -> Disk {
        drop(self.network());
        let disk = Disk::new(
            &format!("{}/{}", self.name, self.disks().len()),
            size,
            block_size,
        );
        self.disks().push(disk.clone());
        disk
    }

    /// Starts a runtime of `reactors` on it, and `main` as a thread of that. After a crash, this is
    /// the restart. The runtime goes on when `main` has returned.
    ///
    /// # Panics
    /// If `reactors` is 0.
    #[track_caller]
    pub fn start<F, T>(&self, reactors: usize, main: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.start_with(Runtime::builder().cores(0..reactors), main)
    }

    /// Like [`start`](Self::start), with these settings.
    ///
    /// # Panics
    /// If a setting is out of range.
    #[track_caller]
    pub fn start_with<F, T>(&self, runtime: RuntimeBuilder, main: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.network().set_down(self.number, false);
        match simulation::start_on(self.number, runtime) {
            Ok(runtime) => runtime.spawn(main),
            Err(error) => panic!("machine `{}` could not start: {error}", self.name),
        }
    }

    /// Cuts its power. Its threads stop where they are, and no destructor runs, so joining one waits
    /// for ever, and their memory is leaked. Its disks and files lose, keep or tear what was not flushed. Its
    /// peers hear nothing until it is started again.
    ///
    /// # Panics
    /// If the caller or the main thread is on this machine.
    #[track_caller]
    pub fn crash(&self) {
        let network = self.network();
        assert!(
            simulation::machine() != self.number,
            "machine `{}` cannot crash itself; do that from the main thread",
            self.name
        );
        assert!(self.number != 0, "the main thread's machine cannot crash");
        network.set_down(self.number, true);
        simulation::halt(self.number);
        allow_all_descriptors();
        if let Err(error) = all_files().crash(self.number) {
            panic!(
                "the files of machine `{}` could not be rolled back: {error}",
                self.name
            );
        }
        let disks = self.disks().clone();
        for disk in disks {
            disk.cut_power();
            disk.restore_power();
        }
    }

    /// Stops its threads and its timers until [`resume`](Self::resume), as when a VM is frozen. Nothing is lost,
    /// and its clock jumps when it goes on. A crash ends a pause.
    ///
    /// # Panics
    /// If the caller or the main thread is on this machine.
    #[track_caller]
    pub fn pause(&self) {
        drop(self.network());
        assert!(
            self.number != 0 && simulation::machine() != self.number,
            "machine `{}` cannot be paused, since the caller or the main thread is on it",
            self.name
        );
        simulation::set_paused(self.number, true);
    }

    /// Ends a pause.
    #[track_caller]
    pub fn resume(&self) {
        drop(self.network());
        simulation::set_paused(self.number, false);
    }

    /// Holds back all traffic between the two, in both directions, until [`heal`](Self::heal).
    #[track_caller]
    pub fn partition(&self, other: &Self) {
        self.both_ways(other, |network, from, to| network.set_cut(from, to, true));
    }

    /// Holds back only what this machine sends to `other`.
    #[track_caller]
    pub fn mute(&self, other: &Self) {
        drop(other.network());
        self.network().set_cut(self.number, other.number, true);
    }

    /// Ends a partition. What was held back on connections that are still open then arrives.
    #[track_caller]
    pub fn heal(&self, other: &Self) {
        self.both_ways(other, |network, from, to| network.set_cut(from, to, false));
    }

    /// Resets one of the connections between the two, which the seed chooses, and says whether there was
    /// any. A part of what was on its way is lost.
    #[track_caller]
    pub fn reset_connection(&self, other: &Self) -> bool {
        drop(other.network());
        self.network().reset_one(self.number, other.number)
    }

    /// Holds back all traffic of the connections to this port, until it is called with `false`. For a node
    /// that listens on several, that is the failure of one network port.
    #[track_caller]
    pub fn block_port(&self, port: u16, is_blocked: bool) {
        self.network().set_blocked(self.number, port, is_blocked);
    }

    /// Sets the range of the one-way delay between the two. The default is 5 to 50 µs.
    #[track_caller]
    pub fn set_delay(&self, other: &Self, delay: RangeInclusive<Duration>) {
        let delay = crate::disk::checked(delay);
        self.both_ways(other, |network, from, to| {
            network.set_delay(from, to, delay.clone())
        });
    }

    /// Limits each direction between the two to this many bytes a second, which its connections share. By
    /// default there is no limit.
    ///
    /// # Panics
    /// If the limit is 0.
    #[track_caller]
    pub fn set_bandwidth(&self, other: &Self, bytes_per_second: Option<u64>) {
        assert!(
            bytes_per_second != Some(0),
            "a bandwidth must be more than 0; use `partition` to stop traffic"
        );
        self.both_ways(other, |network, from, to| {
            network.set_bandwidth(from, to, bytes_per_second)
        });
    }

    #[track_caller]
    fn both_ways(&self, other: &Self, change: impl Fn(&Network, usize, usize)) {
        change(&self.network(), self.number, other.number);
        change(&other.network(), other.number, self.number);
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine")
            .field("name", &self.name)
            .field("address", &self.address())
            .finish()
    }
}
