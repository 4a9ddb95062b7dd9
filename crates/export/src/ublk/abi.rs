//! The numbers and layouts of the kernel's `linux/ublk_cmd.h`.

use rustix::ioctl::opcode::{read, read_write};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const GET_INFO: u32 = read::<Order>(b'u', 0x02);
pub(super) const ADD: u32 = read_write::<Order>(b'u', 0x04);
pub(super) const DELETE: u32 = read_write::<Order>(b'u', 0x05);
pub(super) const START: u32 = read_write::<Order>(b'u', 0x06);
pub(super) const SET_GEOMETRY: u32 = read_write::<Order>(b'u', 0x08);
pub(super) const GET_GEOMETRY: u32 = read::<Order>(b'u', 0x09);
pub(super) const BEGIN_RECOVERY: u32 = read_write::<Order>(b'u', 0x10);
pub(super) const END_RECOVERY: u32 = read_write::<Order>(b'u', 0x11);
/// Since Linux 6.9.
pub(super) const DELETE_AT_ONCE: u32 = read::<Order>(b'u', 0x14);
pub(super) const FETCH: u32 = read_write::<Answer>(b'u', 0x20);
pub(super) const ANSWER_AND_FETCH: u32 = read_write::<Answer>(b'u', 0x21);

/// The disk outlives its server, and the requests that were running go to the next.
pub(super) const RECOVERABLE: u64 = 1 << 3 | 1 << 4;
pub(super) const ENCODED_COMMANDS: u64 = 1 << 6;

pub(super) mod state {
    pub const DEAD: u16 = 0;
    pub const LIVE: u16 = 1;
    pub const QUIESCED: u16 = 2;
}

pub(super) mod attribute {
    pub const READ_ONLY: u32 = 1 << 0;
    pub const HAS_CACHE: u32 = 1 << 2;
    pub const HAS_FUA: u32 = 1 << 3;
}

pub(super) mod operation {
    pub const READ: u8 = 0;
    pub const WRITE: u8 = 1;
    pub const FLUSH: u8 = 2;
    pub const DISCARD: u8 = 3;
    pub const WRITE_ZEROES: u8 = 5;
}

/// The kernel spaces the queues' tables of requests for this depth.
pub(super) const DEEPEST_QUEUE: usize = 4096;

/// A command to `/dev/ublk-control`.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Order {
    pub(super) device: u32,
    pub(super) queue: u16,
    pub(super) len: u16,
    pub(super) address: u64,
    pub(super) data: [u64; 2],
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct DeviceInfo {
    pub(super) queues: u16,
    pub(super) depth: u16,
    pub(super) state: u16,
    pub(super) _padding: u16,
    pub(super) longest_request: u32,
    pub(super) number: u32,
    pub(super) server_pid: i32,
    pub(super) _more_padding: u32,
    pub(super) flags: u64,
    /// The kernel keeps this for the server.
    pub(super) label: u64,
    pub(super) _reserved: [u64; 3],
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Geometry {
    pub(super) len: u32,
    /// Bit 0 stands for the fields up to `boundary_mask`, and bit 1 for the rest.
    pub(super) parts: u32,
    pub(super) attributes: u32,
    /// Of the logical block, the physical one, the best request and the least good one.
    pub(super) size_shifts: [u8; 4],
    pub(super) most_sectors: u32,
    pub(super) chunk_sectors: u32,
    pub(super) sectors: u64,
    pub(super) boundary_mask: u64,
    pub(super) discard_alignment: u32,
    pub(super) discard_granularity: u32,
    pub(super) most_discard_sectors: u32,
    pub(super) most_zeroes_sectors: u32,
    pub(super) most_discard_ranges: u16,
    pub(super) _reserved: [u16; 3],
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Request {
    /// The operation is the low byte.
    pub(super) flags: u32,
    pub(super) sectors: u32,
    pub(super) first_sector: u64,
    _address: u64,
}

impl Request {
    pub(super) const FUA: u32 = 1 << 13;
    pub(super) const KEEP_SPACE: u32 = 1 << 15;
}

/// A command to a queue.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Answer {
    pub(super) queue: u16,
    pub(super) tag: u16,
    /// The bytes moved, or a negative error number.
    pub(super) result: i32,
    pub(super) buffer: u64,
}
