//! A reactor with nothing to do polls, asks for tasks, and then sleeps in the kernel.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::Reactor;
use super::board::Asker;
use super::idle_poll::ExtraPolling;
use super::plan::Plan;
use crate::sys::clock;

/// A reactor asks only after this long, so tasks too short to be worth moving rarely move.
const ASK_AFTER: Duration = Duration::from_micros(10);

pub(super) struct Idle {
    since: Cell<Option<Instant>>,
    has_asked: Cell<bool>,
    extra_polling: ExtraPolling,
    /// While the gauge says idle: when the present turn began.
    last_seen: Cell<Option<Instant>>,
    /// The scheduler's orders, as last read.
    is_asleep: Cell<bool>,
    latency: Cell<Option<Duration>>,
    /// In a simulation, the deadline of the sleep that the last turn would have ended in.
    pub(super) doze: Cell<Option<Option<Instant>>>,
}

impl Idle {
    /// Asking, as the board has it.
    pub(super) fn new() -> Self {
        let now = clock::now();
        Self {
            since: Cell::new(Some(now)),
            has_asked: Cell::new(true),
            extra_polling: ExtraPolling::default(),
            last_seen: Cell::new(Some(now)),
            is_asleep: Cell::new(false),
            latency: Cell::new(None),
            doze: Cell::new(None),
        }
    }

    /// The longest back-off that the scheduler allows, if it allows any.
    #[inline]
    pub(super) fn latency(&self) -> Option<Duration> {
        self.latency.get()
    }
}

impl Reactor {
    /// Counts the present turn as busy, and asks for no more tasks. It comes before a thread runs, which may be for long.
    #[inline(always)]
    pub(super) fn begin_work(&self) {
        if let Some(began) = self.idle.last_seen.get() {
            self.idle.last_seen.set(None);
            self.gauge().turn(true, self.shared().age(began));
            self.stop_asking();
        }
    }

    #[inline(always)]
    pub(super) fn leave_idle(&self) {
        if self.idle.since.get().is_some() {
            self.idle.since.set(None);
            self.begin_work();
        }
    }

    #[inline]
    fn stop_asking(&self) {
        if self.idle.has_asked.replace(false) {
            self.shared().board.withdraw(self.index);
            self.end_rescue();
        }
    }

    /// It may have found work while another reactor was making it the watcher.
    #[inline]
    pub(super) fn decline_to_watch_if_busy(&self) {
        if !self.may_rescue() && self.shared().board.dismiss_watcher(self.index) {
            self.call_watcher();
        }
    }

    fn may_rescue(&self) -> bool {
        self.idle.has_asked.get() && !self.idle.is_asleep.get() && !self.shared().is_simulated
    }

    #[inline]
    pub(super) fn read_orders(&self) {
        let is_asleep = self.gauge().is_asleep();
        self.idle.latency.set(self.gauge().latency());
        if self.idle.is_asleep.replace(is_asleep) != is_asleep {
            self.stop_asking();
        }
    }

    /// Follows a turn that found nothing to do.
    #[inline(never)]
    pub(super) fn rest(&self) {
        self.core.mailbox().beat();
        self.core.add_duty();
        let shared = self.shared();
        let now = clock::now();
        let since = self.idle.since.get().unwrap_or(now);
        self.idle.since.set(Some(since));
        if self.idle.last_seen.replace(Some(now)).is_none() {
            self.gauge().turn(false, shared.age(now));
        }
        self.pace.note_idle(now);
        self.core.note_age(shared.age(now));

        let idle_for = now - since;
        if idle_for >= ASK_AFTER.min(shared.settings.idle_poll) && self.backlog.len() == 0 {
            self.publish_load();
            if !self.idle.has_asked.replace(true) {
                let asker = if self.idle.is_asleep.get() {
                    Asker::Asleep
                } else {
                    Asker::Awake
                };
                shared.board.ask(self.index, asker);
            }
        }
        let next_check = self.check_for_exhaustion(now);
        // A reactor that a shutdown has leaked must not spin for ever.
        let always_polls = shared.settings.always_poll
            && self.idle.latency().is_none()
            && !shared.life.is_stopping();
        let polls_for = shared.settings.idle_poll.max(self.idle.extra_polling.get());
        let may_sleep = !always_polls && idle_for >= polls_for;
        if self.may_rescue() && self.rescue(now, may_sleep) {
            return;
        }
        if !may_sleep || !self.sleep(now, idle_for, next_check) {
            if shared.is_crowded {
                std::thread::yield_now();
            } else if !self.has_pollers() {
                // Between calls of a poller it would only add to their latency.
                std::hint::spin_loop();
            }
        }
    }

    /// A simulated reactor's time between steps is idle, unless it was left with work.
    pub(super) fn resume_idle(&self) {
        self.idle.doze.set(None);
        self.idle
            .last_seen
            .update(|seen| seen.map(|_| clock::now()));
    }

    /// Returns false if a poller keeps the reactor awake.
    fn sleep(&self, now: Instant, idle_for: Duration, next_check: Option<Instant>) -> bool {
        let mut plan = Plan::new(now, idle_for, self.idle.latency());
        plan.wake_by(self.core.next_deadline());
        plan.wake_by(next_check);
        plan.wake_by(self.next_look());
        if !self.pollers.plan_rest(self, &mut plan) || !self.groups.plan_rest(self, &mut plan) {
            return false;
        }
        if clock::is_virtual() {
            self.idle.doze.set(Some(plan.wake_at));
            self.doze();
            return true;
        }
        let timeout = plan.wake_at.map(|at| at.saturating_duration_since(now));
        let has_work = || self.backlog.has_inbound();
        self.gauge().sleep.switch(true, self.shared().age(now));
        let rung_at = self.core.mailbox().sleep(has_work, &plan.watched, timeout);
        let (idle_since, now) = (now - idle_for, clock::now());
        // Reactors that share a CPU would only keep it from each other.
        if self.shared().settings.may_poll_longer && !self.shared().is_crowded {
            self.idle.extra_polling.note_sleep(idle_since, rung_at, now);
        }
        self.note_time(now);
        self.gauge().sleep.switch(false, self.shared().age(now));
        self.idle.last_seen.set(Some(now));
        self.pace.start_over(now);
        true
    }
}
