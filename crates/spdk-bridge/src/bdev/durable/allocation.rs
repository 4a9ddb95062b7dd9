//! Lets one request at a time change the maps of an lvol store's thin volumes.
//!
//! SPDK allocates one cluster at a time on each thread, but two threads can each write the same page
//! of a map, and the older version may be the one that stays. Discards on one thread even share
//! the buffer for that page. Either way a restart would lose clusters that had been flushed. And an
//! allocation that is under way during a snapshot writes its page over the store's first blob.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use rmi_sync::oneshot::{Writer, oneshot};

use super::relay::Pending;
use super::{Io, lvol};
use crate::lock::Locked;
use crate::sys;

/// One for each store. It is `None` while open, and otherwise has those that wait.
#[derive(Default)]
struct Gate(Mutex<Option<VecDeque<Waiting>>>);

enum Waiting {
    Request(Arc<Volume>, Pending, Channel),
    Call(Writer<()>),
}

struct Channel(*mut sys::spdk_io_channel);

// SAFETY: it is used only on its own thread, to which its request returns.
unsafe impl Send for Channel {}

/// One lvol.
pub(super) struct Volume {
    gate: Arc<Gate>,
    /// How many calls are replacing its map.
    replacing: AtomicUsize,
    /// The start and the end of blocks that were unallocated when last seen. SPDK can only search a
    /// map, and would otherwise do so to the end of a new volume for each cluster.
    hole: [AtomicU64; 2],
}

/// A request that the store is carrying out.
struct Change {
    /// Its volume, if it holds the gate.
    holder: Option<Arc<Volume>>,
    io: Io,
    options: sys::spdk_blob_ext_io_opts,
}

/// The start of `struct spdk_lvol`, an lvol's context, whose header SPDK does not install.
#[repr(C)]
struct Lvol {
    store: *mut c_void,
    blob: *mut sys::spdk_blob,
}

/// # Safety
/// `io` is in flight on an lvol.
unsafe fn blob_of(io: Io) -> *mut sys::spdk_blob {
    // SAFETY: a volume's blob stays open as long as its bdev exists.
    unsafe { (*(*(*io).bdev).ctxt.cast::<Lvol>()).blob }
}

/// The first block of a request, its length, and that of a cluster, which is the bdev's I/O boundary.
///
/// # Safety
/// `io` is a request with a range, and is in flight on an lvol.
#[inline]
unsafe fn extent_of(io: Io) -> (u64, u64, u64) {
    // SAFETY: a request keeps its bdev.
    unsafe {
        let cluster = (*(*io).bdev).optimal_io_boundary.into();
        ((*io).u.bdev.offset_blocks, (*io).u.bdev.num_blocks, cluster)
    }
}

