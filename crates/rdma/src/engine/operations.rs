//! What a thread does to send or to call.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use rmi_io::Bufs;
use rmi_runtime::raw::waiting::{Wait, doing};

use super::admission::{Admitted, Patience, Target, out_of_touch};
use super::channel::{Carrier, Phase};
use super::links::Links;
use super::outbound::{Awaited, KEPT_FLOWS, Kept, Owner};
use super::ticket::Tickets;
use super::{Engine, State};
use crate::shared::{
    Activity, CallState, ChannelId, Command, CountedCall, Doorbell, Mailbox, Member, Method, Peer,
};
use crate::types::packet::{ANY_SHARD, CANCELLABLE, Header, Kind, Traffic};
use crate::types::{Error, ErrorKind, Result, check_deadline};

/// For a link or a channel that went while the thread was parked. The operation then takes another.
pub(super) fn gone() -> Error {
    Error::down("the link broke")
}

pub(crate) struct OutgoingCall {
    pub(crate) bytes: Vec<u8>,
    /// Of a typed service.
    pub(crate) name: Option<&'static str>,
    pub(crate) shard: Option<usize>,
    /// Whether the handler's token follows the caller's deadline and cancellation.
    pub(crate) is_cancellable: bool,
    pub(crate) kept: Option<Kept>,
}

/// Tells a call's handler that its caller has stopped waiting.
pub(crate) struct Canceller(Arc<Doorbell>, ChannelId, u32);

impl Canceller {
    pub(crate) fn cancel(&self) {
        self.0.ring(Command::Cancel(self.1, self.2));
    }
}

impl Engine {
    /// See [`Tickets::run`]. They are reused, so that an operation allocates nothing.
    #[inline(always)]
    pub(super) fn complete(
        &self,
        wait: &Wait,
        abort: impl FnOnce() -> bool,
        post: impl FnOnce(&Rc<Tickets>, &mut State) -> Result<()>,
    ) -> Result<()> {
        let tickets = self.spare_tickets.borrow_mut().pop().unwrap_or_default();
        let result = tickets.run(
            wait,
            |tickets| self.with(|state| post(tickets, state)),
            abort,
        );
        self.reuse(tickets);
        result
    }

    #[inline(always)]
    fn reuse(&self, mut tickets: Rc<Tickets>) {
        if let Some(unshared) = Rc::get_mut(&mut tickets) {
            *unshared = Tickets::default();
            self.spare_tickets.borrow_mut().push(tickets);
        }
    }

    #[inline(always)]
    pub(crate) fn send(&self, target: Target<'_>, message: Bufs<'_>, wait: &Wait) -> Result<()> {
        let Some(tickets) = message
            .as_slice()
            .and_then(|body| self.send_at_once(target, body, wait))
        else {
            return self.send_in_turn(target, message, wait);
        };
        // The channel has a copy, so nothing need be aborted at the deadline.
        let result = tickets.wait(wait, || false);
        self.reuse(tickets);
        result.map_err(|error| self.tell_of_gap(error, target.peer, target.tag))
    }

    /// Numbers a short message that has nothing to wait for, in a tag that has been used before.
    fn send_at_once(
        &self,
        Target { peer, tag, .. }: Target<'_>,
        body: &[u8],
        wait: &Wait,
    ) -> Option<Rc<Tickets>> {
        let mut state = self.state.borrow_mut();
        let State { wire, links, .. } = state.as_mut().filter(|_| !wait.is_over())?;
        let channel = links.channels.choose(peer.member().id, Some(tag))?;
        let (id, header) = (channel.id, channel.admit_at_once(tag, body.len())?);
        let tickets = self.spare_tickets.borrow_mut().pop().unwrap_or_default();
        channel.stream.push(header, body, Some(tickets.ticket()));
        links.touch_channel(id);
        links.note_queued(&mut **wire);
        Some(tickets)
    }

    #[inline(never)]
    fn send_in_turn(&self, target: Target<'_>, message: Bufs<'_>, wait: &Wait) -> Result<()> {
        let send = || loop {
            let Admitted { channel, permit } =
                self.admit(target, Traffic::Messages, message.len(), wait)?;
            let result = self.complete(
                wait,
                || false,
                |completion, State { links, .. }| {
                    let channel = links.touch_channel(channel);
                    let channel =
                        channel.filter(|it| it.carrier != Carrier::None && it.phase == Phase::Open);
                    let outbound = &mut channel.ok_or_else(gone)?.outbound;
                    let header = Header {
                        tag: target.tag,
                        ..Header::of(Kind::Message)
                    };
                    outbound.push(
                        header,
                        message.to_vec(),
                        Owner::Sender(completion.ticket(), Some(permit)),
                    );
                    Ok(())
                },
            );
            if !result.as_ref().is_err_and(Error::is_worth_rerouting) {
                return result;
            }
        };
        send().map_err(|error| self.tell_of_gap(error, target.peer, target.tag))
    }

    fn take_gap(&self, member: &Member, tag: u16) -> bool {
        member.gaps(|gaps| gaps.senders.remove(&(self.reactor, tag)))
    }

    /// Marks the first failure after messages may have been lost.
    #[cold]
    fn tell_of_gap(&self, error: Error, peer: &Peer, tag: u16) -> Error {
        match error.kind() == ErrorKind::PeerDown && self.take_gap(peer.member(), tag) {
            true => error.with_gap().about(peer.clone()),
            false => error,
        }
    }

