//! The record of unanswered requests, from which a new server carries on.
//!
//! Requests end in any order, so the rings do not tell which a dead server had left. The record is in
//! memory that the VMM keeps for us. A later release must be able to read it. Numbers are in the
//! machine's byte order.
//!
//! | Part | Bytes | Holds |
//! | --- | --- | --- |
//! | once | 64 | `MAGIC` (8), and the device's id (16), size (8) and block size (4) |
//! | for each queue | 64 | whether it has been used (2), the last head answered (2), the used index after that (2) |
//! | for each of its descriptors | 8 | 0, or the serial number of the unanswered request that begins there |

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use rmi_block::block::{DeviceId, Info};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use vhost::vhost_user::message::VhostUserInflight;
use vm_memory::{AtomicAccess, Bytes, MmapRegion, VolatileMemory};

use super::memory::map;
use super::offer::QUEUES;
use crate::engine::invalid;

const MAGIC: [u8; 8] = *b"rmi-vub1";
const HEADER: usize = 64;
const IS_IN_USE: usize = 0;
const LAST_HEAD: usize = 2;
const USED_INDEX: usize = 4;

pub(super) struct Record {
    memory: Arc<MmapRegion>,
    queues: u16,
    queue_size: u16,
}

/// The part of one queue.
pub(super) struct QueueRecord {
    memory: Arc<MmapRegion>,
    start: usize,
    size: u16,
    next_serial: u64,
}

fn start_of(queue: u16, queue_size: u16) -> usize {
    HEADER + usize::from(queue) * (HEADER + 8 * usize::from(queue_size))
}

