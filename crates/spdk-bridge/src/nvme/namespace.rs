//! A namespace as a `BlockDevice`.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use libc::iovec;
use rmi_block::block::{
    BlockDevice, Durability, Error, ErrorKind, Info, Result, WriteOptions, ZeroOptions,
};
use rmi_io::{Bufs, BufsMut, IoBuf};
use rmi_runtime::raw::hosting::{Flow, IoKind, count_io};
use rmi_runtime::raw::waiting::{Described, doing};

use super::attachment::Attachment;
use super::command::{Blocks, Command, range_of};
use super::tracked::Tracked;
use crate::dispatch::on_a_reactor;
use crate::dma::Needs;
use crate::sys;

/// A command counts its blocks in 16 bits.
const MOST_BLOCKS: u64 = 1 << 16;

/// For one command, so that it ends well within the timeout.
const MOST_DEALLOCATED_BLOCKS: u64 = 1 << 21;

/// Of the address of a command's data.
const ALIGNMENT: usize = 4;

/// A namespace of a [`Controller`](super::Controller). It is a `BlockDevice`, whose flushes and
/// forced writes are NVMe's own, and whose `info` follows a resize. Calls fail with `Offline` once it
/// has been removed, reformatted or replaced, or its controller has failed. Requests park; `info` and
/// `bounces` do not.
pub struct Namespace {
    attachment: Arc<Attachment>,
    index: usize,
    /// With the size that it had at first.
    info: Info,
    /// The most bytes for one command, in whole blocks.
    longest: usize,
    needs: Needs,
}

impl Namespace {
    pub(super) fn new(attachment: Arc<Attachment>, index: usize) -> Result<Self> {
        let attached = &attachment.attached;
        let identity = &attached.identity.namespaces[index];
        if identity.metadata_size > 0 {
            let message = format!(
                "each block of namespace {} has {} bytes of metadata or protection information; format it without",
                identity.id, identity.metadata_size
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let durability = if attached.identity.has_write_cache {
            Durability::OnFlush
        } else {
            Durability::OnWrite
        };
        let info = Info::new(identity.uuid.parse()?, identity.size, identity.block_size)
            .with_durability(durability);
        info.validate()?;
        let block = info.block_size as usize;
        let namespace = Self {
            longest: (attached.namespaces[index].longest / block).max(1) * block,
            attachment,
            index,
            info,
            needs: Needs::new(ALIGNMENT),
        };
        namespace.check_present().map(|()| namespace)
    }

    /// Like [`Bdev::bounces`](crate::Bdev::bounces).
    pub fn bounces(&self) -> u64 {
        self.needs.bounces()
    }

    #[inline]
    fn tracked(&self) -> &Tracked {
        &self.attachment.attached.namespaces[self.index]
    }

    fn has(&self, flag: sys::spdk_nvme_ns_flags) -> bool {
        self.tracked().flags & flag != 0
    }

    #[inline]
    fn check_present(&self) -> Result<()> {
        if self.tracked().is_replaced() {
            let id = self.tracked().id;
            let message = format!("namespace {id} has been removed, reformatted or replaced");
            return Err(Error::new(ErrorKind::Offline, message));
        }
        Ok(())
    }

    #[inline]
    fn described<'a>(&self, operation: &'a str, (first, count): Blocks) -> Described<'a> {
        let block = u64::from(self.info.block_size);
        Described(operation, first * block, u64::from(count) * block)
    }

    /// `command` gets the namespace's number.
    ///
    /// # Safety
    /// The command's data is fit for the device, and may be used as the command says.
    #[inline]
    unsafe fn request(
        &self,
        reason: &'static &'static str,
        what: Described<'_>,
        command: impl FnOnce(u32) -> Command,
    ) -> Result<()> {
        self.check_present()?;
        let queues = &self.attachment.attached.queues;
        let (id, address) = (self.tracked().id, &self.attachment.address);
        let describe =
            move |f: &mut fmt::Formatter<'_>| write!(f, "{what} namespace {id} of {address}");
        // SAFETY: passed on from the caller.
        let outcome = doing(describe, || unsafe { queues.request(reason, command(id)) });
        // The answer may be from its successor.
        self.check_present().and(outcome)
    }

    /// One command for each segment, since not every controller can gather.
    ///
    /// # Safety
    /// The segments are fit for the device, and may be used as `command` says.
    unsafe fn transfer(
        &self,
        (operation, offset): (&str, u64),
        segments: &[iovec],
        command: impl Fn(u32, Blocks, iovec) -> Command,
    ) -> Result<()> {
        let block = self.info.block_size as usize;
        let mut next = offset / block as u64;
        segments.iter().try_for_each(|&segment| {
            let blocks = (next, (segment.iov_len / block) as u32);
            next += u64::from(blocks.1);
            let what = self.described(operation, blocks);
            // SAFETY: passed on from the caller.
            unsafe { self.request(&"an NVMe transfer", what, |id| command(id, blocks, segment)) }
        })
    }

