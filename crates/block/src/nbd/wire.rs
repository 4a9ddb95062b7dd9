//! The bytes of the NBD protocol: fixed newstyle, with simple replies. All numbers are big-endian.
//!
//! This module does no I/O and uses only std, since the fuzzer includes it by path.

const SERVER_MAGIC: &[u8; 8] = b"NBDMAGIC";
const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;

const FIXED_NEWSTYLE: u16 = 1 << 0;
const NO_ZEROES: u16 = 1 << 1;

/// The protocol's limit on strings.
pub const LONGEST_NAME: usize = 4096;

pub mod option {
    pub const EXPORT_NAME: u32 = 1;
    pub const ABORT: u32 = 2;
    pub const LIST: u32 = 3;
    pub const INFO: u32 = 6;
    pub const GO: u32 = 7;
}

pub mod answer {
    pub const ACK: u32 = 1;
    pub const SERVER: u32 = 2;
    pub const INFO: u32 = 3;
    pub const UNSUPPORTED: u32 = 1 << 31 | 1;
    pub const INVALID: u32 = 1 << 31 | 3;
    pub const UNKNOWN: u32 = 1 << 31 | 6;
    pub const TOO_BIG: u32 = 1 << 31 | 9;
}

pub mod export_flag {
    pub const HAS_FLAGS: u16 = 1 << 0;
    pub const READ_ONLY: u16 = 1 << 1;
    pub const SEND_FLUSH: u16 = 1 << 2;
    pub const SEND_FUA: u16 = 1 << 3;
    pub const SEND_TRIM: u16 = 1 << 5;
    pub const SEND_WRITE_ZEROES: u16 = 1 << 6;
    pub const CAN_MULTI_CONN: u16 = 1 << 8;
}

pub mod error {
    pub const EPERM: u32 = 1;
    pub const EIO: u32 = 5;
    pub const ENOMEM: u32 = 12;
    pub const EINVAL: u32 = 22;
    pub const ENOSPC: u32 = 28;
    pub const ESHUTDOWN: u32 = 108;
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (front, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*front)
}

/// What the server says first.
pub fn greeting() -> Vec<u8> {
    let flags = (FIXED_NEWSTYLE | NO_ZEROES).to_be_bytes();
    [&SERVER_MAGIC[..], OPTION_MAGIC, &flags].concat()
}

/// What the client says first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientFlags {
    /// It understands replies to options.
    pub is_fixed: bool,
    /// It expects 124 zeroes at the end of the answer to `EXPORT_NAME`.
    pub wants_zeroes: bool,
}

impl ClientFlags {
    /// `None` if there is an unknown flag.
    pub fn parse(bytes: [u8; 4]) -> Option<Self> {
        let flags = u16::try_from(u32::from_be_bytes(bytes)).ok()?;
        (flags & !(FIXED_NEWSTYLE | NO_ZEROES) == 0).then_some(Self {
            is_fixed: flags & FIXED_NEWSTYLE != 0,
            wants_zeroes: flags & NO_ZEROES == 0,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptionHeader {
    pub option: u32,
    /// Of the data that follows.
    pub len: u32,
}

impl OptionHeader {
    /// `None` if the magic number is wrong.
    pub fn parse(bytes: [u8; 16]) -> Option<Self> {
        let bytes = &mut &bytes[..];
        take(bytes).filter(|magic| magic == OPTION_MAGIC)?;
        let option = u32::from_be_bytes(take(bytes)?);
        let len = u32::from_be_bytes(take(bytes)?);
        Some(Self { option, len })
    }
}

/// The data of `INFO` and `GO`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query<'a> {
    pub name: &'a [u8],
    pub wants_name: bool,
}

const INFO_EXPORT: [u8; 2] = [0, 0];
const INFO_NAME: [u8; 2] = [0, 1];
const INFO_BLOCK_SIZE: [u8; 2] = [0, 3];

impl<'a> Query<'a> {
    /// `None` unless the lengths add up.
    pub fn parse(mut data: &'a [u8]) -> Option<Self> {
        let name_len = u32::from_be_bytes(take(&mut data)?);
        let (name, mut rest) = data.split_at_checked(name_len as usize)?;
        let count = u16::from_be_bytes(take(&mut rest)?);
        let wants_name = rest.chunks(2).any(|wanted| wanted == INFO_NAME);
        (rest.len() == 2 * usize::from(count)).then_some(Self { name, wants_name })
    }
}

/// A reply to an option, with data that is the concatenation of `parts`.
pub fn option_reply(option: u32, answer: u32, parts: &[&[u8]]) -> Vec<u8> {
    let data = parts.concat();
    let fields = [option, answer, data.len() as u32].map(u32::to_be_bytes);
    [
        &OPTION_REPLY_MAGIC.to_be_bytes(),
        fields.as_flattened(),
        &data,
    ]
    .concat()
}

/// One entry of the answer to `LIST`.
pub fn listed_export(name: &str) -> Vec<u8> {
    let len = (name.len() as u32).to_be_bytes();
    option_reply(option::LIST, answer::SERVER, &[&len, name.as_bytes()])
}

/// What a client is told of an export.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub size: u64,
    pub flags: u16,
    /// The least block, the preferred block and the longest payload.
    pub sizes: [u32; 3],
}

impl Offer {
    /// The whole answer to `INFO` or `GO`. The protocol lets the sizes be sent unasked.
    pub fn describe(&self, option: u32, query: Query<'_>) -> Vec<u8> {
        let info = |parts: &[&[u8]]| option_reply(option, answer::INFO, parts);
        let mut bytes = info(&[
            &INFO_EXPORT,
            &self.size.to_be_bytes(),
            &self.flags.to_be_bytes(),
        ]);
        bytes.extend(info(&[
            &INFO_BLOCK_SIZE,
            self.sizes.map(u32::to_be_bytes).as_flattened(),
        ]));
        if query.wants_name {
            bytes.extend(info(&[&INFO_NAME, query.name]));
        }
        bytes.extend(option_reply(option, answer::ACK, &[]));
        bytes
    }

    /// The answer to `EXPORT_NAME`.
    pub fn describe_briefly(&self, client: ClientFlags) -> Vec<u8> {
        let zeroes: &[u8] = if client.wants_zeroes { &[0; 124] } else { &[] };
        [
            &self.size.to_be_bytes()[..],
            &self.flags.to_be_bytes(),
            zeroes,
        ]
        .concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    Trim,
    WriteZeroes,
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
                6 => Command::WriteZeroes,
                _ => Command::Unknown,
            },
            cookie: u64::from_be_bytes(take(bytes)?),
            offset: u64::from_be_bytes(take(bytes)?),
            len: u32::from_be_bytes(take(bytes)?),
        })
    }

    /// Whether the command is known, and has only flags and fields that apply to it.
    pub fn is_well_formed(&self) -> bool {
        let stray_flags = self.flags & !Self::FUA;
        match self.command {
            Command::Unknown => false,
            Command::Flush => stray_flags == 0 && (self.offset, self.len) == (0, 0),
            Command::WriteZeroes => stray_flags & !Self::NO_HOLE == 0,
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

/// A simple reply. Data follows only if `error` is 0.
#[inline]
pub fn reply(cookie: u64, error: u32) -> [u8; 16] {
    (u128::from(REPLY_MAGIC) << 96 | u128::from(error) << 64 | u128::from(cookie)).to_be_bytes()
}
