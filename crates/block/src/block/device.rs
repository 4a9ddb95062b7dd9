//! The trait.

use std::sync::Arc;

use rmi_io::raw::VolatileBufs;
use rmi_io::{Bufs, BufsMut, IoBuf};

use super::{ErrorKind, Extent, ExtentKind, Info, Result};

/// A disk. Every call but [`info`](Self::info) may park.
///
/// # Contract
///
/// - Many threads call at once, from any reactor. Requests that overlap in place and in time have
///   no order, and may mix.
/// - Offsets and lengths are in bytes. A request that is not in whole blocks, reaches past the end,
///   or would change a read-only device fails and changes nothing: start with one of [`Info`]'s
///   checks. An empty request that passes them succeeds.
/// - A call moves all of its bytes or fails. After a failed write, the blocks that it covered hold
///   anything.
/// - A write that has returned is seen by every later read. It is durable once a later
///   [`flush`](Self::flush) has returned, or at once with [`fua`](WriteOptions::fua).
/// - A call may give up when its thread's `CancelToken` is cancelled, with
///   [`ErrorKind::Cancelled`]. A flush should not.
///
/// [`conformance`](super::conformance) checks an implementation against this.
///
/// ```
/// # use rmi_block::block;
/// # use rmi_io::{Bufs, BufsMut};
/// use block::{BlockDevice, DeviceId, Info, Result, WriteOptions, conformance};
///
/// struct Zeroes;
///
/// impl BlockDevice for Zeroes {
///     fn info(&self) -> Info {
///         Info::new(DeviceId::from_name("zeroes"), 1 << 20, 512).with_read_only(true)
///     }
///
///     fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
///         self.info().check_read(offset, into.len())?;
///         into.fill(0);
///         Ok(())
///     }
///
///     fn write(&self, offset: u64, from: Bufs<'_>, _: WriteOptions) -> Result<()> {
///         self.info().check_write(offset, from.len())
///     }
///
///     fn flush(&self) -> Result<()> {
///         Ok(())
///     }
/// }
///
/// # use rmi_runtime as rmi;
/// rmi::Runtime::new()?.block_on(|| conformance::check(&Zeroes).assert_passed());
/// # Ok::<(), rmi::Error>(())
/// ```
pub trait BlockDevice: Send + Sync + 'static {
    /// Describes the device. It must be quick, and must not park. Only the size may ever change.
    fn info(&self) -> Info;

    /// Fills `into` with the bytes at `offset`.
    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()>;

    /// Stores `from` at `offset`. A device with a cache must honour `options.fua`, if only by
    /// flushing.
    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()>;

    /// Makes durable every change that returned before this call began, whoever made it.
    fn flush(&self) -> Result<()>;

    /// Says that a range is no longer needed. It then holds anything, until it is written again.
    /// By default this checks the range and keeps the data.
    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info().check_change(offset, len)
    }

    /// Makes a range read as zeroes. By default this writes them.
    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        fill_with_zeroes(self, offset, len)?;
        if options.fua { self.flush() } else { Ok(()) }
    }

    /// Like [`write_zeroes`](Self::write_zeroes), if that is much quicker than writing them.
    /// Otherwise it fails with `Unsupported` and changes nothing, as it does by default.
    fn write_zeroes_quickly(&self, offset: u64, len: u64, _options: ZeroOptions) -> Result<()> {
        self.info().check_change(offset, len)?;
        Err(ErrorKind::Unsupported.into())
    }

    /// Says what a range begins with, so that a copy can skip holes and zeroes. The answer covers
    /// whole blocks: at least one unless `len` is 0, and at most `len` bytes. It may be shorter
    /// than the true run. By default everything is data.
    fn extent_at(&self, offset: u64, len: u64) -> Result<Extent> {
        self.info().check_range(offset, len)?;
        Ok(Extent::new(ExtentKind::Data, len))
    }

    /// Recovers from a fault, as a controller reset does. Calls in flight may fail, and changes
    /// that have returned stay. By default this does nothing.
    fn reset(&self) -> Result<()> {
        Ok(())
    }

    /// Tries a [`read`](Self::read) straight into a VM's memory, and says whether it has succeeded. If not,
    /// the caller makes an ordinary one. This is for the devices of this crate that never look at their data.
    #[doc(hidden)]
    fn try_read_volatile(&self, _offset: u64, _into: VolatileBufs<'_>) -> bool {
        false
    }

    /// The same, for a [`write`](Self::write) without FUA.
    #[doc(hidden)]
    fn try_write_volatile(&self, _offset: u64, _from: VolatileBufs<'_>) -> bool {
        false
    }
}

