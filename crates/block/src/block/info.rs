//! What a device says about itself, and the checks that follow from it.

use super::{DeviceId, Error, ErrorKind, Result};

/// When a device's data survives a power cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// After a flush, or a write with forced unit access.
    OnFlush,
    /// As soon as a write has returned.
    OnWrite,
    /// Never, by design, as in memory. A flush succeeds and does nothing.
    Volatile,
    /// It cannot be made sure, so a flush and a write with forced unit access fail.
    Unflushable,
}

/// A device's identity, geometry, limits and durability. No method parks.
///
/// ```
/// # use rmi_block::block::{DeviceId, Durability, Info};
/// let info = Info::new(DeviceId::from_name("scratch"), 1 << 30, 512)
///     .with_durability(Durability::Volatile);
/// assert!(info.check_read(512, 4096).is_ok());
/// assert!(info.check_read(100, 4096).is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// It stays the same for as long as the data does.
    pub id: DeviceId,
    /// In bytes, and a multiple of the block size.
    pub size: u64,
    /// Every offset and length is a multiple of this. With 1, any request will do.
    pub block_size: u32,
    /// Requests that are aligned to this multiple of the block size are the fastest.
    pub preferred_block_size: u32,
    /// The most bytes in one read or write, a multiple of the block size. Servers split longer ones.
    pub max_transfer: Option<usize>,
    /// Whether every change is refused.
    pub read_only: bool,
    /// When data survives a power cut.
    pub durability: Durability,
}

impl Info {
    /// A writable device that takes requests of any length, prefers 4 KiB, and needs flushing.
    pub const fn new(id: DeviceId, size: u64, block_size: u32) -> Self {
        Self {
            id,
            size,
            block_size,
            preferred_block_size: if 4096u32.is_multiple_of(block_size) {
                4096
            } else {
                block_size
            },
            max_transfer: None,
            read_only: false,
            durability: Durability::OnFlush,
        }
    }

    /// Sets [`id`](Self::id).
    #[must_use]
    pub const fn with_id(self, id: DeviceId) -> Self {
        Self { id, ..self }
    }

    /// Sets [`size`](Self::size).
    #[must_use]
    pub const fn with_size(self, size: u64) -> Self {
        Self { size, ..self }
    }

    /// Sets [`block_size`](Self::block_size), and the preferred one as [`new`](Self::new) does.
    #[must_use]
    pub const fn with_block_size(self, block_size: u32) -> Self {
        let preferred_block_size = Self::new(self.id, self.size, block_size).preferred_block_size;
        Self {
            block_size,
            preferred_block_size,
            ..self
        }
    }

    /// Sets [`preferred_block_size`](Self::preferred_block_size).
    #[must_use]
    pub const fn with_preferred_block_size(self, preferred_block_size: u32) -> Self {
        Self {
            preferred_block_size,
            ..self
        }
    }

    /// Sets [`max_transfer`](Self::max_transfer).
    #[must_use]
    pub const fn with_max_transfer(self, bytes: usize) -> Self {
        Self {
            max_transfer: Some(bytes),
            ..self
        }
    }

    /// Sets [`read_only`](Self::read_only).
    #[must_use]
    pub const fn with_read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Sets [`durability`](Self::durability).
    #[must_use]
    pub const fn with_durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Checks a read of `len` bytes.
    ///
    /// # Errors
    /// `OutOfRange` past the end. `InvalidInput` if it is not in whole blocks, or is too long.
    #[inline]
    pub fn check_read(&self, offset: u64, len: usize) -> Result<()> {
        self.check_range(offset, len as u64)?;
        match self.max_transfer {
            Some(most) if len > most => Err(invalid(format!(
                "a request of {len} bytes is longer than the device's limit of {most}; split it"
            ))),
            _ => Ok(()),
        }
    }

    /// Checks a write of `len` bytes.
    ///
    /// # Errors
    /// `ReadOnly`, or as for [`check_read`](Self::check_read).
    #[inline]
    pub fn check_write(&self, offset: u64, len: usize) -> Result<()> {
        self.check_writable()?;
        self.check_read(offset, len)
    }

    /// Checks a discard or a write of zeroes, which may have any length.
    ///
    /// # Errors
    /// As for [`check_write`](Self::check_write).
    #[inline]
    pub fn check_change(&self, offset: u64, len: u64) -> Result<()> {
        self.check_writable()?;
        self.check_range(offset, len)
    }

    #[inline]
    fn check_writable(&self) -> Result<()> {
        match self.read_only {
            true => Err(ErrorKind::ReadOnly.into()),
            false => Ok(()),
        }
    }

    /// Checks a request that changes nothing, and may have any length.
    ///
    /// # Errors
    /// `OutOfRange` past the end. `InvalidInput` if it is not in whole blocks.
    #[inline]
    pub fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        let (size, block) = (self.size, u64::from(self.block_size));
        if offset.checked_add(len).is_none_or(|end| end > size) {
            let message = format!("{len} bytes at offset {offset} reach past the end, at {size}");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        if !offset.is_multiple_of(block) || !len.is_multiple_of(block) {
            return Err(invalid(format!(
                "{len} bytes at offset {offset} are not whole blocks of {block} bytes"
            )));
        }
        Ok(())
    }

    /// Checks that the fields agree with each other, as a server does before it exports a device.
    ///
    /// # Errors
    /// `InvalidInput` if the block size is 0, or another size is not a multiple of it.
    pub fn validate(&self) -> Result<()> {
        let block = self.block_size;
        if block == 0 {
            return Err(invalid(
                "the block size is 0, but must be at least 1".to_owned(),
            ));
        }
        let multiples = [
            ("size", self.size, 0),
            ("preferred block size", self.preferred_block_size.into(), 1),
            (
                "longest transfer",
                self.max_transfer.map_or(block.into(), |most| most as u64),
                1,
            ),
        ];
        for (name, value, least) in multiples {
            if value < least || !value.is_multiple_of(block.into()) {
                return Err(invalid(format!(
                    "the {name} is {value}, but must be a whole number of {block}-byte blocks"
                )));
            }
        }
        Ok(())
    }

    /// The longest transfer that the device takes, up to `wanted`, but at least one block.
    pub fn transfer_size(&self, wanted: usize) -> usize {
        let block = (self.block_size as usize).max(1);
        let most = self.max_transfer.map_or(wanted, |most| most.min(wanted));
        (most / block).max(1) * block
    }
}

#[cold]
pub(super) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
