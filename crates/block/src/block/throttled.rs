//! A device with a cap on its requests and bytes.

use std::sync::Arc;

use rmi_io::raw::VolatileBufs;
use rmi_io::{Bufs, BufsMut};
use rmi_sync::RateLimiter;

use super::{BlockDevice, Extent, Info, Result, WriteOptions, ZeroOptions};

/// Caps another device in requests and in bytes each second. A request over the cap parks, and fails with
/// `Cancelled` if its token is cancelled meanwhile.
///
/// Reads, writes, discards and writes of zeroes count as requests, and only the first two have bytes.
/// A flush is never held back. The device keeps its id, since its data is the same. Several devices can
/// share a limiter, and [`RateLimiter::set_rate`] changes a cap that is in use.
///
/// ```
/// # use rmi_block::block;
/// # use rmi_sync::RateLimiter;
/// use block::{BlockDevice, MemoryDevice, Throttled};
///
/// let disk = Throttled::new(MemoryDevice::new(1 << 20, 512)?)
///     .with_requests(RateLimiter::new(5000))
///     .with_bytes(RateLimiter::new(100 << 20));
/// disk.read(0, (&mut [0; 512]).into())?;
/// # Ok::<(), block::Error>(())
/// ```
#[derive(Debug)]
pub struct Throttled<D> {
    device: D,
    requests: Option<Arc<RateLimiter>>,
    bytes: Option<Arc<RateLimiter>>,
}

impl<D: BlockDevice> Throttled<D> {
    /// A device without caps so far. Never parks.
    pub fn new(device: D) -> Self {
        Self {
            device,
            requests: None,
            bytes: None,
        }
    }

    /// Takes one unit from `limiter` for each request. Never parks.
    #[must_use]
    pub fn with_requests(mut self, limiter: impl Into<Arc<RateLimiter>>) -> Self {
        self.requests = Some(limiter.into());
        self
    }

    /// Takes one unit from `limiter` for each byte that is read or written. Never parks.
    #[must_use]
    pub fn with_bytes(mut self, limiter: impl Into<Arc<RateLimiter>>) -> Self {
        self.bytes = Some(limiter.into());
        self
    }

    /// The device below. Never parks.
    pub fn get_ref(&self) -> &D {
        &self.device
    }

    fn admit(&self, bytes: usize) -> Result<()> {
        for (limiter, units) in [(&self.requests, 1), (&self.bytes, bytes as u64)] {
            limiter.as_ref().map_or(Ok(()), |it| it.acquire(units))?;
        }
        Ok(())
    }

    /// A direct transfer may be tried in vain and then repeated, so under a cap it would count twice.
    fn is_uncapped(&self) -> bool {
        self.requests.is_none() && self.bytes.is_none()
    }
}

#[warn(clippy::missing_trait_methods)]
impl<D: BlockDevice> BlockDevice for Throttled<D> {
    fn info(&self) -> Info {
        self.device.info()
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.info().check_read(offset, into.len())?;
        self.admit(into.len())?;
        self.device.read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info().check_write(offset, from.len())?;
        self.admit(from.len())?;
        self.device.write(offset, from, options)
    }

    fn flush(&self) -> Result<()> {
        self.device.flush()
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info().check_change(offset, len)?;
        self.admit(0)?;
        self.device.discard(offset, len)
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.info().check_change(offset, len)?;
        self.admit(0)?;
        self.device.write_zeroes(offset, len, options)
    }

    fn write_zeroes_quickly(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.info().check_change(offset, len)?;
        self.admit(0)?;
        self.device.write_zeroes_quickly(offset, len, options)
    }

    fn extent_at(&self, offset: u64, len: u64) -> Result<Extent> {
        self.device.extent_at(offset, len)
    }

    fn reset(&self) -> Result<()> {
        self.device.reset()
    }

    fn try_read_volatile(&self, offset: u64, into: VolatileBufs<'_>) -> bool {
        self.is_uncapped() && self.device.try_read_volatile(offset, into)
    }

    fn try_write_volatile(&self, offset: u64, from: VolatileBufs<'_>) -> bool {
        self.is_uncapped() && self.device.try_write_volatile(offset, from)
    }
}
