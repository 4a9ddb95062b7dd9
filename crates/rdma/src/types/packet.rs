//! The packets that links carry: a header of 28 bytes, little-endian, and a body.
//!
//! | Bytes | Field |
//! | --- | --- |
//! | 0 | kind |
//! | 1 | flags |
//! | 2, 3 | receive credits granted, and unused ones given back |
//! | 4-5 | tag |
//! | 6-7 | a request's shard, a reply's status, or a budget's purpose |
//! | 8-11 | a call's id |
//! | 12-15 | the whole message's length, or a number of bytes |
//! | 16-19 | its number in its channel |
//! | 20-23 | the number that the sender expects next, which acknowledges all before it |
//! | 24-27 | the milliseconds until a request's deadline, or 0 |

/// The longest packet, and so the size of a receive slot.
pub(crate) const PACKET_BYTES: usize = 8192;
pub(crate) const HEADER_BYTES: usize = 28;
pub(crate) const BODY_BYTES: usize = PACKET_BYTES - HEADER_BYTES;
pub(crate) const ANY_SHARD: u16 = u16::MAX;
/// What a message costs beyond its length. It stands for its record at the receiver.
pub(crate) const OVERHEAD_BYTES: usize = 256;
/// The longest reason that a failed handler's caller is given.
pub(crate) const LONGEST_REASON: usize = 1024;

/// The first packet of a message.
pub(crate) const FIRST: u8 = 1;
/// The rest of the message will not come.
pub(crate) const ABORTED: u8 = 2;
/// The handler's token follows the caller.
pub(crate) const CANCELLABLE: u8 = 4;

/// What a message takes from its tag's window, and from its peer's budget.
pub(crate) fn cost(len: usize) -> usize {
    len + OVERHEAD_BYTES
}

/// How far one count that wraps is ahead of another, if it is not behind.
pub(crate) fn lead(count: u32, other: u32) -> Option<usize> {
    usize::try_from(count.wrapping_sub(other).cast_signed()).ok()
}

/// The first two belong to a link. The others belong to its channel, and are numbered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// Only credits and an acknowledgement, or a keepalive.
    #[default]
    Idle,
    /// The first packet each way. It is of full size, so that a wrong MTU shows. `len` and `call` are
    /// the grants for messages and for requests.
    Probe,
    Goodbye,
    /// `len` bytes of the tag's window are free again.
    Refund,
    /// The sender may have used `len` bytes of budget in all.
    Grant,
    /// It waits for the grant to reach `len`.
    Want,
    /// It will not use `len` bytes of its grant.
    GiveBack,
    /// The caller has stopped waiting.
    Cancel,
    /// It asks for an acknowledgement at once.
    Flush,
    /// Messages of the tag may have been lost when an earlier conversation ended.
    Gap,
    Message,
    Request,
    Reply,
}

const KINDS: [Kind; 13] = {
    use Kind::{
        Cancel, Flush, Gap, GiveBack, Goodbye, Grant, Idle, Message, Probe, Refund, Reply, Request,
        Want,
    };
    [
        Idle, Probe, Goodbye, Refund, Grant, Want, GiveBack, Cancel, Flush, Gap, Message, Request,
        Reply,
    ]
};

/// Messages and requests have a budget each, so that unread messages never hold up a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Traffic {
    Messages,
    Requests,
}

impl Traffic {
    pub(crate) const ALL: [Self; 2] = [Self::Messages, Self::Requests];

    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::Messages => Kind::Message,
            Self::Requests => Kind::Request,
        }
    }

    /// A `Grant`, a `Want` or a `GiveBack`.
    pub(crate) fn note(self, kind: Kind, len: u32) -> Header {
        Header {
            detail: self as u16,
            len,
            ..Header::of(kind)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Done,
    /// The body is the reason.
    Failed,
    NoHandler,
    ShuttingDown,
    /// The deadline or the cancellation came before the handler began.
    Expired,
    /// The handler ran, and the caller's budget had no room for its reply.
    Discarded,
}

impl Status {
    pub(crate) fn from_number(number: u16) -> Option<Self> {
        use Status::{Discarded, Done, Expired, Failed, NoHandler, ShuttingDown};
        [Done, Failed, NoHandler, ShuttingDown, Expired, Discarded]
            .get(usize::from(number))
            .copied()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    pub(crate) flags: u8,
    pub(crate) granted: u8,
    pub(crate) given_back: u8,
    pub(crate) tag: u16,
    pub(crate) detail: u16,
    pub(crate) call: u32,
    pub(crate) len: u32,
    pub(crate) number: u32,
    pub(crate) expected: u32,
    pub(crate) time_ms: u32,
}

impl Header {
    pub(crate) fn of(kind: Kind) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub(crate) fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[..4].copy_from_slice(&[self.kind as u8, self.flags, self.granted, self.given_back]);
        bytes[4..6].copy_from_slice(&self.tag.to_le_bytes());
        bytes[6..8].copy_from_slice(&self.detail.to_le_bytes());
        let words = [
            self.call,
            self.len,
            self.number,
            self.expected,
            self.time_ms,
        ];
        bytes[8..].copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
        bytes
    }

    /// The header, and the body.
    #[inline]
    pub(crate) fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (bytes, body) = packet.split_first_chunk::<HEADER_BYTES>()?;
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let header = Self {
            kind: *KINDS.get(usize::from(bytes[0]))?,
            flags: bytes[1],
            granted: bytes[2],
            given_back: bytes[3],
            tag: word(1) as u16,
            detail: (word(1) >> 16) as u16,
            call: word(2),
            len: word(3),
            number: word(4),
            expected: word(5),
            time_ms: word(6),
        };
        Some((header, body))
    }
}
