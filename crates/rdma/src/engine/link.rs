//! One link: what it has posted, and what it posts next.

use std::collections::VecDeque;

use rmi_io::Bufs;

use super::Address;
use super::credits::Credits;
use super::gate::Charge;
use super::outbound::Owner;
use super::packet::{BODY_BYTES, Header, Kind};
use super::session::{Ages, Phase, Session};
use super::ticket::Ticket;
use super::transfers::Transfers;
use crate::Error;
use crate::wire::{LinkId, PACKET_DEPTH, Wire};

/// It outlives its session, until the wire has released it.
pub(super) struct Link {
    pub(super) address: Address,
    pub(super) port: usize,
    pub(super) credits: Credits,
    pub(super) session: Option<Session>,
    /// For each posted packet, the ticket of the send that it ends.
    pub(super) packets: VecDeque<Option<Ticket>>,
    pub(super) transfers: Transfers,
    /// Why it broke, if it has.
    pub(super) failure: Option<Error>,
    pub(super) is_dirty: bool,
}

#[inline]
fn post_packet(
    wire: &mut dyn Wire,
    link: LinkId,
    (credits, ages): (&mut Credits, &mut Ages),
    header: Header,
    body: &[u8],
) {
    ages.spoke = 0;
    if header.kind >= Kind::Message {
        ages.spoke_data = 0;
    }
    let (granted, given_back) = credits.spend(ages.spoke_data >= 2);
    wire.post_packet(
        link,
        &Header {
            granted,
            given_back,
            ..header
        }
        .to_bytes(),
        body,
    );
}

impl Link {
    /// Posts a short message at once if nothing is ahead of it, and otherwise queues a copy.
    #[inline]
    pub(super) fn send(
        &mut self,
        wire: &mut dyn Wire,
        tag: u16,
        message: Bufs<'_>,
        mut ticket: Ticket,
        charge: Charge,
    ) {
        let Some(session) = &mut self.session else {
            return;
        };
        let header = Header {
            tag,
            is_first: true,
            len: message.len() as u32,
            ..Header::of(Kind::Message)
        };
        let is_clear = session.phase == Phase::Up
            && session.outbound.is_empty()
            && session.notes.is_empty()
            && self.packets.len() < PACKET_DEPTH
            && self.credits.may_send();
        if let Some(body) = message
            .as_slice()
            .filter(|body| is_clear && body.len() <= BODY_BYTES)
        {
            post_packet(
                wire,
                self.address.link,
                (&mut self.credits, &mut session.ages),
                header,
                body,
            );
            ticket.mark_posted();
            charge.hand_over();
            self.packets.push_back(Some(ticket));
        } else {
            session
                .outbound
                .push(header, message.to_vec(), Owner::Sender(ticket, charge));
        }
    }

    /// Posts as much as the credits and the depths allow.
    pub(super) fn pump(&mut self, wire: &mut dyn Wire) {
        let Self {
            address,
            credits,
            packets,
            session: Some(session),
            ..
        } = self
        else {
            return;
        };
        while session.phase != Phase::Left && packets.len() < PACKET_DEPTH && credits.may_send() {
            let (must_grant, is_keepalive_due) = (credits.must_grant(), session.is_keepalive_due());
            let Session {
                ages,
                notes,
                outbound,
                inbound,
                phase,
                ..
            } = session;
            let mut post = |header, body: &[u8], ticket| {
                post_packet(wire, address.link, (credits, ages), header, body);
                packets.push_back(ticket);
            };
            if let Some(note) = notes.pop_front() {
                post(
                    note,
                    if note.kind == Kind::Probe {
                        &[0; BODY_BYTES]
                    } else {
                        &[]
                    },
                    None,
                );
            } else if !outbound.is_empty() {
                outbound.pop(|header, body, owner| {
                    post(
                        header,
                        body,
                        match owner {
                            Some(Owner::Sender(mut ticket, charge)) => {
                                ticket.mark_posted();
                                charge.hand_over();
                                Some(ticket)
                            }
                            Some(Owner::Replier(cost)) => {
                                inbound.note_answered(header, cost);
                                None
                            }
                            Some(Owner::Caller(_)) | None => None,
                        },
                    );
                });
            } else if *phase == Phase::Leaving {
                post(Header::of(Kind::Goodbye), &[], None);
                *phase = Phase::Left;
            } else if must_grant || is_keepalive_due {
                post(Header::of(Kind::Idle), &[], None);
            } else {
                break;
            }
        }
        self.transfers.pump(self.address.link, wire);
    }

    pub(super) fn has_said_goodbye(&self) -> bool {
        self.packets.is_empty()
            && self
                .session
                .as_ref()
                .is_some_and(|session| session.phase == Phase::Left)
    }
}
