//! What the running thread may still do before it has to yield (invariants 7 and 8).

use std::cell::Cell;

/// Blocking calls that a thread may make without a switch.
pub(crate) const CALLS_PER_SLICE: u32 = 256;

/// No count of failed tries is this high.
const YIELDING: u64 = u64::MAX;

/// The two counts share a word, so that a switch renews both with one store.
#[derive(Clone, Copy)]
pub(crate) struct Calls(u64);

impl Calls {
    #[inline(always)]
    pub(crate) const fn new(calls: u32) -> Self {
        Self(Self::join(calls as i32, 0))
    }

    #[inline(always)]
    const fn join(left: i32, failed_tries: u32) -> u64 {
        (left as u64) << 32 | failed_tries as u64
    }
}

/// The blocking calls that are left, above the `try_` calls that have failed.
pub(crate) struct Allowance(Cell<u64>);

impl Allowance {
    pub(crate) const fn new() -> Self {
        Self(Cell::new(0))
    }

    #[inline(always)]
    pub(crate) fn renew(&self, calls: Calls) {
        self.0.set(calls.0);
    }

    /// Says whether that was more than were left.
    #[inline(always)]
    pub(crate) fn spend(&self, calls: u32) -> bool {
        self.0
            .update(|word| word.wrapping_sub(u64::from(calls) << 32));
        (self.0.get() as i64) < 0
    }

    /// Counts a failed `try_` call, and returns how many there have been.
    #[inline(always)]
    pub(crate) fn fail_try(&self) -> u32 {
        let count = (self.0.get() as u32).wrapping_add(1) % (1 << 31);
        self.0.update(|word| word >> 32 << 32 | u64::from(count));
        count
    }

    /// Tells a signal handler that the thread is on its way out of a yield.
    #[inline(always)]
    pub(crate) fn mark_yielding(&self) {
        self.0.set(YIELDING);
    }

    pub(crate) fn is_yielding(&self) -> bool {
        self.0.get() == YIELDING
    }
}
