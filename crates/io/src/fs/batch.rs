//! Numbering the batches in which an OS thread starts file calls, and learns that they have ended.

use std::cell::Cell;

std::thread_local!(static BATCH: Cell<u64> = const { Cell::new(0) });

/// Changes whenever the caller's OS thread has given file calls to the kernel, or has learnt that
/// some have ended. So if a thread's call has just returned, whatever another thread of its reactor
/// saw under the present number, it saw after that call had ended. Never parks.
#[inline]
pub fn file_batch() -> u64 {
    BATCH.get()
}

#[inline]
pub(super) fn begin_next() {
    BATCH.set(BATCH.get() + 1);
}
