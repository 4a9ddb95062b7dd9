//! The caller's side of a typed call.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_io::{Bufs, BufsMut, IoBuf};
use rmi_runtime::raw::waiting::{Wait, deadline_after};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::envelope::{
    Bulk, Delivered, REMOTE_BYTES, RequestEnvelope, encode, leaves_room_quiet, read_reply,
};
use super::pending::{Pending, Room};
use super::{CallError, Service};
use crate::api::exposure::{Exposure, Reach, lend, lend_mut};
use crate::api::{Call, Options};
use crate::engine::OutgoingCall;
use crate::shared::{Message, Peer, Share};
use crate::types::{Access, Error, ErrorKind, RemoteBuf, Result};

/// A typed call that has not been made, from [`Service::with`]. The settings never park.
///
/// Its deadline, and the cancellation of a thread that waits for it, cancel the handler's token.
#[must_use]
pub struct Request<'a, Q, R, E> {
    service: Service<Q, R, E>,
    value: &'a Q,
    data: Bufs<'a>,
    room: usize,
    pub(super) deadline: Option<Instant>,
    shard: Option<usize>,
    pub(super) may_queue: bool,
    will_retry: bool,
}

impl<'a, Q: Serialize, R: DeserializeOwned, E: DeserializeOwned> Request<'a, Q, R, E> {
    pub(super) fn new(service: Service<Q, R, E>, value: &'a Q) -> Self {
        Self {
            service,
            value,
            data: Bufs::default(),
            room: 0,
            deadline: None,
            shard: None,
            may_queue: true,
            will_retry: false,
        }
    }

    /// Sends bulk data beside the request, up to `max_message`. It is not serialised: under 8 KiB it rides in
    /// the message, and otherwise the peer fetches it with an RDMA read.
    pub fn data(self, data: impl Into<Bufs<'a>>) -> Self {
        Self {
            data: data.into(),
            ..self
        }
    }

    /// Lets each [`Answer`](super::Answer) bring this much bulk data, up to `max_message`.
    pub fn room(self, bytes: usize) -> Self {
        Self {
            room: bytes,
            ..self
        }
    }

