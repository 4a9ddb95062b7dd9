//! Requests to a bdev.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use rmi_block::block::{
    BlockDevice, Durability, Error, ErrorKind, Info, Result, WriteOptions, ZeroOptions,
};
use rmi_io::raw::origin;
use rmi_io::{Bufs, BufsMut};
use rmi_runtime::raw::hosting::{Flow, IoKind, count_io};
use rmi_runtime::raw::waiting::{Described, Wait, doing, is_cancelled};

use super::Bdev;
use crate::channels::Channel;
use crate::completion::{complete, submit};
use crate::dispatch::on_a_reactor;
use crate::host::here;
use crate::status::Status;
use crate::sys;

/// Longer requests are made in parts, which bounds a bounce and what a driver has to queue.
const LONGEST: usize = 1 << 20;

const DONE: sys::spdk_bdev_io_completion_cb = Some(on_done);

unsafe extern "C" fn on_done(
    request: *mut sys::spdk_bdev_io,
    has_succeeded: bool,
    argument: *mut c_void,
) {
    // SAFETY: the request is ours to read and to free, and completes on the thread that made it, which
    // never leaves its reactor (invariant 1).
    unsafe {
        let status = if has_succeeded {
            Status::OK
        } else {
            failure_of(request)
        };
        sys::spdk_bdev_free_io(request);
        complete(argument, status);
    }
}

/// # Safety
/// The request has failed, and has not been freed.
#[cold]
unsafe fn failure_of(request: *mut sys::spdk_bdev_io) -> Status {
    let (mut word, mut code_type, mut code, mut errno) = (0, 0, 0, 0);
    // SAFETY: the calls only read the request, and write the integers.
    unsafe {
        sys::spdk_bdev_io_get_nvme_status(request, &mut word, &mut code_type, &mut code);
        sys::spdk_bdev_io_get_aio_status(request, &mut errno);
    }
    let nvme = Status::nvme(code_type as u8, code as u8);
    if errno == -libc::EIO && nvme != Status::OK {
        nvme
    } else {
        Status(errno)
    }
}

impl Bdev {
    /// The range is in blocks, for dumps. `start` gets the descriptor, the channel and the callback's argument.
    ///
    /// Each return after a switch is mispredicted, so the path to the park is kept to one frame.
    #[inline(always)]
    fn request(
        &self,
        (reason, first, count): (&'static &'static str, u64, u64),
        mut start: impl FnMut(*mut sys::spdk_bdev_desc, Channel, *mut c_void) -> c_int,
    ) -> Result<()> {
        let (raw, wait) = (self.descriptor.raw, Wait::new(reason));
        // SAFETY: the descriptor is open until every reactor has closed its slot.
        let open = || unsafe { sys::spdk_bdev_get_io_channel(raw) };
        let outcome = doing(
            move |f| self.describe(f, reason, first, count),
            #[inline(always)]
            || {
                self.descriptor.channels.with(
                    &wait,
                    open,
                    #[inline(always)]
                    |channel| submit(&wait, move |argument| start(raw, channel, argument)).check(),
                )
            },
        );
        match outcome {
            Some(Ok(())) => Ok(()),
            outcome => Err(self.explain(outcome.and_then(Result::err))),
        }
    }

    fn describe(
        &self,
        f: &mut fmt::Formatter<'_>,
        reason: &str,
        first: u64,
        count: u64,
    ) -> fmt::Result {
        let block = u64::from(self.descriptor.own_block_size);
        let what = Described(
            reason.trim_start_matches("Bdev::"),
            first * block,
            count * block,
        );
        write!(f, "{what} the bdev {:?}", self.name())
    }

    /// A removal aborts the requests that are queued.
    #[cold]
    fn explain(&self, error: Option<Error>) -> Error {
        error
            .filter(|error| error.kind() != ErrorKind::Cancelled || !self.descriptor.is_going())
            .unwrap_or_else(|| {
                Error::new(
                    ErrorKind::Offline,
                    format!("the bdev `{}` has been removed", self.name()),
                )
            })
    }

