//! The requests that one SPDK thread has in flight on one of our bdevs. It is that thread's channel.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam_utils::CachePadded;
use rmi_runtime::{Builder, CancelToken};

use super::module::Export;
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
    places: RefCell<Places>,
    /// Only the channel's thread writes it.
    in_flight: Count,
}

#[derive(Default)]
struct Places {
    /// A request's address, or 0, and its own token. That is reused until it is cancelled.
    all: Vec<(usize, CancelToken)>,
    free: Vec<usize>,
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

    /// Returns the request's place, and gives `thread` its token.
    #[inline]
    pub(super) fn enter(
        &self,
        request: usize,
        queues: &Queues,
        thread: Builder,
    ) -> (usize, Builder) {
        self.in_flight
            .store(self.in_flight.load(Relaxed) + 1, Relaxed);
        let Places { all, free } = &mut *self.places.borrow_mut();
        let place = free.pop().unwrap_or_else(|| {
            all.push((0, queues.lock().0.child()));
            all.len() - 1
        });
        let (occupant, token) = &mut all[place];
        *occupant = request;
        if token.is_cancelled() {
            *token = queues.lock().0.child();
        }
        (place, thread.cancel_token(token))
    }

    #[inline]
    pub(super) fn leave(&self, place: usize) {
        let Places { all, free } = &mut *self.places.borrow_mut();
        all[place].0 = 0;
        free.push(place);
        self.in_flight
            .store(self.in_flight.load(Relaxed) - 1, Release);
    }

    pub(super) fn cancel(&self, request: usize) {
        let places = self.places.borrow();
        let found = places
            .all
            .iter()
            .filter(|(occupant, _)| *occupant == request);
        found.for_each(|(_, token)| token.cancel());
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
            places: RefCell::default(),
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
