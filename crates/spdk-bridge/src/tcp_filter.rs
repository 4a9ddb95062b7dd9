//! A say in which connections SPDK's NVMe/TCP target takes.
//!
//! SPDK hands each new connection to a poll group through its transport's table of functions, and
//! closes it unread if that fails. So the transport gets a copy of its table, with that entry wrapped.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Release};
use std::{io, panic, ptr};

use crate::dispatch::on_app_thread;
use crate::{framework, sys};

type Filter = dyn Fn(SocketAddr, SocketAddr) -> bool + Send + Sync;

struct Wrapped {
    filter: Box<Filter>,
    theirs: sys::spdk_nvmf_transport_ops,
    ours: sys::spdk_nvmf_transport_ops,
}

static WRAPPED: OnceLock<Wrapped> = OnceLock::new();

/// Has the NVMe-oF targets close each new TCP connection for which `filter(local, peer)` is false,
/// before they read from it. Parks.
///
/// Call it after `nvmf_create_transport`, and before the first listener. A process has one filter:
/// a later call only extends the first to the transports of new targets. It runs in scheduler
/// context, and a panic in it refuses the connection.
///
/// # Errors
/// If there is no TCP transport, or SPDK is not running.
pub fn filter_nvme_tcp(
    filter: impl Fn(SocketAddr, SocketAddr) -> bool + Send + Sync + 'static,
) -> io::Result<()> {
    // SAFETY: this is the app thread, and the subsystems are running.
    let wrap = || framework::check_running().map(|()| unsafe { wrap_all(Box::new(filter)) });
    match on_app_thread(wrap)?? {
        true => Ok(()),
        false => Err(io::Error::other(
            "there is no TCP transport; make it with `nvmf_create_transport`",
        )),
    }
}

/// Says whether there is any TCP transport.
///
/// # Safety
/// The caller is the app thread, on which alone targets and transports come and go.
unsafe fn wrap_all(filter: Box<Filter>) -> bool {
    let mut transports = Vec::new();
    // SAFETY: the lists do not change while the app thread walks them.
    unsafe {
        let mut target = sys::spdk_nvmf_get_first_tgt();
        while !target.is_null() {
            let transport = sys::spdk_nvmf_tgt_get_transport(target, c"TCP".as_ptr());
            transports.extend(ptr::NonNull::new(transport));
            target = sys::spdk_nvmf_get_next_tgt(target);
        }
    }
    let Some(first) = transports.first() else {
        return false;
    };
    let wrapped = WRAPPED.get_or_init(|| {
        // SAFETY: every TCP transport starts with the one table that SPDK has registered.
        let theirs = unsafe { *(*first.as_ptr()).ops };
        let mut ours = theirs;
        ours.poll_group_add = Some(on_connection);
        Wrapped {
            filter,
            theirs,
            ours,
        }
    });
    for transport in transports {
        // SAFETY: the transport is alive. Its poll groups only read this aligned pointer, and both
        // tables are constant and last as long as the process.
        let table = unsafe { AtomicPtr::from_ptr((&raw mut (*transport.as_ptr()).ops).cast()) };
        table.store(ptr::from_ref(&wrapped.ours).cast_mut(), Release);
    }
    true
}

type GetAddress =
    unsafe extern "C" fn(*mut sys::spdk_nvmf_qpair, *mut sys::spdk_nvme_transport_id) -> c_int;

unsafe extern "C" fn on_connection(
    group: *mut sys::spdk_nvmf_transport_poll_group,
    queue: *mut sys::spdk_nvmf_qpair,
) -> c_int {
    let address = |get: GetAddress| {
        let mut id = sys::spdk_nvme_transport_id::default();
        // SAFETY: the queue pair has its socket, and SPDK ends both strings within their arrays.
        let [ip, port] = unsafe {
            (get(queue, &mut id) == 0).then_some(())?;
            [id.traddr.as_ptr(), id.trsvcid.as_ptr()].map(|it| CStr::from_ptr(it).to_str().ok())
        };
        Some(SocketAddr::new(ip?.parse().ok()?, port?.parse().ok()?))
    };
    let admit = || {
        let Wrapped { filter, theirs, .. } = WRAPPED.get()?;
        let local = address(sys::spdk_nvmf_qpair_get_local_trid)?;
        let peer = address(sys::spdk_nvmf_qpair_get_peer_trid)?;
        theirs.poll_group_add.filter(|_| filter(local, peer))
    };
    match panic::catch_unwind(panic::AssertUnwindSafe(admit)) {
        // SAFETY: this is the call that SPDK was making.
        Ok(Some(add)) => unsafe { add(group, queue) },
        _ => -libc::EACCES,
    }
}
