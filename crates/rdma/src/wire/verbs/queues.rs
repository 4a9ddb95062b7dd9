//! A pool of one reactor on one port: a completion queue, its channel, and a shared receive queue.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{ptr, slice};

use rmi_io::IoBuf;
use rmi_io::raw::origin;

use super::context::Context;
use super::device::Adapter;
use super::sys::{self, Owned, check, failed};
use crate::types::{Error, Result};
use crate::wire::{PACKET_BYTES, PACKET_DEPTH, TRANSFER_DEPTH};

/// Marks the request id of a receive, whose other bits are its slot.
pub(super) const RECEIVE: u64 = 1 << 63;
pub(super) const SEND_DEPTH: usize = PACKET_DEPTH + TRANSFER_DEPTH;

/// The fields are dropped in order, each before what it depends on.
pub(super) struct Queues {
    pub(super) srq: Owned<sys::ibv_srq>,
    pub(super) cq: Owned<sys::ibv_cq>,
    channel: Owned<sys::ibv_comp_channel>,
    /// The parent domain and its thread domain, in which the provider takes no locks.
    unlocked: Option<(Owned<sys::ibv_pd>, Owned<sys::ibv_td>)>,
    /// The adapter writes the slots, so they are reached only through `first_slot`.
    _slots: IoBuf,
    first_slot: *mut u8,
    slots_key: u32,
    /// Slots that have been emptied and are to be posted.
    receives: Vec<(sys::ibv_recv_wr, sys::ibv_sge)>,
    is_armed: bool,
    pub(super) port: usize,
    pub(super) links: usize,
    /// It then takes no link, and is dropped after its last.
    pub(super) has_failed: bool,
    context: Arc<Context>,
}

impl Queues {
    pub(super) fn new(adapter: &Adapter, port: usize, slots: usize) -> Result<Self> {
        let device = &adapter.device;
        // A completion queue that overflows is fatal, so it has room for everything at once.
        let entries = slots + slots / 4 * SEND_DEPTH;
        let sys::ibv_device_attr {
            max_srq,
            max_srq_wr,
            max_cqe,
            max_qp_wr,
            ..
        } = device.limits;
        if max_srq == 0 || (max_qp_wr as usize) < SEND_DEPTH {
            return Err(Error::unavailable(format!(
                "{} lacks shared receive queues, or send queues of {SEND_DEPTH}",
                device.name
            )));
        } else if slots > max_srq_wr as usize || entries > max_cqe as usize {
            let most = (max_srq_wr as usize).min(max_cqe as usize / (1 + SEND_DEPTH / 4));
            return Err(Error::unavailable(format!(
                "receive_slots is {slots}, and {} allows at most {most}",
                device.name
            )));
        }
        let mut memory = IoBuf::try_unzeroed(slots * PACKET_BYTES).map_err(Error::unavailable)?;
        let slots_key = origin(memory.bufs()).and_then(|region| region.key(&adapter.domain));
        let open = device.context()?;
        let (context, pd) = (open.raw.as_ptr(), open.pd.as_ptr());
        // SAFETY: each object is made from live ones, and is dropped before them: here in reverse
        // order, and later in the order of the fields.
        let mut queues = unsafe {
            let unlocked =
                Owned::new(sys::rmi_alloc_td(context), sys::rmi_dealloc_td).and_then(|td| {
                    Ok((
                        Owned::new(
                            sys::rmi_alloc_parent_domain(pd, td.as_ptr()),
                            sys::ibv_dealloc_pd,
                        )?,
                        td,
                    ))
                });
            let unlocked = unlocked.ok();
            let channel = Owned::new(
                sys::ibv_create_comp_channel(context),
                sys::ibv_destroy_comp_channel,
            );
            let channel = channel.map_err(failed("make a completion channel"))?;
            let vector = rmi_runtime::current_reactor().unwrap_or(0) as i32
                % (*context).num_comp_vectors.max(1);
            let cq = unlocked.as_ref().map(|(parent, _)| {
                sys::rmi_create_unlocked_cq(
                    parent.as_ptr(),
                    entries as i32,
                    channel.as_ptr(),
                    vector,
                )
            });
            let cq = cq.filter(|cq| !cq.is_null());
            let cq = cq.unwrap_or_else(|| {
                sys::ibv_create_cq(
                    context,
                    entries as i32,
                    ptr::null_mut(),
                    channel.as_ptr(),
                    vector,
                )
            });
            let cq =
                Owned::new(cq, sys::ibv_destroy_cq).map_err(failed("make a completion queue"))?;
            let attr = sys::ibv_srq_attr {
                max_wr: slots as u32,
                max_sge: 1,
                srq_limit: 0,
            };
            let mut attributes = sys::ibv_srq_init_attr {
                attr,
                ..Default::default()
            };
            let srq = sys::ibv_create_srq(
                unlocked.as_ref().map_or(pd, |(parent, _)| parent.as_ptr()),
                &mut attributes,
            );
            Self {
                srq: Owned::new(srq, sys::ibv_destroy_srq)
                    .map_err(failed("make a shared receive queue"))?,
                cq,
                channel,
                unlocked,
                first_slot: memory.as_mut_ptr(),
                _slots: memory,
                slots_key: slots_key.expect("every adapter knows an IoBuf") as u32,
                receives: Vec::new(),
                is_armed: false,
                port,
                links: 0,
                has_failed: false,
                context: open,
            }
        };
        rustix::io::ioctl_fionbio(queues.channel(), true).map_err(Error::unavailable)?;
        (0..slots).for_each(|slot| queues.free_slot(slot));
        queues.post_free_slots()?;
        tracing::debug!(
            thread_domain = queues.unlocked.is_some(),
            "posted {slots} receives on {}",
            device.name
        );
        Ok(queues)
    }

