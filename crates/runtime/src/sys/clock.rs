//! The only source of time and randomness (invariant 12).

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

std::thread_local! {
    /// Set on the OS thread of a simulation.
    static VIRTUAL: Cell<Option<Instant>> = const { Cell::new(None) };
    static NUMBERS_OF_RUN: Cell<u64> = const { Cell::new(0) };
    static RANDOM: Cell<u64> = const { Cell::new(0x9E37_79B9_7F4A_7C15) };
}

/// The time that `rmi`'s deadlines go by. It is `Instant::now()`, except in a simulation.
/// Never parks.
#[inline]
pub fn now() -> Instant {
    VIRTUAL.get().unwrap_or_else(Instant::now)
}

#[inline]
pub(crate) fn is_virtual() -> bool {
    VIRTUAL.get().is_some()
}

pub(crate) fn become_virtual(seed: u64) {
    VIRTUAL.set(Some(Instant::now()));
    NUMBERS_OF_RUN.set(0);
    // Neighbouring seeds must not give like states, and no seed may give 0.
    let mix = |state: u64, _| {
        (state ^ state >> 31)
            .wrapping_add(1)
            .wrapping_mul(0xBF58_476D_1CE4_E5B9)
    };
    RANDOM.set((0..4).fold(seed, mix).max(1));
}

/// Counts from 1 in each run of a simulation.
pub(crate) fn next_number_of_run() -> Option<u64> {
    is_virtual().then(|| {
        NUMBERS_OF_RUN.set(NUMBERS_OF_RUN.get() + 1);
        NUMBERS_OF_RUN.get()
    })
}

pub(crate) fn advance_to(time: Instant) {
    VIRTUAL.set(Some(time));
}

/// The time at which `timeout` ends, or `None` if that is too far away to represent.
#[inline]
pub fn deadline_after(timeout: Duration) -> Option<Instant> {
    now().checked_add(timeout)
}

/// A number in `0..bound`, good enough to break ties fairly.
#[inline]
pub fn random_below(bound: usize) -> usize {
    if cfg!(loom) {
        return 0;
    }
    let mut state = RANDOM.get();
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    RANDOM.set(state);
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