    /// Gives `command` each piece of a range. A controller may have a
    /// lower limit than `most`, and SPDK's target misstates its own, so a refused piece is halved.
    fn in_pieces(
        &self,
        (offset, len): (u64, u64),
        mut most: u64,
        command: impl Fn(Blocks) -> Result<()> + Sync,
    ) -> Result<()> {
        let block = u64::from(self.info.block_size);
        let (mut first, end) = (offset / block, (offset + len) / block);
        on_a_reactor(|_| {
            while first < end {
                let count = most.min(end - first);
                match command((first, count as u32)) {
                    Ok(()) => first += count,
                    Err(error) if error.kind() == ErrorKind::InvalidInput && count > 1 => {
                        most = count / 2;
                    }
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
    }
}

impl BlockDevice for Namespace {
    #[inline]
    fn info(&self) -> Info {
        self.info.with_size(self.tracked().size())
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.info().check_read(offset, into.len())?;
        count_io(IoKind::Spdk, Flow::Read, into.len());
        let (longest, block) = (self.longest, self.info.block_size as usize);
        let mut parts = (offset..).step_by(longest).zip(into.chunks(longest));
        on_a_reactor(|_| {
            parts.try_for_each(|(at, part)| {
                // SAFETY: the segments are lent to be filled, until this returns (invariant 6).
                let read =
                    |it: &mut [iovec]| unsafe { self.transfer(("read", at), it, Command::read) };
                self.needs.lend_mut(part, block, read)
            })
        })
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info().check_write(offset, from.len())?;
        count_io(IoKind::Spdk, Flow::Write, from.len());
        let (longest, block) = (self.longest, self.info.block_size as usize);
        let mut parts = (offset..).step_by(longest).zip(from.chunks(longest));
        let command = |id, blocks, data| Command::write(id, blocks, data, options.fua);
        on_a_reactor(|_| {
            parts.try_for_each(|(at, part)| {
                // SAFETY: the segments are lent until this returns, and a write only reads them.
                let write = |it: &mut [iovec]| unsafe { self.transfer(("write", at), it, command) };
                self.needs.lend(part, block, write)
            })
        })
    }

    fn flush(&self) -> Result<()> {
        // SAFETY: the command has no data.
        on_a_reactor(|_| unsafe {
            self.request(&"an NVMe flush", Described("flush", 0, 0), Command::flush)
        })
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info().check_change(offset, len)?;
        let len = if self.has(sys::SPDK_NVME_NS_DEALLOCATE_SUPPORTED) {
            len
        } else {
            0
        };
        let stated = self.attachment.attached.longest_deallocation;
        let most = stated.unwrap_or(u64::MAX).min(MOST_DEALLOCATED_BLOCKS);
        self.in_pieces((offset, len), most, |blocks| {
            let range = range_of(blocks);
            // Its own `Needs`, since this copy is not one of the caller's data.
            Needs::new(ALIGNMENT).lend(range[..].into(), range.len(), |it| {
                // SAFETY: the range is lent until this returns, and the command only reads it.
                unsafe {
                    self.request(
                        &"an NVMe deallocation",
                        Described("discard", offset, len),
                        |id| Command::deallocate(id, it[0]),
                    )
                }
            })
        })
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.info().check_change(offset, len)?;
        let block = self.info.block_size as usize;
        if self.has(sys::SPDK_NVME_NS_WRITE_ZEROES_SUPPORTED) {
            // SAFETY: the command has no data.
            self.in_pieces((offset, len), MOST_BLOCKS, |blocks| unsafe {
                self.request(
                    &"NVMe's write-zeroes",
                    self.described("write_zeroes", blocks),
                    |id| Command::write_zeroes(id, blocks),
                )
            })?;
        } else {
            let zeroes = IoBuf::try_new(self.longest)?;
            self.in_pieces(
                (offset, len),
                (zeroes.len() / block) as u64,
                |(first, count)| {
                    let piece = &zeroes[..count as usize * block];
                    self.write(first * block as u64, piece.into(), WriteOptions::new())
                },
            )?;
        }
        // SPDK's own target ignores the flag on this command.
        if options.fua { self.flush() } else { Ok(()) }
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Namespace").field(&self.info()).finish()
    }
}
