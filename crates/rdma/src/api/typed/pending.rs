//! A typed call that is under way.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rmi_io::IoBuf;
use rmi_runtime::raw::waiting::Enrolment;
use rmi_sync::queue::Selectable;
use rmi_sync::raw::{Operation, Ticket};
use serde::de::DeserializeOwned;

use super::envelope::{Delivered, REMOTE_BYTES, read_reply};
use super::{CallError, Identity};
use crate::api::Call;
use crate::api::exposure::{Exposure, Reach};
use crate::shared::Message;
use crate::types::{Access, Error, RemoteBuf, Result, lock};

/// A reply, with its bulk data.
#[derive(Debug)]
#[non_exhaustive]
pub struct Answer<R> {
    /// What the handler returned.
    pub reply: R,
    /// What it gave to [`reply_with`](super::Context::reply_with), if anything.
    pub data: IoBuf,
}

/// Where a reply's bulk data goes.
#[derive(Clone)]
pub(super) enum Room {
    Inline(usize),
    /// The engine has a clone until the reply, so that a handler whose caller has left can still write it.
    Exposed(usize, Arc<Mutex<Option<Exposure>>>),
}

impl Room {
    pub(super) fn new(reach: Reach<'_>, len: usize) -> Result<(Self, Option<RemoteBuf>)> {
        if len < REMOTE_BYTES {
            return Ok((Self::Inline(len), None));
        }
        let buffer = IoBuf::try_unzeroed(len).map_err(Error::unavailable)?;
        let exposure = Exposure::new(reach, buffer, Access::Write)?;
        let remote = exposure.remote().clone();
        Ok((
            Self::Exposed(len, Arc::new(Mutex::new(Some(exposure)))),
            Some(remote),
        ))
    }

    fn take(&self, delivered: Delivered<'_>) -> Result<IoBuf> {
        let exposure = match self {
            Self::Exposed(_, exposure) => lock(exposure).take(),
            Self::Inline(_) => None,
        };
        match (delivered, exposure) {
            (Delivered::Inline(data), _) => Ok(IoBuf::from(data)),
            (Delivered::Written(written), Some(mut exposure)) => {
                exposure.set_quiet(!written.may_land_again);
                let mut data = exposure.revoke();
                data.truncate(written.len);
                Ok(data)
            }
            (Delivered::Written(_), None) => {
                Err(Error::breach("data that was written nowhere").sent_if(true))
            }
        }
    }
}

/// A typed call that is under way, from [`Request::start`](super::Request::start).
///
/// In `select!` and `Select` it gives what [`wait`](Self::wait) does, once. Dropping it discards the reply,
/// and the request still goes.
#[must_use = "dropping a call discards its reply, and any error"]
pub struct Pending<R, E> {
    service: Identity,
    pub(super) call: Call,
    room: Room,
    types: PhantomData<fn() -> Result<R, E>>,
}

impl<R: DeserializeOwned, E: DeserializeOwned> Pending<R, E> {
    pub(super) fn new(service: Identity, call: Call, room: Room) -> Self {
        Self {
            service,
            call,
            room,
            types: PhantomData,
        }
    }

    /// Whether [`wait`](Self::wait) would return at once. Never parks.
    pub fn is_finished(&self) -> bool {
        self.call.is_finished()
    }

    /// Parks until the reply.
    ///
    /// # Errors
    /// As for [`Service::call`](super::Service::call).
    #[track_caller]
    pub fn wait(self) -> Result<Answer<R>, CallError<E>> {
        self.read(self.call.wait_in_place())
    }

    /// Cancels the handler's token, unless the reply has come. The call then fails with `Cancelled`, and its
    /// outcome says whether the handler may have begun. Never parks.
    pub fn cancel(&self) {
        self.call.give_up(Error::cancelled);
    }

    fn read(&self, reply: Result<Message>) -> Result<Answer<R>, CallError<E>> {
        let (message, Room::Inline(room) | Room::Exposed(room, _)) = (reply?, &self.room);
        let (reply, delivered) = read_reply(self.service, &message, *room)?;
        Ok(Answer {
            reply,
            data: self.room.take(delivered)?,
        })
    }
}

impl<R, E> Operation for Pending<R, E> {
    fn is_ready(&self) -> bool {
        self.call.is_ready()
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, only_watches: bool) -> bool {
        self.call.enrol(enrolment, key, only_watches)
    }

    fn deadline(&self) -> Option<Instant> {
        self.call.deadline()
    }
}

impl<R: DeserializeOwned, E: DeserializeOwned> Selectable for Pending<R, E> {
    type Output<'a>
        = Result<Answer<R>, CallError<E>>
    where
        Self: 'a;

    fn complete(&self, ticket: Ticket) -> Self::Output<'_> {
        self.read(self.call.complete(ticket))
    }
}

impl<R, E> fmt::Debug for Pending<R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("service", &self.service.name)
            .field("is_finished", &self.is_ready())
            .finish()
    }
}
