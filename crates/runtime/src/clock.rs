//! The only source of time and randomness (invariant 12).

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The current time.
#[inline]
pub fn now() -> Instant {
    Instant::now()
}

/// The time at which `timeout` ends, or `None` if that is too far away to represent.
#[inline]
pub fn deadline_after(timeout: Duration) -> Option<Instant> {
    now().checked_add(timeout)
}

/// A number in `0..bound`, good enough to break ties fairly.
pub fn random_below(bound: usize) -> usize {
    std::thread_local!(static STATE: Cell<u64> = const { Cell::new(0x9E37_79B9_7F4A_7C15) });
    if cfg!(loom) {
        return 0;
    }
    let mut state = STATE.get();
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    STATE.set(state);
    ((u128::from(state) * bound as u128) >> 64) as usize
}

/// Milliseconds since the first tick of any watchdog, from 1. It is 0 until then.
static COARSE: AtomicU64 = AtomicU64::new(0);

fn coarse_now() -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_millis() as u64 + 1
}

/// The time of the latest tick, for what cannot afford to read the clock.
#[inline(always)]
pub(crate) fn coarse() -> u64 {
    COARSE.load(Relaxed)
}

pub(crate) fn advance_coarse() {
    COARSE.store(coarse_now(), Relaxed);
}

pub(crate) fn since_coarse(then: u64) -> Duration {
    Duration::from_millis(coarse_now().saturating_sub(then))
}
