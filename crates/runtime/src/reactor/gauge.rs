//! A reactor's busy and idle time, which anyone can read without its help, and the scheduler's
//! orders for it.
//!
//! The reactor writes only when it turns from idle to busy or back, and uses the clock readings that
//! idling makes anyway.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::scheduler::Times;

/// A reactor that has been busy for this long without a break has no room for more tasks.
const FULL_AFTER: Duration = Duration::from_millis(1);

const BUSY: u64 = 1;

/// Times are ages of the runtime.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Gauge {
    /// The state in the lowest bit, under the nanoseconds spent in the other state. With the time
    /// of day, that one word gives both totals.
    word: AtomicU64,
    busy_since: AtomicU64,
    /// The part of the busy time that poll groups have had.
    pub(crate) group_nanos: AtomicU64,
    /// Whether poll groups are timed, which costs a reading of the clock for each poll.
    is_watched: AtomicBool,
    is_asleep: AtomicBool,
    /// 0 if the scheduler allows no back-off.
    latency_nanos: AtomicU64,
}

impl Gauge {
    /// Records a change of state.
    #[inline]
    pub(super) fn turn(&self, is_busy: bool, age: Duration) {
        let age = age.as_nanos() as u64;
        let spent = age.saturating_sub(self.word.load(Relaxed) >> 1);
        self.word.store(spent << 1 | u64::from(is_busy), Relaxed);
        if is_busy {
            self.busy_since.store(age, Relaxed);
        }
    }

    pub(crate) fn times(&self, age: Duration) -> Times {
        let word = self.word.load(Relaxed);
        let other = Duration::from_nanos(word >> 1).min(age);
        match word & BUSY {
            0 => Times::new(other, age - other),
            _ => Times::new(age - other, other),
        }
    }

    pub(super) fn is_full(&self, age: Duration) -> bool {
        self.word.load(Relaxed) & BUSY != 0
            && Duration::from_nanos(self.busy_since.load(Relaxed)) + FULL_AFTER <= age
    }

    /// Says whether that is a change, for which the caller must nudge the reactor.
    pub(crate) fn order(&self, is_asleep: bool, latency: Option<Duration>) -> bool {
        let nanos = latency.map_or(0, |it| it.as_nanos().try_into().unwrap_or(u64::MAX));
        (self.is_asleep.swap(is_asleep, Relaxed) != is_asleep)
            | (self.latency_nanos.swap(nanos, Relaxed) != nanos)
    }

    pub(crate) fn watch(&self) {
        self.is_watched.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.is_watched.load(Relaxed)
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep.load(Relaxed)
    }

    pub(super) fn latency(&self) -> Option<Duration> {
        let nanos = self.latency_nanos.load(Relaxed);
        (nanos > 0).then(|| Duration::from_nanos(nanos))
    }
}
