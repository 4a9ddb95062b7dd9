//! The handshake.

use super::{ALLOCATION_ID, take};

const SERVER_MAGIC: &[u8; 8] = b"NBDMAGIC";
const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;

const FIXED_NEWSTYLE: u16 = 1 << 0;
const NO_ZEROES: u16 = 1 << 1;

/// The protocol's limit on strings.
pub const LONGEST_NAME: usize = 4096;

pub mod option {
    pub const EXPORT_NAME: u32 = 1;
    pub const ABORT: u32 = 2;
    pub const LIST: u32 = 3;
    pub const STARTTLS: u32 = 5;
    pub const INFO: u32 = 6;
    pub const GO: u32 = 7;
    pub const STRUCTURED_REPLY: u32 = 8;
    pub const LIST_META_CONTEXT: u32 = 9;
    pub const SET_META_CONTEXT: u32 = 10;
}

pub mod answer {
    pub const ACK: u32 = 1;
    pub const SERVER: u32 = 2;
    pub const INFO: u32 = 3;
    pub const META_CONTEXT: u32 = 4;
    pub const UNSUPPORTED: u32 = 1 << 31 | 1;
    pub const INVALID: u32 = 1 << 31 | 3;
    pub const TLS_REQUIRED: u32 = 1 << 31 | 5;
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
    pub const SEND_DF: u16 = 1 << 7;
    pub const CAN_MULTI_CONN: u16 = 1 << 8;
    pub const SEND_CACHE: u16 = 1 << 10;
    pub const SEND_FAST_ZERO: u16 = 1 << 11;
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

/// The only metadata context, which tells holes and zeroes from data.
const ALLOCATION: &[u8] = b"base:allocation";

/// The data of `LIST_META_CONTEXT` and `SET_META_CONTEXT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextQuery<'a> {
    pub name: &'a [u8],
    pub wants_allocation: bool,
}

impl<'a> ContextQuery<'a> {
    /// `None` unless the lengths add up.
    pub fn parse(option: u32, mut data: &'a [u8]) -> Option<Self> {
        let string = |data: &mut &'a [u8]| {
            let len = u32::from_be_bytes(take(data)?);
            data.split_off(..len as usize)
        };
        let (name, count) = (string(&mut data)?, u32::from_be_bytes(take(&mut data)?));
        let is_list = option == option::LIST_META_CONTEXT;
        let mut wants_allocation = is_list && count == 0;
        for _ in 0..count {
            let wanted = string(&mut data)?;
            wants_allocation |= wanted == ALLOCATION || is_list && wanted == b"base:";
        }
        data.is_empty().then_some(Self {
            name,
            wants_allocation,
        })
    }

    /// The whole answer.
    pub fn answer(&self, option: u32) -> Vec<u8> {
        let id = if option == option::SET_META_CONTEXT {
            ALLOCATION_ID
        } else {
            0
        };
        let mut bytes = Vec::new();
        if self.wants_allocation {
            bytes = option_reply(
                option,
                answer::META_CONTEXT,
                &[&id.to_be_bytes(), ALLOCATION],
            );
        }
        bytes.extend(option_reply(option, answer::ACK, &[]));
        bytes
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
