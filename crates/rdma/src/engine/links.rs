//! One reactor's links and routes, and what it does about the wire's news.

use std::rc::Rc;

use rmi_runtime::CancelToken;

use rustc_hash::FxHashMap;

use super::Address;
use super::credits::Pool;
use super::link::Link;
use super::packet::{Header, Kind};
use super::session::{Phase, Session, Surroundings};
use super::transfers::Transfers;
use crate::inbox::Source;
use crate::wire::{LinkId, Sink, Wire};
use crate::{Error, Result};

/// The way to one peer. It exists while a link of this reactor is up.
pub(super) struct Route {
    links: Vec<LinkId>,
    turn: usize,
    /// A child of the peer's, so that the reactors do not share its lock.
    pub(super) lost: CancelToken,
    pub(super) sources: FxHashMap<u16, Rc<Source>>,
}

pub(super) struct Links {
    all: Vec<Option<Link>>,
    /// By port.
    pools: FxHashMap<usize, Pool>,
    slots: usize,
    /// By peer.
    pub(super) routes: FxHashMap<u64, Route>,
    /// The links that may have something to post.
    dirty: Vec<LinkId>,
    /// Those that have broken and that the wire has yet to close.
    broken: Vec<LinkId>,
    last_serial: u64,
    pub(super) around: Surroundings,
}

impl Links {
    pub(super) fn new(slots: usize, around: Surroundings) -> Self {
        Self {
            all: Vec::new(),
            pools: FxHashMap::default(),
            slots,
            routes: FxHashMap::default(),
            dirty: Vec::new(),
            broken: Vec::new(),
            last_serial: 0,
            around,
        }
    }

