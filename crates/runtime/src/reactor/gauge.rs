//! A reactor's times and counts, which anyone can read without its help, and the scheduler's
//! orders for it.
//!
//! The reactor writes only when it turns from idle to busy or back, and uses the clock readings that
//! idling makes anyway.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crate::wait::Latch;

/// A reactor that has been busy for this long without a break has no room for more tasks.
const FULL_AFTER: Duration = Duration::from_millis(1);

/// Adds to a counter that has one writer, without a read-modify-write.
#[inline]
pub(crate) fn add(own: &AtomicU64, amount: u64) {
    own.store(own.load(Relaxed) + amount, Relaxed);
}

/// The time that something has been on. One OS thread switches it, and any may read it.
///
/// The state is in the lowest bit, under the nanoseconds spent in the other state. With the runtime's
/// age, that one word gives both totals.
#[derive(Default)]
pub(crate) struct Meter(AtomicU64);

impl Meter {
    /// Records a change of state.
    #[inline]
    pub(super) fn switch(&self, is_on: bool, age: Duration) {
        let spent = (age.as_nanos() as u64).saturating_sub(self.0.load(Relaxed) >> 1);
        self.0.store(spent << 1 | u64::from(is_on), Relaxed);
    }

    fn is_on(&self) -> bool {
        self.0.load(Relaxed) & 1 != 0
    }

    pub(crate) fn time_on(&self, age: Duration) -> Duration {
        let word = self.0.load(Relaxed);
        let other = Duration::from_nanos(word >> 1).min(age);
        if word & 1 == 0 { other } else { age - other }
    }
}

/// Times are ages of the runtime.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Gauge {
    busy: Meter,
    pub(crate) sleep: Meter,
    busy_since: AtomicU64,
    /// The part of the busy time that poll groups have had.
    pub(crate) group_nanos: AtomicU64,
    /// Whether poll groups are timed, which costs a reading of the clock for each poll.
    is_watched: AtomicBool,
    is_asleep: AtomicBool,
    /// 0 if the scheduler allows no back-off.
    latency_nanos: AtomicU64,
    pub(crate) tasks_moved: AtomicU64,
    pub(crate) lane_overflows: AtomicU64,
}

impl Gauge {
    /// Records a change of state.
    #[inline]
    pub(super) fn turn(&self, is_busy: bool, age: Duration) {
        self.busy.switch(is_busy, age);
        if is_busy {
            self.busy_since.store(age.as_nanos() as u64, Relaxed);
        }
    }

    pub(crate) fn busy_time(&self, age: Duration) -> Duration {
        self.busy.time_on(age)
    }

    pub(super) fn is_full(&self, age: Duration) -> bool {
        self.busy.is_on() && Duration::from_nanos(self.busy_since.load(Relaxed)) + FULL_AFTER <= age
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

/// A task that times one pass through its reactor's run queue. One that is late stays the reactor's
/// only probe, so that they do not pile up behind a full pool or a stall.
pub(crate) struct Probe {
    pub(crate) sent_at: Instant,
    pub(crate) delay: Latch<Duration>,
}
