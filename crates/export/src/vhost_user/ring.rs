//! Taking requests from a virtqueue, and giving them back, in step with the record of them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::chain::{Chain, DESCRIPTOR_BYTES, Fault};
use super::inflight::QueueRecord;
use super::lending::prefetch;

/// The rings have been checked to lie in the guest's memory, so the guest cannot cause this.
const UNREACHABLE: Fault = "a ring is outside the guest's memory";

/// Answers go to the guest in batches of up to this many, since each visit to the used ring takes its cache line
/// from the guest.
const MOST_HELD: usize = 8;

struct Answer {
    head: u16,
    status: (GuestAddress, u8),
    written: u32,
}

pub(super) struct Ring {
    queue: Queue,
    record: Option<QueueRecord>,
    /// Requests that an earlier server had taken.
    left: VecDeque<u16>,
    /// Requests that are known to wait in the ring. The guest's index is read only when this is 0, since
    /// each read takes its cache line from the guest.
    waiting: u16,
    held: Vec<Answer>,
}

impl Ring {
    /// `queue` is valid in `memory`.
    pub(super) fn new(
        mut queue: Queue,
        mut record: Option<QueueRecord>,
        memory: &GuestMemoryMmap,
    ) -> Self {
        let used = queue.used_idx(memory, Acquire).map_or(0, |index| index.0);
        queue.set_next_used(used);
        let left = record.as_mut().and_then(|record| record.recover(used));
        if let Some(left) = &left {
            queue.set_next_avail(used.wrapping_add(left.len() as u16));
        }
        Self {
            queue,
            record,
            left: left.unwrap_or_default().into(),
            waiting: 0,
            held: Vec::with_capacity(MOST_HELD),
        }
    }

    /// Where the next server of this queue begins.
    pub(super) fn position(&self) -> u16 {
        self.queue.next_avail()
    }

    /// Of the request that waits behind `ahead` others.
    #[inline]
    fn head(&self, memory: &GuestMemoryMmap, ahead: u16) -> Option<u16> {
        let place = self.position().wrapping_add(ahead) & (self.queue.size() - 1);
        // The ring's flags and index come before its heads.
        let entry = GuestAddress(self.queue.avail_ring() + 2 * (2 + u64::from(place)));
        memory.load(entry, Relaxed).map(u16::from_le).ok()
    }

    /// Only for a prefetch, since nothing is checked.
    #[inline]
    fn first_descriptor(&self, memory: &GuestMemoryMmap, ahead: u16) -> u64 {
        let head = self.head(memory, ahead).unwrap_or(0) & (self.queue.size() - 1);
        self.queue.desc_table() + DESCRIPTOR_BYTES * u64::from(head)
    }

    #[inline]
    pub(super) fn has_requests(&mut self, memory: &GuestMemoryMmap) -> bool {
        if self.waiting == 0 {
            let (index, next) = (self.queue.avail_idx(memory, Acquire), self.position());
            self.waiting = index.map_or(0, |index| index.0.wrapping_sub(next));
            for ahead in 0..self.waiting.min(self.queue.size()) {
                let descriptor = self.first_descriptor(memory, ahead);
                // A request usually has three.
                prefetch(memory, descriptor);
                prefetch(memory, descriptor.wrapping_add(2 * DESCRIPTOR_BYTES));
            }
        }
        self.waiting > 0 || !self.left.is_empty()
    }

    #[inline]
    pub(super) fn take(&mut self, memory: &GuestMemoryMmap) -> Result<Option<Chain>, Fault> {
        let (table, size) = (self.queue.desc_table(), self.queue.size());
        if let Some(head) = self.left.pop_front() {
            return Chain::read(memory, table, size, head).map(Some);
        }
        if !self.has_requests(memory) {
            return Ok(None);
        }
        if self.waiting > size {
            return Err("it has more requests than fit");
        }
        let head = self.head(memory, 0).ok_or(UNREACHABLE)?;
        let chain = Chain::read(memory, table, size, head)?;
        self.queue.set_next_avail(self.position().wrapping_add(1));
        self.waiting -= 1;
        if self.waiting > 0 {
            let next_header = memory.load(GuestAddress(self.first_descriptor(memory, 0)), Relaxed);
            prefetch(memory, next_header.map_or(0, u64::from_le));
        }
        if let Some(record) = &mut self.record {
            record.note_taken(head);
        }
        Ok(Some(chain))
    }

    /// `written` does not count the status. The answer may be held until [`publish`](Self::publish), but only
    /// while more requests wait than are held, so that the guest can keep the ring filled.
    #[inline]
    pub(super) fn answer(
        &mut self,
        memory: &GuestMemoryMmap,
        chain: &Chain,
        status: u8,
        written: u32,
    ) -> Result<(), Fault> {
        self.held.push(Answer {
            head: chain.head,
            status: (chain.status, status),
            written,
        });
        match self.held.len() < MOST_HELD.min(self.waiting.into()) {
            true => Ok(()),
            false => self.publish(memory),
        }
    }

    /// Gives the guest every answer that can be given, and returns the fault of any other.
    #[inline]
    pub(super) fn publish(&mut self, memory: &GuestMemoryMmap) -> Result<(), Fault> {
        let (queue, record) = (&mut self.queue, self.record.as_ref());
        let give = |Answer {
                        head,
                        status,
                        written,
                    }| {
            let stored = memory.store(status.1, status.0, Relaxed);
            stored.map_err(|_| "a request's status is outside the guest's memory")?;
            record.inspect(|record| record.before_answer(head));
            queue
                .add_used(memory, head, written + 1)
                .map_err(|_| UNREACHABLE)?;
            record.inspect(|record| record.after_answer(head, queue.next_used()));
            Ok(())
        };
        self.held.drain(..).map(give).fold(Ok(()), Result::and)
    }

    /// Whether the guest wants an interrupt for the answers since the last call.
    pub(super) fn wants_interrupt(&mut self, memory: &GuestMemoryMmap) -> bool {
        let is_due = self.queue.needs_notification(memory).unwrap_or(true);
        let flags = || {
            memory
                .load(GuestAddress(self.queue.avail_ring()), Relaxed)
                .map_or(0, u16::from_le)
        };
        is_due
            && (self.queue.event_idx_enabled()
                || u32::from(flags()) & VRING_AVAIL_F_NO_INTERRUPT == 0)
    }

    /// Asks the guest to kick, and says whether a request has come without one.
    pub(super) fn want_kicks(&mut self, memory: &GuestMemoryMmap) -> bool {
        self.queue.enable_notification(memory).unwrap_or(false) || !self.left.is_empty()
    }

    pub(super) fn decline_kicks(&mut self, memory: &GuestMemoryMmap) {
        let _ = self.queue.disable_notification(memory);
    }
}
