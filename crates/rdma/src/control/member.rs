//! One peer's state: who it is, and which of its links are up.
//!
//! A link has a [`LinkClaim`] from before its handshake until it breaks. Only one of two nodes dials at
//! a time, so that they have one link in each slot. If both do, the higher incarnation gives way.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::waiting::Wait;

use super::{Profile, Slot, Terms, lock};
use crate::engine::Command;
use crate::node::Shared;
use crate::waiting::Changes;
use crate::{Error, ErrorKind, Event, LinkInfo, Peer, Result};

pub(crate) struct Member {
    pub(crate) id: u64,
    pub(crate) node: Arc<Shared>,
    /// Of `state`.
    pub(crate) changes: Changes,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) profile: Profile,
    pub(super) address: SocketAddr,
    pub(super) claims: BTreeMap<Slot, Taken>,
    /// Whether this node dialed the links in `claims`.
    pub(super) are_dialed: bool,
    next_serial: u64,
    pub(super) is_up: bool,
    /// Cancelled while no link is up. The first link brings a new one.
    lost: CancelToken,
    /// Stops the thread that keeps the links up, if this node has one. With the address that it dials.
    pub(super) reconnector: Option<(CancelToken, SocketAddr)>,
    pub(super) last_failure: Option<Error>,
    /// Without those that pass by themselves.
    pub(super) failures: u64,
}

pub(super) struct Taken {
    serial: u64,
    /// Once the link is up.
    pub(super) info: Option<LinkInfo>,
}

impl State {
    fn label(&self) -> String {
        match self.profile.name.is_empty() {
            true => self.address.to_string(),
            false => self.profile.name.escape_debug().to_string(),
        }
    }

    pub(super) fn is_accepting(&self) -> bool {
        !self.are_dialed && !self.claims.is_empty()
    }

    pub(super) fn fail(&mut self, why: Error) {
        self.failures += u64::from(!why.is_passing);
        self.last_failure = Some(why);
    }
}

impl Member {
    pub(super) fn new(
        id: u64,
        node: &Arc<Shared>,
        profile: &Profile,
        address: SocketAddr,
    ) -> Arc<Self> {
        let lost = CancelToken::new();
        lost.cancel();
        let state = Mutex::new(State {
            profile: profile.clone(),
            address,
            claims: BTreeMap::new(),
            are_dialed: false,
            next_serial: 0,
            is_up: false,
            lost,
            reconnector: None,
            last_failure: None,
            failures: 0,
        });
        Arc::new(Self {
            id,
            node: Arc::clone(node),
            changes: Changes::new(),
            state,
        })
    }

    pub(crate) fn profile(&self) -> Profile {
        lock(&self.state).profile.clone()
    }

    pub(crate) fn terms(&self) -> Terms {
        self.node.profile.terms(&lock(&self.state).profile)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        lock(&self.state).address
    }

    pub(crate) fn label(&self) -> String {
        lock(&self.state).label()
    }

    pub(crate) fn is_up(&self) -> bool {
        lock(&self.state).is_up
    }

    pub(crate) fn lost(&self) -> CancelToken {
        lock(&self.state).lost.clone()
    }

    pub(crate) fn links(&self) -> Vec<LinkInfo> {
        lock(&self.state)
            .claims
            .values()
            .filter_map(|taken| taken.info.clone())
            .collect()
    }

    pub(crate) fn why_down(&self) -> Error {
        let state = lock(&self.state);
        match &state.last_failure {
            _ if self.node.closing.is_cancelled() => Error::closed(),
            Some(why) => Error::down(format!("the peer {} is down: {why}", state.label())),
            None => Error::down(format!("the peer {} is not up yet", state.label())),
        }
    }

    pub(crate) fn wait_until_up(&self, wait: &Wait) -> Result<()> {
        loop {
            let seen = self.changes.count();
            if self.node.closing.is_cancelled() {
                return Err(Error::closed());
            } else if self.is_up() {
                return Ok(());
            }
            self.changes
                .wait_past(seen, wait)
                .map_err(|error| match error.kind() {
                    ErrorKind::TimedOut => self.why_down(),
                    _ => error,
                })?;
        }
    }

    pub(crate) fn disconnect(self: &Arc<Self>) {
        self.change(|state| {
            state.reconnector.take().inspect(|(stop, _)| stop.cancel());
            self.evict(state, "this node disconnected from it");
        });
    }

