//! Reports a pool or a class whose threads seem stuck while tasks wait to start.

use std::time::{Duration, Instant};

use super::Reactor;
use super::backlog::{Blocked, Queue};
use crate::park::{Summary, threads_of};
use crate::pool::Limit;
use crate::{Error, clock};

/// After this long, it is a report if every thread is parked without a deadline.
const PATIENCE: Duration = Duration::from_secs(1);

/// After this long, one such thread is enough. The others may be tickers, which never end.
const LONG_PATIENCE: Duration = Duration::from_secs(5);

impl Queue {
    /// Records that the first task cannot start.
    pub(super) fn block(&mut self, limit: Limit) {
        let blocked = self.blocked.get_or_insert_with(|| Blocked {
            limit,
            since: clock::now(),
            check_at: clock::deadline_after(PATIENCE),
        });
        blocked.limit = limit;
    }
}

impl Reactor {
    /// Reports each queue that has been stuck for a while, once. Returns when to look again.
    pub(super) fn check_for_exhaustion(&self, now: Instant) -> Option<Instant> {
        let next_checks = (0..self.backlog.positions()).filter_map(|position| {
            let (report, next_check) = self.backlog.with(position, |queue| {
                let blocked = queue.blocked.as_ref()?;
                let check_at = blocked.check_at?;
                if now < check_at {
                    return Some((None, Some(check_at)));
                }
                let report = self.diagnose(queue, blocked.limit, now - blocked.since);
                let next_check = report.is_none().then(|| now + PATIENCE);
                queue.blocked.as_mut()?.check_at = next_check;
                Some((report, next_check))
            })?;
            if let Some(report) = report {
                self.shared().report(&report);
                // The user's reporter may have woken or spawned something.
                self.core.mailbox().nudge();
            }
            next_check
        });
        next_checks.min()
    }

    #[cold]
    fn diagnose(&self, queue: &Queue, limit: Limit, waited: Duration) -> Option<Error> {
        let shared = self.shared();
        let could_make_room = |thread: &Summary| {
            let is_same_class = queue.class != 0 && thread.details.class == queue.class;
            let is_on_pool = thread.reactor.is_some() && !thread.details.is_on_reserve;
            is_same_class || limit == Limit::Pool && is_on_pool
        };
        let holders: Vec<Summary> = threads_of(shared.id).filter(could_make_room).collect();
        let stuck = holders.iter().filter(|thread| thread.is_stuck).count();
        if stuck == 0 || stuck < holders.len() && waited < LONG_PATIENCE {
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
