//! Forced unit access as a flush between a request's completion and its caller's callback.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{mem, ptr};

use super::{Io, relay};
use crate::sys;

type Callback = unsafe extern "C" fn(Io, bool, *mut c_void);

/// Has the request's bdev flushed once all of the request has succeeded. Only the callback is
/// exchanged, since an abort finds a request by the callback's argument.
///
/// # Safety
/// The request changes data, and is in flight on this thread.
#[inline(never)]
pub(super) unsafe fn flush_after(io: Io) {
    // SAFETY: SPDK reads the callback when the request completes. Only aborts use the field that
    // keeps the caller's.
    unsafe {
        // Each part of a split request leads here, and so does a retry.
        if let Some(callers) = (*io).internal.cb
            && !ptr::fn_addr_eq(callers, on_written as Callback)
        {
            (*io).u.bdev.abort.bio_cb_arg = callers as *mut c_void;
            (*io).internal.cb = Some(on_written);
        }
    }
}

#[inline(never)]
unsafe extern "C" fn on_written(io: Io, has_succeeded: bool, argument: *mut c_void) {
    // SAFETY: `flush_after` has stored a callback. The caller keeps the request, its descriptor and
    // its channel until that is called, which happens once.
    unsafe {
        let callers = mem::transmute::<*mut c_void, Callback>((*io).u.bdev.abort.bio_cb_arg);
        (*io).internal.cb = Some(callers);
        if !has_succeeded {
            return callers(io, false, argument);
        }
        // SPDK reuses requests, and not every way of submitting one sets this field.
        (*io).u.bdev.nvme_cdw12.raw &= !sys::SPDK_NVME_IO_FLAGS_FORCE_UNIT_ACCESS;
        let channel = sys::spdk_io_channel_from_ctx((*io).internal.ch.cast());
        relay::flush_for(io, (*io).internal.desc, channel, move |status| {
            (*io).internal.status = status as i8;
            callers(io, status == sys::SPDK_BDEV_IO_STATUS_SUCCESS, argument);
        });
    }
}
