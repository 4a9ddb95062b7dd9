//! What the running thread may still do before it has to yield (invariants 7 and 8).

use std::cell::Cell;

/// Blocking calls that a thread may make without a switch.
pub(crate) const CALLS_PER_SLICE: u32 = 256;

/// The two counts share a word, so that a switch renews both with one store.
#[repr(C, align(8))]
pub(crate) struct Allowance {
    /// The blocking calls that are left.
    calls: Cell<i32>,
    failed_tries: Cell<u32>,
}

impl Allowance {
    pub(crate) const fn new() -> Self {
        Self {
            calls: Cell::new(0),
            failed_tries: Cell::new(0),
        }
    }

    #[inline(always)]
    pub(crate) fn renew(&self, calls: u32) {
        self.calls.set(calls as i32);
        self.failed_tries.set(0);
    }

    /// Says whether that was more than were left.
    #[inline(always)]
    pub(crate) fn spend(&self, calls: u32) -> bool {
        self.calls.update(|left| left.wrapping_sub(calls as i32));
        self.calls.get() < 0
    }

    /// Counts a failed `try_` call, and returns how many there have been.
    #[inline(always)]
    pub(crate) fn fail_try(&self) -> u32 {
        self.failed_tries.update(|count| (count + 1) % (1 << 31));
        self.failed_tries.get()
    }
}
