//! One reactor's started threads: which are ready, which have timers, and switching to them.

mod entry;
mod fiber;
#[cfg(loom)]
pub(crate) mod harness;
mod list;
mod ready;
mod spans;
mod timers;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

pub(crate) use entry::Entry;
pub(crate) use fiber::{Fiber, Running};
use ready::Ready;
use timers::Timers;

use crate::park::{Mailbox, Parker};
use crate::pool::stack::Stack;
use crate::{Priority, context};

/// Blocking calls that a thread may make without a switch (invariant 8).
pub(crate) const CALLS_PER_SLICE: i32 = 256;

pub(crate) struct Core {
    mailbox: Arc<Mailbox>,
    ready: Ready,
    /// Switches and task starts left in the current step of the turn.
    credit: Cell<u32>,
    /// Work of high priority has arrived since that work's step began.
    is_urgent: Cell<bool>,
    timers: RefCell<Timers>,
    /// The simulator lowers this, to preempt threads.
    pub(crate) calls_per_slice: Cell<i32>,
}

impl Core {
    pub(crate) fn new(mailbox: Arc<Mailbox>) -> Self {
        Self {
            mailbox,
            ready: Ready::default(),
            credit: Cell::new(0),
            is_urgent: Cell::new(false),
            timers: RefCell::default(),
            calls_per_slice: Cell::new(CALLS_PER_SLICE),
        }
    }

    #[inline(always)]
    pub(crate) fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    #[inline(always)]
    pub(crate) fn is_home_of(&self, parker: &Parker) -> bool {
        std::ptr::eq(parker.home(), self.mailbox())
    }

    /// Queues one of this reactor's threads, whose wait the caller has claimed.
    #[inline(always)]
    pub(crate) fn make_ready(&self, parker: &'static Parker) {
        match parker.entry.priority() {
            Priority::Normal => self.ready.push_woken(parker),
            Priority::High => self.make_urgent(parker),
        }
    }

    #[inline(always)]
    fn make_urgent(&self, parker: &'static Parker) {
        self.ready.push_high(parker);
        self.hurry();
    }

    /// Has `peer` run next, if it is one of this reactor's woken threads.
    #[inline(always)]
    pub(crate) fn hand_over(&self, peer: &'static Parker) {
        if !self.ready.is_next(peer) && self.is_home_of(peer) {
            self.ready.favour(peer);
        }
    }

    /// Makes ready the threads that yielded in the last turn, and those woken from elsewhere. Says
    /// whether there was a wake or a nudge.
    #[inline(always)]
    pub(crate) fn gather(&self) -> bool {
        let has_mail = self.mailbox.has_mail();
        if has_mail {
            self.read_mail();
        }
        self.ready.readmit_yielded();
        has_mail
    }

    #[inline(never)]
    fn read_mail(&self) {
        for woken in self.mailbox.take() {
            match woken.entry.priority() {
                Priority::Normal => self.ready.push_favoured(woken),
                Priority::High => self.make_urgent(woken),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn has_ready(&self, priority: Priority) -> bool {
        self.ready.has(priority)
    }

    /// Starts a step of the turn that may switch or start tasks `credit` times, or just once if
    /// work of high priority is waiting for the next turn.
    #[inline(always)]
    pub(crate) fn begin_step(&self, credit: u32) {
        self.credit
            .set(if self.is_urgent.get() { 1 } else { credit });
    }

    /// Whether there is work of high priority, which the caller is about to do.
    #[inline(always)]
    pub(crate) fn take_urgency(&self) -> bool {
        self.is_urgent.replace(false) || self.has_ready(Priority::High)
    }

    /// Cuts the turn short, because work of high priority has arrived.
    #[inline(always)]
    pub(crate) fn hurry(&self) {
        self.is_urgent.set(true);
        self.credit.set(0);
    }

    #[inline(always)]
    pub(crate) fn has_credit(&self) -> bool {
        self.credit.get() > 0
    }

    #[inline(always)]
    pub(crate) fn spend_credit(&self) {
        self.mailbox.beat();
        self.credit.set(self.credit.get().saturating_sub(1));
    }

    /// Runs ready threads while the step has credit, and passes on those that finish.
    #[inline(always)]
    pub(crate) fn run_ready(&self, priority: Priority, finished: impl Fn(&'static Parker, Stack)) {
        while self.has_credit()
            && let Some(parker) = self.ready.pop(priority)
        {
            self.spend_credit();
            if let Some(stack) = self.resume(parker) {
                finished(parker, stack);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.timers.borrow().earliest()
    }

    /// Wakes the threads whose deadlines have passed.
    pub(crate) fn fire_timers(&self, now: Instant) {
        const MOST_PER_TURN: usize = 256;
        let mut timers = self.timers.borrow_mut();
        for timer in std::iter::from_fn(|| timers.pop_due(now)).take(MOST_PER_TURN) {
            if timer.is_sole {
                timer.parker.claim_alone();
            } else if !timer.parker.claim() {
                continue;
            }
            self.make_ready(timer.parker);
        }
    }
}

/// Arms the running thread's timer. `is_sole` says that nothing else can end its wait.
#[inline(never)]
pub(crate) fn arm_timer(parker: &'static Parker, deadline: Instant, is_sole: bool) {
    with_timers(|timers| timers.insert(parker, deadline, is_sole));
}

/// Disarms the running thread's timer, if it has not fired.
#[inline(never)]
pub(crate) fn disarm_timer(parker: &'static Parker) {
    with_timers(|timers| timers.remove(parker));
}

fn with_timers(f: impl FnOnce(&mut Timers)) {
    context::with_core(|core| {
        let core = core.expect("a thread runs on a reactor");
        f(&mut core.timers.borrow_mut());
    });
}
