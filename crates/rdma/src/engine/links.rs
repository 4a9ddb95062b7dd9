//! One reactor's links, and what it does about the wire's news.

use rmi_runtime::raw::waiting::in_scheduler_context;
use rustc_hash::FxHashMap;

use super::Address;
use super::channel::{Carrier, Channel, Phase};
use super::channels::Channels;
use super::credits::Pool;
use super::link::{Link, Session};
use super::operations::gone;
use super::transfers::Transfers;
use crate::shared::ChannelId;
use crate::types::packet::{Header, Kind};
use crate::types::{Error, ErrorKind, ReceiveSlots, Result};
use crate::wire::{LinkId, Sink, Wire};

/// Invariant 8.
const LOCAL_PACKETS_PER_TURN: usize = 256;

/// This many messages leave without waiting for the end of the turn, so that the peer works on them while
/// this reactor's other threads make theirs.
const BATCH: usize = 32;

pub(super) struct Links {
    /// Since the last pump.
    queued: usize,
    all: Vec<Option<Link>>,
    /// By the wire's numbers for them.
    pools: FxHashMap<usize, Pool>,
    slots: ReceiveSlots,
    /// Whether packets need receive credits. A socket has flow control of its own.
    has_credits: bool,
    pub(super) channels: Channels,
    /// The links that may have something to post.
    dirty: Vec<LinkId>,
    /// The channel of the node to itself, if it may have something to post, and room for one packet.
    dirty_local: Option<ChannelId>,
    local_packet: Vec<u8>,
    /// Those that have broken and that the wire has yet to close.
    broken: Vec<LinkId>,
    last_serial: u64,
}

impl Links {
    pub(super) fn new(slots: ReceiveSlots, has_credits: bool, channels: Channels) -> Self {
        Self {
            queued: 0,
            all: Vec::new(),
            pools: FxHashMap::default(),
            slots,
            has_credits,
            channels,
            dirty: Vec::new(),
            dirty_local: None,
            local_packet: Vec::new(),
            broken: Vec::new(),
            last_serial: 0,
        }
    }

    pub(super) fn add(&mut self, link: LinkId, pool: usize) -> Result<Address> {
        let slots = self.slots;
        let credits = self
            .pools
            .entry(pool)
            .or_insert_with(|| Pool::new(slots.per_pool))
            .admit();
        let credits = credits.ok_or_else(|| slots.exhausted())?;
        self.last_serial += 1;
        let address = Address {
            link,
            serial: self.last_serial,
        };
        self.all.resize_with(self.all.len().max(link + 1), || None);
        self.all[link] = Some(Link {
            address,
            pool,
            credits,
            session: None,
            packets: Default::default(),
            transfers: Transfers::default(),
            failure: None,
            is_dirty: false,
        });
        Ok(address)
    }

    /// The link, unless it has broken. It is pumped in the next poll.
    pub(super) fn touch(&mut self, address: Address) -> Option<&mut Link> {
        self.soil(address.link)
            .filter(|link| link.address == address && link.failure.is_none())
    }

    /// The channel, unless it has ended. Its carrier is pumped in the next poll.
    #[inline]
    pub(super) fn touch_channel(&mut self, id: ChannelId) -> Option<&mut Channel> {
        match self.channels.get(id)?.carrier {
            Carrier::Link(link) => _ = self.soil(link),
            Carrier::Itself => self.dirty_local = Some(id),
            Carrier::None => {}
        }
        self.channels.get(id)
    }

    #[inline]
    fn soil(&mut self, id: LinkId) -> Option<&mut Link> {
        let link = self.all.get_mut(id)?.as_mut()?;
        if !std::mem::replace(&mut link.is_dirty, true) {
            self.dirty.push(id);
        }
        Some(link)
    }

    /// The next link to `peer` for a transfer, among those that are `wanted`.
    pub(super) fn choose(
        &mut self,
        peer: u64,
        wanted: impl Fn(&Session) -> bool,
    ) -> Option<(Address, &Session)> {
        let route = self
            .channels
            .routes
            .get_mut(&peer)
            .filter(|it| it.conversation.end().is_none())?;
        (0..route.links.len()).find_map(|_| {
            let link = self.all[route.next_link()?].as_ref()?;
            Some((link.address, link.session.as_ref().filter(|it| wanted(it))?))
        })
    }

