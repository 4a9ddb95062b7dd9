//! One peer's state: who it is, and which of its links are up.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rmi_runtime::CancelToken;
use rmi_runtime::raw::hosting::{Party, Requests};
use rmi_runtime::raw::waiting::Wait;

use super::claim::Taken;
use super::conversation::Gaps;
use super::{Activity, Budget, Conversation, Event, Mailbox, Peer, Shared};
use crate::types::{Changes, Error, ErrorKind, LinkInfo, Profile, Result, Slot, Terms, lock};

pub(crate) struct Member {
    pub(crate) id: u64,
    pub(crate) node: Arc<Shared>,
    /// Whether it stands for the node itself.
    pub(crate) is_local: bool,
    pub(crate) budget: Arc<Budget>,
    pub(super) requests: Arc<Requests>,
    /// Of `state`.
    pub(crate) changes: Changes,
    pub(crate) state: Mutex<State>,
}

pub(crate) struct State {
    pub(crate) profile: Profile,
    pub(super) address: SocketAddr,
    /// The address that `Node::peer` was given, and what it resolved to.
    pub(super) named: Option<(String, Vec<SocketAddr>)>,
    /// It has been named, and has never had a link.
    pub(crate) is_awaited: bool,
    /// It turned out to be another member, and is kept only for its messages.
    pub(super) is_retired: bool,
    /// A node of another name has its address.
    pub(super) is_displaced: bool,

    pub(crate) claims: BTreeMap<Slot, Taken>,
    /// Whether this node dialed the links in `claims`.
    pub(super) are_dialed: bool,
    pub(super) next_serial: u64,
    /// Stops the thread that keeps the links up, if this node has one. With the address that it dials.
    pub(super) reconnector: Option<(CancelToken, SocketAddr)>,
    pub(crate) last_failure: Option<Error>,
    /// Without those that pass by themselves.
    pub(crate) failures: u64,

    pub(super) conversation: Arc<Conversation>,
    pub(super) their_number: Option<u64>,
    /// Whether the conversation has had a link,
    pub(crate) is_live: bool,
    /// and whether it has had one in every lane at once.
    pub(crate) is_up: bool,
    /// When its last link broke, and why, while it has none.
    pub(super) unlinked: Option<(Instant, Error)>,
    /// The lanes that have said goodbye.
    pub(super) farewells: u16,
    /// Whether the last one that had a link ended without those,
    pub(super) ended_in_gap: bool,
    /// and whether the peer has ever restarted after such an end, and so forgotten what it had sent.
    has_crashed: bool,

    /// By tag.
    pub(super) mailboxes: BTreeMap<u16, Arc<Mailbox>>,
    pub(super) gaps: Gaps,
}

impl State {
    pub(super) fn label(&self) -> String {
        match &self.named {
            _ if !self.profile.name.is_empty() => self.profile.name.escape_debug().to_string(),
            Some((address, _)) => address.escape_debug().to_string(),
            None => self.address.to_string(),
        }
    }

    pub(crate) fn is_accepting(&self) -> bool {
        !self.are_dialed && !self.claims.is_empty()
    }

    pub(crate) fn fail(&mut self, why: Error) {
        self.failures += u64::from(!why.is_passing());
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
        let is_local = profile.incarnation == node.profile.incarnation;
        let state = Mutex::new(State {
            profile: profile.clone(),
            address,
            named: None,
            is_awaited: !profile.is_known(),
            is_retired: false,
            is_displaced: false,
            claims: BTreeMap::new(),
            are_dialed: false,
            next_serial: 0,
            reconnector: None,
            last_failure: None,
            failures: 0,
            conversation: Conversation::new(node),
            their_number: None,
            is_live: is_local,
            is_up: is_local,
            unlinked: None,
            farewells: 0,
            ended_in_gap: false,
            has_crashed: false,
            mailboxes: BTreeMap::new(),
            gaps: Gaps::default(),
        });
        let transport = node.profile.transport.to_string();
        let member = Arc::new(Self {
            id,
            requests: Requests::new(&node.runtime, Party::Peer, &transport, "", Activity::NAMES),
            node: Arc::clone(node),
            is_local,
            budget: Budget::new(),
            changes: Changes::new(),
            state,
        });
        member.name_figures(&lock(&member.state));
        member
    }

    /// Call it after whatever may change the label.
    pub(super) fn name_figures(&self, state: &State) {
        self.requests.rename(&self.label_in(state));
    }

    pub(crate) fn profile(&self) -> Profile {
        lock(&self.state).profile.clone()
    }

    pub(crate) fn terms(&self) -> Terms {
        self.terms_in(&lock(&self.state))
    }

