//! Return addresses, without allocating or locking.
#![allow(unsafe_code)]

use std::ops::Range;

pub(crate) const MOST_FRAMES: usize = 96;

/// Passes the caller's return addresses to `take`, innermost first. With a `stack`, only those of
/// the frames on it.
#[inline(never)]
pub(crate) fn walk(stack: Option<Range<usize>>, mut take: impl FnMut(usize, usize)) {
    let mut taken = 0;
    let visit = |frame: &backtrace::Frame| {
        if stack
            .as_ref()
            .is_some_and(|stack| !stack.contains(&frame.sp().addr()))
        {
            return taken == 0;
        }
        take(taken, frame.ip().addr());
        taken += 1;
        taken < MOST_FRAMES
    };
    // SAFETY: the lock that this leaves out is for Windows. The C runtime's unwinder needs none.
    unsafe { backtrace::trace_unsynchronized(visit) };
}
