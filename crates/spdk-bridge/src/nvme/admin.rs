//! A controller from its attachment to its detachment.
//!
//! SPDK's calls for those block, and the target may be on our own reactors. So each controller has
//! an OS thread, the admin thread, that makes them. In between it polls the admin queue, follows the
//! namespaces, and stops the controller if that fails.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use rmi_block::block::DeviceId;

use super::claim::Claim;
use super::health::{Failure, Health};
use super::identity::{Identity, identify};
use super::limits::longest_deallocation;
use super::pcie::{Pcie, Stopped};
use super::queues::Queues;
use super::tracked::Tracked;
use crate::log::muted;
use crate::sys;

/// As an NVMe bdev's. It bounds how late the news of a namespace's replacement is read.
const PERIOD: Duration = Duration::from_millis(10);

/// A short timeout for commands does not shorten the attachment's steps or the keep-alive below this.
const LEAST_CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The host that every `Controller` of this process is. SPDK hands out one controller for each
/// address and host, so under its default host we would share one with an NVMe bdev.
static HOST_ID: LazyLock<[u8; 16]> = LazyLock::new(|| {
    let mut id = sys::spdk_uuid::default();
    // SAFETY: SPDK fills the id, and any bytes are valid for `raw`.
    unsafe {
        sys::spdk_uuid_generate(&mut id);
        id.u.raw
    }
});

/// What the handles of an attached controller share with its admin thread.
#[derive(Clone)]
pub(super) struct Attached {
    pub(super) identity: Identity,
    /// In the order of the identity's.
    pub(super) namespaces: Arc<[Tracked]>,
    pub(super) queues: Arc<Queues>,
    /// In blocks.
    pub(super) longest_deallocation: Option<u64>,
}

struct Watch {
    health: Arc<Health>,
    timeout: Duration,
}

/// The driver calls this on whichever thread polls the queue. `pair` is null for the admin queue.
unsafe extern "C" fn on_timeout(
    watch: *mut c_void,
    controller: *mut sys::spdk_nvme_ctrlr,
    pair: *mut sys::spdk_nvme_qpair,
    _command: u16,
) {
    // SAFETY: the argument is the `Admin`'s, which outlives every poll of its controller.
    let watch = unsafe { &*watch.cast::<Watch>() };
    watch.health.fail(Failure::TimedOut(watch.timeout));
    // SAFETY: the driver passes its controller, and allows these calls from this callback.
    unsafe {
        if pair.is_null() && sys::spdk_nvme_ctrlr_is_fabrics(controller) {
            // The admin thread may be inside a detachment, which would wait for ever.
            sys::spdk_nvme_ctrlr_fail(controller);
        }
    }
}

std::thread_local! {
    /// Whether this admin thread's controller has sent an event.
    static HAS_NEWS: Cell<bool> = const { Cell::new(false) };
}

extern "C" fn on_event(_: *mut c_void, _: *const sys::spdk_nvme_cpl) {
    HAS_NEWS.set(true);
}

fn options(connection_timeout: Duration) -> sys::spdk_nvme_ctrlr_opts {
    let mut options = sys::spdk_nvme_ctrlr_opts::default();
    // SAFETY: SPDK writes within the size.
    unsafe { sys::spdk_nvme_ctrlr_get_default_ctrlr_opts(&mut options, size_of_val(&options)) };
    options.keep_alive_timeout_ms = connection_timeout.as_millis() as u32;
    options.admin_timeout_ms = connection_timeout.as_millis() as u32;
    options.fabrics_connect_timeout_us = connection_timeout.as_micros() as u64;
    options.extended_host_id = *HOST_ID;
    let name = format!(
        "nqn.2014-08.org.nvmexpress:uuid:{}",
        DeviceId::from_bytes(*HOST_ID)
    );
    options.hostnqn.fill(0);
    for (to, from) in options.hostnqn.iter_mut().zip(name.bytes()) {
        *to = from as _;
    }
    options
}

/// Makes up to `wanted` queue pairs, and fewer if the controller or the memory allows no more.
///
/// # Safety
/// The controller is attached, and this is its admin thread.
unsafe fn open_pairs(
    controller: *mut sys::spdk_nvme_ctrlr,
    wanted: usize,
    (health, timeout): (&Health, Duration),
) -> Vec<*mut sys::spdk_nvme_qpair> {
    let (mut options, mut pairs) = (sys::spdk_nvme_io_qpair_opts::default(), Vec::new());
    let size = size_of_val(&options);
    // SAFETY: passed on from the caller. SPDK writes within the size.
    let granted = unsafe {
        sys::spdk_nvme_ctrlr_get_default_io_qpair_opts(controller, &mut options, size);
        (*sys::spdk_nvme_ctrlr_get_opts(controller)).num_io_queues
    };
    // Otherwise a reactor that finds its connection broken would wait for the disconnection.
    options.async_mode = true;
    while pairs.len() < wanted.min(granted as usize) && !health.has_failed() {
        let deadline = Instant::now() + timeout;
        // SAFETY: passed on from the caller. The pair is new, so no other thread has it.
        unsafe {
            let pair = sys::spdk_nvme_ctrlr_alloc_io_qpair(controller, &options, size);
            if pair.is_null() {
                return pairs;
            }
            while !sys::spdk_nvme_qpair_is_connected(pair) && !health.has_failed() {
                if sys::spdk_nvme_qpair_process_completions(pair, 0) < 0 {
                    sys::spdk_nvme_ctrlr_free_io_qpair(pair);
                    return pairs;
                }
                if Instant::now() > deadline {
                    health.fail(Failure::TimedOut(timeout));
                }
                thread::sleep(Duration::from_micros(100));
            }
            pairs.push(pair);
        }
    }
    pairs
}

