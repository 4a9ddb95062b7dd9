//! The packets that links carry: a header of 16 bytes, little-endian, and a body.
//!
//! | Bytes | Field |
//! | --- | --- |
//! | 0 | kind |
//! | 1 | 1 on the first packet of a message |
//! | 2, 3 | receive credits granted, and unused ones given back |
//! | 4-5 | tag |
//! | 6-7 | a request's shard, or a reply's status |
//! | 8-11 | a call's id |
//! | 12-15 | the whole message's length, or the bytes of window refunded |

use crate::wire::PACKET_BYTES;

pub(crate) const HEADER_BYTES: usize = 16;
pub(crate) const BODY_BYTES: usize = PACKET_BYTES - HEADER_BYTES;
pub(crate) const ANY_SHARD: u16 = u16::MAX;

/// What a message takes from its tag's window. The extra stands for its record at the receiver.
pub(crate) fn cost(len: usize) -> usize {
    len + 256
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// Only credits, or a keepalive.
    #[default]
    Idle,
    /// The first packet each way. It is of full size, so that a wrong MTU shows.
    Probe,
    Goodbye,
    Refund,
    Message,
    Request,
    Reply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Done,
    /// The body is the reason.
    Failed,
    NoHandler,
    ShuttingDown,
}

impl Status {
    pub(crate) fn from_number(number: u16) -> Option<Self> {
        [
            Self::Done,
            Self::Failed,
            Self::NoHandler,
            Self::ShuttingDown,
        ]
        .get(usize::from(number))
        .copied()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    pub(crate) is_first: bool,
    pub(crate) granted: u8,
    pub(crate) given_back: u8,
    pub(crate) tag: u16,
    pub(crate) detail: u16,
    pub(crate) call: u32,
    pub(crate) len: u32,
}

impl Header {
    pub(crate) fn of(kind: Kind) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    pub(crate) fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[..4].copy_from_slice(&[
            self.kind as u8,
            self.is_first.into(),
            self.granted,
            self.given_back,
        ]);
        bytes[4..6].copy_from_slice(&self.tag.to_le_bytes());
        bytes[6..8].copy_from_slice(&self.detail.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.call.to_le_bytes());
        bytes[12..].copy_from_slice(&self.len.to_le_bytes());
        bytes
    }

    /// The header, and the body.
    pub(crate) fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        use Kind::{Goodbye, Idle, Message, Probe, Refund, Reply, Request};
        let (&[kind, is_first @ (0 | 1), granted, given_back], rest) =
            packet.split_first_chunk()?
        else {
            return None;
        };
        let (tag, rest) = rest.split_first_chunk()?;
        let (detail, rest) = rest.split_first_chunk()?;
        let (call, rest) = rest.split_first_chunk()?;
        let (len, body) = rest.split_first_chunk()?;
        let header = Self {
            kind: *[Idle, Probe, Goodbye, Refund, Message, Request, Reply]
                .get(usize::from(kind))?,
            is_first: is_first == 1,
            granted,
            given_back,
            tag: u16::from_le_bytes(*tag),
            detail: u16::from_le_bytes(*detail),
            call: u32::from_le_bytes(*call),
            len: u32::from_le_bytes(*len),
        };
        Some((header, body))
    }
}
