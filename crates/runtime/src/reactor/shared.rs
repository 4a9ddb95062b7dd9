//! What the reactors and handles of one runtime share.

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;

use super::backlog::SharedBacklog;
use super::board::Board;
use super::gauge::Probe;
use super::group_record::Register;
use super::groups::Group;
use super::handle::Handle;
use super::helpers::Helpers;
use super::inspection::Inspection;
use super::life::Life;
use super::overdraft::LatestOverdrawn;
use super::pool::permits::Permits;
use super::pulse::Pulse;
use super::settings::RuntimeBuilder;
use super::traffic::Traffic;
use crate::error::Error;
use crate::hooks;
use crate::switch::Mailbox;
use crate::sys::{clock, contain};
use crate::task::Task;
use crate::task::queue::Remote;
use crate::wait::{CancelToken, Latch, Lock};

/// The ways in to one reactor, apart from its lanes.
pub(crate) struct Door {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) tasks: Remote<Task>,
    pub(crate) backlog: SharedBacklog,
    /// Its lanes may hold tasks that it has not asked for. Only a reactor that looks
    /// for held tasks clears this.
    pub(crate) was_given: AtomicBool,
    /// The token of this reactor's threads that were given none.
    pub(crate) token: CancelToken,
    pub(crate) groups: SegQueue<Group>,
    pub(crate) inspections: SegQueue<Arc<Inspection>>,
    pub(crate) latest_overdrawn: LatestOverdrawn,
    pub(crate) pulse: Pulse,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) probe: Lock<Option<Arc<Probe>>>,
}

impl Door {
    pub(crate) fn admit_group(&self, group: Group) {
        self.groups.push(group);
        self.mailbox.nudge();
    }
}

pub(crate) struct Shared {
    /// Never 0, and never reused.
    pub(crate) id: u64,
    pub(crate) settings: RuntimeBuilder,
    pub(crate) cores: Vec<usize>,
    pub(crate) allowed_cpus: Vec<usize>,
    /// Some reactors share a CPU.
    pub(crate) is_crowded: bool,
    pub(crate) is_simulated: bool,
    pub(crate) doors: Box<[Door]>,
    pub(crate) board: Board,
    pub(crate) pool: Arc<Permits>,
    /// Permits that classes have taken out of the pool.
    pub(crate) reserved: AtomicUsize,
    pub(crate) life: Life,
    pub(crate) helpers: Helpers,
    pub(crate) groups: Register,
    pub(crate) control_loop: hooks::ControlLoop,
    pub(crate) metrics: hooks::Metrics,
    pub(crate) stalls_are_excused: AtomicBool,
    pub(crate) watchdog_ended: Latch,
    pub(crate) watchdog: Mutex<Option<JoinHandle<()>>>,
    started: Instant,
    /// The reactors' OS threads, until a shutdown joins them.
    pub(crate) os_threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Shared {
    pub(crate) fn new(
        settings: RuntimeBuilder,
        cores: Vec<usize>,
        allowed_cpus: Vec<usize>,
        doors: Vec<Door>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let reactors = cores.len();
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            is_crowded: (1..reactors).any(|index| cores[..index].contains(&cores[index])),
            is_simulated: clock::is_virtual(),
            doors: doors.into(),
            board: Board::new(reactors),
            pool: Arc::new(Permits::new(settings.max_threads, reactors)),
            reserved: AtomicUsize::new(0),
            life: Life::new(reactors),
            helpers: Helpers::default(),
            groups: Register::default(),
            control_loop: Default::default(),
            metrics: Default::default(),
            stalls_are_excused: AtomicBool::new(false),
            watchdog_ended: Latch::new(()),
            watchdog: Mutex::default(),
            started: clock::now(),
            os_threads: Mutex::default(),
            settings,
            cores,
            allowed_cpus,
        }
    }

    /// The time since the runtime's start.
    #[inline]
    pub(crate) fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.started)
    }

    /// Releases a permit into `reactor`'s shard, or to a reactor that waits for it.
    #[inline]
    pub(crate) fn release(&self, permits: &Permits, reactor: usize) {
        permits.release(reactor, |claimant| self.doors[claimant].mailbox.nudge());
    }

    pub(crate) fn nudge_all(&self) {
        self.doors.iter().for_each(|door| door.mailbox.nudge());
    }

    /// Follows the drop of a reactor.
    pub(crate) fn note_exit(&self) {
        if self.life.count_exit() {
            self.helpers.close();
            self.life.exited.set();
        }
    }

    /// Counts the end of a task that no reactor ran.
    pub(crate) fn finish_outside(&self) {
        self.life.count_finished_outside();
        if self.life.is_stopping() {
            self.nudge_all();
        }
    }

    /// Tells the user of a problem that no call can return.
    pub(crate) fn report(&self, error: &Error) {
        contain(|| match &self.settings.reporter {
            Some(reporter) => reporter(error),
            None => log(error),
        });
    }
}

fn log(error: &Error) {
    match tracing::event_enabled!(tracing::Level::ERROR) {
        true => tracing::error!("{error}"),
        false => eprintln!("rmi: {error}"),
    }
}

/// Reports [`Error::GuardHeld`] through the caller's runtime, if it is on one.
pub fn report_held_guard(
    taken_at: &'static Location<'static>,
    waiter: &'static Location<'static>,
    waited: Duration,
) {
    let error = Error::GuardHeld {
        taken_at,
        waiter,
        waited,
    };
    match Handle::try_current() {
        Some(runtime) => runtime.shared().report(&error),
        None => log(&error),
    }
}
