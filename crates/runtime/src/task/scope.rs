//! The count of the tasks that borrow from one frame.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::switch::context;
use crate::sys::abort_on_unwind;
use crate::wait::{Awaiting, Latch, Mode, Wait};

/// Lives on the stack of the call that made the scope.
pub(crate) struct ScopeState {
    /// Tasks that have not finished, started or not, and one for the scope's own closure.
    members: AtomicUsize,
    /// Failures that no joiner has taken.
    failures: AtomicUsize,
    is_empty: Latch,
    /// A thread has parked until the scope is empty.
    is_awaited: AtomicBool,
}

impl ScopeState {
    pub(crate) fn new() -> Self {
        Self {
            members: AtomicUsize::new(1),
            failures: AtomicUsize::new(0),
            is_empty: Latch::new(()),
            is_awaited: AtomicBool::new(false),
        }
    }

    pub(super) fn enter(&self) -> *const Self {
        self.members.fetch_add(1, Relaxed);
        self
    }

    /// # Safety
    /// The caller has entered, and leaves once. The scope may be gone when this returns.
    pub(super) unsafe fn leave(this: *const Self) {
        // SAFETY: the scope waits for the latch, which only the last member sets (invariant 5).
        unsafe {
            if (*this).members.fetch_sub(1, AcqRel) == 1 {
                (*this).is_empty.set();
            }
        }
    }

    /// Follows the scope's own closure. Neither returns nor unwinds while a task is left (invariant 5).
    /// Says whether every failure has been taken by a joiner.
    pub(crate) fn close(&self, wait: &Wait) -> bool {
        if self.members.fetch_sub(1, AcqRel) > 1 {
            self.is_awaited.store(context::current().is_some(), Relaxed);
            let _awaiting = Awaiting::new(std::ptr::from_ref(self).addr(), Mode::End, wait);
            abort_on_unwind(|| while !self.is_empty.wait(wait) {});
            self.is_empty.wait_until_released();
        }
        self.failures.load(Relaxed) == 0
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    pub(super) fn count_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    pub(crate) fn excuse_failure(&self) {
        self.failures.fetch_sub(1, Relaxed);
    }
}
