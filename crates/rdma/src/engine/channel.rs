//! A *channel* carries one lane's messages, calls and replies for a whole conversation.
//!
//! One of the lane's links is its *carrier*. When that breaks, the channel moves to another, or waits for
//! one to be made, and nothing on it fails.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::TICK;
use super::allowance::Allowance;
use super::inbound::Inbound;
use super::outbound::Outbound;
use super::stream::Stream;
use crate::shared::{ChannelId, Conversation, Doorbell, HandlerCache, Member, Peer};
use crate::types::packet::{BODY_BYTES, FIRST, Header, Kind, Traffic, cost};
use crate::types::{Error, Terms};
use crate::wire::LinkId;

/// A lane that has no link for this long, and for two timeouts, ends its conversation.
const LONGEST_OUTAGE: Duration = Duration::from_secs(60);
const OUTAGE_TIMEOUTS: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// The node is closing: what is queued goes, and then a goodbye.
    Leaving,
    Left,
    /// The peer has said goodbye.
    Deserted,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Carrier {
    None,
    Link(LinkId),
    /// The peer is the node itself, and the channel receives its own packets.
    Itself,
}

/// What a channel needs of its reactor to pass on what arrives.
pub(super) struct Surroundings {
    pub(super) reactor: usize,
    pub(super) doorbell: Arc<Doorbell>,
    pub(super) handlers: HandlerCache,
}

pub(super) struct Channel {
    pub(super) id: ChannelId,
    pub(super) peer: Peer,
    pub(super) conversation: Arc<Conversation>,
    pub(super) terms: Terms,
    lane: u16,
    /// Those that are up, by port.
    pub(super) links: Vec<(u8, LinkId)>,
    pub(super) carrier: Carrier,
    pub(super) has_been_up: bool,
    ticks_without_link: u32,
    pub(super) phase: Phase,
    pub(super) stream: Stream,
    /// Packets without a body, which go first.
    pub(super) notes: VecDeque<Header>,
    pub(super) outbound: Outbound,
    /// By [`Traffic`].
    pub(super) allowances: [Rc<Allowance>; 2],
    pub(super) inbound: Inbound,
}

impl Channel {
    pub(super) fn new(
        (member, conversation): (&Arc<Member>, &Arc<Conversation>),
        terms: Terms,
        lane: u16,
        owner: (&Arc<Doorbell>, ChannelId),
    ) -> Self {
        Self {
            id: owner.1,
            peer: Peer::new(member),
            conversation: Arc::clone(conversation),
            terms,
            lane,
            links: Vec::new(),
            carrier: if member.is_local {
                Carrier::Itself
            } else {
                Carrier::None
            },
            has_been_up: member.is_local,
            ticks_without_link: 0,
            phase: Phase::Open,
            stream: Stream::default(),
            notes: VecDeque::new(),
            outbound: Outbound::new(terms.tag_window),
            allowances: [Allowance::new(), Allowance::new()],
            inbound: Inbound::new(terms, &member.budget, owner),
        }
    }

    /// Begins with the gaps of `reactor`'s earlier conversations, in the tags that are its own.
    pub(super) fn tell_of_gaps(&mut self, reactor: usize, is_own: impl Fn(u16) -> bool) {
        self.peer.member().gaps(|gaps| {
            for (_, tag) in gaps
                .receivers
                .extract_if((reactor, 0)..=(reactor, u16::MAX), |it| is_own(it.1))
            {
                self.stream.push(
                    Header {
                        tag,
                        ..Header::of(Kind::Gap)
                    },
                    &[],
                    None,
                );
            }
        });
    }

    /// The first packet of each link.
    pub(super) fn probe(&self) -> Header {
        let [len, call] = self.inbound.grants.each_ref().map(|grants| grants.total);
        Header {
            len,
            call,
            ..Header::of(Kind::Probe)
        }
    }

    pub(super) fn hear_probe(&self, probe: Header) {
        self.allowances[Traffic::Messages as usize].note_grant(probe.len);
        self.allowances[Traffic::Requests as usize].note_grant(probe.call);
    }

    pub(super) fn add_link(&mut self, port: u8, link: LinkId) {
        self.links.push((port, link));
        self.links.sort_unstable();
        (self.has_been_up, self.ticks_without_link) = (true, 0);
        self.choose_carrier();
    }

    pub(super) fn remove_link(&mut self, link: LinkId) {
        self.links.retain(|it| it.1 != link);
        self.choose_carrier();
    }

    /// The lanes are spread over the ports.
    fn choose_carrier(&mut self) {
        let index = usize::from(self.lane).checked_rem(self.links.len());
        let chosen = index.map_or(Carrier::None, |index| Carrier::Link(self.links[index].1));
        if std::mem::replace(&mut self.carrier, chosen) != chosen {
            self.stream.rewind();
        }
    }

