//! The handler's side of a typed call.

use std::fmt;
use std::time::Instant;

use rmi_io::IoBuf;
use rmi_runtime::Class;
use rmi_runtime::raw::waiting::Wait;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::envelope::{
    ADVICE, Bulk, REMOTE_BYTES, ReplyEnvelope, RequestEnvelope, Written, decode, encode, open,
};
use super::{Identity, Service};
use crate::api::{Node, Options};
use crate::shared::{Message, Method, Peer, Reply, Share};
use crate::types::{Error, RemoteBuf, Result, check_may_wait};

/// What a handler knows of its call beside the request. No method parks.
///
/// The handler's `CancelToken` is cancelled when the caller's deadline passes, the caller is cancelled, or
/// the peer goes down.
pub struct Context<'a> {
    peer: &'a Peer,
    deadline: Option<Instant>,
    data: IoBuf,
    room: usize,
    reply_data: IoBuf,
}

impl Context<'_> {
    /// The caller.
    pub fn peer(&self) -> &Peer {
        self.peer
    }

    /// The caller's deadline, on this node's clock.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The request's [bulk data](super::Request::data), which is empty if it has none.
    pub fn data(&self) -> &IoBuf {
        &self.data
    }

    /// Takes the request's bulk data, and leaves it empty.
    pub fn take_data(&mut self) -> IoBuf {
        std::mem::take(&mut self.data)
    }

    /// How many bytes of bulk data the caller has room for.
    pub fn room(&self) -> usize {
        self.room
    }

    /// Sends `data` with the reply, if that is `Ok`. The call fails if the caller has too little room.
    pub fn reply_with(&mut self, data: IoBuf) {
        self.reply_data = data;
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("peer", self.peer)
            .field("data_len", &self.data.len())
            .field("room", &self.room)
            .finish_non_exhaustive()
    }
}

impl Node {
    /// Answers the calls of `service`, on threads as for [`serve`](Self::serve). Never parks.
    ///
    /// # Errors
    /// As for [`serve`](Self::serve).
    pub fn provide<Q: DeserializeOwned, R: Serialize, E: Serialize>(
        &self,
        service: Service<Q, R, E>,
        handler: impl Fn(Q, &mut Context<'_>) -> Result<R, E> + Send + Sync + 'static,
    ) -> Result<()> {
        self.provide_in(&self.class_for(service.tag())?, service, handler)
    }

    /// Like [`provide`](Self::provide), with threads of `class`.
    ///
    /// # Errors
    /// As for [`serve_in`](Self::serve_in).
    pub fn provide_in<Q: DeserializeOwned, R: Serialize, E: Serialize>(
        &self,
        class: &Class,
        service: Service<Q, R, E>,
        handler: impl Fn(Q, &mut Context<'_>) -> Result<R, E> + Send + Sync + 'static,
    ) -> Result<()> {
        let identity = service.identity;
        self.add_handler(
            class,
            Method(Some(identity.name), identity.tag),
            move |message, deadline| handle(identity, &message, deadline, &handler),
        )
    }
}

fn handle<Q: DeserializeOwned, R: Serialize, E: Serialize>(
    service: Identity,
    message: &Message,
    deadline: Option<Instant>,
    handler: &impl Fn(Q, &mut Context<'_>) -> Result<R, E>,
) -> Reply {
    let refuse = |envelope, why: String| Ok(encode(&envelope, &why, 0)?);
    let Some((envelope, rest)) = open::<RequestEnvelope<'_, RemoteBuf>>(message) else {
        return Err(format!("the tag has {service}, which takes only typed calls").into());
    };
    if (envelope.name, envelope.version) != (service.name, service.version) {
        return refuse(
            ReplyEnvelope::Incompatible,
            format!("its tag {} has {service}", service.tag),
        );
    }
    let inline_len = if let Bulk::Inline(len) = envelope.data {
        len
    } else {
        0
    };
    let (request, inline) = match decode(rest, inline_len) {
        Ok(decoded) => decoded,
        Err(why) => {
            return refuse(
                ReplyEnvelope::Incompatible,
                format!("it cannot read the request ({why}); {ADVICE}"),
            );
        }
    };
    let (peer, room) = (message.peer(), envelope.room.len());
    let (data, _share) = match fetch(peer, &envelope, inline) {
        Ok(fetched) => fetched,
        Err(why) => {
            return refuse(
                ReplyEnvelope::NotFetched,
                format!("it could not fetch the data: {}", why.reason()),
            );
        }
    };
    let mut context = Context {
        peer,
        deadline,
        data,
        room,
        reply_data: IoBuf::default(),
    };
    let reply = match handler(request, &mut context) {
        Ok(reply) => reply,
        Err(error) => return Ok(encode(&ReplyEnvelope::Failed, &error, 0)?),
    };
    let (data, inline) = match deliver(peer, &envelope.room, &context.reply_data) {
        Ok(Bulk::Inline(len)) => (Bulk::Inline(len), &context.reply_data[..]),
        Ok(written) => (written, &[][..]),
        Err(why) => {
            return refuse(
                ReplyEnvelope::NotDelivered,
                format!("it could not deliver the data: {}", why.reason()),
            );
        }
    };
    let mut bytes = encode(&ReplyEnvelope::Replied(data), &reply, inline.len())?;
    bytes.extend_from_slice(inline);
    Ok(bytes)
}

/// The request's data, and the part of the peer's budget that covers it and the reply's. Parks.
fn fetch(
    peer: &Peer,
    envelope: &RequestEnvelope<'_, RemoteBuf>,
    inline: &[u8],
) -> Result<(IoBuf, Option<Share>)> {
    let (member, wait) = (peer.member(), Wait::new(&"room for an rdma call's data"));
    let (len, room) = (envelope.data.len(), envelope.room.len());
    let mut share = None;
    if len.max(room) >= REMOTE_BYTES {
        let terms = member.terms();
        if len.max(room) > terms.max_message {
            return Err(Error::invalid("it is longer than max_message"));
        }
        // A handler that calls its own node must not wait for what it holds itself.
        if !member.is_local {
            share = Some(
                member
                    .budget
                    .bulk_served
                    .take(len + room, terms.bulk_bytes(), &wait)?,
            );
        }
        // A caller that has gone has revoked its memory, and on verbs a refused access breaks the link.
        check_may_wait(&wait)?;
    }
    let mut data = IoBuf::try_unzeroed(len).map_err(Error::unavailable)?;
    match &envelope.data {
        Bulk::Inline(_) => data.copy_from_slice(inline),
        Bulk::Remote(memory) => peer.read(memory, 0, &mut data)?,
    }
    Ok((data, share))
}

/// Parks.
fn deliver(peer: &Peer, room: &Bulk<RemoteBuf>, data: &IoBuf) -> Result<Bulk<Written>> {
    let len = data.len();
    match room {
        _ if len > room.len() => Err(Error::invalid(format!(
            "the reply has {len} bytes of it, and the caller has room for {}",
            room.len()
        ))),
        Bulk::Remote(memory) if len >= REMOTE_BYTES => {
            check_may_wait(&Wait::new(&"rdma write"))?;
            let may_land_again = Options::new(peer).write_on_any_link(memory, data.bufs())?;
            Ok(Bulk::Remote(Written {
                len,
                may_land_again,
            }))
        }
        _ => Ok(Bulk::Inline(len)),
    }
}
