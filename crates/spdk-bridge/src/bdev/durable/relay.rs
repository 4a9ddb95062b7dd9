//! Flushing one bdev on behalf of a request to another, or to the same.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::Io;
use super::stack::Node;
use crate::dispatch::send;
use crate::spdk_thread::Thread;
use crate::sys;

type Descriptor = *mut sys::spdk_bdev_desc;
type IoStatus = sys::spdk_bdev_io_status;

const SUCCESS: IoStatus = sys::SPDK_BDEV_IO_STATUS_SUCCESS;
const FAILED: IoStatus = sys::SPDK_BDEV_IO_STATUS_FAILED;

/// A request that we have to complete, on its way through other threads.
pub(super) struct Pending(Io);

// SAFETY: SPDK leaves a request alone until it is completed, which `resume` does on its own thread.
unsafe impl Send for Pending {}

type Message = Box<dyn FnOnce()>;

unsafe extern "C" fn deliver(message: *mut c_void) {
    // SAFETY: `resume` passes a box, once.
    let message = unsafe { Box::from_raw(message.cast::<Message>()) };
    message();
}

impl Pending {
    /// # Safety
    /// The request has been submitted to us, and nothing else completes it.
    pub(super) unsafe fn new(io: Io) -> Self {
        Self(io)
    }

    /// Runs `f` on the request's own thread. Never parks.
    pub(super) fn resume(self, f: impl FnOnce(Io) + Send + 'static) {
        let io = self.0;
        let message: Box<Message> = Box::new(Box::new(move || f(io)));
        // SAFETY: a thread does not exit while it has a channel, which the request keeps.
        unsafe {
            let thread = Thread(NonNull::new_unchecked(sys::spdk_bdev_io_get_thread(io)));
            let note = thread.to_wake();
            let message = Box::into_raw(message).cast();
            sys::spdk_thread_send_msg(thread.as_ptr(), Some(deliver), message);
            note.iter().for_each(|note| note.wake());
        }
    }
}

struct Flush {
    request: Io,
    descriptor: Descriptor,
    channel: *mut sys::spdk_io_channel,
    then: Box<dyn FnOnce(IoStatus)>,
    /// Null but between two tries.
    timer: *mut sys::spdk_poller,
    tries: u32,
}

/// While SPDK has run out of requests, a flush is tried this often. SPDK's own queue would not do, as
/// only a completion on the same thread serves that.
const RETRY_MICROSECONDS: u64 = 1000;

/// Then it fails. Every request may be waiting for a second one, and this frees its own.
const MOST_TRIES: u32 = 10_000;

/// Flushes a whole bdev, and calls `then`, perhaps at once. The details of a failure are left in
/// `request`.
///
/// # Safety
/// The channel is the descriptor's on this thread, and all three last until `then` is called.
pub(super) unsafe fn flush_for(
    request: Io,
    descriptor: Descriptor,
    channel: *mut sys::spdk_io_channel,
    then: impl FnOnce(IoStatus) + 'static,
) {
    let flush = Box::new(Flush {
        request,
        descriptor,
        channel,
        then: Box::new(then),
        timer: ptr::null_mut(),
        tries: 0,
    });
    // SAFETY: it takes the box.
    unsafe { submit(Box::into_raw(flush).cast()) };
}

unsafe extern "C" fn on_timer(flush: *mut c_void) -> c_int {
    // SAFETY: the timer has the box, and fires no more once it is unregistered.
    unsafe {
        sys::spdk_poller_unregister(&raw mut (*flush.cast::<Flush>()).timer);
        submit(flush);
    }
    sys::SPDK_POLLER_BUSY as c_int
}

/// # Safety
/// The argument is a boxed flush, and this is its thread.
unsafe fn submit(argument: *mut c_void) {
    let flush = argument.cast::<Flush>();
    // SAFETY: the argument is a boxed flush, which goes to exactly one of a callback, a timer and
    // the last line.
    unsafe {
        let (descriptor, channel) = ((*flush).descriptor, (*flush).channel);
        let bdev = sys::spdk_bdev_desc_get_bdev(descriptor);
        let blocks = sys::spdk_bdev_get_num_blocks(bdev);
        let refusal =
            sys::spdk_bdev_flush_blocks(descriptor, channel, 0, blocks, Some(on_flushed), argument);
        if refusal == 0 {
            return;
        }
        (*flush).tries += 1;
        if refusal == -libc::ENOMEM && (*flush).tries < MOST_TRIES {
            (*flush).timer =
                sys::spdk_poller_register(Some(on_timer), argument, RETRY_MICROSECONDS);
        }
        if (*flush).timer.is_null() {
            (Box::from_raw(flush).then)(FAILED);
        }
    }
}

unsafe extern "C" fn on_flushed(io: Io, has_succeeded: bool, flush: *mut c_void) {
    // SAFETY: `submit` passes a boxed flush, whose request still waits. `io` is ours to free.
    unsafe {
        let flush = Box::from_raw(flush.cast::<Flush>());
        let status = match has_succeeded {
            true => SUCCESS,
            false => sys::spdk_bdev_io_set_base_io_status(flush.request, io),
        };
        sys::spdk_bdev_free_io(io);
        (flush.then)(status);
    }
}

