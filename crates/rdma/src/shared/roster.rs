//! The peers that a node knows, and who hears of their changes.

use std::mem;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use rmi_runtime::CancelToken;
use rmi_sync::queue::{self, Receiver, Sender};

use super::member::State;
use super::{Event, LinkClaim, Member, Numbers, Peer, Shared};
use crate::types::{Error, Profile, Result, Slot, lock};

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

const NO_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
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

/// Where a node was seen.
#[derive(Clone, Copy)]
pub(crate) enum Contact {
    /// It answered at this address.
    Reached(SocketAddr),
    /// It dialed from this one.
    From(SocketAddr),
}

impl Contact {
    fn address(self) -> SocketAddr {
        let (Self::Reached(address) | Self::From(address)) = self;
        address
    }
}

/// Whether dialing one of `addresses` would reach the node that said `profile`.
pub(crate) fn listens_at(profile: &Profile, contact: Contact, addresses: &[SocketAddr]) -> bool {
    let host = contact.address().ip().to_canonical();
    let leads_to = |dialed: &SocketAddr, bound: &SocketAddr| {
        let is_same_host = match (dialed.ip().to_canonical(), bound.ip().to_canonical()) {
            (dialed, _) if dialed.is_loopback() && !host.is_loopback() => false,
            (dialed, bound) if bound.is_unspecified() => dialed == host || dialed.is_loopback(),
            (dialed, bound) => dialed == bound,
        };
        is_same_host && dialed.port() == bound.port()
    };
    addresses.iter().any(|dialed| {
        matches!(contact, Contact::Reached(reached) if reached == *dialed)
            || profile
                .addresses
                .iter()
                .any(|bound| leads_to(dialed, bound))
    })
}

impl Members {
    fn find(&self, is_it: impl Fn(&State) -> bool) -> Option<Arc<Member>> {
        let mut others = self.all.iter().filter(|member| !member.is_local);
        let found = others.find(|member| {
            let state = lock(&member.state);
            !state.is_retired && is_it(&state)
        });
        found.cloned()
    }

    /// The member that has this incarnation, or this name.
    fn find_known(&self, profile: &Profile) -> Option<Arc<Member>> {
        self.find(|State { profile: known, .. }| {
            known.incarnation == profile.incarnation
                || !known.name.is_empty() && known.name == profile.name
        })
    }

    fn find_or_add(
        &mut self,
        node: &Arc<Shared>,
        profile: &Profile,
        contact: Contact,
    ) -> Result<Arc<Member>> {
        let was_named = |state: &State| {
            let fits = !state.profile.is_known() || state.profile.name == profile.name;
            fits && (state.named.as_ref()).is_some_and(|(_, at)| listens_at(profile, contact, at))
        };
        match self.find_known(profile).or_else(|| self.find(was_named)) {
            Some(member) if !node.closing.is_cancelled() => Ok(member),
            _ => self.add(node, profile, contact.address()),
        }
    }

    fn add(
        &mut self,
        node: &Arc<Shared>,
        profile: &Profile,
        address: SocketAddr,
    ) -> Result<Arc<Member>> {
        if node.closing.is_cancelled() {
            return Err(Error::closed());
        }
        // Nameless clients come and go, and are forgotten once nothing refers to them.
        self.all
            .retain(|it| Arc::strong_count(it) > 1 || !lock(&it.state).profile.name.is_empty());
        self.next_id += 1;
        let member = Member::new(self.next_id, node, profile, address);
        self.all.push(Arc::clone(&member));
        Ok(member)
    }
}

/// Gives a token for a new reconnector, unless the member has one that is of use.
fn need_reconnector(node: &Shared, state: &mut State, address: SocketAddr) -> Option<CancelToken> {
    // A reconnector that dials an address where the node no longer is, is replaced.
    let is_useless = |(stop, dialed): &mut (CancelToken, SocketAddr)| {
        stop.is_cancelled() || *dialed != address && !state.is_up
    };
    state
        .reconnector
        .take_if(is_useless)
        .inspect(|(stop, _)| stop.cancel());
    let is_needed = state.reconnector.is_none();
    is_needed.then(|| {
        state
            .reconnector
            .insert((node.closing.child(), address))
            .0
            .clone()
    })
}

impl Roster {
    /// Adds the member that stands for the node itself.
    pub(crate) fn add_local(&self, node: &Arc<Shared>) -> Result<Arc<Member>> {
        let address = node
            .profile
            .addresses
            .first()
            .copied()
            .unwrap_or(NO_ADDRESS);
        lock(&self.members).add(node, &node.profile, address)
    }

