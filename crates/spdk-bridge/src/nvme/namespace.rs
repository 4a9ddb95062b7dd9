//! A namespace as a `BlockDevice`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::iovec;
use rmi_block::block::{
    BlockDevice, Durability, Error, ErrorKind, Info, Result, WriteOptions, ZeroOptions,
};
use rmi_io::{Bufs, BufsMut, IoBuf};
use rmi_runtime::raw::{Flow, IoKind, count_io};

use super::attachment::Attachment;
use super::queues::DONE;
use crate::dispatch::on_a_reactor;
use crate::dma::Needs;
use crate::sys;

/// A command counts its blocks in 16 bits.
const MOST_BLOCKS: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Facts {
    controller: *mut sys::spdk_nvme_ctrlr,
    id: u32,
    raw: *mut sys::spdk_nvme_ns,
    flags: u32,
    longest: usize,
}

// SAFETY: a namespace only describes, and lives as long as its controller.
unsafe impl Send for Facts {}
// SAFETY: the same.
unsafe impl Sync for Facts {}

impl Facts {
    /// # Safety
    /// The controller is attached, and has this namespace.
    pub(super) unsafe fn of(controller: *mut sys::spdk_nvme_ctrlr, id: u32) -> Self {
        // SAFETY: passed on from the caller.
        unsafe {
            let raw = sys::spdk_nvme_ctrlr_get_ns(controller, id);
            let longest = sys::spdk_nvme_ns_get_max_io_xfer_size(raw).min(1 << 20) as usize;
            Self {
                controller,
                id,
                raw,
                flags: sys::spdk_nvme_ns_get_flags(raw),
                longest,
            }
        }
    }
}

/// A namespace of a [`Controller`](super::Controller). It is a `BlockDevice`, whose flushes and
/// forced writes are NVMe's own. It does not follow a resize, and does not reconnect. Once it has been
/// removed or replaced, calls fail with `Offline`. Requests park; `info` and `bounces` do not.
pub struct Namespace {
    attachment: Arc<Attachment>,
    index: usize,
    facts: Facts,
    info: Info,
    needs: Needs,
}

fn flags(fua: bool) -> u32 {
    u32::from(fua) * sys::SPDK_NVME_IO_FLAGS_FORCE_UNIT_ACCESS
}

