//! The caller's own return addresses. The C runtime's unwinder takes locks, so this is not for a
//! signal handler, which takes a [snapshot](super::snapshot) instead.

use std::ops::Range;

pub(crate) const MOST_FRAMES: usize = 96;

/// The return addresses of the caller's frames that are on `stack`, innermost first.
#[inline(never)]
pub(crate) fn walk(stack: Range<usize>) -> Vec<usize> {
    let mut addresses = Vec::new();
    let visit = |frame: &backtrace::Frame| {
        if !stack.contains(&frame.sp().addr()) {
            return addresses.is_empty();
        }
        addresses.push(frame.ip().addr());
        addresses.len() < MOST_FRAMES
    };
    // SAFETY: the lock that this leaves out is for Windows. A reactor must not wait for it, since
    // another OS thread holds it while it reads symbols (invariant 2).
    #[allow(unsafe_code)]
    unsafe {
        backtrace::trace_unsynchronized(visit);
    }
    addresses
}
