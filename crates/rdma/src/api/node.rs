//! This end of the cluster.

use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rmi_runtime::raw::waiting::{Wait, may_park, now};
use rmi_runtime::{CancelToken, Handle};
use rmi_sync::queue::Receiver;

use super::Inbox;
use crate::connection::{Acceptor, dial, trusted_users};
use crate::engine::Engine;
use crate::shared::{Doorbell, Event, Handlers, Inboxes, Peer, Roster, Shared};
use crate::types::{NodeBuilder, Profile, Result, Transport, random};
use crate::wire::{self, Windows};

/// How long a drop waits for the reactors, which take at most a second over their goodbyes.
const CLOSING_TIME: Duration = Duration::from_secs(3);

/// This end of a cluster: it listens, connects, serves calls and exposes memory.
///
/// Share it by reference or in an `Arc`. Dropping it sends what is queued, says goodbye to its
/// peers, and waits up to a second for that. Later calls on its peers fail with `Closed`, as they do
/// once its runtime has stopped. Handlers that are running then lose their replies.
///
/// Only naming a peer, connecting and dropping it park.
pub struct Node {
    pub(crate) shared: Arc<Shared>,
    local: Peer,
    acceptor: Option<Acceptor>,
}

impl NodeBuilder {
    /// Starts the node on every reactor of `runtime`. Parks.
    ///
    /// # Errors
    /// `InvalidInput` for a bad setting, and `Unavailable` for an address that is taken, a missing
    /// device or too little locked memory. Whatever had been set up is undone.
    #[track_caller]
    pub fn build(self, runtime: &Handle) -> Result<Node> {
        self.check()?;
        Node::start(self, runtime)
    }
}

impl Node {
    /// The default settings: no listening, no key, and whichever transport the machine has.
    pub fn builder() -> NodeBuilder {
        NodeBuilder::new()
    }

    pub(crate) fn start(settings: NodeBuilder, runtime: &Handle) -> Result<Self> {
        let listeners = Acceptor::bind(&settings)?;
        let addresses = Vec::from_iter(listeners.iter().map(|(_, address)| *address));
        let windows = Windows::new();
        let fabric = wire::choose(&settings, &addresses, runtime.reactors(), &windows)?;
        let doorbells = (0..runtime.reactors()).map(|_| Doorbell::new());
        let incarnation = u64::from_le_bytes(random()?).max(1);
        let shared = Arc::new(Shared {
            profile: Profile::new(
                &settings,
                incarnation,
                fabric.transport(),
                runtime.reactors(),
                addresses,
            ),
            trusted: trusted_users(&settings)?,
            windows,
            settings,
            runtime: runtime.clone(),
            fabric,
            doorbells: doorbells.collect::<Result<_>>()?,
            roster: Roster::default(),
            inboxes: Inboxes::new(),
            handlers: Handlers::default(),
            closing: CancelToken::new(),
            conversations: AtomicU64::new(0),
            bounces: AtomicU64::new(0),
            shared_links: OnceLock::new(),
            polls_rarely: AtomicBool::new(false),
        });
        // From here on a failure is undone by the node's drop.
        let mut node = Self {
            shared: Arc::clone(&shared),
            local: Peer::new(&shared.roster.add_local(&shared)?),
            acceptor: None,
        };
        for reactor in 0..runtime.reactors() {
            shared.on_reactor(reactor, || Engine::start(node.local.member(), reactor))?;
        }
        node.acceptor = Acceptor::start(&shared, listeners)?;
        Ok(node)
    }

    /// The peer that listens at `host:port`, or that will. It is dialed in the background for as long as this
    /// node lives, so nodes can start in any order. The node's own address gives [`local`](Self::local). Parks
    /// only to resolve the name.
    ///
    /// Until the peer has first been up, an operation on it waits for that: until its deadline, or without
    /// one for `peer_timeout`. A `recv` waits as it does for any message.
    ///
    /// # Errors
    /// `InvalidInput` for text that is no address, and `Unavailable` if the pool has no stacks to spare.
    #[track_caller]
    pub fn peer(&self, address: impl fmt::Display) -> Result<Peer> {
        Ok(dial::name(&self.shared, &address.to_string())?.unwrap_or_else(|| self.local()))
    }

    /// This node, as a peer of its own. Every operation works on it, with no network. It is always up, and is
    /// not among the [`peers`](Self::peers) or in the [`events`](Self::events).
    pub fn local(&self) -> Peer {
        self.local.clone()
    }

    /// Connects to the node that listens at `host:port`, and parks until every reactor has a link
    /// to it that has carried a probe both ways. From then on broken links are made again.
    ///
    /// Connecting twice, or from both sides, gives the same peer and no more links.
    ///
    /// # Errors
    /// `PeerDown` if nothing answers, `Refused` if the handshake fails, and `Unavailable` if this
    /// node has no room. Only a peer that an earlier call connected to is still dialed then.
    #[track_caller]
    pub fn connect(&self, address: impl fmt::Display) -> Result<Peer> {
        dial::connect(
            &self.shared,
            address.to_string(),
            Wait::new(&"rdma connect"),
        )
    }

    /// Like [`connect`](Self::connect), but keeps trying for `timeout` while nothing answers, as
    /// when a cluster starts.
    ///
    /// # Errors
    /// The last error of [`connect`](Self::connect).
    #[track_caller]
    pub fn connect_timeout(&self, address: impl fmt::Display, timeout: Duration) -> Result<Peer> {
        let wait = Wait::new(&"rdma connect").until(now().checked_add(timeout));
        dial::connect_patiently(&self.shared, &address.to_string(), wait)
    }

    /// The messages of `tag` from every peer, those that are already waiting included. From now on,
    /// even after the inbox is dropped, [`Peer::recv`] refuses that tag. Every call gives the same
    /// queue. Never parks.
    pub fn inbox(&self, tag: u16) -> Inbox {
        let (inbox, letters) = self.shared.inboxes.open(tag);
        for member in self.shared.roster.members() {
            member.redirect(tag, &inbox);
        }
        Inbox(letters)
    }

    /// A new queue of events. It starts with an `Up` for each peer that is up, and ends when the
    /// node is dropped. It is unbounded, so read it or drop it. Like any queue it ignores
    /// cancellation, so a thread should `select!` on it beside its `CancelToken`. Never parks.
    pub fn events(&self) -> Receiver<Event> {
        self.shared.roster.subscribe()
    }

    /// The peers that are up. Never parks.
    pub fn peers(&self) -> Vec<Peer> {
        self.shared.roster.those_up()
    }

    /// The addresses that the node listens on, in the order given.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.shared.profile.addresses
    }

    /// The transport in use, which is never `Auto`.
    pub fn transport(&self) -> Transport {
        self.shared.profile.transport
    }

    /// How many reads and writes have been copied through an `IoBuf`, because the adapter did not
    /// know their memory.
    pub fn bounces(&self) -> u64 {
        self.shared.bounces.load(Relaxed)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let shared = &self.shared;
        shared.begin_closing();
        if may_park() {
            let deadline = now() + CLOSING_TIME;
            shared
                .doorbells
                .iter()
                .for_each(|doorbell| doorbell.wait_until_stopped(deadline));
            self.acceptor
                .iter()
                .for_each(|acceptor| acceptor.wait_until_stopped(deadline));
        }
        shared.release();
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("name", &self.shared.profile.name)
            .field("transport", &self.transport())
            .field("addresses", &self.local_addrs())
            .finish_non_exhaustive()
    }
}