    /// In the bdev's own blocks.
    #[inline]
    fn blocks(&self, bytes: u64) -> u64 {
        match self.descriptor.own_block_size {
            block if block.is_power_of_two() => bytes >> block.trailing_zeros(),
            block => bytes / u64::from(block),
        }
    }

    #[inline]
    fn block_size(&self) -> usize {
        self.descriptor.info.block_size as usize
    }

    fn part_size(&self) -> usize {
        LONGEST.next_multiple_of(self.block_size())
    }

    /// The first block and their number, if this is a valid request that SPDK can take as it is, here
    /// and in one piece.
    #[inline(always)]
    fn direct_blocks(&self, offset: u64, bufs: Bufs<'_>) -> Option<(u64, u64)> {
        let (descriptor, bytes) = (&*self.descriptor, bufs.as_slice()?);
        let (len, size) = (bytes.len() as u64, descriptor.size.load(Relaxed));
        let is_direct = (1..=LONGEST).contains(&bytes.len())
            && (offset | len) & descriptor.misaligned_bits == 0
            && offset.checked_add(len).is_some_and(|end| end <= size)
            && here().is_some()
            && descriptor.needs.is_met_within(origin(bufs), bytes);
        let shift = descriptor.own_block_size.trailing_zeros();
        is_direct.then_some((offset >> shift, len >> shift))
    }

    #[inline(never)]
    fn read_in_parts(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.info().check_read(offset, into.len())?;
        if is_cancelled() {
            return Err(ErrorKind::Cancelled.into());
        }
        let size = self.part_size();
        let mut parts = (offset..).step_by(size).zip(into.chunks(size));
        on_a_reactor(|_| parts.try_for_each(|(at, part)| self.read_part(at, part)))
    }

    #[inline(never)]
    fn write_in_parts(&self, offset: u64, from: Bufs<'_>) -> Result<()> {
        self.info().check_write(offset, from.len())?;
        let size = self.part_size();
        let mut parts = (offset..).step_by(size).zip(from.chunks(size));
        on_a_reactor(|_| parts.try_for_each(|(at, part)| self.write_part(at, part)))
    }

    #[inline]
    fn read_part(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        let (first, count) = (self.blocks(offset), self.blocks(into.len() as u64));
        self.descriptor
            .needs
            .lend_mut(into, self.block_size(), |segments| {
                // SAFETY: the segments are ours until the completion (invariant 6).
                self.request(
                    (&"Bdev::read", first, count),
                    |raw, channel, argument| unsafe {
                        let (start, len) = (segments.as_mut_ptr(), segments.len() as c_int);
                        sys::spdk_bdev_readv_blocks(
                            raw, channel, start, len, first, count, DONE, argument,
                        )
                    },
                )
            })
    }

    #[inline]
    fn write_part(&self, offset: u64, from: Bufs<'_>) -> Result<()> {
        let (first, count) = (self.blocks(offset), self.blocks(from.len() as u64));
        self.descriptor
            .needs
            .lend(from, self.block_size(), |segments| {
                // SAFETY: the segments are lent until the completion (invariant 6), and SPDK is
                // trusted to leave the data alone (invariant 10).
                self.request(
                    (&"Bdev::write", first, count),
                    |raw, channel, argument| unsafe {
                        let (start, len) = (segments.as_mut_ptr(), segments.len() as c_int);
                        sys::spdk_bdev_writev_blocks(
                            raw, channel, start, len, first, count, DONE, argument,
                        )
                    },
                )
            })
    }

    /// Some modules limit the length of a request without data, and do not say so.
    fn in_ranges(
        &self,
        offset: u64,
        len: u64,
        request: impl Fn(u64, u64) -> Result<()> + Sync,
    ) -> Result<()> {
        const MOST_BLOCKS: u64 = 1 << 16;
        let most = MOST_BLOCKS - MOST_BLOCKS % self.blocks(self.block_size() as u64);
        let (first, end) = (self.blocks(offset), self.blocks(offset + len));
        let mut starts = (first..end).step_by(most as usize);
        on_a_reactor(|_| starts.try_for_each(|start| request(start, most.min(end - start))))
    }

