//! The reactor: one pinned OS thread, and its loop.

mod backlog;
mod balance;
pub(crate) mod board;
mod exhaustion;
pub(crate) mod gauge;
pub(crate) mod groups;
mod idle;
pub(crate) mod inspection;
mod pace;
pub(crate) mod plan;
pub(crate) mod pollers;
pub(crate) mod pulse;
mod start;
pub(crate) mod stepping;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use backlog::Backlog;
use gauge::Gauge;
use groups::Groups;
use idle::Idle;
use pace::Pace;
use pollers::Pollers;
use pulse::Polling;
use start::Claims;

use crate::pool::seats::{Seats, Spare};
use crate::runtime::{Phase, Shared};
use crate::sched::Core;
use crate::task::{Blocks, Task};
use crate::task_queue::{Consumer, Producer};
use crate::{Handle, Priority, clock, context};

/// Tasks that one turn takes from the task queue (invariant 8).
const TASKS_PER_TURN: usize = 256;

pub(crate) struct Reactor {
    pub(crate) index: usize,
    pub(crate) handle: Handle,
    core: Core,
    inbound: RefCell<Consumer<Task>>,
    /// By reactor, with a gap at this one's index.
    outbound: RefCell<Vec<Option<Producer<Task>>>>,
    backlog: Backlog,
    claims: Claims,
    seats: RefCell<Seats>,
    pub(crate) blocks: Blocks,
    pub(crate) pollers: Pollers,
    groups: Groups,
    polling: Polling,
    /// Threads that have started and not finished.
    threads: Cell<usize>,
    /// The number of threads at which balancing next compares loads.
    level_at: Cell<usize>,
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
        inbound: Consumer<Task>,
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
            inbound: RefCell::new(inbound),
            outbound: RefCell::new(outbound),
            backlog: Backlog::new(),
            claims: Claims::default(),
            seats: RefCell::new(seats),
            blocks: Blocks::new(),
            pollers: Pollers::default(),
            groups: Groups::default(),
            polling: Polling::default(),
            threads: Cell::new(0),
            level_at: Cell::new(0),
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
        has_worked |= self.run_threads(Priority::Normal);
        if self.claims.has_any() {
            self.withdraw_stale_claims();
            self.check_for_exhaustion(clock::now());
        }
        self.pace.end_turn();
        has_worked
    }

    /// New orders, poll groups and dumps come with a nudge.
    #[inline(never)]
    fn answer_door(&self) {
        self.read_orders();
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
        let mut inbound = self.inbound.borrow_mut();
        let Some(first) = inbound.pop() else {
            return false;
        };
        self.core.mailbox().beat();
        self.backlog.push(first);
        let more = std::iter::from_fn(|| inbound.pop()).take(TASKS_PER_TURN - 1);
        more.for_each(|task| self.backlog.push(task));
        self.publish_load();
        true
    }

    #[inline(always)]
    fn run_threads(&self, priority: Priority) -> bool {
        if !self.core.has_ready(priority) {
            return false;
        }
        self.begin_work();
        self.core.begin_step(self.pace.credit());
        self.core
            .run_ready(priority, |parker, stack| self.retire(parker, stack));
        self.pace.end_step(self.core.has_credit());
        true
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