impl Volume {
    /// For a volume of the store that has this descriptor.
    pub(super) fn new(store: *mut sys::spdk_bdev_desc) -> Arc<Self> {
        static GATES: Mutex<BTreeMap<usize, Weak<Gate>>> = Mutex::new(BTreeMap::new());
        let mut gates = GATES.locked();
        gates.retain(|_, gate| gate.strong_count() > 0);
        let entry = gates.entry(store.addr()).or_default();
        let gate = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&gate);
        Arc::new(Self {
            gate,
            replacing: AtomicUsize::new(0),
            hole: Default::default(),
        })
    }

    /// Runs `call` while no request changes a map of the store. If it replaces this volume's map, that
    /// is not read meanwhile, and all of the volume's writes wait. Parks.
    pub(super) fn alone<R>(&self, replaces_map: bool, call: impl FnOnce() -> R) -> R {
        self.replacing.fetch_add(replaces_map.into(), SeqCst);
        let (turn, has_come) = oneshot();
        if !self.gate.enter_or_wait(|| Waiting::Call(turn)) {
            has_come.read().expect("the gate outlives its queue");
        }
        let result = call();
        self.replacing.fetch_sub(replaces_map.into(), SeqCst);
        self.gate.pass_on();
        result
    }

    /// # Safety
    /// `io` is in flight on this volume, on this thread.
    #[inline]
    pub(super) unsafe fn may_change_the_map(&self, io: Io) -> bool {
        // SAFETY: SPDK visits every thread before it replaces a map, so a thread that is here either
        // sees the count or delays that.
        unsafe {
            let is_discard = match u32::from((*io).type_) {
                sys::SPDK_BDEV_IO_TYPE_WRITE | sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES => false,
                sys::SPDK_BDEV_IO_TYPE_UNMAP => true,
                _ => return false,
            };
            // The store refuses it, and the deletion of a snapshot may be waiting for that.
            if sys::spdk_blob_is_read_only(blob_of(io)) {
                return false;
            }
            if self.replacing.load(SeqCst) != 0 {
                return true;
            }
            let (blob, (first, len, cluster)) = (blob_of(io), extent_of(io));
            if !sys::spdk_blob_is_thin_provisioned(blob) {
                return false;
            }
            if is_discard || first % cluster + len > cluster || self.is_in_hole(first) {
                return true;
            }
            let allocated = sys::spdk_blob_get_next_allocated_io_unit(blob, first);
            if allocated != first {
                self.hole[0].store(first - first % cluster, Relaxed);
                self.hole[1].store(allocated, Relaxed);
            }
            allocated != first
        }
    }

    /// A wrong yes only sends a write through the gate, which then corrects it.
    #[inline]
    fn is_in_hole(&self, block: u64) -> bool {
        (self.hole[0].load(Relaxed)..self.hole[1].load(Relaxed)).contains(&block)
    }

    /// Carries out a request once those before it have completed.
    ///
    /// # Safety
    /// `io` [may change the map](Self::may_change_the_map), and has been submitted to us with `channel`.
    #[inline(never)]
    pub(super) unsafe fn submit(self: &Arc<Self>, channel: *mut sys::spdk_io_channel, io: Io) {
        // SAFETY: the request is ours to complete, and goes to either the queue or the store.
        unsafe {
            let waiting = || Waiting::Request(Arc::clone(self), Pending::new(io), Channel(channel));
            if self.gate.enter_or_wait(waiting) {
                carry_out(Some(Arc::clone(self)), channel, io);
            }
        }
    }

    /// # Safety
    /// The request has waited with `channel`, and now holds the gate. This is its thread.
    unsafe fn go_on(self: Arc<Self>, channel: Channel, io: Io) {
        // SAFETY: the request is still ours to complete.
        unsafe {
            if self.may_change_the_map(io) {
                return carry_out(Some(self), channel.0, io);
            }
            // The request before it has allocated its cluster.
            carry_out(None, channel.0, io);
            self.gate.pass_on();
        }
    }
}

impl Gate {
    /// Says whether the caller has got the gate. Otherwise what `waiting` makes is in its queue.
    fn enter_or_wait(&self, waiting: impl FnOnce() -> Waiting) -> bool {
        let mut state = self.0.locked();
        let is_open = state.is_none();
        match &mut *state {
            Some(queue) => queue.push_back(waiting()),
            None => *state = Some(VecDeque::new()),
        }
        is_open
    }

    fn pass_on(&self) {
        let mut state = self.0.locked();
        let Some(next) = state.as_mut().and_then(VecDeque::pop_front) else {
            *state = None;
            return;
        };
        drop(state);
        match next {
            Waiting::Request(volume, request, channel) => {
                // SAFETY: `resume` goes to the request's own thread.
                request.resume(move |io| unsafe { volume.go_on(channel, io) });
            }
            Waiting::Call(turn) => drop(turn.write(())),
        }
    }
}

/// Does what the lvol module would, whose callback could not tell us when the request is over.
///
/// # Safety
/// `io` is a write, zeroes or a discard, and has been submitted to us on this thread with `channel`.
unsafe fn carry_out(holder: Option<Arc<Volume>>, channel: *mut sys::spdk_io_channel, io: Io) {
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
        let change = Box::into_raw(Box::new(Change {
            holder,
            io,
            options,
        }));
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
    let Change { holder, io, .. } = *unsafe { Box::from_raw(change.cast::<Change>()) };
    if let Some(volume) = holder {
        // SAFETY: the request is still in flight.
        let (first, _, cluster) = unsafe { extent_of(io) };
        if volume.is_in_hole(first) {
            volume.hole[0].store(first - first % cluster + cluster, Relaxed);
        }
        volume.gate.pass_on();
    }
    let status = match -error {
        0 => sys::SPDK_BDEV_IO_STATUS_SUCCESS,
        libc::ENOMEM => sys::SPDK_BDEV_IO_STATUS_NOMEM,
        _ => sys::SPDK_BDEV_IO_STATUS_FAILED,
    };
    // SAFETY: the request is ours to complete, and this is its thread.
    unsafe { sys::spdk_bdev_io_complete(io, status) };
}
