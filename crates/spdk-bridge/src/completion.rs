//! Waiting for a request that completes on the reactor that made it, with no lock or allocation.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use rmi_runtime::raw::{LocalEvent, Wait, spend};

use crate::host::IN_FLIGHT;
use crate::status::Status;

/// The lockless i-structure, on the waiting thread's stack.
struct Completion {
    status: Cell<Status>,
    is_over: LocalEvent,
}

/// # Safety
/// `argument` is what [`submit`] gave its closure, on this OS thread, and is used once.
#[inline]
pub(crate) unsafe fn complete(argument: *mut c_void, status: Status) {
    // SAFETY: its thread is parked in `submit`, or is in its pending function.
    let completion = unsafe { &*argument.cast::<Completion>() };
    completion.status.set(status);
    completion.is_over.set();
}

/// Calls `start` in scheduler context with a callback's argument. If that returns 0, parks until
/// [`complete`] (invariant 6). `ENOMEM` is tried again in each turn, whatever else is in flight.
///
/// The caller is a thread.
#[inline(always)]
pub(crate) fn submit(wait: &Wait, mut start: impl FnMut(*mut c_void) -> c_int) -> Status {
    spend(1);
    loop {
        let completion = Completion {
            status: Cell::new(Status::OK),
            is_over: LocalEvent::default(),
        };
        let mut refusal = 0;
        IN_FLIGHT.set(IN_FLIGHT.get() + 1);
        completion.is_over.wait_after(wait, || {
            refusal = start(ptr::from_ref(&completion).cast_mut().cast());
            if refusal != 0 {
                completion.is_over.set();
            }
        });
        IN_FLIGHT.set(IN_FLIGHT.get() - 1);
        match -refusal.abs() {
            0 => return completion.status.get(),
            refusal if refusal == -libc::ENOMEM => rmi_runtime::yield_now(),
            refusal => return Status(refusal),
        }
    }
}
