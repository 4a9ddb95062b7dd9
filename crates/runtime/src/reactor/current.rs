//! The reactor of the calling OS thread.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;

use super::Reactor;
use crate::sys::abort_on_unwind;

std::thread_local!(static CURRENT: Cell<*const Reactor> = const { Cell::new(ptr::null()) });

/// Calls `f` with the caller's reactor, if it is on one.
#[inline(always)]
pub(crate) fn with_reactor<R>(f: impl FnOnce(Option<&Reactor>) -> R) -> R {
    // SAFETY: `as_current` borrows the reactor while the pointer is set. A thread that parks inside
    // `f` can only be resumed by that reactor, which does not move (invariants 1 and 5).
    f(unsafe { CURRENT.get().as_ref() })
}

impl Reactor {
    /// Aborts if `run` unwinds.
    pub(super) fn as_current(&self, run: impl FnOnce()) {
        CURRENT.set(self);
        abort_on_unwind(run);
        CURRENT.set(ptr::null());
    }
}
