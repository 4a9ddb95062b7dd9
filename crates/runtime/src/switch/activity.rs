//! Counts a reactor's threads that have run lately. Those are its real load: a storage service
//! always has many more that are parked.

use std::cell::Cell;
use std::time::Duration;

/// A thread is *active* in the period in which it runs, and in the next.
const PERIOD: Duration = Duration::from_millis(100);

const COUNT_BITS: u32 = 22;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;

fn period_at(age: Duration) -> u64 {
    age.as_millis() as u64 / PERIOD.as_millis() as u64
}

/// The low bits of a period and its two counts, in one word that a reactor can publish. A reader
/// ages it, so that it stays true while that reactor sleeps.
#[derive(Clone, Copy)]
pub(crate) struct ActiveThreads(pub(crate) u64);

impl ActiveThreads {
    /// Their number at the runtime's `age`, if none has run since.
    pub(crate) fn at(self, age: Duration) -> usize {
        let (latest, earlier) = (self.0 & COUNT_MASK, self.0 >> COUNT_BITS & COUNT_MASK);
        let then = self.0 >> (2 * COUNT_BITS) << (2 * COUNT_BITS);
        let passed =
            (period_at(age) << (2 * COUNT_BITS)).wrapping_sub(then) as i64 >> (2 * COUNT_BITS);
        match passed {
            // The reader may have read the clock first.
            -1 | 0 => (latest + earlier) as usize,
            1 => latest as usize,
            _ => 0,
        }
    }
}

/// The period in which a thread last ran.
#[derive(Default)]
pub(super) struct LastRun(Cell<u64>);

#[derive(Default)]
pub(super) struct RecentRuns {
    period: Cell<u64>,
    /// The threads that last ran in this period, and in the one before.
    counts: [Cell<usize>; 2],
}

impl RecentRuns {
    #[inline(always)]
    pub(super) fn active(&self) -> ActiveThreads {
        let [latest, earlier] = self
            .counts
            .each_ref()
            .map(|it| it.get() as u64 & COUNT_MASK);
        ActiveThreads(self.period.get() << (2 * COUNT_BITS) | earlier << COUNT_BITS | latest)
    }

    #[inline(always)]
    pub(super) fn add(&self, thread: &LastRun) {
        thread.0.set(self.period.get());
        self.counts[0].update(|count| count + 1);
    }

    #[inline(always)]
    pub(super) fn remove(&self, thread: &LastRun) {
        let periods_ago = self.period.get() - thread.0.get();
        if let Some(count) = self.counts.get(periods_ago as usize) {
            count.update(|count| count - 1);
        }
    }

    /// Says whether a new period has begun by the runtime's `age`.
    #[inline]
    pub(super) fn advance_to(&self, age: Duration) -> bool {
        let period = period_at(age);
        let Some(passed @ 1..) = period.checked_sub(self.period.get()) else {
            return false;
        };
        self.period.set(period);
        let latest = self.counts[0].replace(0);
        self.counts[1].set(if passed == 1 { latest } else { 0 });
        true
    }
}
