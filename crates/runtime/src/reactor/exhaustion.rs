//! Watches the tasks that wait for the pool or for their class. If its threads seem stuck, the tasks get
//! an [overdraft](super::overdraft) where that helps, and otherwise there is a report.

use std::time::{Duration, Instant};

use super::Reactor;
use super::class_queue::{Blocked, ClassQueue};
use super::pool::Limit;
use crate::error::Error;
use crate::sys::clock;
use crate::wait::{Summary, threads_of};

/// After this long, it is a report if every thread is parked without a deadline.
const REPORT_AFTER: Duration = Duration::from_secs(1);

/// After this long, one such thread is enough. The others may be tickers, which never end.
const REPORT_ANY_AFTER: Duration = Duration::from_secs(5);

/// The first look at a queue that has started no task. The pause then doubles, up to `REPORT_AFTER`.
const FIRST_CHECK: Duration = Duration::from_millis(10);

/// A queue that may overdraw is searched for awaited tasks this soon after a change. That pause doubles too.
const FIRST_LOOK: Duration = Duration::from_micros(50);

/// A look reads every task, and must take a small part of the time.
fn pause_for(tasks: usize) -> Duration {
    Duration::from_nanos(100 * tasks as u64)
}

impl ClassQueue {
    /// Records that the first task cannot start.
    pub(super) fn block(&mut self, limit: Limit) {
        let len = self.len();
        let blocked = self.blocked.get_or_insert_with(|| Blocked::new(limit, len));
        blocked.limit = limit;
        if self.may_overdraw && blocked.changed.0 != len {
            let now = clock::now();
            blocked.changed = (len, now);
            blocked.look_at = blocked.look_at.min(now + FIRST_LOOK + pause_for(len));
        }
    }

    /// Brings the awaited tasks within an overdraft's reach, if it is time. Returns when to do so again.
    fn look(&mut self, now: Instant, on_look: impl FnOnce()) -> Option<Instant> {
        let may_look = self.may_overdraw;
        let blocked = self
            .blocked
            .as_mut()
            .filter(|it| may_look && !it.is_reported)?;
        if now < blocked.look_at {
            return Some(blocked.look_at);
        }
        let (tasks, changed_at) = blocked.changed;
        let next = now + (now - changed_at).max(FIRST_LOOK + pause_for(tasks));
        blocked.look_at = next;
        self.gather_awaited();
        on_look();
        Some(next)
    }

    /// Records that a task has started, although the first still cannot.
    pub(super) fn restart_wait(&mut self) {
        self.blocked = self
            .blocked
            .take()
            .map(|it| Blocked::new(it.limit, self.len()));
    }
}

impl Blocked {
    fn new(limit: Limit, tasks: usize) -> Self {
        let since = clock::now();
        Self {
            limit,
            since,
            check_at: since + FIRST_CHECK + pause_for(tasks),
            is_reported: false,
            changed: (tasks, since),
            look_at: since + FIRST_LOOK + pause_for(tasks),
        }
    }
}

impl Reactor {
    /// Lets each queue that has been stuck for a while overdraw, or reports it once. Returns when to
    /// look again.
    pub(super) fn check_for_exhaustion(&self, now: Instant) -> Option<Instant> {
        if self.backlog.len() == 0 {
            return None;
        }
        let next_checks = (0..self.backlog.positions()).filter_map(|position| {
            let (report, next_check) = self.backlog.with(position, |it| self.check(it, now))?;
            if let Some(report) = report {
                self.shared().report(&report);
                // The user's reporter may have woken or spawned something.
                self.core.mailbox().nudge();
            }
            let nudge = || self.core.mailbox().nudge();
            let next_look = self.backlog.with(position, |it| it.look(now, nudge));
            next_check.into_iter().chain(next_look).min()
        });
        next_checks.min()
    }

    fn check(
        &self,
        queue: &mut ClassQueue,
        now: Instant,
    ) -> Option<(Option<Error>, Option<Instant>)> {
        let blocked = queue.blocked.as_ref()?;
        let (limit, waited, is_reported) =
            (blocked.limit, now - blocked.since, blocked.is_reported);
        if now < blocked.check_at {
            // A simulation that is stuck must come to an end.
            let is_over = is_reported && self.shared().is_simulated;
            return Some((None, (!is_over).then_some(blocked.check_at)));
        }
        let is_due = waited >= REPORT_AFTER && !is_reported;
        let mut report = is_due
            .then(|| self.diagnose(queue, limit, waited))
            .flatten();
        let had_overdraft = queue.may_overdraw;
        self.review_overdraft(queue, limit, is_reported || report.is_some());
        if queue.may_overdraw {
            self.core.mailbox().nudge();
            report = report.filter(|_| had_overdraft);
        }
        let blocked = queue.blocked.as_mut()?;
        blocked.is_reported |= report.is_some();
        let pause = REPORT_AFTER.checked_sub(waited).filter(|it| !it.is_zero());
        blocked.check_at = now + pause.unwrap_or(REPORT_AFTER).min(waited);
        Some((report, Some(blocked.check_at)))
    }

    #[cold]
    fn diagnose(&self, queue: &ClassQueue, limit: Limit, waited: Duration) -> Option<Error> {
        let shared = self.shared();
        let could_make_room = |thread: &Summary| {
            let is_same_class = queue.class != 0 && thread.details.class == queue.class;
            let is_on_pool = thread.reactor.is_some() && !thread.details.is_on_reserve;
            is_same_class || limit == Limit::Pool && is_on_pool
        };
        let holders: Vec<Summary> = threads_of(shared.id).filter(could_make_room).collect();
        let stuck = holders.iter().filter(|thread| thread.is_stuck).count();
        if stuck == 0 || stuck < holders.len() && waited < REPORT_ANY_AFTER {
            return None;
        }
        let (limit, setting) = match limit.error(shared, queue.first()?.class.as_ref()) {
            Error::ClassFull { class, cap } => {
                (format!("class `{class}`, capped at {cap},"), "its cap")
            }
            _ => {
                let max_threads = shared.settings.max_threads;
                (format!("the thread pool of {max_threads}"), "max_threads")
            }
        };
        Some(Error::Exhausted {
            limit,
            setting,
            reactor: self.index,
            waiting: queue.len(),
            threads: Summary::lines(holders),
        })
    }
}