    /// The bdev layer has no forced unit access.
    #[inline]
    fn flush_if(&self, fua: bool) -> Result<()> {
        if fua { self.flush() } else { Ok(()) }
    }
}

impl BlockDevice for Bdev {
    #[inline]
    fn info(&self) -> Info {
        self.descriptor
            .info
            .with_size(self.descriptor.size.load(Relaxed))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
        count_io(IoKind::Spdk, Flow::Read, into.len());
        let blocks = self
            .direct_blocks(offset, into.as_bufs())
            .filter(|_| !is_cancelled());
        let (Some((first, count)), Some(bytes)) = (blocks, into.as_mut_slice()) else {
            std::hint::cold_path();
            return self.read_in_parts(offset, into);
        };
        let start = bytes.as_mut_ptr().cast();
        // SAFETY: the bytes are ours until the completion (invariant 6).
        self.request(
            (&"Bdev::read", first, count),
            move |raw, channel, argument| unsafe {
                sys::spdk_bdev_read_blocks(raw, channel, start, first, count, DONE, argument)
            },
        )
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        count_io(IoKind::Spdk, Flow::Write, from.len());
        match self.direct_blocks(offset, from).zip(from.as_slice()) {
            Some(((first, count), bytes)) if !self.descriptor.info.read_only => {
                let start = bytes.as_ptr().cast_mut().cast();
                // SAFETY: the bytes are lent until the completion (invariant 6), and SPDK is trusted to
                // leave them alone (invariant 10).
                self.request(
                    (&"Bdev::write", first, count),
                    move |raw, channel, argument| unsafe {
                        sys::spdk_bdev_write_blocks(
                            raw, channel, start, first, count, DONE, argument,
                        )
                    },
                )
            }
            _ => self.write_in_parts(offset, from),
        }?;
        self.flush_if(options.fua)
    }

    fn flush(&self) -> Result<()> {
        let info = self.info();
        if info.read_only || info.durability == Durability::Volatile && !self.descriptor.can_flush {
            return Ok(());
        }
        if info.durability == Durability::Unflushable {
            let message = format!(
                "the bdev `{}` cannot flush, so its writes are not durable",
                self.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let count = self.blocks(info.size);
        on_a_reactor(|_| {
            // SAFETY: the request borrows nothing.
            self.request((&"Bdev::flush", 0, 0), |raw, channel, argument| unsafe {
                sys::spdk_bdev_flush_blocks(raw, channel, 0, count, DONE, argument)
            })
        })
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info().check_change(offset, len)?;
        self.in_ranges(
            offset,
            if self.descriptor.can_unmap { len } else { 0 },
            |first, count| {
                // SAFETY: the request borrows nothing.
                self.request(
                    (&"Bdev::discard", first, count),
                    |raw, channel, argument| unsafe {
                        sys::spdk_bdev_unmap_blocks(raw, channel, first, count, DONE, argument)
                    },
                )
            },
        )
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.info().check_change(offset, len)?;
        self.in_ranges(offset, len, |first, count| {
            // SAFETY: the request borrows nothing.
            self.request(
                (&"Bdev::write_zeroes", first, count),
                |raw, channel, argument| unsafe {
                    sys::spdk_bdev_write_zeroes_blocks(raw, channel, first, count, DONE, argument)
                },
            )
        })?;
        self.flush_if(options.fua)
    }

    fn reset(&self) -> Result<()> {
        if !self.descriptor.can_reset {
            return Ok(());
        }
        on_a_reactor(|_| {
            // SAFETY: the request borrows nothing.
            self.request((&"Bdev::reset", 0, 0), |raw, channel, argument| unsafe {
                sys::spdk_bdev_reset(raw, channel, DONE, argument)
            })
        })
    }
}
