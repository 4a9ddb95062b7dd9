//! A reactor with nothing to do polls, asks for tasks, and then sleeps in the kernel.

use std::cell::Cell;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::Reactor;
use crate::clock;

/// A reactor asks only after this long, so tasks too short to be worth moving rarely move.
const ASK_AFTER: Duration = Duration::from_micros(10);

pub(super) struct Idle {
    since: Cell<Option<Instant>>,
    has_asked: Cell<bool>,
}

impl Idle {
    /// Asking, as the board has it.
    pub(super) fn new() -> Self {
        Self {
            since: Cell::new(Some(clock::now())),
            has_asked: Cell::new(true),
        }
    }
}

impl Reactor {
    #[inline(always)]
    pub(super) fn leave_idle(&self) {
        if self.idle.since.get().is_some() {
            self.idle.since.set(None);
            if self.idle.has_asked.replace(false) {
                self.shared().board.take_request(self.index);
            }
        }
    }

    /// Follows a turn that found nothing to do.
    #[inline(never)]
    pub(super) fn rest(&self) {
        let shared = self.shared();
        let now = clock::now();
        let since = self.idle.since.get().unwrap_or(now);
        self.idle.since.set(Some(since));
        self.pace.note_idle(now);

        let idle_for = now - since;
        if idle_for >= ASK_AFTER.min(shared.settings.idle_poll) && self.backlog.len() == 0 {
            self.publish_load();
            if !self.idle.has_asked.replace(true) {
                shared.board.ask(self.index);
            }
        }
        let next_check = self.check_for_exhaustion(now);
        // A reactor that a shutdown has leaked must not spin for ever.
        let always_polls = shared.settings.always_poll && !shared.life.is_stopping();
        if always_polls || idle_for < shared.settings.idle_poll || !self.sleep(now, next_check) {
            if shared.is_crowded {
                std::thread::yield_now();
            } else if self.pollers.is_empty() {
                // Between calls of a poller it would only add to their latency.
                std::hint::spin_loop();
            }
        }
    }

    /// Returns false if a poller keeps the reactor awake.
    fn sleep(&self, now: Instant, next_check: Option<Instant>) -> bool {
        let mut wake_at = [self.core.next_deadline(), next_check]
            .into_iter()
            .flatten()
            .min();
        let mut watched = SmallVec::new();
        if !self
            .pollers
            .plan_rest(self, now, &mut wake_at, &mut watched)
        {
            return false;
        }
        let timeout = wake_at.map(|at| at.saturating_duration_since(now));
        let has_work = || !self.inbound.borrow().is_empty();
        self.core.mailbox().sleep(has_work, &watched, timeout);
        self.pace.start_over(clock::now());
        true
    }
}
