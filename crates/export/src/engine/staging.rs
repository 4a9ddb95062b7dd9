//! Requests whose data is in memory that the client can change at any time.
//!
//! A device gets slices, and may checksum, mirror or decrypt them, so it never sees such memory. The
//! data passes through a private buffer, one piece at a time. Only the memory and file devices can do without
//! that, since they just copy the bytes.

use rmi_block::block::ErrorKind;
use rmi_io::IoBuf;
use rmi_io::raw::VolatileBufs;
use rmi_runtime::raw::waiting::spend;

use super::{Disk, Operation, Outcome, PIECE};

/// A request has this much to itself, and waits for the server's memory if it needs more.
const OWN_BYTES: usize = 16 << 10;

/// A longer request would hold its reactor for too long if it were copied at once.
const LONGEST_UNSTAGED: usize = 2 << 20;

impl Disk {
    /// Says whether the device has done a read, or a write without FUA, in the client's own memory. If not, stage it.
    #[inline]
    pub(crate) fn try_unstaged(
        &self,
        operation: Operation,
        offset: u64,
        data: VolatileBufs<'_>,
    ) -> bool {
        let (len, device) = (data.byte_len(), &self.export.device);
        let is_done = len <= LONGEST_UNSTAGED
            && !self.abort.is_cancelled()
            && self.check(operation, offset, len as u64).is_ok()
            && match operation {
                Operation::Read => device.try_read_volatile(offset, data),
                _ => device.try_write_volatile(offset, data),
            };
        if is_done {
            self.counters().count_success(operation, len as u64);
            spend((len / OWN_BYTES) as u32);
        }
        is_done
    }

    /// Calls `each` with the offset of every piece, and a buffer of its length that holds anything.
    #[inline]
    fn in_pieces(
        &self,
        operation: Operation,
        (offset, len): (u64, u64),
        mut each: impl FnMut(u64, &mut IoBuf) -> Outcome,
    ) -> Outcome {
        self.check(operation, offset, len)?;
        let (mut at, end) = (offset, offset + len);
        while at < end {
            // Memory is taken for each piece, so that long requests do not keep others from it.
            let size = (end - at).min(PIECE as u64) as usize;
            let permits = (size > OWN_BYTES)
                .then(|| self.engine.memory.acquire_many(size.next_power_of_two()));
            let mut buffer = IoBuf::try_unzeroed(size).map_err(|error| {
                self.engine.warnings.warn(format_args!("{error}"));
                ErrorKind::Busy
            })?;
            each(at, &mut buffer)?;
            drop((buffer, permits));
            self.counters().count_copy(size);
            at += size as u64;
            if at < end {
                // A device need not park.
                rmi_runtime::yield_now();
            }
        }
        Ok(())
    }

    /// Gives the bytes to `deliver`, in order.
    #[inline]
    pub(crate) fn read_staged(
        &self,
        range: (u64, u64),
        mut deliver: impl FnMut(&[u8]) -> Outcome,
    ) -> Outcome {
        self.in_pieces(Operation::Read, range, |at, buffer| {
            buffer.fill(0);
            self.read(at, buffer.bufs_mut())?;
            deliver(buffer)
        })
    }

    /// Has `fetch` fill each piece, in order.
    #[inline]
    pub(crate) fn write_staged(
        &self,
        range: (u64, u64),
        fua: bool,
        mut fetch: impl FnMut(&mut [u8]) -> Outcome,
    ) -> Outcome {
        let is_split = range.1 > PIECE as u64;
        self.in_pieces(Operation::Write, range, |at, buffer| {
            fetch(buffer)?;
            self.write(at, buffer.bufs(), fua && !is_split)
        })?;
        if fua && is_split {
            self.flush()
        } else {
            Ok(())
        }
    }
}
