//! Waiting for a request that completes on the reactor that made it, with no lock or allocation.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use rmi_runtime::raw::waiting::{Completion, Wait, spend};

use crate::host::IN_FLIGHT;
use crate::status::Status;

/// It is on the waiting thread's stack.
struct Request {
    status: Cell<Status>,
    completion: Completion,
}

/// # Safety
/// `argument` is what [`submit`] gave its closure, on this OS thread, and is used once.
#[inline]
pub(crate) unsafe fn complete(argument: *mut c_void, status: Status) {
    // SAFETY: its thread is parked in `submit`, or is in its pending function.
    let request = unsafe { &*argument.cast::<Request>() };
    request.status.set(status);
    request.completion.complete();
}

/// Calls `start` in scheduler context with a callback's argument. If that returns 0, parks until
/// [`complete`] (invariant 6). `ENOMEM` is tried again in each turn, whatever else is in flight.
///
/// The caller is a thread.
#[inline(always)]
pub(crate) fn submit(wait: &Wait, mut start: impl FnMut(*mut c_void) -> c_int) -> Status {
    spend(1);
    loop {
        let request = Request {
            status: Cell::new(Status::OK),
            completion: Completion::default(),
        };
        let mut refusal = 0;
        IN_FLIGHT.set(IN_FLIGHT.get() + 1);
        request.completion.start_and_wait(wait, || {
            refusal = start(ptr::from_ref(&request).cast_mut().cast());
            if refusal != 0 {
                request.completion.complete();
            }
        });
        IN_FLIGHT.set(IN_FLIGHT.get() - 1);
        match -refusal.abs() {
            0 => return request.status.get(),
            refusal if refusal == -libc::ENOMEM => rmi_runtime::yield_now(),
            refusal => return Status(refusal),
        }
    }
}
