//! libibverbs, its shim, and ownership of its objects.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::time::Duration;

pub(super) use ibverbs_sys::*;

use crate::types::{Error, Result};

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
    pub(super) fn rmi_alloc_mw(pd: *mut ibv_pd) -> *mut ibv_mw;
    pub(super) fn rmi_dealloc_mw(mw: *mut ibv_mw) -> c_int;
    pub(super) fn rmi_bind_mw(
        qp: *mut ibv_qp,
        mw: *mut ibv_mw,
        mr: *mut ibv_mr,
        address: u64,
        len: u64,
        rights: u32,
    ) -> c_int;
}

/// One of libibverbs' objects, which this destroys.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    /// `None` once it has been destroyed.
    destroy: Option<unsafe extern "C" fn(*mut T) -> c_int>,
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
            .map(|object| Self {
                object,
                destroy: Some(destroy),
            })
            .ok_or_else(io::Error::last_os_error)
    }

    pub(super) fn as_ptr(&self) -> *mut T {
        debug_assert!(self.destroy.is_some());
        self.object.as_ptr()
    }

    /// After a success the object uses no memory any more, and must not be used. After a failure it may,
    /// and this can be tried again.
    pub(super) fn destroy(&mut self) -> io::Result<()> {
        let Some(destroy) = self.destroy else {
            return Ok(());
        };
        // SAFETY: as promised to `new`, and it has not been destroyed.
        let status = unsafe { destroy(self.object.as_ptr()) };
        match error_of(status) {
            error if status != 0 && !means_gone(&error) => return Err(error),
            _ => self.destroy = None,
        }
        Ok(())
    }

    /// For an object that reaches memory which is about to be handed back (invariant 6). It holds its OS
    /// thread until the object or its device has gone.
    pub(super) fn destroy_surely(&mut self) {
        let mut pause = Duration::from_millis(1);
        while let Err(error) = self.destroy() {
            let name = std::any::type_name::<T>();
            tracing::error!(
                "could not destroy an {name}, and must wait, since the adapter may still use its memory: {error}"
            );
            std::thread::sleep(pause);
            pause = Duration::from_secs(10).min(4 * pause);
        }
    }
}

/// An object that cannot be destroyed is leaked. One that reaches memory has an owner that sees to that.
impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            tracing::warn!(
                "could not destroy an {}: {error}",
                std::any::type_name::<T>()
            );
        }
    }
}

/// Whether the kernel says that the device has been removed, and its objects with it.
pub(super) fn means_gone(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EIO | libc::ENODEV | libc::ENXIO)
    )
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails with each of the numbers, from the last.
    unsafe extern "C" fn destroy(failures: *mut Vec<c_int>) -> c_int {
        // SAFETY: the test's vector outlives its owner, and nothing else uses it meanwhile.
        unsafe { (*failures).pop().unwrap_or(0) }
    }

    #[test]
    fn a_destroy_that_fails_is_tried_again_or_leaked_and_one_on_a_device_that_has_gone_is_done() {
        let _limit = rmi_testkit::time_limit();
        let left_after = |mut failures: Vec<c_int>, end: fn(&mut Owned<Vec<c_int>>)| {
            // SAFETY: the function suits the vector, which is dropped later.
            end(&mut unsafe { Owned::new(&mut failures, destroy) }.unwrap());
            failures
        };
        let (busy, unused) = (libc::EBUSY, libc::EPERM);
        assert_eq!(left_after(vec![unused, busy], |_| {}), [unused]);
        assert_eq!(
            left_after(vec![unused, 0, busy, libc::EINVAL], Owned::destroy_surely),
            [unused]
        );
        for gone in [libc::EIO, libc::ENODEV] {
            assert_eq!(
                left_after(vec![unused, gone], Owned::destroy_surely),
                [unused]
            );
        }
    }
}
