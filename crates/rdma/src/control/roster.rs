//! The peers that a node knows, and who hears of their changes.
//!
//! Locks are taken in this order: the roster's members, one member's state, the news.

use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use rmi_runtime::CancelToken;
use rmi_sync::queue::{self, Receiver, Sender};

use super::{Member, Profile, Seat, Slot, lock};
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
    /// Notes a node that this one has dialed. Gives a token for its keeper, unless it has one.
    pub(super) fn meet(
        &self,
        node: &Arc<Shared>,
        profile: &Profile,
        address: SocketAddr,
    ) -> Result<(Arc<Member>, Option<CancelToken>)> {
        let member = lock(&self.members).find_or_add(node, profile, address)?;
        let keeper = member.change(|state| {
            member.update(state, profile);
            let is_first = state.keeper.as_ref().is_none_or(CancelToken::is_cancelled);
            is_first.then(|| state.keeper.insert(node.closing.child()).clone())
        });
        Ok((member, keeper))
    }

    /// Notes who now answers at the address of `member`, whose links have all broken.
    pub(super) fn meet_again(&self, member: &Arc<Member>, profile: &Profile) -> Result<()> {
        let mut members = lock(&self.members);
        // A nameless node that restarted and dialed this one first has been taken for a stranger.
        if let Some(double) = members.find(profile).filter(|it| !Arc::ptr_eq(it, member)) {
            if lock(&double.state).keeper.is_some() {
                return Err(Error::refused(format!(
                    "its address now belongs to the peer {}",
                    double.label()
                )));
            }
            double.disconnect();
            members.all.retain(|it| !Arc::ptr_eq(it, &double));
        }
        member.change(|state| member.update(state, profile));
        Ok(())
    }

    /// Gives a seat to a link that another node has dialed.
    pub(super) fn admit(
        &self,
        node: &Arc<Shared>,
        profile: &Profile,
        address: SocketAddr,
        slot: Slot,
    ) -> Result<Seat> {
        let member = lock(&self.members).find_or_add(node, profile, address)?;
        member.change(|state| {
            member.update(state, profile);
            if state.are_dialed && !state.seats.is_empty() {
                if node.profile.incarnation < profile.incarnation {
                    return Err(Error::down(CROSSED));
                }
                member.evict(state, CROSSED);
            }
            Ok(member.seat(state, slot, false))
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
        news.subscribers.push(subscriber);
        events
    }

    pub(crate) fn those_up(&self) -> Vec<Peer> {
        lock(&self.news).up.clone()
    }

    pub(crate) fn close(&self) {
        let members = mem::take(&mut lock(&self.members).all);
        members.iter().for_each(|member| member.changes.note());
        let news = mem::take(&mut *lock(&self.news));
        drop(news);
    }
}

/// The one refusal that mends itself.
pub(super) const CROSSED: &str = "both nodes were dialing at once";