    pub(super) fn pd(&self) -> *mut sys::ibv_pd {
        self.unlocked
            .as_ref()
            .map_or(&self.context.pd, |(parent, _)| parent)
            .as_ptr()
    }

    pub(super) fn has_queue_at(&self, address: usize) -> bool {
        self.cq.as_ptr().addr() == address || self.srq.as_ptr().addr() == address
    }

    pub(super) fn channel(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }

    /// The completions that have come, in `room`.
    #[inline]
    pub(super) fn poll<'a>(&mut self, room: &'a mut [sys::ibv_wc]) -> Result<&'a [sys::ibv_wc]> {
        // SAFETY: the call writes at most this many.
        let count =
            unsafe { sys::rmi_poll_cq(self.cq.as_ptr(), room.len() as i32, room.as_mut_ptr()) };
        Ok(&room[..usize::try_from(count)
            .map_err(|_| Error::down("the completion queue has failed"))?])
    }

    /// # Safety
    /// The slot's receive has completed with this length, and the slot has not been posted since.
    pub(super) unsafe fn packet(&self, slot: usize, len: usize) -> &[u8] {
        // SAFETY: passed on from the caller.
        unsafe {
            slice::from_raw_parts(
                self.first_slot.add(slot * PACKET_BYTES),
                len.min(PACKET_BYTES),
            )
        }
    }

    pub(super) fn free_slot(&mut self, slot: usize) {
        let addr = (self.first_slot.expose_provenance() + slot * PACKET_BYTES) as u64;
        let request = sys::ibv_recv_wr {
            wr_id: RECEIVE | slot as u64,
            num_sge: 1,
            ..Default::default()
        };
        self.receives.push((
            request,
            sys::ibv_sge {
                addr,
                length: PACKET_BYTES as u32,
                lkey: self.slots_key,
            },
        ));
    }

    pub(super) fn post_free_slots(&mut self) -> Result<()> {
        let mut first = ptr::null_mut();
        for (request, element) in self.receives.iter_mut().rev() {
            (request.sg_list, request.next) = (element, first);
            first = request;
        }
        let status = if first.is_null() {
            0
        } else {
            // SAFETY: the chain is read during the call, and the slots outlive the queue.
            unsafe { sys::rmi_post_srq_recv(self.srq.as_ptr(), first) }
        };
        self.receives.clear();
        check(status, "post receives")
    }

    /// Says whether the queue was armed before the last poll, and no event has come since. If not,
    /// it is armed now, and must be polled once more, since arming ignores what is there already.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel does not block, and each event is acknowledged to its own queue.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.as_ptr(), &mut cq, &mut context) == 0 {
                sys::ibv_ack_cq_events(cq, 1);
                self.is_armed = false;
            }
            let was_armed = self.is_armed;
            self.is_armed = was_armed || sys::rmi_req_notify_cq(self.cq.as_ptr()) == 0;
            was_armed
        }
    }
}
