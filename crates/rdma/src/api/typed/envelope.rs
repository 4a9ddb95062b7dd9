//! The bytes of typed requests and replies.
//!
//! Each is a mark, an envelope and the user's value, all in postcard's encoding, and then any bulk data that
//! is short enough to ride along. A value must use up its bytes exactly.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{CallError, Identity};
use crate::shared::Message;
use crate::types::{Error, ErrorKind, Outcome, RemoteBuf, Result};

/// Bulk data of this size or more goes by an RDMA read or write.
pub(super) const REMOTE_BYTES: usize = 8 << 10;
/// It tells these from the bytes of plain calls. A new layout takes a new one.
const MARK: [u8; 2] = [0xD7, 1];

/// Bulk data, or the room for it.
#[derive(Serialize, Deserialize)]
pub(super) enum Bulk<M> {
    Inline(usize),
    Remote(M),
}

impl Bulk<RemoteBuf> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Inline(len) => *len,
            Self::Remote(memory) => memory.len(),
        }
    }
}

impl<'a> Bulk<&'a RemoteBuf> {
    pub(super) fn of(len: usize, exposed: Option<&'a RemoteBuf>) -> Self {
        exposed.map_or(Self::Inline(len), Self::Remote)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct RequestEnvelope<'a, M> {
    pub(super) name: &'a str,
    pub(super) version: u32,
    pub(super) data: Bulk<M>,
    pub(super) room: Bulk<M>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ReplyEnvelope {
    /// The value is a reply.
    Replied(Bulk<Written>),
    /// The value is the handler's error.
    Failed,
    /// The handler did not run, since the nodes disagree. The value is the reason, as for those below.
    Incompatible,
    /// The handler did not run, since its data could not be fetched.
    NotFetched,
    /// The handler ran, and its data could not be delivered.
    NotDelivered,
}

/// Data that has been written to the caller's room.
#[derive(Serialize, Deserialize)]
pub(super) struct Written {
    pub(super) len: usize,
    /// Whether a try on a link that broke may still be on its way.
    pub(super) may_land_again: bool,
}

/// Leaves room for `inline_len` more bytes.
pub(super) fn encode(
    envelope: &impl Serialize,
    value: &impl Serialize,
    inline_len: usize,
) -> Result<Vec<u8>> {
    let bytes = Vec::with_capacity(64 + inline_len);
    postcard::to_extend(&(MARK, envelope, value), bytes)
        .map_err(|error| Error::invalid(format!("the value cannot be encoded: {error}")))
}

/// The envelope, and what follows it.
pub(super) fn open<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<(T, &'a [u8])> {
    postcard::take_from_bytes(bytes.strip_prefix(&MARK)?).ok()
}

/// The value, and the `inline_len` bytes after it.
pub(super) fn decode<T: DeserializeOwned>(
    bytes: &[u8],
    inline_len: usize,
) -> Result<(T, &[u8]), String> {
    let end = bytes
        .len()
        .checked_sub(inline_len)
        .ok_or("its data is missing")?;
    match postcard::take_from_bytes(&bytes[..end]) {
        Ok((value, [])) => Ok((value, &bytes[end..])),
        Ok((_, rest)) => Err(format!("{} bytes are left over", rest.len())),
        Err(error) => Err(error.to_string()),
    }
}

pub(super) const ADVICE: &str = "the two nodes declare its types differently";

/// A reply's bulk data.
pub(super) enum Delivered<'a> {
    Inline(&'a [u8]),
    Written(Written),
}

/// Whether no write of the handler's node can still reach the caller's room.
pub(super) fn leaves_room_quiet(reply: &Message) -> bool {
    match open(reply) {
        Some((ReplyEnvelope::Replied(Bulk::Remote(written)), _)) => !written.may_land_again,
        Some((ReplyEnvelope::Replied(_) | ReplyEnvelope::Failed, _)) => true,
        _ => false,
    }
}

pub(super) fn read_reply<R: DeserializeOwned, E: DeserializeOwned>(
    service: Identity,
    reply: &Message,
    room: usize,
) -> Result<(R, Delivered<'_>), CallError<E>> {
    let peer = reply.peer();
    let unreadable = |why: String| {
        let why = format!("the answer of {peer} to {service} cannot be read ({why}); {ADVICE}");
        Error::new(ErrorKind::Incompatible, why).with(Outcome::Handled)
    };
    let (envelope, rest) = open(reply).ok_or_else(|| {
        let why = format!(
            "the peer {peer} serves tag {} as a plain call, and not as {service}",
            service.tag
        );
        Error::new(ErrorKind::Incompatible, why).with(Outcome::Handled)
    })?;
    let (kind, outcome) = match envelope {
        ReplyEnvelope::Replied(Bulk::Inline(len) | Bulk::Remote(Written { len, .. }))
            if len > room =>
        {
            return Err(unreadable("its data does not fit".to_owned()).into());
        }
        ReplyEnvelope::Replied(Bulk::Inline(len)) => {
            let (value, data) = decode(rest, len).map_err(unreadable)?;
            return Ok((value, Delivered::Inline(data)));
        }
        ReplyEnvelope::Replied(Bulk::Remote(written)) => {
            return Ok((
                decode(rest, 0).map_err(unreadable)?.0,
                Delivered::Written(written),
            ));
        }
        ReplyEnvelope::Failed => {
            return Err(CallError::Service(decode(rest, 0).map_err(unreadable)?.0));
        }
        ReplyEnvelope::Incompatible => (ErrorKind::Incompatible, Outcome::NotSent),
        ReplyEnvelope::NotFetched => (ErrorKind::PeerDown, Outcome::NotSent),
        ReplyEnvelope::NotDelivered => (ErrorKind::HandlerFailed, Outcome::Handled),
    };
    let (why, _): (String, _) = decode(rest, 0).map_err(unreadable)?;
    Err(
        Error::new(kind, format!("a call of {service} on {peer} failed: {why}"))
            .with(outcome)
            .into(),
    )
}