    pub(crate) fn terms_in(&self, state: &State) -> Terms {
        self.node.profile.terms(&state.profile)
    }

    pub(crate) fn conversation(&self) -> Arc<Conversation> {
        Arc::clone(&lock(&self.state).conversation)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        lock(&self.state).address
    }

    pub(crate) fn label(&self) -> String {
        self.label_in(&lock(&self.state))
    }

    fn label_in(&self, state: &State) -> String {
        match self.is_local && state.profile.name.is_empty() {
            true => "local".to_owned(),
            false => state.label(),
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        lock(&self.state).is_up
    }

    pub(crate) fn links(&self) -> Vec<LinkInfo> {
        let state = lock(&self.state);
        Vec::from_iter(state.claims.values().filter_map(|taken| taken.info.clone()))
    }

    pub(crate) fn why_down(&self) -> Error {
        self.why_down_in(&lock(&self.state))
    }

    pub(crate) fn why_down_in(&self, state: &State) -> Error {
        let (peer, condition) = match state {
            State {
                is_awaited: true, ..
            } => (state.label(), "is not up yet"),
            State { is_live: true, .. } => (state.label(), "lacks a link"),
            _ => (state.label(), "is down"),
        };
        match &state.last_failure {
            _ if self.node.closing.is_cancelled() => Error::closed(),
            Some(why) if state.is_awaited && why.kind() == ErrorKind::Refused => {
                Error::refused(format!("could not connect to {peer}: {why}"))
            }
            Some(why) => Error::down(format!("the peer {peer} {condition}: {why}")),
            None => Error::down(format!("the peer {peer} is not up yet")),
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

    pub(crate) fn mailbox(self: &Arc<Self>, tag: u16) -> Arc<Mailbox> {
        let state = &mut *lock(&self.state);
        let (may_come, first) = (state.is_live || state.is_awaited, state.conversation.number);
        let new = || {
            let mailbox = Mailbox::new(&self.node.inboxes, tag, may_come, first);
            if state.has_crashed {
                mailbox.warn_inbox(self, Error::down("the peer has restarted").with_gap());
            }
            mailbox
        };
        Arc::clone(state.mailboxes.entry(tag).or_insert_with(new))
    }

    pub(crate) fn disconnect(self: &Arc<Self>) {
        if self.is_local {
            return;
        }
        self.change(|state| {
            state.reconnector.take().inspect(|(stop, _)| stop.cancel());
            if std::mem::take(&mut state.is_awaited) {
                state
                    .mailboxes
                    .values()
                    .for_each(|it| it.set_may_come(false));
            }
            self.end(state, Error::passing("this node disconnected from it"));
        });
    }

    /// Changes the state, and then tells whoever waits or has subscribed.
    pub(crate) fn change<R>(self: &Arc<Self>, f: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let result = f(&mut state);
        self.take_stock(&mut state);
        drop(state);
        self.changes.note();
        result
    }

    fn take_stock(self: &Arc<Self>, state: &mut State) {
        let up = state.claims.iter().filter(|(_, it)| it.info.is_some());
        let lanes = BTreeSet::from_iter(up.map(|(slot, _)| slot.lane)).len();
        if lanes == 0 {
            if state.is_live && !self.is_local {
                self.note_unlinked(state);
            }
            return;
        }
        (state.unlinked, state.is_awaited, state.is_displaced) = (None, false, false);
        if !std::mem::replace(&mut state.is_live, true) {
            state
                .mailboxes
                .values()
                .for_each(|it| it.set_may_come(true));
        }
        if !state.is_up && lanes == usize::from(self.terms_in(state).lanes) {
            // The others may be clients, which come and go.
            match state.named {
                Some(_) => tracing::info!("the peer {} is up", state.label()),
                None => tracing::debug!("the peer {} is up", state.label()),
            }
            state.is_up = true;
            self.node.roster.announce(Event::Up(Peer::new(self)));
        }
    }

    /// Notes what the peer has just said of itself.
    pub(super) fn update(
        self: &Arc<Self>,
        state: &mut State,
        profile: &Profile,
        address: SocketAddr,
    ) {
        if state.profile.incarnation == profile.incarnation {
            return;
        }
        let has_restarted = state.profile.is_known();
        if has_restarted {
            self.end(state, Error::passing("it restarted"));
            state.has_crashed |= state.ended_in_gap;
        }
        (state.profile, state.address) = (profile.clone(), address);
        self.name_figures(state);
        if has_restarted {
            tracing::info!("the peer {} has restarted", state.label());
            self.node.roster.announce(Event::Restarted(Peer::new(self)));
        } else {
            state.last_failure = None;
        }
    }
}
