//! One reactor's started threads: which are ready, which have timers, and switching to them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::activity::{ActiveThreads, RecentRuns};
use super::mailbox::Mailbox;
use super::parker::Parker;
use super::priority::Priority;
use super::ready::Ready;
use super::timers::Timers;
use super::{context, spans};

const QUIET_AFTER: u8 = if cfg!(loom) { 1 } else { 8 };

/// Fewer threads than this keep their stacks in the cache, and prefetching them only costs time.
const PREFETCH_FROM: usize = 64;

pub(crate) struct Core {
    mailbox: Arc<Mailbox>,
    ready: Ready,
    /// Switches and task starts left in the current step of the turn. It may end a little below 0.
    credit: Cell<i32>,
    /// Work of high priority has arrived since that work's step began.
    is_urgent: Cell<bool>,
    /// Turns in a row that had nothing to do but to run threads that yield.
    quiet_turns: Cell<u8>,
    pub(super) activity: RecentRuns,
    timers: RefCell<Timers>,
    /// The blocking calls that the simulator allows a thread before it is preempted. With this set, no switch
    /// takes the short way.
    pub(crate) simulated_calls: Cell<Option<u32>>,
}

impl Core {
    pub(crate) fn new(mailbox: Arc<Mailbox>) -> Self {
        spans::look_out(&mailbox);
        Self {
            mailbox,
            quiet_turns: Cell::new(0),
            activity: RecentRuns::default(),
            ready: Ready::default(),
            credit: Cell::new(0),
            is_urgent: Cell::new(false),
            timers: RefCell::default(),
            simulated_calls: Cell::new(None),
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

    /// Queues one of this reactor's threads, whose wait the caller has claimed, or alone can end.
    #[inline(always)]
    pub(crate) fn make_ready(&self, parker: &'static Parker) {
        match parker.priority() {
            Priority::Normal => self.ready.push_woken(parker),
            Priority::High => self.make_urgent(parker),
        }
    }

    #[inline(always)]
    fn make_urgent(&self, parker: &'static Parker) {
        parker.claim_alone();
        self.ready.push_high(parker);
        self.hurry();
    }

    /// Has `peer`, which is one of this reactor's threads, run next if it has been woken.
    #[inline(always)]
    pub(crate) fn hand_over(&self, peer: &'static Parker) {
        if !self.ready.is_next(peer) {
            self.favour(peer);
        }
    }

    #[inline(never)]
    fn favour(&self, peer: &'static Parker) {
        if peer.is_queued() {
            self.add_duty();
            self.ready.favour(peer);
        }
    }

    /// Like [`make_ready`](Self::make_ready), for a thread of normal priority.
    #[inline(always)]
    pub(crate) fn make_ordinary(&self, parker: &'static Parker) {
        self.ready.push_woken(parker);
    }

    /// Tells the core how many threads it has.
    #[inline(always)]
    pub(crate) fn note_threads(&self, threads: usize) {
        self.ready.set_prefetching(threads >= PREFETCH_FROM);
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
        self.quiet_turns.set(0);
        for woken in self.mailbox.take() {
            match woken.priority() {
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
        let credit = if self.is_urgent.get() { 1 } else { credit };
        self.credit.set(credit as i32);
    }

    /// Whether there is work of high priority, which the caller is about to do.
    #[inline(always)]
    pub(crate) fn take_urgency(&self) -> bool {
        self.is_urgent.replace(false) || self.has_ready(Priority::High)
    }

    /// Cuts the turn short, because work of high priority has arrived.
    #[inline(always)]
    pub(crate) fn hurry(&self) {
        self.add_duty();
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
        self.credit.update(|credit| credit - 1);
    }

    #[inline(always)]
    pub(crate) fn has_yielders(&self) -> bool {
        self.ready.has_yielded(Priority::Normal)
    }

    /// Follows a turn in which threads have yielded, and which leaves the reactor no other duty. After
    /// a few of those the core is *quiet*: a thread that yields then goes straight to the back of the
    /// list, until there is mail, a task from elsewhere or a [duty](Self::add_duty).
    pub(crate) fn count_quiet_turn(&self, has_inbound: impl FnOnce() -> bool) {
        let has_others = self.ready.has_favoured()
            || self.ready.has(Priority::High)
            || self.ready.has_yielded(Priority::High)
            || self.next_deadline().is_some();
        if has_others {
            return self.add_duty();
        }
        self.quiet_turns.update(|turns| QUIET_AFTER.min(turns + 1));
        if self.quiet_turns.get() == QUIET_AFTER {
            self.mailbox.begin_quiet(has_inbound);
        }
    }

    /// Notes work that only a turn does, such as a timer, a poller or a waiting task.
    #[inline(always)]
    pub(crate) fn add_duty(&self) {
        if self.quiet_turns.replace(0) == QUIET_AFTER {
            self.mailbox.end_quiet();
        }
    }

    #[inline(always)]
    pub(super) fn requeue(&self, parker: &'static Parker) {
        match parker.priority() {
            Priority::Normal if self.mailbox.is_quiet() => self.ready.push_ordinary(parker),
            priority => self.ready.push_yielded(parker, priority),
        }
    }

    /// The thread to run next, if the step has credit for one.
    #[inline(always)]
    pub(super) fn next_ready(&self, priority: Priority) -> Option<&'static Parker> {
        self.has_credit().then_some(())?;
        let parker = self.ready.pop(priority)?;
        self.credit.update(|credit| credit - 1);
        if !self.is_stamped(parker) {
            self.keep_books(parker);
        }
        Some(parker)
    }

    #[inline(always)]
    fn is_stamped(&self, parker: &Parker) -> bool {
        parker.entry.stamp.load(Relaxed) == self.mailbox.stamp()
    }

    /// The short way from a thread of normal priority that has parked to the next, where neither needs
    /// any books kept. `None` leaves the lists as they were.
    #[inline(always)]
    pub(super) fn successor_of_parked(&self) -> Option<&'static Parker> {
        let next = self.ready.first_ordinary()?;
        (self.is_stamped(next) && !self.ready.has_favoured()).then_some(())?;
        self.take_credit()?;
        self.ready.take_first(next);
        Some(next)
    }

    /// The same short way, from one that has yielded.
    #[inline(always)]
    pub(super) fn successor_of_yielded(&self, parker: &'static Parker) -> Option<&'static Parker> {
        let next = self.ready.first_ordinary()?;
        (self.is_stamped(next) && self.mailbox.is_quiet()).then_some(())?;
        self.take_credit()?;
        self.ready.rotate(next, parker);
        Some(next)
    }

    #[inline(always)]
    fn take_credit(&self) -> Option<()> {
        self.credit.update(|credit| credit - 1);
        (self.credit.get() >= 0).then_some(())
    }

    /// The threads that have run lately.
    #[inline(always)]
    pub(crate) fn active_threads(&self) -> ActiveThreads {
        self.activity.active()
    }

    /// Tells the core the runtime's age, by which threads cease to be active.
    #[inline]
    pub(crate) fn note_age(&self, age: Duration) {
        if self.activity.advance_to(age) {
            self.mailbox.change_stamp();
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
            if timer.is_sole || timer.parker.claim() {
                self.make_ready(timer.parker);
            }
        }
    }
}

/// Arms the running thread's timer. `is_sole` says that nothing else can end its wait.
#[inline(never)]
pub(crate) fn arm_timer(parker: &'static Parker, deadline: Instant, is_sole: bool) {
    with_own_core(|core| {
        core.add_duty();
        core.timers.borrow_mut().insert(parker, deadline, is_sole);
    });
}

/// Disarms the running thread's timer, if it has not fired.
#[inline(never)]
pub(crate) fn disarm_timer(parker: &'static Parker) {
    with_own_core(|core| core.timers.borrow_mut().remove(parker));
}

fn with_own_core(f: impl FnOnce(&Core)) {
    context::with_core(|core| f(core.expect("a thread runs on a reactor")));
}