    /// The member that listens at `text`, which means `addresses`, whether it has been met or not. Gives a
    /// token for its reconnector, unless it has one.
    pub(crate) fn name(
        &self,
        node: &Arc<Shared>,
        text: &str,
        addresses: Vec<SocketAddr>,
    ) -> Result<(Arc<Member>, Option<CancelToken>)> {
        let is_it = |state: &State| {
            let dialed = state.reconnector.as_ref().map(|(_, dialed)| dialed);
            let is_present = state.is_live || !state.claims.is_empty() || dialed.is_some();
            state.named.as_ref().is_some_and(|(named, _)| named == text)
                || dialed.is_some_and(|dialed| addresses.contains(dialed))
                || is_present
                    && listens_at(&state.profile, Contact::From(state.address), &addresses)
        };
        let (mut members, first) = (
            lock(&self.members),
            *addresses.first().unwrap_or(&NO_ADDRESS),
        );
        let member = match members.find(|state| !state.is_displaced && is_it(state)) {
            Some(member) if !node.closing.is_cancelled() => member,
            _ => members.add(node, &node.profile.of_stranger(), first)?,
        };
        let mut state = lock(&member.state);
        state.named.get_or_insert((text.to_owned(), addresses));
        member.name_figures(&state);
        let reconnector = need_reconnector(node, &mut state, first);
        drop(state);
        Ok((member, reconnector))
    }

    /// Notes a node that this one has dialed. Gives a token for its reconnector, unless it has one.
    pub(crate) fn meet(
        &self,
        node: &Arc<Shared>,
        profile: &Profile,
        address: SocketAddr,
    ) -> Result<(Arc<Member>, Option<CancelToken>)> {
        let mut members = lock(&self.members);
        let member = members.find_or_add(node, profile, Contact::Reached(address))?;
        let reconnector = member.change(|state| {
            check_namesake(state, profile, address)?;
            member.update(state, profile, address);
            Ok::<_, Error>(need_reconnector(node, state, address))
        })?;
        Ok((member, reconnector))
    }

    /// Notes who now answers at the address of `member`, which has no link.
    pub(crate) fn meet_again(
        &self,
        member: &Arc<Member>,
        profile: &Profile,
        address: SocketAddr,
    ) -> Result<()> {
        let (members, known) = (lock(&self.members), member.profile());
        if known.is_known() && known.name != profile.name {
            lock(&member.state).is_displaced = true;
            return Err(Error::refused(format!(
                "a node of another name, `{}`, now has its address",
                profile.name
            )));
        }
        // A node that dialed this one first may have been taken for a stranger.
        if let Some(double) = members
            .find_known(profile)
            .filter(|it| !Arc::ptr_eq(it, member))
        {
            if lock(&double.state).reconnector.is_some() {
                return Err(Error::refused(format!(
                    "its address now belongs to the peer {}",
                    double.label()
                )));
            }
            double.disconnect();
            lock(&double.state).is_retired = true;
            // The peer takes only a higher number than the double's.
            member.change(|state| {
                member.end(state, Error::passing("it was known under another address"))
            });
        }
        member.change(|state| {
            check_namesake(state, profile, address).map(|()| member.update(state, profile, address))
        })
    }

    /// Gives a claim to a link that another node has dialed.
    pub(crate) fn admit(
        &self,
        node: &Arc<Shared>,
        (profile, address): (&Profile, SocketAddr),
        slot: Slot,
        numbers: Numbers,
    ) -> Result<LinkClaim> {
        let mut members = lock(&self.members);
        let member = members.find_or_add(node, profile, Contact::From(address))?;
        member.change(|state| {
            check_namesake(state, profile, address)?;
            member.update(state, profile, address);
            if state.are_dialed && !state.claims.is_empty() {
                if node.profile.incarnation < profile.incarnation {
                    return Err(Error::passing(CROSSED));
                }
                member.evict(state, CROSSED);
            }
            member.hear_dialer(state, numbers)?;
            Ok(member.claim(state, slot, false))
        })
    }

    pub(crate) fn members(&self) -> Vec<Arc<Member>> {
        lock(&self.members).all.clone()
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
        for member in &members {
            member.close_mailboxes();
            member.changes.note();
        }
        let closed = News {
            is_closed: true,
            ..News::default()
        };
        let news = mem::replace(&mut *lock(&self.news), closed);
        drop(news);
    }
}
