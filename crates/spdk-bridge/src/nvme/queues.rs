//! A controller's queue pair for each reactor.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use rmi_block::block::Result;
use rmi_runtime::poller::{self, Activity, Poller, Rest};
use rmi_runtime::raw::{Wait, assert_may_park};

use crate::completion::{complete, submit};
use crate::host::here;
use crate::status::Status;
use crate::{Error, sys};

type Pair = *mut sys::spdk_nvme_qpair;

struct Queue {
    pair: Pair,
    /// The pair is touched only while this is above 0, and so a caller keeps it from being freed.
    in_flight: Cell<usize>,
    has_poller: Cell<bool>,
}

pub(super) struct Queues {
    by_reactor: Box<[CachePadded<Queue>]>,
    is_freed: AtomicBool,
}

// SAFETY: only its own reactor uses a queue, until `free`.
unsafe impl Send for Queues {}
// SAFETY: the same.
unsafe impl Sync for Queues {}

pub(super) const DONE: sys::spdk_nvme_cmd_cb = Some(on_done);

unsafe extern "C" fn on_done(argument: *mut c_void, completion: *const sys::spdk_nvme_cpl) {
    // SAFETY: the status is a completion's last 16 bits, and this is the reactor that submitted.
    unsafe {
        let status = completion.cast::<u16>().add(7).read_unaligned();
        complete(
            argument,
            Status::nvme((status >> 9) as u8 & 7, (status >> 1) as u8),
        );
    }
}

impl Queues {
    /// # Safety
    /// The controller is attached, and is not detached before `free`.
    pub(super) unsafe fn new(
        controller: *mut sys::spdk_nvme_ctrlr,
        reactors: usize,
    ) -> Option<Arc<Self>> {
        let queue = |_| {
            // SAFETY: passed on from the caller. Detaching frees what a failure leaves.
            let pair = unsafe { sys::spdk_nvme_ctrlr_alloc_io_qpair(controller, ptr::null(), 0) };
            (!pair.is_null()).then(|| {
                Queue {
                    pair,
                    in_flight: Cell::new(0),
                    has_poller: Cell::new(false),
                }
                .into()
            })
        };
        let by_reactor = (0..reactors).map(queue).collect::<Option<_>>()?;
        Some(Arc::new(Self {
            by_reactor,
            is_freed: AtomicBool::new(false),
        }))
    }

    /// # Safety
    /// No request is in flight, and none will be made.
    pub(super) unsafe fn free(&self) {
        self.is_freed.store(true, Relaxed);
        for queue in &self.by_reactor {
            // SAFETY: passed on from the caller.
            unsafe { sys::spdk_nvme_ctrlr_free_io_qpair(queue.pair) };
        }
    }

    /// `start` gets this reactor's pair and the callback's argument. Parks.
    #[inline]
    pub(super) fn request(
        self: &Arc<Self>,
        reason: &'static &'static str,
        mut start: impl FnMut(Pair, *mut c_void) -> c_int,
    ) -> Result<()> {
        let (reactor, wait) = (here().ok_or(Error::NotRunning)?, Wait::new(reason));
        assert_may_park(&wait);
        let queue = &self.by_reactor[reactor];
        if !queue.has_poller.replace(true) {
            poller::every_turn("nvme queue pair", Polled(Arc::clone(self), reactor)).detach();
        }
        queue.in_flight.update(|count| count + 1);
        let status = submit(&wait, |argument| start(queue.pair, argument));
        queue.in_flight.update(|count| count - 1);
        status.check()
    }
}

struct Polled(Arc<Queues>, usize);

impl Poller for Polled {
    #[inline]
    fn poll(&mut self) -> Activity {
        /// Invariant 8.
        const MOST_PER_TURN: u32 = 128;
        let queue = &self.0.by_reactor[self.1];
        if queue.in_flight.get() == 0 {
            return if self.0.is_freed.load(Relaxed) {
                Activity::Done
            } else {
                Activity::Idle
            };
        }
        // SAFETY: the pair is this reactor's, and has a caller.
        unsafe {
            match sys::spdk_nvme_qpair_process_completions(queue.pair, MOST_PER_TURN) {
                0 => return Activity::Idle,
                // That fails its requests, except those that a failed PCIe device has taken.
                ..0 => sys::spdk_nvme_ctrlr_disconnect_io_qpair(queue.pair),
                _ => {}
            }
        }
        Activity::Busy
    }

    fn rest(&mut self) -> Rest<'_> {
        match self.0.by_reactor[self.1].in_flight.get() {
            0 => Rest::UntilWoken,
            _ => Rest::Never,
        }
    }
}