    /// Lets go of the threads that wait here for a link, since only admission can be cancelled. One whose
    /// message is not whole gets `again`, and starts over.
    pub(super) fn release_senders(&mut self, again: &Error) {
        self.outbound.return_sends(&mut self.stream, again);
        self.stream.release_senders(again);
    }

    /// Pays for a message of one packet, if nothing is ahead of it or holds it back, and gives its header.
    #[inline]
    pub(super) fn admit_at_once(&self, tag: u16, len: usize) -> Option<Header> {
        let flow = self.outbound.flows.get(&(Kind::Message, tag))?;
        let is_clear = len <= BODY_BYTES.min(self.terms.max_message)
            && self.phase == Phase::Open
            && self.outbound.is_empty()
            && self.stream.has_room()
            && !flow.gate.would_park()
            && self.allowances[Traffic::Messages as usize].try_use(cost(len));
        is_clear.then(|| {
            flow.gate.charge(cost(len));
            Header {
                tag,
                flags: FIRST,
                len: len as u32,
                ..Header::of(Kind::Message)
            }
        })
    }

    #[inline]
    pub(super) fn wants_to_speak(&self) -> bool {
        self.stream.has_unposted()
            || self.stream.has_room()
                && match self.phase {
                    Phase::Open => !self.notes.is_empty() || !self.outbound.is_empty(),
                    phase => phase == Phase::Leaving,
                }
    }

    /// The next packet for the carrier, which can post it at once.
    #[inline]
    pub(super) fn next_packet(&mut self) -> Option<(Header, &[u8])> {
        while !self.stream.has_unposted() && self.wants_to_speak() {
            if let Some(note) = self.notes.pop_front() {
                self.stream.push(note, &[], None);
            } else if self.outbound.is_empty() {
                self.stream.push(Header::of(Kind::Goodbye), &[], None);
                self.phase = Phase::Left;
            } else if let Some(tag) = self
                .outbound
                .pop(&mut self.stream)
                .map(|reply| reply.path.tag)
            {
                self.inbound.requests.note_answered(tag);
            }
        }
        self.stream.post()
    }

    pub(super) fn begin_leaving(&mut self) {
        if self.phase == Phase::Open {
            self.collect_all();
            self.phase = Phase::Leaving;
        }
    }

    /// Whether its goodbye has gone out over `link`.
    pub(super) fn has_left_by(&self, link: LinkId) -> bool {
        self.phase == Phase::Left
            && self.carrier == Carrier::Link(link)
            && self.stream.has_all_left()
    }

    pub(super) fn tick(&mut self) {
        self.collect_all();
        self.inbound.requests.tick();
        self.outbound.forget_idle_flows();
        self.stream.shrink_if_empty();
        for (traffic, allowance) in Traffic::ALL.into_iter().zip(&self.allowances) {
            let surplus = allowance.take_surplus(self.terms.standing_grant());
            self.notes
                .extend(surplus.map(|len| traffic.note(Kind::GiveBack, len)));
        }
        if self.carrier == Carrier::None {
            self.check_outage();
        }
    }

    fn check_outage(&mut self) {
        self.ticks_without_link = self.ticks_without_link.saturating_add(1);
        let (member, outage) = (self.peer.member(), TICK * self.ticks_without_link);
        member.check_unlinked();
        let why = match self.has_been_up {
            _ if outage <= OUTAGE_TIMEOUTS * self.terms.timeout => return,
            true if outage > LONGEST_OUTAGE => {
                format!("a reactor has had no link to it for {outage:.0?}")
            }
            // Or else a stranger whose links never came up would be kept for ever.
            false if member.is_abandoned() => "its links did not come up".to_owned(),
            _ => return,
        };
        member.give_up(&self.conversation, Error::down(why));
    }

    /// For the end of the conversation. Tells whoever waits, and notes where messages may be missing.
    pub(super) fn end(mut self, reactor: usize, why: &Error) {
        self.outbound.return_sends(&mut self.stream, why);
        self.stream.fail(why);
        for call in self.outbound.calls.values() {
            call.state.fail(|| why.clone());
        }
        self.peer.member().gaps(|gaps| {
            gaps.senders
                .extend(self.outbound.gaps().map(|tag| (reactor, tag)));
            let untold = self.outbound.gaps().chain(self.stream.kept_tags(Kind::Gap));
            gaps.receivers.extend(untold.map(|tag| (reactor, tag)));
        });
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.allowances.iter().for_each(|it| it.remove());
        let is_cut_short = self.phase == Phase::Leaving
            || self.phase == Phase::Left && !self.stream.has_all_left();
        if is_cut_short && self.stream.kept_tags(Kind::Message).next().is_some() {
            tracing::warn!(
                "the node has closed before {} acknowledged all its messages",
                self.peer
            );
        }
    }
}
