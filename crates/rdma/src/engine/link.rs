//! One link: what it has posted, what it posts next, and whether it is alive.

use std::collections::VecDeque;

use super::channel::{Carrier, Channel};
use super::credits::Credits;
use super::stream::{MOST_KEPT_BYTES, MOST_KEPT_PACKETS};
use super::transfers::Transfers;
use super::{Address, TICK};
use crate::shared::{ChannelId, LinkClaim};
use crate::types::packet::{BODY_BYTES, Header, Kind};
use crate::types::{Error, LinkInfo, Result, Severity};
use crate::wire::{PACKET_DEPTH, Wire};

/// How many packets a socket may have waiting for the kernel.
const SOCKET_DEPTH: usize = 256;

/// It outlives its session, until the wire has released it.
pub(super) struct Link {
    pub(super) address: Address,
    pub(super) pool: usize,
    pub(super) credits: Credits,
    pub(super) session: Option<Session>,
    /// For each posted packet, its number in the channel, if it has one.
    pub(super) packets: VecDeque<Option<u32>>,
    pub(super) transfers: Transfers,
    /// Why it broke, if it has.
    pub(super) failure: Option<Error>,
    pub(super) is_dirty: bool,
}

/// A link from its handshake until it breaks.
pub(super) struct Session {
    pub(super) claim: LinkClaim,
    pub(super) channel: ChannelId,
    pub(super) info: LinkInfo,
    pub(super) their_port: usize,
    /// Once the peer's probe has arrived.
    pub(super) is_up: bool,
    pub(super) owes_probe: bool,
    /// What has arrived since it last sent a packet, and so an acknowledgement.
    unacknowledged: Unacknowledged,
    pub(super) ages: Ages,
}

#[derive(Default)]
struct Unacknowledged {
    packets: usize,
    bytes: usize,
    is_due: bool,
}

/// In ticks, and not in time, so that a reactor that was held up does not blame its peers.
#[derive(Default)]
pub(super) struct Ages {
    heard: u32,
    pub(super) heard_data: u32,
    spoke: u32,
    spoke_data: u32,
}

impl Session {
    pub(super) fn new(
        claim: LinkClaim,
        channel: ChannelId,
        info: LinkInfo,
        their_port: u8,
    ) -> Self {
        Self {
            claim,
            channel,
            info,
            their_port: their_port.into(),
            is_up: false,
            owes_probe: false,
            unacknowledged: Unacknowledged::default(),
            ages: Ages::default(),
        }
    }

    fn timeout_ticks(&self) -> u32 {
        (self.claim.terms.timeout.as_millis() / TICK.as_millis()) as u32
    }

    #[inline]
    pub(super) fn note_heard(&mut self, kind: Kind, len: usize) {
        self.ages.heard = 0;
        if kind >= Kind::Message {
            self.ages.heard_data = 0;
        }
        if kind > Kind::Probe {
            let Unacknowledged {
                packets,
                bytes,
                is_due,
            } = &mut self.unacknowledged;
            (*packets, *bytes) = (*packets + 1, *bytes + len);
            *is_due |= kind == Kind::Flush
                || *packets >= MOST_KEPT_PACKETS / 4
                || *bytes >= MOST_KEPT_BYTES / 4;
        }
    }

    /// Says whether the link has something to say. An error breaks it.
    pub(super) fn tick(&mut self) -> Result<bool> {
        let Ages {
            heard,
            heard_data,
            spoke,
            spoke_data,
        } = &mut self.ages;
        for age in [heard, heard_data, spoke, spoke_data] {
            *age = age.saturating_add(1);
        }
        let is_keepalive_due = self.ages.spoke >= self.timeout_ticks() / 4;
        self.unacknowledged.is_due |= is_keepalive_due || self.unacknowledged.packets > 0;
        let timeout = self.claim.terms.timeout;
        match self.is_up {
            _ if self.ages.heard <= self.timeout_ticks() => Ok(self.unacknowledged.is_due),
            false => Err(Error::down(format!(
                "the handshake worked, but no probe came in {timeout:?}; check the GIDs, the MTU and the firewall"
            ))),
            true => {
                Err(Error::down(format!("it has been silent for {timeout:?}"))
                    .of(Severity::LastLink))
            }
        }
    }
}

impl Link {
    /// Posts as much as the credits and the depths allow.
    #[inline]
    pub(super) fn pump(&mut self, wire: &mut dyn Wire, channel: &mut Channel, has_credits: bool) {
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
        if channel.conversation.end().is_some() {
            return;
        }
        let is_carrier = channel.carrier == Carrier::Link(address.link);
        let (depth, expected) = (
            if has_credits {
                PACKET_DEPTH
            } else {
                SOCKET_DEPTH
            },
            channel.stream.expected,
        );
        while packets.len() < depth && (!has_credits || credits.may_send()) {
            let (mut header, body) = if std::mem::take(&mut session.owes_probe) {
                (channel.probe(), &[0; BODY_BYTES][..])
            } else if !session.is_up {
                break;
            } else if let Some(packet) = is_carrier.then(|| channel.next_packet()).flatten() {
                packet
            } else if session.unacknowledged.is_due || has_credits && credits.must_grant() {
                (
                    Header {
                        expected,
                        ..Header::of(Kind::Idle)
                    },
                    &[][..],
                )
            } else {
                break;
            };
            (session.ages.spoke, session.unacknowledged) = Default::default();
            if header.kind >= Kind::Message {
                session.ages.spoke_data = 0;
            }
            if has_credits {
                (header.granted, header.given_back) = credits.spend(session.ages.spoke_data >= 2);
            }
            wire.post_packet(address.link, &header.to_bytes(), body);
            packets.push_back((header.kind > Kind::Probe).then_some(header.number));
        }
        self.transfers.pump(self.address.link, wire);
    }
}
