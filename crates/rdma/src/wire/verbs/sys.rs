//! libibverbs, its shim, and ownership of its objects.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub(super) use ibverbs_sys::*;

use crate::{Error, Result};

unsafe extern "C" {
    pub(super) fn rmi_post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr) -> c_int;
    pub(super) fn rmi_post_srq_recv(srq: *mut ibv_srq, first: *mut ibv_recv_wr) -> c_int;
    pub(super) fn rmi_poll_cq(cq: *mut ibv_cq, most: c_int, completions: *mut ibv_wc) -> c_int;
    pub(super) fn rmi_req_notify_cq(cq: *mut ibv_cq) -> c_int;
    pub(super) fn rmi_alloc_td(context: *mut ibv_context) -> *mut ibv_td;
    pub(super) fn rmi_dealloc_td(td: *mut ibv_td) -> c_int;
    pub(super) fn rmi_alloc_parent_domain(pd: *mut ibv_pd, td: *mut ibv_td) -> *mut ibv_pd;
    pub(super) fn rmi_create_unlocked_cq(
        parent: *mut ibv_pd,
        entries: c_int,
        channel: *mut ibv_comp_channel,
        vector: c_int,
    ) -> *mut ibv_cq;
}

/// One of libibverbs' objects, which this destroys.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs' objects may be used from any OS thread. Those of a thread domain need one user
// at a time, and are reached only through `&mut` of their wire.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: a shared one gives only its pointer, and libibverbs locks what it shares.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a call has just returned, or its `errno` if that is null.
    ///
    /// # Safety
    /// `destroy` suits the object, and the result is dropped before whatever the object depends on.
    pub(super) unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        NonNull::new(object)
            .map(|object| Self { object, destroy })
            .ok_or_else(io::Error::last_os_error)
    }

    pub(super) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    /// Memory is handed back on the strength of this, so a failure cannot be passed over
    /// (invariant 6). `EIO` means that the device has gone, and its objects with it.
    fn drop(&mut self) {
        // SAFETY: as promised to `new`.
        let status = unsafe { (self.destroy)(self.as_ptr()) };
        let error = error_of(status);
        if status != 0 && error.raw_os_error() != Some(libc::EIO) {
            let name = std::any::type_name::<T>();
            eprintln!(
                "rmi: could not destroy an {name}, so the adapter may still use memory: {error}"
            );
            std::process::abort();
        }
    }
}

/// Most calls return their `errno`, and a few return -1 and set it.
pub(super) fn error_of(status: c_int) -> io::Error {
    match status {
        1.. => io::Error::from_raw_os_error(status),
        _ => io::Error::last_os_error(),
    }
}

pub(super) fn check(status: c_int, action: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(failed(action)(error_of(status))),
    }
}

pub(super) fn failed(action: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::unavailable(format!(
            "could not {action}: {error}{}",
            locked_memory_hint(&error)
        ))
    }
}

/// Queues and registered memory both count against the limit.
pub(super) fn locked_memory_hint(error: &io::Error) -> String {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    match (error.raw_os_error(), limit) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => format!(
            "; the limit on locked memory is {limit} bytes; raise it with `ulimit -l`, or LimitMEMLOCK= in a systemd unit"
        ),
        _ => String::new(),
    }
}
