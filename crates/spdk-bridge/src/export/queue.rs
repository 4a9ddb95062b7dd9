//! The requests that one SPDK thread has in flight on one of our bdevs. It is that thread's channel.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam_utils::CachePadded;
use rmi_runtime::CancelToken;

use super::module::Export;
use super::warm::WarmId;
use crate::lock::Locked;
use crate::sys;

type Count = Arc<CachePadded<AtomicUsize>>;

/// What a reset needs of all of a bdev's queues.
#[derive(Default)]
pub(super) struct Queues(Mutex<(CancelToken, Vec<Count>)>);

impl Queues {
    fn lock(&self) -> MutexGuard<'_, (CancelToken, Vec<Count>)> {
        self.0.locked()
    }

    /// Cancels every request that is in flight, and none that comes later.
    pub(super) fn cancel_all(&self) {
        let parent = std::mem::take(&mut self.lock().0);
        parent.cancel();
    }

    pub(super) fn are_empty(&self) -> bool {
        self.lock().1.iter().all(|count| count.load(Acquire) == 0)
    }
}

pub(super) struct Queue {
    slots: RefCell<Slots>,
    /// Only the channel's thread writes it.
    in_flight: Count,
}

#[derive(Default)]
struct Slots {
    all: Vec<Slot>,
    free: Vec<usize>,
}

/// For one request at a time.
pub(super) struct Slot {
    /// Its address, or 0.
    request: usize,
    /// It is reused until it is cancelled.
    pub(super) token: CancelToken,
    /// The thread that last had this token.
    pub(super) thread: Option<WarmId>,
}

impl Queue {
    /// # Safety
    /// The channel is one of our bdevs', and the caller is its thread.
    #[inline]
    pub(super) unsafe fn of<'a>(channel: *mut sys::spdk_io_channel) -> &'a Self {
        // SAFETY: a channel's context follows it, and `create` has filled that in.
        unsafe {
            &*channel
                .byte_add(sys::SPDK_IO_CHANNEL_STRUCT_SIZE as usize)
                .cast()
        }
    }

    #[inline]
    pub(super) fn in_flight(&self) -> usize {
        self.in_flight.load(Relaxed)
    }

    /// Gives `start` a free slot for a request, and that slot's index. It is kept if `start` succeeds.
    #[inline]
    pub(super) fn enter<E>(
        &self,
        request: usize,
        queues: &Queues,
        start: impl FnOnce(usize, &mut Slot) -> Result<(), E>,
    ) -> Result<(), E> {
        let fresh = || Slot {
            request: 0,
            token: queues.lock().0.child(),
            thread: None,
        };
        self.in_flight.store(self.in_flight() + 1, Relaxed);
        let mut slots = self.slots.borrow_mut();
        let index = slots.free.pop().unwrap_or_else(|| {
            slots.all.push(fresh());
            slots.all.len() - 1
        });
        let slot = &mut slots.all[index];
        if slot.token.is_cancelled() {
            *slot = fresh();
        }
        slot.request = request;
        let outcome = start(index, slot);
        drop(slots);
        outcome.inspect_err(|_| self.leave(index))
    }

    #[inline]
    pub(super) fn leave(&self, index: usize) {
        let Slots { all, free } = &mut *self.slots.borrow_mut();
        all[index].request = 0;
        free.push(index);
        self.in_flight.store(self.in_flight() - 1, Release);
    }

    pub(super) fn cancel(&self, request: usize) {
        let slots = self.slots.borrow();
        let found = slots.all.iter().filter(|slot| slot.request == request);
        found.for_each(|slot| slot.token.cancel());
    }
}

unsafe extern "C" fn create(export: *mut c_void, queue: *mut c_void) -> c_int {
    let in_flight = Count::default();
    // SAFETY: SPDK passes the device, and room for a queue that is aligned for words.
    unsafe {
        (*export.cast::<Export>())
            .queues
            .lock()
            .1
            .push(Arc::clone(&in_flight));
        queue.cast::<Queue>().write(Queue {
            slots: RefCell::default(),
            in_flight,
        });
    }
    0
}

unsafe extern "C" fn destroy(export: *mut c_void, queue: *mut c_void) {
    // SAFETY: SPDK passes the device, and the queue that `create` made, once.
    let (export, queue) = unsafe { (&*export.cast::<Export>(), queue.cast::<Queue>().read()) };
    export
        .queues
        .lock()
        .1
        .retain(|count| !Arc::ptr_eq(count, &queue.in_flight));
}

/// # Safety
/// `export` is an `Export` that lives until SPDK reports the device unregistered.
pub(super) unsafe fn register_device(export: *mut c_void, name: &CStr) {
    let size = size_of::<Queue>() as u32;
    // SAFETY: passed on from the caller. SPDK copies the name.
    unsafe {
        sys::spdk_io_device_register(export, Some(create), Some(destroy), size, name.as_ptr())
    };
}