    /// Sets the deadline to `timeout` from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            deadline: deadline_after(timeout),
            ..self
        }
    }

    /// Sets the deadline. It takes that of a [`Context`](super::Context) too.
    pub fn deadline(self, deadline: impl Into<Option<Instant>>) -> Self {
        Self {
            deadline: deadline.into(),
            ..self
        }
    }

    /// As [`Options::shard`].
    pub fn shard(self, shard: usize) -> Self {
        Self {
            shard: Some(shard),
            ..self
        }
    }

    /// As [`Options::no_wait`].
    pub fn no_wait(self) -> Self {
        Self {
            may_queue: false,
            ..self
        }
    }

    /// For one of several calls, which never waits for its peer.
    pub(super) fn among_others(self) -> Self {
        Self {
            will_retry: self.may_queue,
            ..self.no_wait()
        }
    }

    /// Parks until the reply, which may have no bulk data.
    ///
    /// # Errors
    /// As for [`Service::call`].
    #[track_caller]
    pub fn call(self, peer: &Peer) -> Result<R, CallError<E>> {
        self.call_into(peer, &mut [0u8; 0]).map(|(reply, _)| reply)
    }

    /// Parks until the reply, and gives the length of its bulk data, which fills the start of `into`. From
    /// 8 KiB the peer puts it there with an RDMA write.
    ///
    /// # Errors
    /// As for [`Service::call`]. Then `into` may be partly filled.
    #[track_caller]
    pub fn call_into<'b>(
        mut self,
        peer: &Peer,
        into: impl Into<BufsMut<'b>>,
    ) -> Result<(R, usize), CallError<E>> {
        let mut into = into.into();
        self.room = into.len();
        self.check_lengths(peer)?;
        let (reach, identity) = (Reach::of(peer), self.service.identity);
        let reply = match (self.data.len() >= REMOTE_BYTES, self.room >= REMOTE_BYTES) {
            (false, false) => self.exchange(peer, None, None),
            (true, false) => self.exchange_lending(peer, None),
            (_, true) => lend_mut(reach, into.reborrow(), Access::Write, |room| {
                let reply = self.exchange_lending(peer, Some(room));
                let is_quiet = reply.as_ref().is_ok_and(leaves_room_quiet);
                (reply, is_quiet)
            })?,
        }?;
        Ok(match read_reply(identity, &reply, self.room)? {
            (value, Delivered::Written(written)) => (value, written.len),
            (value, Delivered::Inline(data)) => {
                into.split_at(data.len()).0.copy_from_slice(data);
                (value, data.len())
            }
        })
    }

    #[track_caller]
    fn exchange_lending(&self, peer: &Peer, room: Option<&RemoteBuf>) -> Result<Message> {
        if self.data.len() < REMOTE_BYTES {
            return self.exchange(peer, None, room);
        }
        // A peer that has answered reads no more.
        lend(Reach::of(peer), self.data, |data| {
            let reply = self.exchange(peer, Some(data), room);
            let is_quiet = reply.is_ok();
            (reply, is_quiet)
        })?
    }

    #[track_caller]
    fn exchange(
        &self,
        peer: &Peer,
        data: Option<&RemoteBuf>,
        room: Option<&RemoteBuf>,
    ) -> Result<Message> {
        loop {
            match self.begin(peer, (data, room), None)?.wait() {
                Err(error) if error.is_worth_rerouting() => {}
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    return Err(error.within(format_args!(
                        "a call of {} on {peer}",
                        self.service.identity
                    )));
                }
                result => return result,
            }
        }
    }

    fn check_lengths(&self, peer: &Peer) -> Result<()> {
        match self.data.len().max(self.room) {
            len if len >= REMOTE_BYTES && len > peer.max_message() => Err(Error::invalid(format!(
                "the bulk data, or the room for it, has {len} bytes, and max_message is {}",
                peer.max_message()
            ))),
            _ => Ok(()),
        }
    }

    #[track_caller]
    fn begin(
        &self,
        peer: &Peer,
        (data, room): (Option<&RemoteBuf>, Option<&RemoteBuf>),
        kept: Option<Box<dyn Send>>,
    ) -> Result<Call> {
        let (identity, inline) = (
            self.service.identity,
            data.map_or(self.data, |_| Bufs::default()),
        );
        let envelope = RequestEnvelope {
            name: identity.name,
            version: identity.version,
            data: Bulk::of(self.data.len(), data),
            room: Bulk::of(self.room, room),
        };
        let mut bytes = encode(&envelope, self.value, inline.len())?;
        inline
            .iter()
            .for_each(|segment| bytes.extend_from_slice(segment));
        let call = OutgoingCall {
            bytes,
            name: Some(identity.name),
            shard: self.shard,
            is_cancellable: true,
            kept,
        };
        let options = Options {
            deadline: self.deadline,
            may_queue: self.may_queue,
            will_retry: self.will_retry,
            ..Options::new(peer)
        };
        options.begin_call(identity.tag, call)
    }

    /// Sends the request, and returns a handle, which can be selected on and which gives any error. Bulk data
    /// is copied, so that the call can outlive it. It parks as [`Peer::start_call`] does.
    #[track_caller]
    pub fn start(self, peer: &Peer) -> Pending<R, E> {
        let started = self.try_start(peer, &mut None);
        started.unwrap_or_else(|error| {
            Pending::new(self.service.identity, Call::failed(error), Room::Inline(0))
        })
    }

    /// `copy` is that of the data, which several calls share. It is made when one first needs it.
    #[track_caller]
    pub(super) fn try_start(
        &self,
        peer: &Peer,
        copy: &mut Option<Arc<Exposure>>,
    ) -> Result<Pending<R, E>> {
        self.check_lengths(peer)?;
        let reach = Reach::everyone(&peer.member().node);
        let lent =
            [self.data.len(), self.room].map(|len| if len >= REMOTE_BYTES { len } else { 0 });
        let share = (lent != [0, 0])
            .then(|| self.take_share(peer, lent[0] + lent[1]))
            .transpose()?;
        if lent[0] > 0 && copy.is_none() {
            let mut buffer = IoBuf::try_unzeroed(lent[0]).map_err(Error::unavailable)?;
            self.data.copy_to_slice(&mut buffer);
            *copy = Some(Arc::new(Exposure::new(reach, buffer, Access::Read)?));
        }
        let (room, remote) = Room::new(Reach::of(peer), self.room)?;
        let kept =
            share.map(|share| Box::new((share, copy.clone(), room.clone())) as Box<dyn Send>);
        let call = self.begin(
            peer,
            (copy.as_deref().map(Exposure::remote), remote.as_ref()),
            kept,
        )?;
        Ok(Pending::new(self.service.identity, call, room))
    }

    /// So that a slow peer cannot make this node keep any number of copies.
    #[track_caller]
    fn take_share(&self, peer: &Peer, bytes: usize) -> Result<Share> {
        let (lent, limit) = (
            &peer.member().budget.bulk_lent,
            peer.member().terms().bulk_bytes(),
        );
        let full = || {
            format!(
                "the peer {peer} has yet to answer calls with as much data as peer_memory allows"
            )
        };
        let wait = Wait::new(&"rdma call").until(self.deadline);
        let taken = match self.may_queue {
            _ if wait.is_over() => Err(Error::timed_out()),
            true => lent
                .take(bytes, limit, &wait)
                .map_err(|it| it.within(full())),
            false => lent
                .try_take(bytes, limit)
                .ok_or_else(|| Error::busy(full())),
        };
        taken.map_err(|error| error.sent_if(false))
    }
}

impl<Q, R, E> Clone for Request<'_, Q, R, E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Q, R, E> Copy for Request<'_, Q, R, E> {}

impl<Q, R, E> fmt::Debug for Request<'_, Q, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("service", &self.service)
            .field("data_len", &self.data.len())
            .finish_non_exhaustive()
    }
}
