//! The reactor: one pinned OS thread, and its loop.

pub(crate) mod backlog;
mod balance;
pub(crate) mod board;
mod class_queue;
mod exhaustion;
pub(crate) mod gauge;
pub(crate) mod groups;
mod idle;
pub(crate) mod inspection;
mod overdraft;
mod pace;
pub(crate) mod plan;
pub(crate) mod pollers;
pub(crate) mod pulse;
mod rescue;
mod start;
pub(crate) mod stepping;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use backlog::Backlog;
use gauge::Gauge;
use groups::Groups;
use idle::Idle;
use overdraft::Overdraft;
use pace::Pace;
use pollers::{Pollers, Registration};
use pulse::Polling;
use rescue::Rescue;
use start::Claims;

use crate::pool::seats::{Seats, Spare};
use crate::runtime::{Phase, Shared};
use crate::sched::Core;
use crate::task::{Blocks, Task};
use crate::task_queue::Producer;
use crate::{Handle, Priority, clock, context};

pub(crate) struct Reactor {
    pub(crate) index: usize,
    pub(crate) handle: Handle,
    core: Core,
    /// By reactor, with a gap at this one's index.
    outbound: RefCell<Vec<Option<Producer<Task>>>>,
    backlog: Backlog,
    claims: Claims,
    overdraft: Overdraft,
    rescue: Rescue,
    seats: RefCell<Seats>,
    pub(crate) blocks: Blocks,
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
    context::with_reactor(|reactor| {
        reactor.is_some_and(|reactor| {
            reactor.core.has_ready(Priority::Normal) || reactor.backlog.len() > 0
        })
    })
}

/// Tells the caller's reactor from any other that exists, where an OS thread-local does not: a
/// simulation's reactors share theirs. It is 0 on no reactor.
#[inline]
pub fn reactor_key() -> usize {
    context::with_reactor(|reactor| reactor.map_or(0, |it| std::ptr::from_ref(it).addr()))
}

/// The longest back-off that the scheduler allows the caller's reactor, if it allows any.
pub fn wake_latency() -> Option<Duration> {
    context::with_reactor(|reactor| reactor?.idle.latency())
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
        let place = (index, shared.doors.len());
        let seats = Seats::new(spare, shared.settings.stack_size, shared.id, place);
        Self {
            index,
            core: Core::new(Arc::clone(&shared.doors[index].mailbox)),
            handle,
            outbound: RefCell::new(outbound),
            backlog,
            overdraft: Overdraft::default(),
            rescue: Rescue::default(),
            claims: Claims::default(),
            seats: RefCell::new(seats),
            blocks: Blocks::new(),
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
        context::enter(&self.core, Some(self), || {
            while self.turn_and_rest().is_some() {}
        });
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
