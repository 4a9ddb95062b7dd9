//! One link: what it has posted, and what it posts next.

use std::collections::VecDeque;

use super::Address;
use super::completion::Ticket;
use super::credits::Credits;
use super::outbound::Owner;
use super::packet::{BODY_BYTES, Header, Kind};
use super::session::{Phase, Session};
use super::transfers::Transfers;
use crate::Error;
use crate::wire::{PACKET_DEPTH, Wire};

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

impl Link {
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
            let mut post = |header: Header, body: &[u8], ticket: Option<Ticket>| {
                if header.kind >= Kind::Message {
                    ages.spoke_data = 0;
                }
                let (granted, given_back) = credits.spend(ages.spoke_data >= 2);
                wire.post_packet(
                    address.link,
                    &Header {
                        granted,
                        given_back,
                        ..header
                    }
                    .to_bytes(),
                    body,
                );
                packets.push_back(ticket);
                ages.spoke = 0;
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
