//! What a virtio-blk request asks of the engine.

use rmi_block::block::{ErrorKind, ZeroOptions};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};
use vm_memory::GuestMemoryMmap;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::chain::{Chain, Segments};
use super::offer::MOST_RANGES;
use crate::engine::{Disk, Export, LONGEST_PAYLOAD, Operation, Outcome};

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: U32,
    _priority: U32,
    sector: U64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Range {
    sector: U64,
    sectors: U32,
    flags: U32,
}

/// What the requests of one queue need.
pub(super) struct Target {
    pub(super) disk: Disk,
    pub(super) memory: GuestMemoryMmap,
    pub(super) serial: [u8; 20],
    /// The guest's driver knows of no flush, and so takes every write to be durable.
    pub(super) writes_through: bool,
}

pub(super) fn status_of(outcome: Outcome) -> u8 {
    (match outcome {
        Ok(()) => VIRTIO_BLK_S_OK,
        Err(ErrorKind::Unsupported) => VIRTIO_BLK_S_UNSUPP,
        Err(_) => VIRTIO_BLK_S_IOERR,
    }) as u8
}

#[inline]
fn offset_of(sector: U64) -> Outcome<u64> {
    sector
        .get()
        .checked_mul(Export::SECTOR.into())
        .ok_or(ErrorKind::OutOfRange)
}

impl Target {
    #[inline]
    fn take<T: FromBytes + IntoBytes>(&self, from: &mut Segments) -> Outcome<T> {
        let mut value = T::new_zeroed();
        from.read(&self.memory, value.as_mut_bytes())
            .map(|()| value)
    }

    #[inline]
    pub(super) fn perform(&self, chain: &mut Chain) -> Outcome {
        let (
            Chain {
                readable, writable, ..
            },
            disk,
            memory,
        ) = (chain, &self.disk, &self.memory);
        let header: Header = self.take(readable)?;
        let is_too_long = readable.len() + writable.len() > LONGEST_PAYLOAD as u64;
        match header.kind.get() {
            _ if is_too_long => Err(ErrorKind::InvalidInput),
            VIRTIO_BLK_T_IN if readable.len() == 0 => {
                let range = (offset_of(header.sector)?, writable.len());
                if writable.lend(memory, |into| {
                    disk.try_unstaged(Operation::Read, range.0, into)
                }) {
                    return Ok(());
                }
                disk.read_staged(range, |bytes| writable.write(memory, bytes))
            }
            VIRTIO_BLK_T_OUT if writable.len() == 0 => {
                let range = (offset_of(header.sector)?, readable.len());
                if readable.lend(memory, |from| {
                    disk.try_unstaged(Operation::Write, range.0, from)
                }) {
                    return if self.writes_through {
                        disk.flush()
                    } else {
                        Ok(())
                    };
                }
                disk.write_staged(range, self.writes_through, |bytes| {
                    readable.read(memory, bytes)
                })
            }
            // The data goes the wrong way.
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => Err(ErrorKind::InvalidInput),
            VIRTIO_BLK_T_FLUSH => disk.flush(),
            VIRTIO_BLK_T_GET_ID => writable.write(
                memory,
                &self.serial[..self.serial.len().min(writable.len() as usize)],
            ),
            VIRTIO_BLK_T_DISCARD => self.clear(Operation::Discard, readable),
            VIRTIO_BLK_T_WRITE_ZEROES => self.clear(Operation::WriteZeroes, readable),
            _ => Err(ErrorKind::Unsupported),
        }
    }

    /// Changes nothing unless all of the ranges are valid.
    fn clear(&self, operation: Operation, from: &mut Segments) -> Outcome {
        if !(1..=u64::from(MOST_RANGES) * size_of::<Range>() as u64).contains(&from.len()) {
            return Err(ErrorKind::InvalidInput);
        }
        let is_discard = operation == Operation::Discard;
        let known_flags = if is_discard {
            0
        } else {
            VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP
        };
        let mut ranges = Vec::new();
        while from.len() > 0 {
            let Range {
                sector,
                sectors,
                flags,
            } = self.take(from)?;
            if flags.get() & !known_flags != 0 {
                return Err(ErrorKind::Unsupported);
            }
            let (offset, len) = (
                offset_of(sector)?,
                u64::from(sectors.get()) * u64::from(Export::SECTOR),
            );
            self.disk.check(operation, offset, len)?;
            ranges.push((offset, len, flags.get() != 0));
        }
        let options = ZeroOptions::new().with_fua(self.writes_through);
        ranges
            .into_iter()
            .try_for_each(|(offset, len, may_discard)| match is_discard {
                true => self.disk.discard(offset, len, false),
                false => self
                    .disk
                    .write_zeroes(offset, len, options.with_may_discard(may_discard)),
            })
    }
}
