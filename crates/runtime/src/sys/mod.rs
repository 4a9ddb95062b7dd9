//! System calls, the clock and atomics, behind safe functions. rustix makes the calls that it knows.

pub(crate) mod affinity;
pub(crate) mod barrier;
pub(crate) mod bell;
pub(crate) mod clock;
pub(crate) mod futex;
pub(crate) mod memory;
pub(crate) mod model;
pub(crate) mod os_thread;
pub(crate) mod overflow;
pub(crate) mod prefetch;
pub(crate) mod snapshot;
mod static_ref;
pub(crate) mod unwind;

use std::panic::{self, AssertUnwindSafe};

pub use static_ref::StaticRef;

/// Runs `f`, and aborts the process if it unwinds.
#[inline(always)]
pub fn abort_on_unwind<R>(f: impl FnOnce() -> R) -> R {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            eprintln!("rmi: a panic reached code that cannot unwind; aborting");
            std::process::abort();
        }
    }
    let abort = Abort;
    let result = f();
    std::mem::forget(abort);
    result
}

/// Runs users' code whose panic has nowhere to go. The panic hook has already shown it.
#[inline]
pub(crate) fn contain<R>(f: impl FnOnce() -> R) -> Option<R> {
    panic::catch_unwind(AssertUnwindSafe(f))
        .map_err(|payload| {
            // The payload's destructor can panic too.
            panic::catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget)
        })
        .ok()
}

#[cfg(not(loom))]
fn timespec(duration: std::time::Duration) -> rustix::event::Timespec {
    rustix::event::Timespec {
        tv_sec: duration.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}

/// Has `handler` called when the process exits through `main` or `exit`.
#[allow(unsafe_code)]
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function that takes nothing.
    unsafe { libc::atexit(handler) };
}
