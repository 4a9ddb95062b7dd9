//! The peers that a node knows, and who hears of their changes.
//!
//! Locks are taken in this order: the roster's members, one member's state, the news.

use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use rmi_runtime::CancelToken;
use rmi_sync::queue::{self, Receiver, Sender};

use super::member::State;
use super::{LinkClaim, Member, Profile, Slot, lock};
use crate::node::Shared;
use crate::{Error, Event, Peer, Result};

#[derive(Default)]
pub(crate) struct Roster {
    members: Mutex<Members>,
    news: Mutex<News>,
}

#[derive(Default)]
struct Members {
    all: Vec<Arc<Member>>,
    next_id: u64,
}

#[derive(Default)]
struct News {
    subscribers: Vec<Sender<Event>>,
    up: Vec<Peer>,
    is_closed: bool,
}

const CROSSED: &str = "both nodes were dialing at once";

/// Refuses a second node of one name while the first is linked. One that has the first's host and
/// listening addresses has replaced it, though the old links may not have noticed.
fn check_namesake(state: &State, profile: &Profile, address: SocketAddr) -> Result<()> {
    let known = &state.profile;
    let has_its_place = !known.addresses.is_empty()
        && known.addresses == profile.addresses
        && state.address.ip() == address.ip();
    if known.incarnation == profile.incarnation
        || has_its_place
        || state.claims.values().all(|taken| taken.info.is_none())
    {
        return Ok(());
    }
    Err(Error::passing(format!(
        "another node named `{}` is linked from {}; give each its own name, or after a restart wait for the old links to time out",
        known.name,
        state.address.ip()
    )))
}

impl Members {
    fn find(&self, profile: &Profile) -> Option<Arc<Member>> {
        let is_it = |member: &&Arc<Member>| {
            let known = &lock(&member.state).profile;
            known.incarnation == profile.incarnation
                || !known.name.is_empty() && known.name == profile.name
        };
        self.all.iter().find(is_it).cloned()
    }

    fn find_or_add(
        &mut self,
        node: &Arc<Shared>,
        profile: &Profile,
        address: SocketAddr,
    ) -> Result<Arc<Member>> {
        if node.closing.is_cancelled() {
            return Err(Error::closed());
        }
        Ok(self.find(profile).unwrap_or_else(|| {
            // Nameless clients come and go, and are forgotten once nothing refers to them.
            self.all
                .retain(|it| Arc::strong_count(it) > 1 || !lock(&it.state).profile.name.is_empty());
            self.next_id += 1;
            let member = Member::new(self.next_id, node, profile, address);
            self.all.push(Arc::clone(&member));
            member
        }))
    }
}

impl Roster {
    /// Notes a node that this one has dialed. Gives a token for its reconnector, unless it has one.
    pub(super) fn meet(
        &self,
        node: &Arc<Shared>,
        profile: &Profile,
        address: SocketAddr,
    ) -> Result<(Arc<Member>, Option<CancelToken>)> {
        let member = lock(&self.members).find_or_add(node, profile, address)?;
        let reconnector = member.change(|state| {
            check_namesake(state, profile, address)?;
            member.update(state, profile, address);
            // A reconnector that dials an address where the node no longer is, is replaced.
            let is_useless = |(stop, dialed): &mut (CancelToken, SocketAddr)| {
                stop.is_cancelled() || *dialed != address && !state.is_up
            };
            state
                .reconnector
                .take_if(is_useless)
                .inspect(|(stop, _)| stop.cancel());
            Ok::<_, Error>(state.reconnector.is_none().then(|| {
                state
                    .reconnector
                    .insert((node.closing.child(), address))
                    .0
                    .clone()
            }))
        })?;
        Ok((member, reconnector))
    }

    /// Notes who now answers at the address of `member`, whose links have all broken.
    pub(super) fn meet_again(
        &self,
        member: &Arc<Member>,
        profile: &Profile,
        address: SocketAddr,
    ) -> Result<()> {
        let mut members = lock(&self.members);
        if member.profile().name != profile.name {
            return Err(Error::refused(format!(
                "a node of another name, `{}`, now has its address",
                profile.name
            )));
        }
        // A nameless node that restarted and dialed this one first has been taken for a stranger.
        if let Some(double) = members.find(profile).filter(|it| !Arc::ptr_eq(it, member)) {
            if lock(&double.state).reconnector.is_some() {
                return Err(Error::refused(format!(
                    "its address now belongs to the peer {}",
                    double.label()
                )));
            }
            double.disconnect();
            members.all.retain(|it| !Arc::ptr_eq(it, &double));
        }
        member.change(|state| {
            check_namesake(state, profile, address).map(|()| member.update(state, profile, address))
        })
    }

    /// Gives a claim to a link that another node has dialed.
    pub(super) fn admit(
        &self,
        node: &Arc<Shared>,
        profile: &Profile,
        address: SocketAddr,
        slot: Slot,
    ) -> Result<LinkClaim> {
        let member = lock(&self.members).find_or_add(node, profile, address)?;
        member.change(|state| {
            check_namesake(state, profile, address)?;
            member.update(state, profile, address);
            if state.are_dialed && !state.claims.is_empty() {
                if node.profile.incarnation < profile.incarnation {
                    return Err(Error::passing(CROSSED));
                }
                member.evict(state, CROSSED);
            }
            Ok(member.claim(state, slot, false))
        })
    }

    pub(super) fn announce(&self, event: Event) {
        let mut news = lock(&self.news);
        match &event {
            Event::Up(peer) => news.up.push(peer.clone()),
            Event::Down(peer) => news.up.retain(|other| other != peer),
            Event::Restarted(_) => {}
        }
        news.subscribers
            .retain(|subscriber| subscriber.try_send(event.clone()).is_ok());
    }

    pub(crate) fn subscribe(&self) -> Receiver<Event> {
        let (subscriber, events) = queue::unbounded();
        let mut news = lock(&self.news);
        news.up
            .iter()
            .for_each(|peer| drop(subscriber.try_send(Event::Up(peer.clone()))));
        if !news.is_closed {
            news.subscribers.push(subscriber);
        }
        events
    }

    pub(crate) fn those_up(&self) -> Vec<Peer> {
        lock(&self.news).up.clone()
    }

    pub(crate) fn close(&self) {
        let members = mem::take(&mut lock(&self.members).all);
        members.iter().for_each(|member| member.changes.note());
        let closed = News {
            is_closed: true,
            ..News::default()
        };
        let news = mem::replace(&mut *lock(&self.news), closed);
        drop(news);
    }
}
