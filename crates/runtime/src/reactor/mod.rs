//! The reactor: one pinned OS thread, and its loop.

pub(crate) mod backlog;
mod balance;
mod board;
mod class_queue;
mod current;
mod exhaustion;
mod gauge;
mod group_record;
mod groups;
mod handle;
mod helpers;
mod idle;
mod idle_poll;
mod inspection;
mod life;
mod overdraft;
mod pace;
mod plan;
mod poller;
mod pollers;
mod pool;
mod pulse;
mod rescue;
mod settings;
mod shared;
mod start;
mod stepping;
mod terms;
mod traffic;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use current::with_reactor;
pub(crate) use gauge::{Gauge, Probe};
pub(crate) use group_record::Record;
pub(crate) use groups::{Group, Members};
pub use handle::Handle;
pub use helpers::spawn_unpinned;
pub(crate) use inspection::Inspection;
pub(crate) use plan::Plan;
pub use poller::{Activity, Poller, Rest};
pub(crate) use pollers::{Registration, Schedule};
pub(crate) use pool::HeldPermits;
pub use pool::class::{Class, ClassBuilder};
pub(crate) use pool::idle_stacks::Spare;
pub use pool::idle_stacks::most_stacks;
#[cfg(all(test, loom))]
pub(crate) use pool::permits::Permits;
pub(crate) use pulse::{Holder, Pulse};
pub use settings::RuntimeBuilder;
pub(crate) use settings::{MOST_REACTORS, check_stack_size};
pub use shared::report_held_guard;
pub(crate) use shared::{Door, Shared};
pub(crate) use stepping::Step;
pub(crate) use terms::{Terms, cancel_if_stopping};
pub(crate) use traffic::Traffic;
pub use traffic::{Flow, IoKind, count_io};

use crate::switch::{Core, Priority, context};
use crate::sys::clock;
use crate::task::queue::Producer;
use crate::task::{Task, reusing_blocks};
use crate::wait::CancelToken;
use backlog::Backlog;
use groups::Groups;
use idle::Idle;
use life::Phase;
use overdraft::Overdraft;
use pace::Pace;
use pollers::Pollers;
use pool::idle_stacks::IdleStacks;
use pulse::Polling;
use rescue::Rescue;
use start::PermitClaims;

pub(crate) struct Reactor {
    pub(crate) index: usize,
    pub(crate) handle: Handle,
    core: Core,
    /// By reactor, with a gap at this one's index.
    outbound: RefCell<Vec<Option<Producer<Task>>>>,
    backlog: Backlog,
    claims: PermitClaims,
    overdraft: Overdraft,
    rescue: Rescue,
    stacks: RefCell<IdleStacks>,
    /// As in its door, so that each request finds them at once.
    pub(crate) token: CancelToken,
    traffic: Arc<Traffic>,
    pub(crate) pollers: Pollers,
    groups: Groups,
    polling: Polling,
    /// Threads that have started and not finished.
    threads: Cell<usize>,
    /// The number of threads at which balancing next compares loads.
    level_at: Cell<usize>,
    /// Below this many threads, and until this age, balancing lets tasks stay that have moved once.
    keeps_moved_tasks: Cell<(usize, Duration)>,
    pace: Pace,
    idle: Idle,
}

/// Whether the caller's reactor has ready threads or waiting tasks.
#[inline]
pub fn has_other_work() -> bool {
    with_reactor(|reactor| {
        reactor.is_some_and(|reactor| {
            reactor.core.has_ready(Priority::Normal) || reactor.backlog.len() > 0
        })
    })
}

/// Tells the caller's reactor from any other that exists, where an OS thread-local does not: a
/// simulation's reactors share theirs. It is 0 on no reactor.
#[inline]
pub fn reactor_key() -> usize {
    with_reactor(|reactor| reactor.map_or(0, |it| std::ptr::from_ref(it).addr()))
}

/// The longest back-off that the scheduler allows the caller's reactor, if it allows any.
pub fn wake_latency() -> Option<Duration> {
    with_reactor(|reactor| reactor?.idle.latency())
}