    /// Calls `f` on each session. It says whether to pump the link, and an error breaks it.
    pub(super) fn for_each_session(&mut self, mut f: impl FnMut(&mut Session) -> Result<bool>) {
        for id in 0..self.all.len() {
            let session = self.all[id].as_mut().and_then(|link| link.session.as_mut());
            match session.map(&mut f) {
                Some(Ok(true)) => _ = self.soil(id),
                Some(Err(why)) => self.broke(id, why),
                _ => {}
            }
        }
    }

    /// Breaks the links to `peer` that have lost their claims, and ends its channels if they are over.
    pub(super) fn review(&mut self, peer: u64) {
        self.for_each_session(|Session { claim, .. }| match claim.conversation.end() {
            _ if claim.member.id != peer => Ok(false),
            Some(why) => Err(why.clone()),
            None => claim.check().map(|()| false),
        });
        self.channels.end_if_over(peer);
    }

    /// Calls `f` on each channel, and has those that then want to speak pumped.
    pub(super) fn for_each_channel(&mut self, f: impl Fn(&mut Channel)) {
        let speakers = Vec::from_iter(self.channels.iter().filter_map(|channel| {
            f(channel);
            channel.wants_to_speak().then_some(channel.id)
        }));
        speakers
            .into_iter()
            .for_each(|id| _ = self.touch_channel(id));
    }

    pub(super) fn tick(&mut self) {
        self.for_each_session(Session::tick);
        self.for_each_channel(Channel::tick);
        for link in self.all.iter_mut().flatten() {
            if link
                .session
                .as_ref()
                .is_some_and(|it| it.ages.heard_data >= 2)
            {
                link.credits
                    .cool(self.pools.get_mut(&link.pool).expect("a link has a pool"));
            }
        }
    }

    pub(super) fn has_sessions(&self) -> bool {
        self.all.iter().flatten().any(|link| link.session.is_some())
    }

    pub(super) fn has_work(&self) -> bool {
        !self.dirty.is_empty() || !self.broken.is_empty() || self.dirty_local.is_some()
    }

    /// Counts a message, and sends a full batch.
    #[inline]
    pub(super) fn note_queued(&mut self, wire: &mut dyn Wire) {
        self.queued += 1;
        if self.queued >= BATCH {
            in_scheduler_context(|| {
                self.pump(wire);
                wire.flush(self);
            });
        }
    }

    /// Has the links post, and closes the broken ones.
    pub(super) fn pump(&mut self, wire: &mut dyn Wire) {
        self.queued = 0;
        while let Some(id) = self.dirty.pop() {
            let Some(link) = &mut self.all[id] else {
                continue;
            };
            link.is_dirty = false;
            let Some(channel) = link
                .session
                .as_ref()
                .and_then(|it| self.channels.get(it.channel))
            else {
                continue;
            };
            link.pump(wire, channel, self.has_credits);
            if channel.has_left_by(id) && wire.is_sent_final() {
                self.broke(id, Error::closed());
            }
        }
        self.broken.drain(..).for_each(|id| wire.close(id));
    }

    /// Says whether the node has sent anything to itself.
    #[inline]
    pub(super) fn pump_local(&mut self) -> bool {
        self.dirty_local.take().is_some_and(|id| self.loop_back(id))
    }

    fn loop_back(&mut self, id: ChannelId) -> bool {
        let Some((channel, around)) = self.channels.get_with_surroundings(id) else {
            return false;
        };
        for count in 0..LOCAL_PACKETS_PER_TURN {
            let Some((header, body)) = channel.next_packet() else {
                return count > 0;
            };
            self.local_packet.clear();
            self.local_packet.extend_from_slice(body);
            let header = Header {
                expected: header.number.wrapping_add(1),
                ..header
            };
            // Only its own goodbye can fail, and nothing follows that.
            drop(channel.receive(header, &self.local_packet, around));
        }
        self.dirty_local = Some(id);
        true
    }