    pub(super) fn add(&mut self, link: LinkId, port: usize) -> Result<Address> {
        let pool = self
            .pools
            .entry(port)
            .or_insert_with(|| Pool::new(self.slots));
        let credits = pool.admit().ok_or_else(|| {
            Error::unavailable(format!(
                "a reactor has the {} links that its {} receive slots allow; raise receive_slots",
                pool.most_links, self.slots
            ))
        })?;
        self.last_serial += 1;
        let address = Address {
            link,
            serial: self.last_serial,
        };
        self.all.resize_with(self.all.len().max(link + 1), || None);
        self.all[link] = Some(Link {
            address,
            port,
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

    fn soil(&mut self, id: LinkId) -> Option<&mut Link> {
        let link = self.all.get_mut(id)?.as_mut()?;
        if !std::mem::replace(&mut link.is_dirty, true) {
            self.dirty.push(id);
        }
        Some(link)
    }

    /// The next link to `peer`. A tag's messages keep to one link while any of them may be on its way.
    pub(super) fn choose(
        &mut self,
        peer: u64,
        tag: Option<u16>,
    ) -> Option<(Address, &mut Session)> {
        let route = self.routes.get_mut(&peer)?;
        let id = match (&route.links[..], tag) {
            (&[only], _) => only,
            (links, Some(tag)) => {
                let gate = |id: LinkId| {
                    self.all[id]
                        .as_ref()?
                        .session
                        .as_ref()?
                        .outbound
                        .message_gate(tag)
                };
                let in_use = links
                    .iter()
                    .find(|&&id| gate(id).is_some_and(|gate| gate.is_in_use()));
                *in_use.unwrap_or(&links[(usize::from(tag) + self.around.reactor) % links.len()])
            }
            (links, None) => {
                route.turn = (route.turn + 1) % links.len();
                links[route.turn]
            }
        };
        let link = self.all[id].as_mut()?;
        Some((link.address, link.session.as_mut()?))
    }

    /// Calls `f` on each session, and breaks the links for which it fails.
    pub(super) fn review(&mut self, mut f: impl FnMut(&mut Session) -> Result<()>) {
        for id in 0..self.all.len() {
            let Some(Some(Link {
                session: Some(session),
                ..
            })) = self.all.get_mut(id)
            else {
                continue;
            };
            match f(session) {
                Ok(()) if session.wants_to_speak() => _ = self.soil(id),
                Ok(()) => {}
                Err(why) => self.broke(id, why),
            }
        }
    }

    pub(super) fn tick(&mut self) {
        self.review(Session::tick);
        for link in self.all.iter_mut().flatten() {
            if link
                .session
                .as_ref()
                .is_some_and(|session| session.ages.heard_data >= 2)
            {
                link.credits
                    .cool(self.pools.get_mut(&link.port).expect("a link has a pool"));
            }
        }
    }

    pub(super) fn has_sessions(&self) -> bool {
        self.all.iter().flatten().any(|link| link.session.is_some())
    }

    pub(super) fn has_work(&self) -> bool {
        !self.dirty.is_empty() || !self.broken.is_empty()
    }

    /// Closes the broken links, and has the others post.
    pub(super) fn pump(&mut self, wire: &mut dyn Wire) {
        while let Some(id) = self.dirty.pop() {
            let Some(link) = &mut self.all[id] else {
                continue;
            };
            link.is_dirty = false;
            link.pump(wire);
            if link.has_said_goodbye() && wire.is_sent_final() {
                self.broke(id, Error::closed());
            }
        }
        self.broken.drain(..).for_each(|id| wire.close(id));
    }

    fn take_packet(&mut self, id: LinkId, packet: &[u8]) -> Result<()> {
        let Some(Some(Link {
            address,
            port,
            credits,
            session: Some(session),
            ..
        })) = self.all.get_mut(id)
        else {
            return Ok(());
        };
        let (header, body) =
            Header::parse(packet).ok_or_else(|| Error::breach("a malformed packet"))?;
        let (pool, has_data) = (
            self.pools.get_mut(port).expect("a link has a pool"),
            header.kind >= Kind::Message,
        );
        credits
            .receive(pool, (header.granted, header.given_back), has_data)
            .ok_or_else(|| Error::breach("a packet without a credit"))?;
        session.ages.heard = 0;
        if has_data {
            session.ages.heard_data = 0;
        }
        match (header.kind, session.phase == Phase::Probing) {
            (Kind::Probe, true) => {
                let lost = session
                    .claim
                    .mark_up(session.info.clone())
                    .ok_or_else(|| Error::down("the link was replaced"))?;
                session.phase = Phase::Up;
                if !session.claim.is_dialed {
                    session.notes.push_back(Header::of(Kind::Probe));
                }
                let route = self
                    .routes
                    .entry(session.claim.member.id)
                    .or_insert_with(|| Route {
                        links: Vec::new(),
                        turn: 0,
                        lost: lost.clone(),
                        sources: FxHashMap::default(),
                    });
                if route.links.is_empty() || route.lost.is_cancelled() {
                    route.lost = lost.child();
                    route.sources.clear();
                }
                route.links.push(id);
                Ok(())
            }
            (Kind::Probe, false) | (_, true) => Err(Error::breach("a probe out of place")),
            (Kind::Goodbye, _) => Err(Error::passing("it has closed")),
            (Kind::Idle, _) => Ok(()),
            _ => session
                .accept(*address, header, body, &mut self.around)
                .map_err(Error::breach),
        }
    }
}

impl Sink for Links {
    fn received(&mut self, link: LinkId, packet: &[u8]) {
        match self.take_packet(link, packet) {
            Ok(()) => _ = self.soil(link),
            Err(why) => self.broke(link, why),
        }
    }

    fn sent(&mut self, link: LinkId) {
        if let Some(Some(ticket)) = self.soil(link).and_then(|link| link.packets.pop_front()) {
            ticket.finish(Ok(()));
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

    /// Fails everything but the posted transfers, whose memory the wire still has.
    fn broke(&mut self, id: LinkId, why: Error) {
        let Some(link) = self.soil(id).filter(|link| link.failure.is_none()) else {
            return;
        };
        let mut session = link.session.take();
        let told = match &session {
            Some(session) if why.kind() != crate::ErrorKind::Closed => {
                Error::down(format!("the link to {} broke: {why}", session.peer))
            }
            _ => why.clone(),
        };
        link.packets
            .drain(..)
            .flatten()
            .for_each(|ticket| ticket.finish(Err(told.clone())));
        link.transfers.fail_waiting(&told);
        session
            .iter_mut()
            .for_each(|session| session.outbound.fail(&told));
        link.failure = Some(told);
        self.broken.push(id);
        let Some(session) = session else { return };
        let peer = session.claim.member.id;
        if let Some(route) = self.routes.get_mut(&peer) {
            route.links.retain(|&other| other != id);
            if route.links.is_empty() {
                self.routes.remove(&peer);
            }
        }
        session.claim.leave(why);
    }

    fn released(&mut self, id: LinkId) {
        if let Some(mut link) = self.all.get_mut(id).and_then(Option::take) {
            link.transfers
                .fail_posted(&link.failure.unwrap_or_else(Error::closed));
            self.pools
                .get_mut(&link.port)
                .expect("a link has a pool")
                .release(link.credits);
        }
    }
}
