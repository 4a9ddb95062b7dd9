//! A queue pair that only binds memory windows. It is connected to itself, and sends nothing.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::{Context, Registration};
use super::fabric::OpenPort;
use super::qp::QueuePair;
use super::sys::{self, Owned, failed, ibv_access_flags};
use crate::types::Result;
use crate::wire::Endpoint;

/// An adapter binds in a few microseconds. One that does it in software may need this CPU.
const SPINS: u32 = 256;
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// The fields are dropped in order, each before what it depends on.
pub(super) struct Binder {
    qp: QueuePair,
    cq: Owned<sys::ibv_cq>,
    _context: Arc<Context>,
}

impl Binder {
    pub(super) fn new(port: &OpenPort, located: Endpoint) -> Result<Self> {
        let context = port.adapter.device.context()?;
        // SAFETY: the binder holds the context, and drops the pair before the queue.
        let (cq, qp) = unsafe {
            let cq =
                sys::ibv_create_cq(context.raw.as_ptr(), 2, ptr::null_mut(), ptr::null_mut(), 0);
            let cq =
                Owned::new(cq, sys::ibv_destroy_cq).map_err(failed("make a completion queue"))?;
            let qp = QueuePair::new(
                port,
                (context.pd.as_ptr(), cq.as_ptr(), ptr::null_mut()),
                1,
                located,
            )?;
            (cq, qp)
        };
        let binder = Self {
            qp,
            cq,
            _context: context,
        };
        binder.qp.aim(&binder.qp.endpoint, Duration::from_secs(1))?;
        Ok(binder)
    }

    /// Gives the window of `region` its `len` bytes from `address`, or with a length of 0 none. Returns its new
    /// key. After a failure neither this nor the window may be used again.
    ///
    /// # Safety
    /// The region is of this binder's device, and has a window. Until that is bound again or destroyed, peers may use the bytes as `rights` allow.
    pub(super) unsafe fn bind(
        &mut self,
        region: &Registration,
        (address, len): (u64, usize),
        rights: ibv_access_flags,
    ) -> Option<u32> {
        let mut completion = sys::ibv_wc::default();
        // SAFETY: the objects are alive while the binder holds their context, and this is the only user of the pair, its queue and the window. One
        // request is posted at a time, and the poll has room for one completion.
        unsafe {
            let posted = sys::rmi_bind_mw(
                self.qp.as_ptr(),
                region.window,
                region.region,
                address,
                len as u64,
                rights.0,
            );
            let mut began = None;
            for spins in (0..).take_while(|_| posted == 0) {
                // The clock is read first, so that a thread that lost its CPU meanwhile does not give up.
                let is_late = spins >= SPINS
                    && began.get_or_insert_with(Instant::now).elapsed() > LONGEST_WAIT;
                match sys::rmi_poll_cq(self.cq.as_ptr(), 1, &mut completion) {
                    1 if completion.error().is_none() => return Some((*region.window).rkey),
                    0 if spins < SPINS => std::hint::spin_loop(),
                    0 if !is_late => std::thread::yield_now(),
                    _ => break,
                }
            }
        }
        None
    }
}
