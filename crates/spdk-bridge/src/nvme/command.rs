//! NVMe's I/O commands, as data that any thread can submit.
//!
//! The driver's own builders are not used. They read the namespace, which the admin thread may be
//! rebuilding, and take a length in bytes from a block size that the target can change.

use std::ptr;

use libc::iovec;

use crate::sys;

pub(super) struct Command {
    pub(super) words: [u32; 16],
    pub(super) data: iovec,
}

const NO_DATA: iovec = iovec {
    iov_base: ptr::null_mut(),
    iov_len: 0,
};

/// A run of blocks: the first, and how many.
pub(super) type Blocks = (u64, u32);

impl Command {
    fn new(opcode: u32, namespace: u32, operands: [u32; 3], data: iovec) -> Self {
        let mut words = [0; 16];
        words[..2].copy_from_slice(&[opcode, namespace]);
        words[10..13].copy_from_slice(&operands);
        Self { words, data }
    }

    fn on_blocks(opcode: u32, namespace: u32, (first, count): Blocks, data: iovec) -> Self {
        debug_assert!((1..=1 << 16).contains(&count));
        let operands = [first as u32, (first >> 32) as u32, count - 1];
        Self::new(opcode, namespace, operands, data)
    }

    pub(super) fn read(namespace: u32, blocks: Blocks, into: iovec) -> Self {
        Self::on_blocks(sys::SPDK_NVME_OPC_READ, namespace, blocks, into)
    }

    pub(super) fn write(namespace: u32, blocks: Blocks, from: iovec, fua: bool) -> Self {
        let mut command = Self::on_blocks(sys::SPDK_NVME_OPC_WRITE, namespace, blocks, from);
        command.words[12] |= u32::from(fua) * sys::SPDK_NVME_IO_FLAGS_FORCE_UNIT_ACCESS;
        command
    }

    pub(super) fn write_zeroes(namespace: u32, blocks: Blocks) -> Self {
        Self::on_blocks(sys::SPDK_NVME_OPC_WRITE_ZEROES, namespace, blocks, NO_DATA)
    }

    pub(super) fn flush(namespace: u32) -> Self {
        Self::new(sys::SPDK_NVME_OPC_FLUSH, namespace, [0; 3], NO_DATA)
    }

    /// `range` holds one [`range_of`].
    pub(super) fn deallocate(namespace: u32, range: iovec) -> Self {
        let opcode = sys::SPDK_NVME_OPC_DATASET_MANAGEMENT;
        let operands = [0, sys::SPDK_NVME_DSM_ATTR_DEALLOCATE, 0];
        Self::new(opcode, namespace, operands, range)
    }
}

/// A range of the Dataset Management command.
pub(super) fn range_of((first, count): Blocks) -> [u8; 16] {
    (u128::from(first) << 64 | u128::from(count) << 32).to_le_bytes()
}