/// Like [`flush_for`], on a channel that the module above holds on this thread already.
///
/// # Safety
/// The request and the descriptor last until `then` is called.
unsafe fn flush_below(request: Io, base: Descriptor, then: impl FnOnce(IoStatus) + 'static) {
    // SAFETY: the channel is taken and put back on this thread, around its only use.
    unsafe {
        let channel = sys::spdk_bdev_get_io_channel(base);
        if channel.is_null() {
            return then(FAILED);
        }
        flush_for(request, base, channel, move |status| {
            sys::spdk_put_io_channel(channel);
            then(status);
        });
    }
}

/// # Safety
/// `io` has been submitted to us on this thread, and `base` is open for writing until it completes.
pub(super) unsafe fn flush_base(io: Io, base: Descriptor) {
    // SAFETY: the request is completed once, on its own thread.
    unsafe { flush_below(io, base, move |it| sys::spdk_bdev_io_complete(io, it)) };
}

/// Descriptors for writing, which the app thread has opened and must close.
struct Members(Vec<Descriptor>);

// SAFETY: any of SPDK's threads may use a descriptor, and `close` goes back to the app thread.
unsafe impl Send for Members {}

impl Members {
    /// `None` if more than `spare` of them are missing.
    fn open(node: Node, spare: usize) -> Option<Self> {
        let places = node.members();
        let present = places.iter().flatten();
        let members = Self(present.filter_map(|&it| open_claimed(it, node)).collect());
        if members.0.is_empty() || members.0.len() + spare < places.len() {
            members.close();
            return None;
        }
        Some(members)
    }

    fn close(self) {
        // The bdev layer waits for its descriptors, so it is still running.
        drop(send(0, move || {
            let this = self;
            for descriptor in this.0 {
                // SAFETY: this thread opened it, and its flush is over.
                unsafe { sys::spdk_bdev_close(descriptor) };
            }
        }));
    }

    /// # Safety
    /// `io` has been submitted to us on this thread.
    unsafe fn flush(self, io: Io) {
        let descriptors = self.0.clone();
        let shared = Rc::new((self, Cell::new(SUCCESS)));
        for (descriptor, shared) in descriptors.iter().zip(vec![shared; descriptors.len()]) {
            let then = move |status| {
                if status != SUCCESS {
                    shared.1.set(status);
                }
                if let Some((members, status)) = Rc::into_inner(shared) {
                    members.close();
                    // SAFETY: this was the last flush, on the request's own thread.
                    unsafe { sys::spdk_bdev_io_complete(io, status.get()) };
                }
            };
            // SAFETY: only the last `then` closes the descriptors and completes the request.
            unsafe { flush_below(io, *descriptor, then) };
        }
    }
}

/// Opens for writing a bdev that `owner`'s module has claimed, as a flush needs. SPDK refuses that,
/// but makes a descriptor writable if a claim is made with it. So the claim is made anew.
fn open_claimed(member: Node, owner: Node) -> Option<Descriptor> {
    /// The descriptor is closed after one flush, whatever happens.
    extern "C" fn ignore(_: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, _: *mut c_void) {}
    let (bdev, mut descriptor) = (member.raw(), ptr::null_mut());
    // SAFETY: both bdevs are registered. Modules claim on this thread, so none gets in between.
    unsafe {
        let module = (*owner.raw()).module;
        let is_claimed = (*bdev).internal.claim_type == sys::SPDK_BDEV_CLAIM_EXCL_WRITE
            && (*bdev).internal.claim.v1.module == module;
        let (name, none) = ((*bdev).name, ptr::null_mut());
        if !is_claimed
            || sys::spdk_bdev_open_ext(name, false, Some(ignore), none, &mut descriptor) != 0
        {
            return None;
        }
        sys::spdk_bdev_module_release_bdev(bdev);
        sys::spdk_bdev_module_claim_bdev(bdev, descriptor, module);
    }
    Some(descriptor)
}

/// Flushes the bdevs below that of `io`. They are looked up each time, on the app thread, since a
/// raid's members change and a descriptor that was kept would hold on to one that has left.
///
/// # Safety
/// `io` has been submitted to us on this thread.
pub(super) unsafe fn flush_members(io: Io, spare: usize) {
    let pending = Pending(io);
    let look_up = move || {
        // SAFETY: this is the app thread, and a bdev with a request in flight is open.
        let members = Members::open(unsafe { Node::new((*pending.0).bdev) }, spare);
        // SAFETY: this runs on the request's own thread, and completes it once.
        pending.resume(move |io| unsafe {
            match members {
                Some(members) => members.flush(io),
                None => sys::spdk_bdev_io_complete(io, FAILED),
            }
        });
    };
    if send(0, look_up).is_err() {
        // SAFETY: the message was dropped, so the request is still ours.
        unsafe { sys::spdk_bdev_io_complete(io, FAILED) };
    }
}
