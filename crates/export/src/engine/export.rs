//! A device, as a server offers it.

use std::sync::Arc;
use std::{fmt, io};

use rmi_block::block::{BlockDevice, Info};

use super::invalid;

#[derive(Clone)]
pub(crate) struct Export {
    /// Only NBD's clients choose by name.
    pub(crate) name: String,
    pub(super) device: Arc<dyn BlockDevice>,
    pub(crate) read_only: bool,
}

impl Export {
    /// The unit in which guests and the kernel count.
    pub(crate) const SECTOR: u32 = 512;

    pub(crate) fn new(device: impl BlockDevice) -> Self {
        Self {
            name: String::new(),
            device: Arc::new(device),
            read_only: false,
        }
    }

    pub(crate) fn info(&self) -> Info {
        let info = self.device.info();
        info.with_read_only(info.read_only || self.read_only)
    }

    /// Fails unless `protocol`, which takes blocks of up to `largest_block`, can describe the device.
    pub(crate) fn check(&self, protocol: &str, largest_block: u32) -> io::Result<Info> {
        let info = self.info();
        info.validate()?;
        let block = info.block_size;
        if !block.is_power_of_two() || block > largest_block {
            return Err(invalid(format!(
                "{protocol} needs a block size that is a power of two up to {largest_block}, not {block}"
            )));
        }
        match i64::try_from(info.size) {
            Ok(_) => Ok(info),
            Err(_) => Err(invalid(format!(
                "{protocol} clients need a size under 8 EiB"
            ))),
        }
    }

    /// Like [`check`](Self::check), for a protocol that counts in sectors. Returns the info as
    /// its clients see it, with blocks of at least a sector.
    pub(crate) fn check_sectors(&self, protocol: &str, largest_block: u32) -> io::Result<Info> {
        let info = self.check(protocol, largest_block)?;
        if info.size == 0 || !info.size.is_multiple_of(Self::SECTOR.into()) {
            return Err(invalid(format!(
                "{protocol} needs whole sectors of 512 bytes, but the size is {}; make it {}",
                info.size,
                info.size.max(1).next_multiple_of(Self::SECTOR.into())
            )));
        }
        let block = info.block_size.max(Self::SECTOR);
        let preferred = info.preferred_block_size.clamp(block, 1 << 16);
        Ok(info
            .with_block_size(block)
            .with_preferred_block_size(preferred.next_power_of_two()))
    }
}

impl fmt::Display for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => f.write_str("the disk"),
            name => write!(f, "the export {name:?}"),
        }
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
