//! Requests, and their replies.

use super::{ALLOCATION_ID, take};

const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const CHUNK_MAGIC: u32 = 0x668e_33ef;

pub mod error {
    pub const ENOMEM: u32 = 12;
    pub const EINVAL: u32 = 22;
    pub const ENOSPC: u32 = 28;
    pub const ENOTSUP: u32 = 95;
    pub const ESHUTDOWN: u32 = 108;
}

/// What a client has asked for in its handshake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extensions {
    pub is_structured: bool,
    pub has_allocation: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    Trim,
    Cache,
    WriteZeroes,
    BlockStatus,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub command: Command,
    flags: u16,
    pub cookie: u64,
    pub offset: u64,
    pub len: u32,
}

impl Request {
    pub const SIZE: usize = 28;
    const FUA: u16 = 1 << 0;
    const NO_HOLE: u16 = 1 << 1;
    const DONT_FRAGMENT: u16 = 1 << 2;
    const ONE_EXTENT: u16 = 1 << 3;
    const FAST_ZERO: u16 = 1 << 4;

    /// `None` if the magic number is wrong.
    #[inline]
    pub fn parse(bytes: [u8; Self::SIZE]) -> Option<Self> {
        let bytes = &mut &bytes[..];
        take(bytes).filter(|magic| *magic == REQUEST_MAGIC.to_be_bytes())?;
        Some(Self {
            flags: u16::from_be_bytes(take(bytes)?),
            command: match u16::from_be_bytes(take(bytes)?) {
                0 => Command::Read,
                1 => Command::Write,
                2 => Command::Disconnect,
                3 => Command::Flush,
                4 => Command::Trim,
                5 => Command::Cache,
                6 => Command::WriteZeroes,
                7 => Command::BlockStatus,
                _ => Command::Unknown,
            },
            cookie: u64::from_be_bytes(take(bytes)?),
            offset: u64::from_be_bytes(take(bytes)?),
            len: u32::from_be_bytes(take(bytes)?),
        })
    }

    /// Whether the command is known and agreed on, and has only flags and fields that apply to it.
    pub fn is_well_formed(&self, agreed: Extensions) -> bool {
        let stray_flags = self.flags & !Self::FUA;
        match self.command {
            Command::Unknown => false,
            Command::Flush => stray_flags == 0 && (self.offset, self.len) == (0, 0),
            Command::Read if agreed.is_structured => stray_flags & !Self::DONT_FRAGMENT == 0,
            Command::WriteZeroes => stray_flags & !(Self::NO_HOLE | Self::FAST_ZERO) == 0,
            Command::BlockStatus => {
                agreed.has_allocation && self.len > 0 && stray_flags & !Self::ONE_EXTENT == 0
            }
            _ => stray_flags == 0,
        }
    }

    pub fn has_fua(&self) -> bool {
        self.flags & Self::FUA != 0
    }

    /// The request for the first `most` bytes, with no flags, and the one for any that are left.
    pub fn split(&self, most: usize) -> (Self, Option<Self>) {
        let len = self.len.min(most as u32);
        let rest = Self {
            offset: self.offset + u64::from(len),
            len: self.len - len,
            ..*self
        };
        let first = Self {
            flags: 0,
            len,
            ..*self
        };
        (first, (rest.len > 0).then_some(rest))
    }

    /// A flush with the same cookie.
    pub fn as_flush(&self) -> Self {
        Self {
            command: Command::Flush,
            flags: 0,
            cookie: self.cookie,
            offset: 0,
            len: 0,
        }
    }

    pub fn forbids_holes(&self) -> bool {
        self.flags & Self::NO_HOLE != 0
    }

    pub fn wants_fast_zero(&self) -> bool {
        self.flags & Self::FAST_ZERO != 0
    }

    pub fn wants_one_extent(&self) -> bool {
        self.flags & Self::ONE_EXTENT != 0
    }

    /// Whether each piece of this read may have a header of its own.
    pub fn allows_chunks(&self, agreed: Extensions) -> bool {
        agreed.is_structured && self.flags & Self::DONT_FRAGMENT == 0
    }

    /// The bytes that follow the header, whether or not the request is valid.
    pub fn payload_len(&self) -> usize {
        if self.command == Command::Write {
            self.len as usize
        } else {
            0
        }
    }

    /// The bytes of data in the request or in its reply.
    pub fn data_len(&self) -> usize {
        if self.command == Command::Read {
            self.len as usize
        } else {
            self.payload_len()
        }
    }
}

/// One entry in the data of a reply to `BLOCK_STATUS`.
pub fn extent(len: u32, is_hole: bool, is_zero: bool) -> [u8; 8] {
    (u64::from(len) << 32 | u64::from(is_zero) << 1 | u64::from(is_hole)).to_be_bytes()
}

/// What comes before a reply's data.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    bytes: [u8; 28],
    len: usize,
}

impl Header {
    #[inline]
    fn and<const N: usize>(mut self, bytes: [u8; N]) -> Self {
        self.bytes[self.len..][..N].copy_from_slice(&bytes);
        self.len += N;
        self
    }

    /// Of the reply to `request`: an error, or else this many bytes of data. Only a chunk of a read
    /// can be other than the last.
    #[inline]
    pub fn new(
        request: &Request,
        agreed: Extensions,
        outcome: Result<u32, u32>,
        is_last: bool,
    ) -> Self {
        const NONE: u16 = 0;
        const OFFSET_DATA: u16 = 1;
        const BLOCK_STATUS: u16 = 5;
        const ERROR: u16 = 1 << 15 | 1;
        let (empty, cookie) = (Self::default(), request.cookie.to_be_bytes());
        if !agreed.is_structured || !matches!(request.command, Command::Read | Command::BlockStatus)
        {
            let error = outcome.err().unwrap_or(0).to_be_bytes();
            return empty.and(REPLY_MAGIC.to_be_bytes()).and(error).and(cookie);
        }
        let chunk = |kind: u16, len: u32| {
            let front = empty
                .and(CHUNK_MAGIC.to_be_bytes())
                .and(u16::from(is_last).to_be_bytes());
            front
                .and(kind.to_be_bytes())
                .and(cookie)
                .and(len.to_be_bytes())
        };
        match (outcome, request.command) {
            // The last two bytes are the length of a message.
            (Err(error), _) => chunk(ERROR, 6).and(error.to_be_bytes()).and([0; 2]),
            (Ok(0), _) => chunk(NONE, 0),
            (Ok(len), Command::Read) => {
                chunk(OFFSET_DATA, 8 + len).and(request.offset.to_be_bytes())
            }
            (Ok(len), _) => chunk(BLOCK_STATUS, 4 + len).and(ALLOCATION_ID.to_be_bytes()),
        }
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
