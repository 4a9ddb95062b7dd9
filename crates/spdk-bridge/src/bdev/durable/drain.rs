//! Makes an lvol's flush wait for the writes that began before it.
//!
//! An lvol store uses a new cluster at once, while it is still writing the map. Only the write that
//! allocated the cluster waits for that. A second write to the cluster can complete first, and a
//! flush of the base would then leave its data on the medium with nothing that leads to it.
//!
//! Writes are not counted, which would slow them all. The flush looks through SPDK's own lists.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;

use super::Io;
use crate::sys;

/// The pause between two looks doubles, so that many flushes do not keep a slow disk's reactors busy.
const FIRST_PAUSE_MICROSECONDS: u64 = 50;
const LONGEST_PAUSE_MICROSECONDS: u64 = 3200;

struct Drain {
    flush: Io,
    /// Other threads compare their requests with it.
    began: u64,
    then: Box<dyn FnOnce()>,
    pause_microseconds: u64,
    /// Null but between two looks.
    timer: *mut sys::spdk_poller,
}

/// Calls `then` on this thread once the bdev has no write that was submitted before `flush`.
///
/// # Safety
/// `flush` has been submitted to us on this thread, and only `then` completes it.
pub(super) unsafe fn after_earlier_writes(flush: Io, then: impl FnOnce() + 'static) {
    // SAFETY: the request is in flight, and `look` takes the box.
    unsafe {
        look(Box::into_raw(Box::new(Drain {
            flush,
            began: (*flush).internal.submit_tsc,
            then: Box::new(then),
            pause_microseconds: FIRST_PAUSE_MICROSECONDS,
            timer: ptr::null_mut(),
        })));
    }
}

/// # Safety
/// `drain` is a box, and this is its flush's thread.
unsafe fn look(drain: *mut Drain) {
    // SAFETY: the flush keeps its bdev open. SPDK visits each channel on that channel's thread, one
    // after another, and then calls `on_looked` once on this one.
    unsafe {
        let bdev = (*(*drain).flush).bdev;
        sys::spdk_bdev_for_each_bdev_io(bdev, drain.cast(), Some(is_earlier), Some(on_looked));
    }
}

unsafe extern "C" fn is_earlier(drain: *mut c_void, io: Io) -> c_int {
    // SAFETY: `io` is in flight on this thread, and nothing changes the drain during a look.
    unsafe {
        let may_allocate = matches!(
            u32::from((*io).type_),
            sys::SPDK_BDEV_IO_TYPE_WRITE | sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES
        );
        c_int::from(may_allocate && (*io).internal.submit_tsc <= (*drain.cast::<Drain>()).began)
    }
}

unsafe extern "C" fn on_looked(argument: *mut c_void, status: c_int) {
    let drain = argument.cast::<Drain>();
    // SAFETY: the box is ours again, and goes to exactly one of the timer, a look and its end.
    unsafe {
        if status == 0 {
            return (Box::from_raw(drain).then)();
        }
        let pause = (*drain).pause_microseconds;
        (*drain).pause_microseconds = LONGEST_PAUSE_MICROSECONDS.min(2 * pause);
        (*drain).timer = sys::spdk_poller_register(Some(on_timer), argument, pause);
        if (*drain).timer.is_null() {
            look(drain);
        }
    }
}

unsafe extern "C" fn on_timer(drain: *mut c_void) -> c_int {
    let drain = drain.cast::<Drain>();
    // SAFETY: the timer has the box, and fires no more once it is unregistered.
    unsafe {
        sys::spdk_poller_unregister(&raw mut (*drain).timer);
        look(drain);
    }
    sys::SPDK_POLLER_BUSY as c_int
}