impl Reactor {
    pub(crate) fn new(
        index: usize,
        handle: Handle,
        backlog: Backlog,
        outbound: Vec<Option<Producer<Task>>>,
        spare: Arc<Spare>,
    ) -> Self {
        let shared = handle.shared();
        let (door, among) = (&shared.doors[index], (index, shared.doors.len()));
        let stacks = IdleStacks::new(spare, shared.settings.stack_size, shared.id, among);
        Self {
            index,
            core: Core::new(Arc::clone(&door.mailbox)),
            token: door.token.clone(),
            traffic: Arc::clone(&door.traffic),
            handle,
            outbound: RefCell::new(outbound),
            backlog,
            overdraft: Overdraft::default(),
            rescue: Rescue::default(),
            claims: PermitClaims::default(),
            stacks: RefCell::new(stacks),
            pollers: Pollers::default(),
            groups: Groups::default(),
            polling: Polling::default(),
            threads: Cell::new(0),
            level_at: Cell::new(0),
            keeps_moved_tasks: Cell::default(),
            pace: Pace::new(),
            idle: Idle::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Shared {
        self.handle.shared()
    }

    #[inline(always)]
    pub(crate) fn gauge(&self) -> &Gauge {
        &self.shared().board.gauges[self.index]
    }

    /// Runs until the runtime has stopped.
    pub(crate) fn run(&self) {
        let run = || while self.turn_and_rest().is_some() {};
        reusing_blocks(|| self.as_current(|| context::enter(&self.core, run)));
        self.pollers.clear();
    }

    /// Says whether there was anything to do, unless the runtime has stopped.
    #[inline(always)]
    fn turn_and_rest(&self) -> Option<bool> {
        let has_worked = self.turn();
        if self.shared().life.is_stopping() && self.wind_down() {
            return None;
        }
        if has_worked {
            self.leave_idle();
        } else {
            self.rest();
        }
        Some(has_worked)
    }

    /// One turn, as `docs/architecture.md` lists it. Says whether there was anything to do.
    #[inline(always)]
    fn turn(&self) -> bool {
        if self.core.gather() {
            self.answer_door();
        }
        let mut has_worked = self.receive_tasks();
        if self.core.next_deadline().is_some() {
            self.core.fire_timers(clock::now());
        }
        has_worked |= self.pollers.poll(self);
        if !self.groups.is_empty() && !self.pollers.is_paused() {
            has_worked |= self.groups.poll(self);
        }
        if self.core.take_urgency() || self.backlog.has_classes() {
            has_worked |= self.start_tasks(Priority::High);
            has_worked |= self.run_threads(Priority::High);
        }
        has_worked |= self.start_tasks(Priority::Normal);
        if self.claims.has_any() {
            self.withdraw_stale_claims();
            self.check_for_exhaustion(clock::now());
        }
        has_worked |= self.run_threads(Priority::Normal);
        if self.core.has_yielders() {
            self.count_turn_with_yields();
        }
        if let Some(now) = self.pace.end_turn() {
            self.note_time(now);
        }
        has_worked
    }

    /// New orders, poll groups and dumps come with a nudge.
    #[inline(never)]
    fn answer_door(&self) {
        self.read_orders();
        self.decline_to_watch_if_busy();
        let door = &self.shared().doors[self.index];
        if !door.groups.is_empty() {
            self.groups.take_arrivals(self);
        }
        if !door.inspections.is_empty()
            && let Some(inspection) = door.inspections.pop()
        {
            self.inspect(inspection);
        }
    }

    #[inline(always)]
    fn receive_tasks(&self) -> bool {
        let has_any = self.backlog.receive();
        if has_any {
            self.core.mailbox().beat();
            self.core.add_duty();
            self.publish_load();
        }
        has_any
    }

    #[inline(always)]
    fn run_threads(&self, priority: Priority) -> bool {
        if !self.core.has_ready(priority) {
            return false;
        }
        self.begin_work();
        self.core.begin_step(self.pace.credit());
        self.core
            .run_ready(priority, &|parker, stack| self.retire(parker, stack));
        self.pace.end_step(self.core.has_credit());
        true
    }

    #[inline(always)]
    fn count_turn_with_yields(&self) {
        if self.has_pollers() || self.backlog.len() > 0 || self.shared().is_simulated {
            self.core.add_duty();
        } else {
            self.core.count_quiet_turn(|| self.backlog.has_inbound());
        }
    }

    #[inline(always)]
    pub(crate) fn has_pollers(&self) -> bool {
        !self.pollers.is_empty() || !self.groups.is_empty()
    }

    pub(crate) fn add_poller(&self, registration: Registration) {
        self.pollers.add(registration);
        self.core.add_duty();
    }

    /// Does this reactor's part of a shutdown, and says whether it is over.
    #[cold]
    fn wind_down(&self) -> bool {
        let shared = self.shared();
        let stage = shared.life.stage();
        let has_changed = match stage.phase() {
            Phase::Stopped => return true,
            Phase::Closing => {
                let had_groups = self.groups.clear(self);
                self.pollers.close() | self.pollers.set_paused(false) | had_groups
            }
            Phase::Pausing | Phase::Ending => self.pollers.set_paused(true),
            Phase::Running | Phase::Draining => self.pollers.set_paused(false),
        };
        if has_changed {
            // A poller may have work now, or its destructor may have made some.
            self.core.mailbox().nudge();
        }
        if shared.life.reach(self.index, stage) {
            shared.nudge_all();
        }
        false
    }
}
