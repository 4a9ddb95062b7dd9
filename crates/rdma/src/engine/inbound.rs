//! What a channel does with the packets that arrive.

use std::sync::Arc;

use rmi_runtime::raw::waiting::is_cancelled;
use rustc_hash::FxHashMap;

use super::assembly::Assembly;
use super::channel::{Channel, Phase, Surroundings};
use super::grants::Grants;
use super::outbound::KEPT_FLOWS;
use super::requests::Requests;
use crate::shared::{
    Budget, ChannelId, Doorbell, Job, Mailbox, Message, Meter, Receipt, ReplyPath, Responder,
    Urgency,
};
use crate::types::packet::{ANY_SHARD, FIRST, Header, Kind, Status, Traffic, cost};
use crate::types::{Error, ErrorKind, Outcome, Result, Severity, Terms};

/// More than every tag's refund and every call's cancellation.
const MOST_NOTES: usize = 1 << 20;

pub(super) struct Inbound {
    /// A reply has no receipt, since its caller asked for it.
    assembly: Assembly<Option<Receipt>>,
    /// By [`Traffic`].
    pub(super) grants: [Grants; 2],
    standing_grant: usize,
    /// By tag.
    messages: FxHashMap<u16, (Arc<Mailbox>, Arc<Meter>)>,
    request_meter: Arc<Meter>,
    pub(super) requests: Requests,
}

impl Inbound {
    pub(super) fn new(
        terms: Terms,
        budget: &Arc<Budget>,
        owner: (&Arc<Doorbell>, ChannelId),
    ) -> Self {
        let standing_grant = terms.standing_grant();
        Self {
            assembly: Assembly::new(terms.max_message),
            grants: Traffic::ALL.map(|traffic| Grants::new(traffic, terms, budget, owner)),
            standing_grant,
            messages: FxHashMap::default(),
            request_meter: Meter::new(owner, None, standing_grant.div_ceil(2), budget),
            requests: Requests::default(),
        }
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.messages.values().for_each(|(_, meter)| meter.orphan());
        self.request_meter.orphan();
    }
}

fn refund(tag: u16, meter: &Meter) -> Option<Header> {
    let len = meter.collect() as u32;
    (len > 0).then_some(Header {
        tag,
        len,
        ..Header::of(Kind::Refund)
    })
}

impl Channel {
    /// Takes any packet but a probe. An error breaks the link.
    #[inline]
    pub(super) fn receive(
        &mut self,
        header: Header,
        body: &[u8],
        around: &mut Surroundings,
    ) -> Result<()> {
        let breach = |what| Err(Error::breach(what));
        if self.stream.acknowledge(header.expected).is_none() {
            return breach("an acknowledgement of what was not sent");
        } else if self.notes.len() > MOST_NOTES {
            return breach("it asks for more than it acknowledges");
        } else if header.kind == Kind::Idle {
            return Ok(());
        }
        match (self.stream.accept(header.number), header.kind) {
            (None, _) => breach("a packet out of order"),
            (Some(false), _) => Ok(()),
            (Some(true), Kind::Message) if self.take_short(header, body) => Ok(()),
            (Some(true), Kind::Goodbye) => {
                self.phase = Phase::Deserted;
                self.peer.member().note_farewell(&self.conversation);
                Err(Error::passing("it has closed").of(Severity::LastLink))
            }
            (Some(true), Kind::Message | Kind::Request | Kind::Reply) => {
                self.take_part(header, body, around).map_err(Error::breach)
            }
            (Some(true), _) => self
                .take_note(header)
                .map_or_else(|| breach("a note that is not due"), Ok),
        }
    }

    fn take_note(&mut self, note: Header) -> Option<()> {
        let (traffic, len) = (usize::from(note.detail), note.len as usize);
        match note.kind {
            Kind::Refund => self
                .outbound
                .flows
                .get(&(Kind::Message, note.tag))?
                .gate
                .refund(len)?,
            Kind::Grant => self.allowances.get(traffic)?.note_grant(note.len),
            Kind::Want => {
                self.inbound
                    .grants
                    .get_mut(traffic)?
                    .note_wanted(note.len)?;
                self.inbound.request_meter.collect();
                self.renew_grants();
            }
            Kind::GiveBack => self.inbound.grants.get_mut(traffic)?.note_given_back(len)?,
            Kind::Cancel => self.inbound.requests.cancel(note.call),
            Kind::Gap => {
                let member = self.peer.member();
                member
                    .mailbox(note.tag)
                    .note_gap(member, self.conversation.number);
            }
            _ => {}
        }
        Some(())
    }

    /// Delivers a whole message in a tag that has been used before, unless more than that is to be done.
    #[inline]
    fn take_short(&mut self, header: Header, body: &[u8]) -> bool {
        let Inbound {
            grants: [grants, _],
            messages,
            standing_grant,
            ..
        } = &mut self.inbound;
        let is_plain = header.flags == FIRST
            && header.len as usize == body.len()
            && body.len() <= self.terms.max_message;
        let outlet = messages
            .get(&header.tag)
            .filter(|_| is_plain && !grants.is_low(*standing_grant));
        let Some((mailbox, meter)) =
            outlet.filter(|_| grants.note_used(cost(body.len())).is_some())
        else {
            return false;
        };
        let message = Message {
            peer: self.peer.clone(),
            incarnation: self.terms.their_incarnation,
            tag: header.tag,
            bytes: body.to_vec(),
        };
        mailbox.deliver(
            message,
            meter.receipt(cost(body.len())),
            self.conversation.number,
        );
        true
    }