/// An attached controller. It is not `Send`, so it stays on its admin thread.
pub(super) struct Admin {
    controller: *mut sys::spdk_nvme_ctrlr,
    pcie: Option<Pcie>,
    attached: Attached,
    /// The driver has a pointer to it.
    watch: Arc<Watch>,
}

impl Admin {
    /// `None` if nothing could be attached. Blocks.
    pub(super) fn attach(
        claim: &Claim,
        health: Health,
        reactors: usize,
        timeout: Duration,
    ) -> Option<Self> {
        let (health, connection_timeout) =
            (Arc::new(health), timeout.max(LEAST_CONNECTION_TIMEOUT));
        let options = options(connection_timeout);
        // SAFETY: SPDK copies the id and the options.
        let controller =
            unsafe { sys::spdk_nvme_connect(claim.id(), &options, size_of_val(&options)) };
        if controller.is_null() {
            return None;
        }
        let watch = Arc::new(Watch {
            health: Arc::clone(&health),
            timeout,
        });
        // SAFETY: the controller is attached, and the claim and the host's name make it ours alone.
        // `Admin::run` closes the queues first, and drops the watch last. `attached` gives out
        // no queues without a pair.
        unsafe {
            let pairs = open_pairs(controller, reactors, (&health, connection_timeout));
            let (micros, argument) = (timeout.as_micros() as u64, Arc::as_ptr(&watch));
            // It warns of a timeout that is shorter than the keep-alive's.
            muted(|| {
                sys::spdk_nvme_ctrlr_register_timeout_callback(
                    controller,
                    micros,
                    micros,
                    Some(on_timeout),
                    argument.cast_mut().cast(),
                );
            });
            sys::spdk_nvme_ctrlr_register_aer_callback(
                controller,
                Some(on_event),
                std::ptr::null_mut(),
            );
            let longest_deallocation = longest_deallocation(controller, &health);
            let identity = identify(controller);
            let track = |it| Tracked::new(controller, it);
            let attached = Attached {
                namespaces: identity.namespaces.iter().map(track).collect(),
                queues: Queues::new(controller, pairs, reactors, health),
                identity,
                longest_deallocation,
            };
            Some(Self {
                controller,
                pcie: Pcie::of(controller),
                attached,
                watch,
            })
        }
    }

    /// Fails with the reason if the controller cannot take requests.
    pub(super) fn attached(&self) -> Result<Attached, &'static str> {
        match self.attached.queues.count() {
            _ if self.watch.health.has_failed() => Err("it stopped answering"),
            0 => Err("it gave no I/O queue"),
            _ => Ok(self.attached.clone()),
        }
    }

    fn poll(&self) {
        let health = &self.watch.health;
        if let Some(failure) = self.pcie.as_ref().and_then(Pcie::failure) {
            return health.fail(failure);
        }
        // SAFETY: the controller is attached, and this is its admin thread.
        if unsafe { sys::spdk_nvme_ctrlr_process_admin_completions(self.controller) } < 0 {
            return health.fail(Failure::Disconnected);
        }
        if HAS_NEWS.take() && !health.has_failed() {
            for namespace in &*self.attached.namespaces {
                // SAFETY: the driver rebuilds namespaces only on this thread, in the call above.
                unsafe { namespace.update(self.controller) };
            }
        }
        self.attached.queues.serve_neglected();
    }

    /// Looks after the controller until it fails, or `handles` has no sender, and then detaches it.
    ///
    /// # Safety
    /// Whatever can make a request keeps a sender of `handles` until the request has ended.
    pub(super) unsafe fn run(self, handles: &Receiver<()>, claim: &Claim) {
        let health = &self.watch.health;
        while !health.has_failed() && handles.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout)
        {
            self.poll();
        }
        let stop = || match &self.pcie {
            // SAFETY: `close` holds every queue's lock while it calls this, and then frees the pairs.
            Some(pcie) => unsafe { pcie.stop() },
            // A fabrics controller reaches memory only through its connections.
            None => Stopped::ForGood,
        };
        // SAFETY: the controller has failed, or else no handle is left to make a request.
        let stopped = unsafe { self.attached.queues.close(stop) };
        if stopped == Some(Stopped::CutOff) {
            claim.keep_for_ever();
        } else {
            // SAFETY: its queue pairs have been freed, and nothing else will use a pointer to it.
            unsafe {
                if stopped.is_some() && self.pcie.is_none() {
                    // So that the detachment does not wait for an answer.
                    sys::spdk_nvme_ctrlr_fail(self.controller);
                }
                sys::spdk_nvme_detach(self.controller);
            }
        }
        // Last, since a subscriber may block or panic.
        if let Err(error) = health.check() {
            tracing::error!("{error}");
        }
    }
}
