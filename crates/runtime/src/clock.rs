//! The only source of time and randomness (invariant 12).

use std::cell::Cell;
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