    #[inline(never)]
    fn take_part(
        &mut self,
        header: Header,
        body: &[u8],
        around: &mut Surroundings,
    ) -> Result<(), &'static str> {
        let Inbound {
            assembly,
            grants,
            messages,
            request_meter,
            standing_grant,
            ..
        } = &mut self.inbound;
        let (member, tag, cost) = (self.peer.member(), header.tag, cost(header.len as usize));
        let outlet = (header.kind == Kind::Message).then(|| {
            &*messages.entry(tag).or_insert_with(|| {
                let threshold = self.terms.tag_window.div_ceil(4).min(*standing_grant);
                let owner = (&around.doorbell, self.id);
                (
                    member.mailbox(tag),
                    Meter::new(owner, Some(tag), threshold, &member.budget),
                )
            })
        });
        let admit = || {
            let (grants, meter) = match (outlet, header.kind) {
                (Some((_, meter)), _) => (&mut grants[Traffic::Messages as usize], meter),
                (None, Kind::Request) => (&mut grants[Traffic::Requests as usize], &*request_meter),
                (None, _) => {
                    let call = self
                        .outbound
                        .calls
                        .get(&header.call)
                        .filter(|it| it.tag == tag);
                    return call.map(|_| None).ok_or("a reply to no call");
                }
            };
            grants.note_used(cost).ok_or("a message beyond its grant")?;
            if grants.is_low(*standing_grant) {
                self.notes.extend(grants.renew());
            }
            Ok(Some(meter.receipt(cost)))
        };
        let Some((bytes, receipt)) = assembly.join(header, body, admit)? else {
            return Ok(());
        };
        let message = Message {
            peer: self.peer.clone(),
            incarnation: self.terms.their_incarnation,
            tag,
            bytes,
        };
        match (outlet, receipt) {
            (Some((mailbox, _)), Some(receipt)) => {
                mailbox.deliver(message, receipt, self.conversation.number);
            }
            (_, Some(receipt)) => self.start_handler(header, message, receipt, around),
            (_, None) => {
                let status =
                    Status::from_number(header.detail).ok_or("a reply of no known status")?;
                let call = self
                    .outbound
                    .calls
                    .remove(&header.call)
                    .ok_or("a reply to no call")?;
                call.state.finish(interpret(status, message));
            }
        }
        Ok(())
    }

    fn start_handler(
        &mut self,
        header: Header,
        request: Message,
        receipt: Receipt,
        around: &mut Surroundings,
    ) {
        let (member, requests) = (self.peer.member(), &mut self.inbound.requests);
        let owner = (&around.doorbell, self.id);
        let path = requests.path(header.tag, || {
            ReplyPath::new(owner, header.tag, self.terms, &member.budget)
        });
        let responder = Responder::new(path, header.call, receipt);
        let reactor = match header.detail {
            ANY_SHARD => around.reactor,
            shard => usize::from(shard) % member.node.doorbells.len(),
        };
        match around
            .handlers
            .refresh(&member.node.handlers)
            .get(&header.tag)
        {
            // Or else a peer that keeps calling could keep a shutdown from ending.
            _ if self.phase != Phase::Open || is_cancelled() => drop(responder),
            None => responder.refuse(Status::NoHandler),
            Some(handler) => {
                let (handler, (token, deadline)) = (Arc::clone(handler), requests.watch(header));
                Job {
                    handler,
                    request,
                    reactor,
                    responder,
                    token,
                    deadline,
                    urgency: Urgency::New,
                }
                .submit();
            }
        }
    }

    /// Gives back what has been received of `tag`, or else what has been answered.
    pub(super) fn collect(&mut self, tag: Option<u16>) {
        match tag.and_then(|tag| Some((tag, self.inbound.messages.get(&tag)?))) {
            Some((tag, (_, meter))) => self.notes.extend(refund(tag, meter)),
            None => _ = self.inbound.request_meter.collect(),
        }
        self.renew_grants();
    }

    /// Refunds wait while earlier notes do, so that a channel without a link gathers none.
    pub(super) fn collect_all(&mut self) {
        let messages = &mut self.inbound.messages;
        if self.notes.is_empty() {
            let is_crowded = messages.len() > KEPT_FLOWS;
            messages.retain(|&tag, (_, meter)| {
                // Asked first: once no receipt is left, nothing can be added after the refund.
                let is_idle = is_crowded && Arc::get_mut(meter).is_some();
                self.notes.extend(refund(tag, meter));
                !is_idle
            });
        }
        self.collect(None);
    }

    pub(super) fn renew_grants(&mut self) {
        let renewed = self.inbound.grants.iter_mut().filter_map(Grants::renew);
        self.notes.extend(renewed);
    }
}

fn interpret(status: Status, reply: Message) -> Result<Message> {
    let (peer, tag) = (reply.peer(), reply.tag());
    let unhandled = |kind, why: String| Error::new(kind, why).with(Outcome::NotSent);
    Err(match status {
        Status::Done => return Ok(reply),
        Status::Failed => {
            let reason = String::from_utf8_lossy(&reply);
            let why = format!("the handler of tag {tag} on {peer} failed: {reason}");
            Error::new(ErrorKind::HandlerFailed, why).with(Outcome::Handled)
        }
        Status::Discarded => Error::busy(format!(
            "the handler of tag {tag} on {peer} ran, but its reply was discarded, since too many wait to leave; \
             make fewer such calls at once, or raise peer_memory"
        ))
        .with(Outcome::Handled),
        Status::NoHandler => unhandled(ErrorKind::NoHandler, format!("the peer {peer} does not serve tag {tag}")),
        Status::ShuttingDown => unhandled(ErrorKind::NoHandler, format!("the peer {peer} is shutting down")),
        Status::Expired => unhandled(
            ErrorKind::TimedOut,
            format!("the deadline passed before the handler on {peer} began"),
        ),
    })
}
