//! A link's queue pair, with what it has posted, from its making until it has been destroyed.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi_io::IoBuf;

use super::fabric::OpenPort;
use super::qp::QueuePair;
use super::queues::{Queues, SEND_DEPTH};
use super::sys;
use crate::types::{Error, Result, lock};
use crate::wire::{Aiming, Endpoint, Socket};

pub(super) enum Posted {
    /// With the copy that the adapter reads, unless it went inline.
    Packet(#[expect(dead_code, reason = "it is held until the completion")] Option<IoBuf>),
    Transfer,
}

pub(super) struct Pair {
    /// A helper thread holds the lock while it aims the pair. `None` once it has been destroyed.
    qp: Arc<Mutex<Option<QueuePair>>>,
    /// The same, for posting.
    pub(super) raw: *mut sys::ibv_qp,
    pub(super) endpoint: Endpoint,
    pub(super) partition: (u16, u16),
    /// Which of the wire's queues it uses.
    pub(super) pool: usize,
    pub(super) most_inline: usize,
    pub(super) posted: VecDeque<Posted>,
    /// The sequence number of the oldest of those.
    pub(super) oldest: u32,
    /// The first of this turn's requests, while they are being chained.
    pub(super) chain: *mut sys::ibv_send_wr,
    /// The handshake's. It carries nothing, but its end tells the other side at once that this pair
    /// has been closed, or its process has died.
    pub(super) socket: Option<Socket>,
    is_closed: bool,
    ticks_since_stop: Option<u32>,
}

impl Pair {
    /// # Safety
    /// The pair is dropped before `queues`.
    pub(super) unsafe fn new(
        queues: &Queues,
        pool: usize,
        port: &OpenPort,
        located: Endpoint,
    ) -> Result<Self> {
        let parents = (queues.pd(), queues.cq.as_ptr(), queues.srq.as_ptr());
        // SAFETY: passed on from the caller. This pair's drop destroys it, whoever else has the `Arc`.
        let qp = unsafe { QueuePair::new(port, parents, SEND_DEPTH, located) }?;
        Ok(Self {
            raw: qp.as_ptr(),
            endpoint: qp.endpoint,
            partition: qp.partition,
            pool,
            most_inline: qp.most_inline,
            qp: Arc::new(Mutex::new(Some(qp))),
            posted: VecDeque::with_capacity(SEND_DEPTH),
            oldest: 0,
            chain: std::ptr::null_mut(),
            socket: None,
            is_closed: false,
            ticks_since_stop: None,
        })
    }

    pub(super) fn aim(&self, theirs: Endpoint, timeout: Duration) -> Aiming {
        let qp = Arc::clone(&self.qp);
        Aiming(Some(Box::new(move || {
            lock(&qp)
                .as_ref()
                .ok_or_else(Error::closed)?
                .aim(&theirs, timeout)
        })))
    }

    pub(super) fn is_aiming(&self) -> bool {
        Arc::strong_count(&self.qp) > 1
    }

    /// Has whatever is posted complete with an error. One that is being aimed is stopped on a later tick.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        if let Ok(qp) = self.qp.try_lock() {
            // If this fails, destroying the pair stops it a little later.
            drop(qp.as_ref().map(QueuePair::stop));
            self.ticks_since_stop = Some(0);
        }
    }

    /// Destroys a closed pair, and says whether it has. That would lose the completion of a receive that
    /// it had begun, and so a slot. The event that says when none is left is missing from Soft-RoCE,
    /// so it waits a whole tick. A destroy that fails is tried again, and its transfers wait.
    pub(super) fn tick(&mut self) -> bool {
        let Some(ticks) = &mut self.ticks_since_stop else {
            self.is_closed.then(|| self.close());
            return false;
        };
        *ticks = ticks.saturating_add(1);
        let is_due = *ticks >= if self.posted.is_empty() { 2 } else { 10 };
        let Some(mut qp) = is_due.then(|| self.qp.try_lock().ok()).flatten() else {
            return false;
        };
        match qp.as_mut().map(|it| it.qp.destroy()) {
            Some(Err(error)) if ticks.is_power_of_two() => {
                tracing::warn!("could not destroy a queue pair yet: {error}")
            }
            Some(Err(_)) => {}
            _ => *qp = None,
        }
        qp.is_none()
    }
}

/// Before the copies in `posted` are reused, and lent memory is handed back.
impl Drop for Pair {
    fn drop(&mut self) {
        if let Some(mut pair) = lock(&self.qp).take() {
            pair.qp.destroy_surely();
        }
    }
}