pub(super) fn fill_with_zeroes<D>(device: &D, offset: u64, len: u64) -> Result<()>
where
    D: BlockDevice + ?Sized,
{
    let info = device.info();
    info.check_change(offset, len)?;
    let step = info.transfer_size(1 << 20);
    let zeroes = IoBuf::try_new(len.min(step as u64) as usize)?;
    for at in (offset..offset + len).step_by(step) {
        let count = (offset + len - at).min(step as u64) as usize;
        device.write(at, zeroes.bufs().split_at(count).0, WriteOptions::new())?;
        // A write need not park, and there may be millions.
        rmi_runtime::raw::waiting::spend(64);
    }
    Ok(())
}

/// How to write. No method parks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriteOptions {
    /// Forced unit access: the data is durable when the call returns.
    pub fua: bool,
}

impl WriteOptions {
    /// An ordinary write.
    pub const fn new() -> Self {
        Self { fua: false }
    }

    /// Sets [`fua`](Self::fua).
    #[must_use]
    pub const fn with_fua(self, fua: bool) -> Self {
        Self { fua }
    }
}

/// How to write zeroes. No method parks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ZeroOptions {
    /// Forced unit access: the zeroes are durable when the call returns.
    pub fua: bool,
    /// The device may free the range's space, so that a later write there could find none.
    pub may_discard: bool,
}

impl ZeroOptions {
    /// Zeroes that keep their space, and are durable after a flush.
    pub const fn new() -> Self {
        Self {
            fua: false,
            may_discard: false,
        }
    }

    /// Sets [`fua`](Self::fua).
    #[must_use]
    pub const fn with_fua(self, fua: bool) -> Self {
        Self { fua, ..self }
    }

    /// Sets [`may_discard`](Self::may_discard).
    #[must_use]
    pub const fn with_may_discard(self, may_discard: bool) -> Self {
        Self {
            may_discard,
            ..self
        }
    }
}

macro_rules! forward {
    ($pointer:ident) => {
        #[warn(clippy::missing_trait_methods)]
        impl<D: BlockDevice + ?Sized> BlockDevice for $pointer<D> {
            fn info(&self) -> Info {
                (**self).info()
            }

            fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
                (**self).read(offset, into)
            }

            fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
                (**self).write(offset, from, options)
            }

            fn flush(&self) -> Result<()> {
                (**self).flush()
            }

            fn discard(&self, offset: u64, len: u64) -> Result<()> {
                (**self).discard(offset, len)
            }

            fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
                (**self).write_zeroes(offset, len, options)
            }

            fn write_zeroes_quickly(&self, at: u64, len: u64, options: ZeroOptions) -> Result<()> {
                (**self).write_zeroes_quickly(at, len, options)
            }

            fn extent_at(&self, offset: u64, len: u64) -> Result<Extent> {
                (**self).extent_at(offset, len)
            }

            fn reset(&self) -> Result<()> {
                (**self).reset()
            }

            fn try_read_volatile(&self, offset: u64, into: VolatileBufs<'_>) -> bool {
                (**self).try_read_volatile(offset, into)
            }

            fn try_write_volatile(&self, offset: u64, from: VolatileBufs<'_>) -> bool {
                (**self).try_write_volatile(offset, from)
            }
        }
    };
}

forward!(Arc);
forward!(Box);