impl Namespace {
    pub(super) fn new(attachment: Arc<Attachment>, index: usize) -> Result<Self> {
        let (identity, mut facts) = (
            &attachment.identity.namespaces[index],
            attachment.namespaces[index],
        );
        if identity.metadata_size > 0 {
            let message = format!(
                "the blocks of namespace {} have metadata; format it without",
                identity.id
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let durability = if attachment.identity.has_write_cache {
            Durability::OnFlush
        } else {
            Durability::OnWrite
        };
        let info = Info::new(identity.uuid.parse()?, identity.size, identity.block_size)
            .with_durability(durability);
        info.validate()?;
        facts.longest =
            (facts.longest / info.block_size as usize).max(1) * info.block_size as usize;
        Ok(Self {
            attachment,
            index,
            facts,
            info,
            needs: Needs::new(4),
        })
    }

    /// Like [`Bdev::bounces`](crate::Bdev::bounces).
    pub fn bounces(&self) -> u64 {
        self.needs.bounces()
    }

    fn has(&self, flag: sys::spdk_nvme_ns_flags) -> bool {
        self.facts.flags & flag != 0
    }

    /// `start` gets this reactor's queue pair and the callback's argument.
    fn request(
        &self,
        reason: &'static &'static str,
        start: impl FnMut(*mut sys::spdk_nvme_qpair, *mut c_void) -> c_int,
    ) -> Result<()> {
        if self.attachment.are_replaced[self.index].load(Relaxed) {
            let message = format!("namespace {} has been removed or replaced", self.facts.id);
            return Err(Error::new(ErrorKind::Offline, message));
        }
        self.attachment.queues.request(reason, start)
    }

    /// One command for each segment, since not every controller can gather. `flags` is `None` for a
    /// read. The commands are raw, because the driver's own take their length in bytes from a block
    /// size that the target can change.
    fn transfer(&self, offset: u64, segments: &[iovec], flags: Option<u32>) -> Result<()> {
        let block = self.info.block_size as usize;
        let mut first = offset / block as u64;
        let opcode = if flags.is_some() {
            sys::SPDK_NVME_OPC_WRITE
        } else {
            sys::SPDK_NVME_OPC_READ
        };
        segments.iter().try_for_each(|segment| {
            let (count, mut command) = (
                (segment.iov_len / block) as u32,
                sys::spdk_nvme_cmd::default(),
            );
            let mut words = [0; 16];
            words[..2].copy_from_slice(&[opcode, self.facts.id]);
            words[10..13].copy_from_slice(&[
                first as u32,
                (first >> 32) as u32,
                flags.unwrap_or(0) | (count - 1),
            ]);
            first += u64::from(count);
            // SAFETY: a command is 16 words, and is copied. The segment is lent until the
            // completion (invariant 6).
            self.request(&"an NVMe transfer", |pair, argument| unsafe {
                (&raw mut command).cast::<[u32; 16]>().write(words);
                let (start, len) = (segment.iov_base, segment.iov_len as u32);
                sys::spdk_nvme_ctrlr_cmd_io_raw(
                    self.facts.controller,
                    pair,
                    &mut command,
                    start,
                    len,
                    DONE,
                    argument,
                )
            })
        })
    }

    /// Gives `command` the first block and the count of each piece of a range. A controller may have a
    /// lower limit than `most`, and SPDK's target misstates its own, so a refused piece is halved.
    fn in_pieces(
        &self,
        (offset, len): (u64, u64),
        mut most: u64,
        command: impl Fn(u64, u32) -> Result<()> + Sync,
    ) -> Result<()> {
        let block = u64::from(self.info.block_size);
        let (mut first, end) = (offset / block, (offset + len) / block);
        on_a_reactor(|_| {
            while first < end {
                let count = most.min(end - first);
                match command(first, count as u32) {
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
    fn info(&self) -> Info {
        self.info
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.info.check_read(offset, into.len())?;
        count_io(IoKind::Spdk, Flow::Read, into.len());
        let (longest, block) = (self.facts.longest, self.info.block_size as usize);
        let mut parts = (offset..).step_by(longest).zip(into.chunks(longest));
        on_a_reactor(|_| {
            parts.try_for_each(|(at, part)| {
                self.needs
                    .lend_mut(part, block, |it| self.transfer(at, it, None))
            })
        })
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info.check_write(offset, from.len())?;
        count_io(IoKind::Spdk, Flow::Write, from.len());
        let (longest, block) = (self.facts.longest, self.info.block_size as usize);
        let (mut parts, flags) = (
            (offset..).step_by(longest).zip(from.chunks(longest)),
            Some(flags(options.fua)),
        );
        on_a_reactor(|_| {
            parts.try_for_each(|(at, part)| {
                self.needs
                    .lend(part, block, |it| self.transfer(at, it, flags))
            })
        })
    }

    fn flush(&self) -> Result<()> {
        on_a_reactor(|_| {
            // SAFETY: the command borrows nothing.
            self.request(&"an NVMe flush", |pair, argument| unsafe {
                sys::spdk_nvme_ns_cmd_flush(self.facts.raw, pair, DONE, argument)
            })
        })
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info.check_change(offset, len)?;
        let len = if self.has(sys::SPDK_NVME_NS_DEALLOCATE_SUPPORTED) {
            len
        } else {
            0
        };
        self.in_pieces((offset, len), 1 << 21, |starting_lba, length| {
            let range = sys::spdk_nvme_dsm_range {
                starting_lba,
                length,
                ..Default::default()
            };
            // SAFETY: the driver copies the range.
            self.request(&"an NVMe deallocation", |pair, argument| unsafe {
                let kind = sys::SPDK_NVME_DSM_ATTR_DEALLOCATE;
                sys::spdk_nvme_ns_cmd_dataset_management(
                    self.facts.raw,
                    pair,
                    kind,
                    &range,
                    1,
                    DONE,
                    argument,
                )
            })
        })
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.info.check_change(offset, len)?;
        let block = self.info.block_size as usize;
        if self.has(sys::SPDK_NVME_NS_WRITE_ZEROES_SUPPORTED) {
            self.in_pieces((offset, len), MOST_BLOCKS, |first, count| {
                // SAFETY: the command borrows nothing.
                self.request(&"NVMe's write-zeroes", |pair, argument| unsafe {
                    sys::spdk_nvme_ns_cmd_write_zeroes(
                        self.facts.raw,
                        pair,
                        first,
                        count,
                        DONE,
                        argument,
                        0,
                    )
                })
            })?;
        } else {
            let zeroes = IoBuf::try_new(self.facts.longest)?;
            self.in_pieces(
                (offset, len),
                (zeroes.len() / block) as u64,
                |first, count| {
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
        f.debug_tuple("Namespace").field(&self.info).finish()
    }
}