impl Record {
    /// An empty file, for the VMM to keep and give back.
    pub(super) fn allocate(shape: &VhostUserInflight) -> io::Result<(VhostUserInflight, File)> {
        let len = start_of(shape.num_queues.min(QUEUES), shape.queue_size) as u64;
        let file = File::from(memfd_create(
            "rmi-inflight",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        file.set_len(len)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((
            VhostUserInflight::new(len, 0, shape.num_queues, shape.queue_size),
            file,
        ))
    }

    /// Fails if the guest has been using another disk, or one of another shape, since it would go on with what it has cached.
    pub(super) fn open(shape: &VhostUserInflight, file: File, info: &Info) -> io::Result<Self> {
        let (queues, queue_size) = (shape.num_queues.min(QUEUES), shape.queue_size);
        let len = start_of(queues, queue_size) as u64;
        let foreign =
            || invalid("its guest was using another kind of server; reset or restart the VM");
        if shape.mmap_size < len {
            return Err(foreign());
        }
        let memory = map(file, shape.mmap_offset, len)?;
        let header = memory.as_volatile_slice();
        let magic: [u8; 8] = header.read_obj(0).map_err(io::Error::other)?;
        if magic == [0; 8] {
            let disk = [
                &info.id.to_bytes()[..],
                &info.size.to_ne_bytes(),
                &info.block_size.to_ne_bytes(),
            ];
            let written = header.write_slice(&disk.concat(), 8);
            written
                .and_then(|()| header.store(u64::from_ne_bytes(MAGIC), 0, Release))
                .map_err(io::Error::other)?;
        } else if magic != MAGIC {
            return Err(foreign());
        }
        let owner = DeviceId::from_bytes(header.read_obj(8).map_err(io::Error::other)?);
        let size: u64 = header.read_obj(24).map_err(io::Error::other)?;
        let block: u32 = header.read_obj(32).map_err(io::Error::other)?;
        if owner != info.id {
            return Err(invalid(format!(
                "its guest was using the disk {owner}, and this is {}; serve that disk, or restart the VM",
                info.id
            )));
        }
        if size > info.size || block < info.block_size {
            return Err(invalid(format!(
                "its guest's disk had {size} bytes in blocks of {block}, and this has {} in blocks of {}; \
                 serve it as before, or restart the VM",
                info.size, info.block_size
            )));
        }
        Ok(Self {
            memory: Arc::new(memory),
            queues,
            queue_size,
        })
    }

    pub(super) fn queue(&self, index: u16, size: u16) -> io::Result<QueueRecord> {
        if index >= self.queues || size > self.queue_size {
            return Err(invalid(format!(
                "its record of requests has no room for queue {index}, of size {size}"
            )));
        }
        let start = start_of(index, self.queue_size);
        Ok(QueueRecord {
            memory: Arc::clone(&self.memory),
            start,
            size,
            next_serial: 1,
        })
    }
}

impl QueueRecord {
    #[inline]
    fn store(&self, offset: usize, value: impl AtomicAccess) {
        let stored = self
            .memory
            .as_volatile_slice()
            .store(value, self.start + offset, Release);
        stored.expect("the field is in the mapping");
    }

    fn load<T: AtomicAccess>(&self, offset: usize) -> T {
        let loaded = self
            .memory
            .as_volatile_slice()
            .load(self.start + offset, Acquire);
        loaded.expect("the field is in the mapping")
    }

    #[inline]
    fn slot(&self, head: u16) -> usize {
        assert!(head < self.size);
        HEADER + 8 * usize::from(head)
    }

    /// The requests that are left, oldest first, given the ring's used index. `None` if no server
    /// has run this queue.
    pub(super) fn recover(&mut self, used_index: u16) -> Option<Vec<u16>> {
        let (is_in_use, last) = (
            self.load::<u16>(IS_IN_USE) != 0,
            self.load::<u16>(LAST_HEAD),
        );
        // The server died between answering a request and noting that.
        if self.load::<u16>(USED_INDEX) != used_index && last < self.size {
            self.store(self.slot(last), 0u64);
        }
        self.store(USED_INDEX, used_index);
        self.store(IS_IN_USE, 1u16);
        let serials = (0..self.size).map(|head| (self.load::<u64>(self.slot(head)), head));
        let mut left = Vec::from_iter(serials.filter(|&(serial, _)| serial != 0));
        left.sort_unstable();
        self.next_serial = left
            .last()
            .map_or(1, |&(serial, _)| serial.saturating_add(1));
        is_in_use.then(|| left.into_iter().map(|(_, head)| head).collect())
    }

    /// Requests must be noted in the ring's order.
    #[inline]
    pub(super) fn note_taken(&mut self, head: u16) {
        self.store(self.slot(head), self.next_serial);
        self.next_serial = self.next_serial.saturating_add(1);
    }

    #[inline]
    pub(super) fn before_answer(&self, head: u16) {
        self.store(LAST_HEAD, head);
    }

    #[inline]
    pub(super) fn after_answer(&self, head: u16, used_index: u16) {
        self.store(self.slot(head), 0u64);
        self.store(USED_INDEX, used_index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_death_at_any_step_of_an_answer_leaves_the_request_answered_or_to_be_redone() {
        let _limit = rmi_testkit::time_limit();
        for steps in 0..4 {
            let (shape, file) = Record::allocate(&VhostUserInflight::new(0, 0, 2, 8)).unwrap();
            let record = Record::open(
                &shape,
                file,
                &Info::new(DeviceId::from_name("disk"), 512, 512),
            )
            .unwrap();
            let mut dying = record.queue(1, 8).unwrap();
            assert_eq!(dying.recover(u16::MAX), None);
            [5, 0, 3]
                .into_iter()
                .for_each(|head| dying.note_taken(head));
            if steps >= 1 {
                dying.before_answer(0);
            }
            let used_index = if steps >= 2 { 0 } else { u16::MAX };
            if steps >= 3 {
                dying.after_answer(0, used_index);
            }
            let left = if steps >= 2 {
                vec![5, 3]
            } else {
                vec![5, 0, 3]
            };
            assert_eq!(record.queue(1, 8).unwrap().recover(used_index), Some(left));
        }
    }
}
