//! The layer that encrypts.

use rmi::block::{BlockDevice, Info, Result, WriteOptions, ZeroOptions};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::spdk::accel::XtsKey;

use crate::header::{DATA_START, Header};

/// What follows the header on `D`, with each block encrypted by AES-XTS under its own number.
///
/// A block that is all zeroes below reads as zeroes, so that a new volume is empty and stays thin.
pub struct Encrypted<D> {
    base: D,
    key: XtsKey,
    info: Info,
}

impl<D: BlockDevice> Encrypted<D> {
    /// `header` is that of `base`.
    pub fn new(base: D, header: &Header, key: XtsKey) -> Self {
        let (below, block) = (base.info(), u64::from(header.block_size));
        let size = below.size.saturating_sub(DATA_START) / block * block;
        let info = below
            .with_id(header.id)
            .with_size(size)
            .with_block_size(header.block_size);
        Self {
            base,
            key,
            info: info.with_max_transfer(1 << 20),
        }
    }

    /// The number of the block at `offset`, and the size of a block.
    fn block_at(&self, offset: u64) -> (u64, usize) {
        (
            offset / u64::from(self.info.block_size),
            self.info.block_size as usize,
        )
    }
}

impl<D: BlockDevice> BlockDevice for Encrypted<D> {
    fn info(&self) -> Info {
        self.info
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
        self.info.check_read(offset, into.len())?;
        let (first, block_size) = self.block_at(offset);
        let mut sealed = IoBuf::try_unzeroed(into.len())?;
        self.base.read(DATA_START + offset, sealed.bufs_mut())?;
        self.key
            .decrypt(into.reborrow(), sealed.bufs(), first, block_size)?;
        for (sealed, mut plain) in sealed.chunks(block_size).zip(into.chunks(block_size)) {
            if sealed.iter().all(|&byte| byte == 0) {
                plain.fill(0);
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info.check_write(offset, from.len())?;
        let (first, block_size) = self.block_at(offset);
        let mut sealed = IoBuf::try_unzeroed(from.len())?;
        self.key
            .encrypt(sealed.bufs_mut(), from, first, block_size)?;
        self.base.write(DATA_START + offset, sealed.bufs(), options)
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.info.check_change(offset, len)?;
        self.base.write_zeroes(DATA_START + offset, len, options)
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info.check_change(offset, len)?;
        self.base.discard(DATA_START + offset, len)
    }

    fn flush(&self) -> Result<()> {
        self.base.flush()
    }

    fn reset(&self) -> Result<()> {
        self.base.reset()
    }
}