    /// Changes the state, and then tells whoever waits or has subscribed.
    pub(super) fn change<R>(self: &Arc<Self>, f: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let result = f(&mut state);
        self.take_stock(&mut state);
        drop(state);
        self.changes.note();
        result
    }

    fn take_stock(self: &Arc<Self>, state: &mut State) {
        let up = state
            .claims
            .iter()
            .filter(|(_, taken)| taken.info.is_some());
        let lanes = BTreeSet::from_iter(up.map(|(slot, _)| slot.lane)).len();
        if lanes == 0 {
            state.lost.cancel();
        } else if state.lost.is_cancelled() {
            state.lost = CancelToken::new();
        }
        if !state.is_up && lanes == usize::from(self.node.profile.terms(&state.profile).lanes) {
            tracing::info!("the peer {} is up", state.label());
            state.is_up = true;
            self.node.roster.announce(Event::Up(Peer::new(self)));
        } else if state.is_up && lanes == 0 {
            match &state.last_failure {
                Some(why) if why.is_passing => {
                    tracing::info!("the peer {} is down: {why}", state.label())
                }
                Some(why) if !self.node.closing.is_cancelled() => {
                    tracing::warn!("the peer {} is down: {why}", state.label())
                }
                _ => {}
            }
            state.is_up = false;
            self.node.roster.announce(Event::Down(Peer::new(self)));
        }
    }

    /// Takes every claim away. The reactors then break the links.
    pub(super) fn evict(self: &Arc<Self>, state: &mut State, why: &str) {
        if !std::mem::take(&mut state.claims).is_empty() {
            state.fail(Error::passing(why));
            self.node
                .doorbells
                .iter()
                .for_each(|doorbell| doorbell.ring(Command::CheckClaims));
            self.take_stock(state);
        }
    }

    /// Notes what the peer has just said of itself.
    pub(super) fn update(
        self: &Arc<Self>,
        state: &mut State,
        profile: &Profile,
        address: SocketAddr,
    ) {
        if state.profile.incarnation != profile.incarnation {
            self.evict(state, "it restarted");
            (state.profile, state.address) = (profile.clone(), address);
            tracing::info!("the peer {} has restarted", state.label());
            self.node.roster.announce(Event::Restarted(Peer::new(self)));
        }
    }

    /// Whoever had the slot loses it.
    pub(super) fn claim(
        self: &Arc<Self>,
        state: &mut State,
        slot: Slot,
        is_dialed: bool,
    ) -> LinkClaim {
        state.next_serial += 1;
        state.are_dialed = is_dialed;
        let serial = state.next_serial;
        if state
            .claims
            .insert(slot, Taken { serial, info: None })
            .is_some()
        {
            state.fail(Error::down("it made its link again"));
            self.node.doorbells[slot.reactor(self.node.profile.reactors)]
                .ring(Command::CheckClaims);
        }
        let terms = self.node.profile.terms(&state.profile);
        LinkClaim {
            member: Arc::clone(self),
            slot,
            terms,
            is_dialed,
            serial,
            failure: None,
        }
    }
}

/// One link's entry in its peer's state, until this is dropped.
pub(crate) struct LinkClaim {
    pub(crate) member: Arc<Member>,
    pub(crate) slot: Slot,
    pub(crate) terms: Terms,
    pub(crate) is_dialed: bool,
    serial: u64,
    failure: Option<Error>,
}

impl LinkClaim {
    fn taken<'a>(&self, state: &'a mut State) -> Option<&'a mut Taken> {
        state
            .claims
            .get_mut(&self.slot)
            .filter(|taken| taken.serial == self.serial)
    }

    pub(crate) fn is_evicted(&self) -> bool {
        self.taken(&mut lock(&self.member.state)).is_none()
    }

    /// Returns the token of the peer's loss, or `None` if the claim has been taken away.
    pub(crate) fn mark_up(&self, info: LinkInfo) -> Option<CancelToken> {
        self.member.change(|state| {
            self.taken(state)?.info = Some(info);
            self.member.take_stock(state);
            Some(state.lost.clone())
        })
    }

    pub(crate) fn leave(mut self, why: Error) {
        self.failure = Some(why);
    }
}

impl Drop for LinkClaim {
    fn drop(&mut self) {
        let why = self.failure.take().unwrap_or_else(Error::closed);
        self.member.change(|state| {
            if self.taken(state).is_some() {
                tracing::debug!("no link to {} in {:?}: {why}", state.label(), self.slot);
                state.claims.remove(&self.slot);
                state.fail(why);
            }
        });
    }
}
