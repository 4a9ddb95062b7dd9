//! The conversation on one link, from its handshake until it breaks.

use std::collections::VecDeque;
use std::sync::Arc;

use rmi_runtime::raw::waiting::is_cancelled;

use super::inbound::{Inbound, Meter, Responder};
use super::outbound::Outbound;
use super::packet::{ANY_SHARD, Header, Kind, Status};
use super::{Address, Doorbell, TICK};
use crate::control::LinkClaim;
use crate::inbox::Letter;
use crate::service::{Job, ServiceCache};
use crate::{Error, ErrorKind, LinkInfo, Message, Outcome, Peer};

/// How many ticks a link may take over its goodbye.
const FAREWELL_TICKS: u32 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Until the peer's probe arrives.
    Probing,
    Up,
    /// The node is closing: what is queued goes, and then a goodbye.
    Leaving,
    Left,
}

pub(super) struct Session {
    pub(super) peer: Peer,
    pub(super) claim: LinkClaim,
    pub(super) info: LinkInfo,
    pub(super) their_port: usize,
    pub(super) phase: Phase,
    pub(super) outbound: Outbound,
    pub(super) inbound: Inbound,
    /// Packets without a message, which go first.
    pub(super) notes: VecDeque<Header>,
    pub(super) ages: Ages,
}

/// In ticks, and not in time, so that a reactor that was held up does not blame its peers.
#[derive(Default)]
pub(super) struct Ages {
    pub(super) heard: u32,
    pub(super) heard_data: u32,
    pub(super) spoke: u32,
    pub(super) spoke_data: u32,
    leaving: u32,
}

/// What a session needs of its reactor to pass on what arrives.
pub(super) struct Surroundings {
    pub(super) reactor: usize,
    pub(super) doorbell: Arc<Doorbell>,
    pub(super) services: ServiceCache,
}

impl Session {
    pub(super) fn new(claim: LinkClaim, info: LinkInfo, their_port: u8) -> Self {
        let terms = claim.terms;
        Self {
            peer: Peer::new(&claim.member),
            claim,
            info,
            their_port: their_port.into(),
            phase: Phase::Probing,
            outbound: Outbound::new(terms.tag_window),
            inbound: Inbound::new(terms.tag_window, terms.max_message),
            notes: VecDeque::new(),
            ages: Ages::default(),
        }
    }

    fn timeout_ticks(&self) -> u32 {
        (self.claim.terms.timeout.as_millis() / TICK.as_millis()) as u32
    }

    pub(super) fn is_keepalive_due(&self) -> bool {
        self.phase == Phase::Up && self.ages.spoke >= self.timeout_ticks() / 4
    }

    pub(super) fn wants_to_speak(&self) -> bool {
        !self.notes.is_empty() || self.phase == Phase::Leaving || self.is_keepalive_due()
    }

    /// An error ends the session.
    pub(super) fn tick(&mut self) -> Result<(), Error> {
        let Ages {
            heard,
            heard_data,
            spoke,
            spoke_data,
            leaving,
        } = &mut self.ages;
        [heard, heard_data, spoke, spoke_data]
            .into_iter()
            .for_each(|age| *age = age.saturating_add(1));
        *leaving += u32::from(matches!(self.phase, Phase::Leaving | Phase::Left));
        self.notes.extend(self.inbound.take_all_refunds());
        self.inbound.resume_all();
        let timeout = self.claim.terms.timeout;
        match self.phase {
            _ if self.ages.leaving > FAREWELL_TICKS => Err(Error::closed()),
            _ if self.ages.heard <= self.timeout_ticks() => Ok(()),
            Phase::Probing => Err(Error::down(format!(
                "the handshake worked, but no probe came in {timeout:?}; check the GIDs, the MTU and the firewall"
            ))),
            _ => Err(Error::down(format!("it has been silent for {timeout:?}"))),
        }
    }

    /// Takes a packet that has to do with tags. An error is a breach of the protocol.
    pub(super) fn accept(
        &mut self,
        link: Address,
        header: Header,
        body: &[u8],
        around: &mut Surroundings,
    ) -> Result<(), &'static str> {
        let (member, terms, tag) = (&self.claim.member, self.claim.terms, header.tag);
        if header.kind == Kind::Refund {
            let gate = self.outbound.message_gate(tag);
            return gate
                .and_then(|gate| gate.refund(header.len as usize))
                .ok_or("a refund that is not due");
        }
        let Some((bytes, flow)) = self.inbound.join(header, body)? else {
            return Ok(());
        };
        let message = Message {
            peer: self.peer.clone(),
            incarnation: terms.their_incarnation,
            tag,
            bytes,
        };
        match header.kind {
            Kind::Message => {
                let (mailbox, meter) = flow.outlet.get_or_insert_with(|| {
                    (
                        member.node.inboxes.mailbox(member.id, tag),
                        Meter::new(&around.doorbell, link, tag, terms.tag_window),
                    )
                });
                mailbox.deliver(Letter(message, Arc::clone(meter)));
            }
            Kind::Request => {
                let doorbell = Some(Arc::clone(&around.doorbell));
                let responder = Responder {
                    doorbell,
                    link,
                    request: header,
                    max_message: terms.max_message,
                    window: terms.tag_window,
                    unsent: Arc::clone(&flow.unsent),
                };
                let reactor = match header.detail {
                    ANY_SHARD => around.reactor,
                    shard => usize::from(shard) % member.node.doorbells.len(),
                };
                match around.services.refresh(&member.node.services).get(&tag) {
                    // Or else a peer that keeps calling could keep a shutdown from ending.
                    _ if self.phase != Phase::Up || is_cancelled() => drop(responder),
                    Some(service) => Job {
                        service: Arc::clone(service),
                        request: message,
                        reactor,
                        responder,
                    }
                    .submit(),
                    None => responder.answer(Status::NoHandler, Vec::new()),
                }
            }
            _ => {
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
}

fn interpret(status: Status, reply: Message) -> Result<Message, Error> {
    let (peer, tag) = (reply.peer(), reply.tag());
    let unhandled = |why: String| Error::new(ErrorKind::NoHandler, why).with(Outcome::NotSent);
    Err(match status {
        Status::Done => return Ok(reply),
        Status::Failed => {
            let why = format!(
                "the handler of tag {tag} on {peer} failed: {}",
                String::from_utf8_lossy(&reply)
            );
            Error::new(ErrorKind::HandlerFailed, why).with(Outcome::Handled)
        }
        Status::NoHandler => unhandled(format!("the peer {peer} does not serve tag {tag}")),
        Status::ShuttingDown => unhandled(format!("the peer {peer} is shutting down")),
    })
}
