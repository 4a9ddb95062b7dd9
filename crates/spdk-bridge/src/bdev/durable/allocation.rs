//! Lets one request at a time change the maps of an lvol store's thin volumes.
//!
//! SPDK allocates one cluster at a time on each thread, but two threads can each write the same page
//! of a map, and the older version may be the one that stays. Discards on one thread even share
//! the buffer for that page. Either way a restart would lose clusters that had been flushed.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use super::relay::Pending;
use super::{Io, lvol};
use crate::lock::Locked;
use crate::rpc::{Call, Reply};
use crate::sys;

/// One for each store. It is `None` while open, and otherwise has the requests that wait.
#[derive(Default)]
pub(super) struct Gate(Mutex<Option<VecDeque<Waiting>>>);

struct Waiting(Pending, Channel);

struct Channel(*mut sys::spdk_io_channel);

// SAFETY: it is used only on its own thread, to which its request returns.
unsafe impl Send for Channel {}

/// A request that the store is carrying out.
struct Change {
    /// The gate, if it holds that.
    gate: Option<Arc<Gate>>,
    io: Io,
    options: sys::spdk_blob_ext_io_opts,
}

/// The start of `struct spdk_lvol`, an lvol's context, whose header SPDK does not install.
#[repr(C)]
struct Lvol {
    store: *mut c_void,
    blob: *mut sys::spdk_blob,
}

/// How many calls are replacing a volume's map.
static REPLACING: AtomicUsize = AtomicUsize::new(0);

/// The hook of the RPC methods that replace a volume's map. Meanwhile no map may be read, and every
/// write goes through its gate, since one that SPDK holds back may find its cluster gone. Parks.
pub(crate) fn while_replacing_a_map(call: Call) -> Reply {
    REPLACING.fetch_add(1, SeqCst);
    let reply = call.proceed();
    REPLACING.fetch_sub(1, SeqCst);
    reply
}

/// # Safety
/// `io` is in flight on an lvol.
unsafe fn blob_of(io: Io) -> *mut sys::spdk_blob {
    // SAFETY: a volume's blob stays open as long as its bdev exists.
    unsafe { (*(*(*io).bdev).ctxt.cast::<Lvol>()).blob }
}

/// # Safety
/// `io` is in flight on an lvol, on this thread.
#[inline]
pub(super) unsafe fn may_change_the_map(io: Io) -> bool {
    // SAFETY: SPDK visits every thread before it replaces a map, so a thread that is here either
    // sees the count or delays that. A cluster is the bdev's I/O boundary.
    unsafe {
        let is_discard = match u32::from((*io).type_) {
            sys::SPDK_BDEV_IO_TYPE_WRITE | sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES => false,
            sys::SPDK_BDEV_IO_TYPE_UNMAP => true,
            _ => return false,
        };
        if REPLACING.load(SeqCst) != 0 {
            return true;
        }
        let (first, len) = ((*io).u.bdev.offset_blocks, (*io).u.bdev.num_blocks);
        let (blob, cluster) = (blob_of(io), u64::from((*(*io).bdev).optimal_io_boundary));
        sys::spdk_blob_is_thin_provisioned(blob)
            && (is_discard
                || first % cluster + len > cluster
                || sys::spdk_blob_get_next_allocated_io_unit(blob, first) != first)
    }
}

impl Gate {
    /// The gate of the store that has this descriptor.
    pub(super) fn of(store: *mut sys::spdk_bdev_desc) -> Arc<Self> {
        static GATES: Mutex<BTreeMap<usize, Weak<Gate>>> = Mutex::new(BTreeMap::new());
        let mut gates = GATES.locked();
        gates.retain(|_, gate| gate.strong_count() > 0);
        let entry = gates.entry(store.addr()).or_default();
        let gate = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&gate);
        gate
    }

    /// Carries out a request once those before it have completed.
    ///
    /// # Safety
    /// `io` [may change the map](may_change_the_map), and has been submitted to us with `channel`.
    #[inline(never)]
    pub(super) unsafe fn submit(self: &Arc<Self>, channel: *mut sys::spdk_io_channel, io: Io) {
        let mut state = self.0.locked();
        // SAFETY: the request is ours to complete, and goes to either the queue or the store.
        unsafe {
            if let Some(queue) = &mut *state {
                return queue.push_back(Waiting(Pending::new(io), Channel(channel)));
            }
            *state = Some(VecDeque::new());
            drop(state);
            carry_out(Some(Arc::clone(self)), channel, io);
        }
    }

    fn pass_on(self: Arc<Self>) {
        let mut state = self.0.locked();
        let Some(Waiting(request, channel)) = state.as_mut().and_then(VecDeque::pop_front) else {
            *state = None;
            return;
        };
        drop(state);
        request.resume(move |io| {
            let channel = { channel }.0;
            // SAFETY: this is the request's own thread, and it has waited with that channel.
            unsafe {
                if may_change_the_map(io) {
                    return carry_out(Some(self), channel, io);
                }
                // The request before it has allocated its cluster.
                self.pass_on();
                carry_out(None, channel, io);
            }
        });
    }
}

/// Does what the lvol module would, whose callback could not tell us when the request is over.
///
/// # Safety
/// `io` is a write, zeroes or a discard, and has been submitted to us on this thread with `channel`.
unsafe fn carry_out(gate: Option<Arc<Gate>>, channel: *mut sys::spdk_io_channel, io: Io) {
    // SAFETY: an lvol's channel is its store's. The store calls `on_done` once, which frees the box,
    // and until then the request keeps its buffers.
    unsafe {
        let (blob, request) = (blob_of(io), &raw const (*io).u.bdev);
        let (first, len) = ((*request).offset_blocks, (*request).num_blocks);
        let options = sys::spdk_blob_ext_io_opts {
            size: size_of::<sys::spdk_blob_ext_io_opts>(),
            memory_domain: (*request).memory_domain,
            memory_domain_ctx: (*request).memory_domain_ctx,
            user_ctx: ptr::null_mut(),
        };
        let change = Box::into_raw(Box::new(Change { gate, io, options }));
        let (done, argument) = (Some(on_done as _), change.cast());
        match u32::from((*io).type_) {
            sys::SPDK_BDEV_IO_TYPE_WRITE => {
                let (vector, count) = ((*request).iovs, (*request).iovcnt);
                let options = &raw mut (*change).options;
                sys::spdk_blob_io_writev_ext(
                    blob, channel, vector, count, first, len, done, argument, options,
                );
            }
            sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES => lvol::passing_zeroes_on(|| {
                sys::spdk_blob_io_write_zeroes(blob, channel, first, len, done, argument);
            }),
            _ => sys::spdk_blob_io_unmap(blob, channel, first, len, done, argument),
        }
    }
}

unsafe extern "C" fn on_done(change: *mut c_void, error: c_int) {
    // SAFETY: `carry_out` passes a box, once.
    let Change { gate, io, .. } = *unsafe { Box::from_raw(change.cast::<Change>()) };
    if let Some(gate) = gate {
        gate.pass_on();
    }
    let status = match -error {
        0 => sys::SPDK_BDEV_IO_STATUS_SUCCESS,
        libc::ENOMEM => sys::SPDK_BDEV_IO_STATUS_NOMEM,
        _ => sys::SPDK_BDEV_IO_STATUS_FAILED,
    };
    // SAFETY: the request is ours to complete, and this is its thread.
    unsafe { sys::spdk_bdev_io_complete(io, status) };
}
