//! One request's buffers. Each descriptor is read once, so a guest that changes it later gains nothing.

use rmi_block::block::ErrorKind;
use rmi_io::raw::VolatileBufs;
use smallvec::SmallVec;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::lending::lend;
use crate::engine::Outcome;

/// As many as QEMU's own disks take. This also ends a loop.
const MOST_DESCRIPTORS: usize = 1024 + 2;
pub(super) const DESCRIPTOR_BYTES: u64 = size_of::<Descriptor>() as u64;

/// Why a queue cannot go on.
pub(super) type Fault = &'static str;

/// Ranges of the guest's memory, which are used up from the front.
#[derive(Default)]
pub(super) struct Segments {
    ranges: SmallVec<[(u64, u32); 2]>,
    next: usize,
    len: u64,
}

pub(super) struct Chain {
    pub(super) head: u16,
    pub(super) readable: Segments,
    /// Without the status.
    pub(super) writable: Segments,
    pub(super) status: GuestAddress,
}

impl Chain {
    /// Fails if there is no place for a status, so that the request cannot even be refused.
    ///
    /// `virtio-queue` has an iterator for this, but that hides faults, and cannot start from the head
    /// of a request that a dead server has left.
    #[inline]
    pub(super) fn read(
        memory: &GuestMemoryMmap,
        table: u64,
        size: u16,
        head: u16,
    ) -> Result<Self, Fault> {
        let (mut table, mut size, mut index, mut is_indirect) =
            (table, u64::from(size), head, false);
        let (mut readable, mut writable) = (Segments::default(), Segments::default());
        for _ in 0..=MOST_DESCRIPTORS {
            if u64::from(index) >= size {
                return Err("a descriptor's index is past its table");
            }
            let address = table.checked_add(u64::from(index) * DESCRIPTOR_BYTES);
            let descriptor =
                address.and_then(|it| memory.read_obj::<Descriptor>(GuestAddress(it)).ok());
            let descriptor =
                descriptor.ok_or("a table of descriptors is outside the guest's memory")?;
            let (start, len) = (descriptor.addr().0, descriptor.len());
            if start.checked_add(len.into()).is_none() {
                return Err("a buffer passes the last address");
            }
            if descriptor.refers_to_indirect_table() {
                if is_indirect
                    || descriptor.has_next()
                    || !u64::from(len).is_multiple_of(DESCRIPTOR_BYTES)
                {
                    return Err("an indirect descriptor is malformed");
                }
                (table, size, index, is_indirect) =
                    (start, u64::from(len) / DESCRIPTOR_BYTES, 0, true);
                continue;
            }
            match descriptor.is_write_only() {
                true => writable.push(start, len),
                false if writable.len == 0 => readable.push(start, len),
                false => return Err("a buffer to read follows one to write"),
            }
            if !descriptor.has_next() {
                let status = writable
                    .take_last_byte()
                    .ok_or("a request has no room for its status")?;
                return Ok(Self {
                    head,
                    readable,
                    writable,
                    status,
                });
            }
            index = descriptor.next();
        }
        Err("a chain of descriptors loops, or has over 1,024 buffers")
    }
}

impl Segments {
    #[inline]
    fn push(&mut self, start: u64, len: u32) {
        if len > 0 {
            self.ranges.push((start, len));
            self.len += u64::from(len);
        }
    }

    #[inline]
    fn take_last_byte(&mut self) -> Option<GuestAddress> {
        let (start, len) = self.ranges.last_mut()?;
        *len -= 1;
        self.len -= 1;
        Some(GuestAddress(*start + u64::from(*len)))
    }

    /// The bytes that are left.
    #[inline]
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// Offers `transfer` all that is left, which is used up if it says true.
    #[inline]
    pub(super) fn lend(
        &mut self,
        memory: &GuestMemoryMmap,
        transfer: impl FnOnce(VolatileBufs<'_>) -> bool,
    ) -> bool {
        let is_done = lend(memory, &self.ranges[self.next..], transfer);
        if is_done {
            (self.next, self.len) = (self.ranges.len(), 0);
        }
        is_done
    }

    /// Takes at most `most` bytes that are next to each other.
    #[inline]
    fn take(&mut self, most: usize) -> Outcome<(GuestAddress, usize)> {
        let (start, len) = self
            .ranges
            .get_mut(self.next)
            .ok_or(ErrorKind::InvalidInput)?;
        let (address, taken) = (GuestAddress(*start), most.min(*len as usize));
        *start += taken as u64;
        *len -= taken as u32;
        self.len -= taken as u64;
        self.next += usize::from(*len == 0);
        Ok((address, taken))
    }

    /// Fails if there are too few bytes, or they are outside the guest's memory.
    #[inline]
    pub(super) fn read(&mut self, memory: &GuestMemoryMmap, mut into: &mut [u8]) -> Outcome {
        while !into.is_empty() {
            let (address, len) = self.take(into.len())?;
            let (part, rest) = into.split_at_mut(len);
            memory
                .read_slice(part, address)
                .map_err(|_| ErrorKind::InvalidInput)?;
            into = rest;
        }
        Ok(())
    }

    /// Fails as [`read`](Self::read) does.
    #[inline]
    pub(super) fn write(&mut self, memory: &GuestMemoryMmap, mut from: &[u8]) -> Outcome {
        while !from.is_empty() {
            let (address, len) = self.take(from.len())?;
            let (part, rest) = from.split_at(len);
            memory
                .write_slice(part, address)
                .map_err(|_| ErrorKind::InvalidInput)?;
            from = rest;
        }
        Ok(())
    }
}