    /// Parks until the peer has acknowledged every message of `tag` that this reactor has sent to it.
    pub(crate) fn flush(&self, peer: &Peer, tag: u16, wait: &Wait) -> Result<()> {
        let member = peer.member();
        let channel = self.with_no_parking(|State { links, .. }| {
            links.channels.end_if_over(member.id);
            Ok(links
                .channels
                .routes
                .get(&member.id)
                .and_then(|it| it.channel_of(tag)))
        })?;
        let is_whole = channel.map_or(Ok(true), |id| self.flush_channel(member, id, tag, wait))?;
        match self.take_gap(member, tag) || !is_whole {
            true => Err(out_of_touch(peer)
                .with_gap()
                .about(peer.clone())
                .sent_if(true)),
            false => Ok(()),
        }
    }

    /// Returns false if the conversation ends first.
    fn flush_channel(&self, member: &Member, id: ChannelId, tag: u16, wait: &Wait) -> Result<bool> {
        loop {
            let patience = Patience {
                wait,
                may_queue: true,
                is_bounded: &|_| true,
            };
            let is_needed = self.route(member, patience, |links: &mut Links| {
                match links.channels.get(id) {
                    None => Some(Err(gone())),
                    Some(channel)
                        if !channel.stream.kept_tags(Kind::Message).any(|it| it == tag) =>
                    {
                        Some(Ok(false))
                    }
                    Some(channel) => (channel.carrier != Carrier::None
                        && channel.phase == Phase::Open)
                        .then_some(Ok(true)),
                }
            });
            match is_needed {
                Ok(false) => return Ok(true),
                Err(error) if error.kind() == ErrorKind::PeerDown => return Ok(false),
                needed => needed.and_then(|_| check_deadline(wait))?,
            }
            let result = self.complete(
                wait,
                || false,
                |completion, State { links, .. }| {
                    let channel = links
                        .touch_channel(id)
                        .filter(|it| it.carrier != Carrier::None);
                    let stream = &mut channel.ok_or_else(gone)?.stream;
                    stream.push(Header::of(Kind::Flush), &[], Some(completion.ticket()));
                    Ok(())
                },
            );
            if !result
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::PeerDown)
            {
                return result.map(|()| true);
            }
        }
    }

    pub(crate) fn start_call(
        &self,
        target: Target<'_>,
        call: OutgoingCall,
        wait: &Wait,
    ) -> Result<(Arc<CallState>, Option<Canceller>)> {
        let OutgoingCall {
            bytes,
            name,
            shard,
            is_cancellable,
            kept,
        } = call;
        // A caller that tries again after `Busy` has made no call yet.
        let begin = || target.peer.member().begin(Activity::Call);
        let (request, method) = ((!target.will_retry).then(begin), Method(name, target.tag));
        let describe = |f: &mut fmt::Formatter<'_>| {
            write!(f, "a call of {method} on the peer {}", target.peer)
        };
        loop {
            let Admitted {
                channel: id,
                permit,
            } = doing(describe, || {
                self.admit(target, Traffic::Requests, bytes.len(), wait)
            })?;
            let mut state = self.state.borrow_mut();
            let links = &mut state.as_mut().ok_or_else(Error::closed)?.links;
            let Some(channel) = links.touch_channel(id).filter(|it| it.phase == Phase::Open) else {
                continue;
            };
            let reactors = usize::from(channel.terms.their_reactors);
            let header = Header {
                tag: target.tag,
                flags: if is_cancellable { CANCELLABLE } else { 0 },
                detail: shard.map_or(ANY_SHARD, |shard| (shard % reactors) as u16),
                ..Header::of(Kind::Request)
            };
            let counted = CountedCall {
                peer: channel.peer.clone(),
                method,
                request_bytes: bytes.len(),
                request: request.unwrap_or_else(begin).detach(),
            };
            let state = CallState::new(wait.deadline(), Some(counted));
            let awaited = Awaited {
                state: Arc::clone(&state),
                tag: target.tag,
                _held: (permit.window, kept),
            };
            let call = channel
                .outbound
                .push_call(header, bytes, awaited, permit.budget);
            let doorbell = &links.channels.around.doorbell;
            return Ok((
                state,
                is_cancellable.then(|| Canceller(Arc::clone(doorbell), id, call)),
            ));
        }
    }

    /// A peer's mailbox, found without a lock if this reactor has a channel to it.
    #[inline]
    #[allow(
        clippy::redundant_allocation,
        reason = "cores do not share the outer count"
    )]
    pub(crate) fn mailbox(&self, from: &Arc<Member>, tag: u16) -> Option<Rc<Arc<Mailbox>>> {
        let mut state = self.state.borrow_mut();
        let known = &mut state
            .as_mut()?
            .links
            .channels
            .routes
            .get_mut(&from.id)?
            .mailboxes;
        if let Some(mailbox) = known.get(&tag) {
            return Some(Rc::clone(mailbox));
        } else if known.len() > 16 * KEPT_FLOWS {
            known.clear();
        }
        Some(Rc::clone(
            known.entry(tag).or_insert(Rc::new(from.mailbox(tag))),
        ))
    }
}