    #[inline]
    fn take_packet(&mut self, id: LinkId, packet: &[u8]) -> Result<()> {
        let Some(Some(Link {
            pool,
            credits,
            session: Some(session),
            ..
        })) = self.all.get_mut(id)
        else {
            return Ok(());
        };
        let (header, body) =
            Header::parse(packet).ok_or_else(|| Error::breach("a malformed packet"))?;
        if self.has_credits {
            let pool = self.pools.get_mut(pool).expect("a link has a pool");
            credits
                .receive(
                    pool,
                    (header.granted, header.given_back),
                    header.kind >= Kind::Message,
                )
                .ok_or_else(|| Error::breach("a packet without a credit"))?;
        }
        session.note_heard(header.kind, body.len());
        let (channel, around) = self
            .channels
            .get_with_surroundings(session.channel)
            .ok_or_else(gone)?;
        match (header.kind == Kind::Probe, session.is_up) {
            (false, true) => channel.receive(header, body, around)?,
            (true, false) => {
                session.claim.mark_up(session.info.clone())?;
                (session.is_up, session.owes_probe) = (true, !session.claim.is_dialed);
                channel.hear_probe(header);
                channel.add_link(session.claim.slot.path, id);
                let route = self.channels.routes.get_mut(&session.claim.member.id);
                route.expect("a channel has a route").links.push(id);
            }
            _ => return Err(Error::breach("a probe out of place")),
        }
        let channel = session.channel;
        self.soil(id);
        self.touch_channel(channel);
        Ok(())
    }

    /// Takes a broken link out of its channel, which goes on if the conversation does.
    fn detach(&mut self, id: LinkId, session: Session, why: Error) {
        let (peer, channel) = (session.claim.member.id, session.channel);
        if let Some(route) = self.channels.routes.get_mut(&peer) {
            route.links.retain(|&other| other != id);
        }
        session.claim.leave(why);
        self.channels.end_if_over(peer);
        if let Some(channel) = self.channels.get(channel) {
            channel.remove_link(id);
            if channel.carrier == Carrier::None {
                channel.release_senders(&gone());
            }
        }
        self.touch_channel(channel);
    }
}

impl Sink for Links {
    fn received(&mut self, link: LinkId, packet: &[u8]) {
        if let Err(why) = self.take_packet(link, packet) {
            self.broke(link, why);
        }
    }

    fn sent(&mut self, link: LinkId) {
        let Some(Link {
            packets,
            session: Some(session),
            ..
        }) = self.soil(link)
        else {
            return;
        };
        let (number, channel) = (packets.pop_front().flatten(), session.channel);
        if let Some((number, channel)) = number.zip(self.channels.get(channel)) {
            channel.stream.note_left(number);
        }
    }

    fn transferred(&mut self, link: LinkId, result: Result<()>) {
        if let Some(link) = self.soil(link) {
            let result = result.map_err(|error| match &link.failure {
                Some(failure) if error.kind() == failure.kind() => failure.clone(),
                _ => error,
            });
            link.transfers.finish_oldest(result);
        }
    }

    /// Fails the transfers that have not been posted. The wire still has the memory of the others.
    fn broke(&mut self, id: LinkId, why: Error) {
        let Some(link) = self
            .all
            .get_mut(id)
            .and_then(Option::as_mut)
            .filter(|it| it.failure.is_none())
        else {
            return;
        };
        let session = link.session.take();
        let told = match &session {
            Some(session) if why.kind() != ErrorKind::Closed => {
                let peer = session.claim.member.label();
                let message = format!("the link to {peer} broke: {why}");
                match why.is_passing() || why.kind() == ErrorKind::AccessDenied {
                    true => Error::passing(message).of(why.severity()),
                    false => Error::down(message).of(why.severity()),
                }
            }
            _ => why.clone(),
        };
        link.packets.clear();
        link.transfers.fail_waiting(&told);
        link.failure = Some(told);
        self.broken.push(id);
        let Some(session) = session else { return };
        let others = match self.channels.get(session.channel) {
            // After a goodbye, either way, the lane's other links have nothing left to carry.
            Some(channel) if channel.phase == Phase::Deserted => channel.links.clone(),
            Some(channel) if channel.has_left_by(id) => channel.links.clone(),
            _ => Vec::new(),
        };

        self.detach(id, session, why.clone());
        others
            .into_iter()
            .for_each(|(_, other)| self.broke(other, why.clone()));
    }

    fn released(&mut self, id: LinkId) {
        if let Some(mut link) = self.all.get_mut(id).and_then(Option::take) {
            link.transfers
                .fail_posted(&link.failure.unwrap_or_else(Error::closed));
            self.pools
                .get_mut(&link.pool)
                .expect("a link has a pool")
                .release(link.credits);
        }
    }
}
