//! This end of the cluster.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, panic};

use rmi_runtime::raw::waiting::{Wait, may_park, now};
use rmi_runtime::{CancelToken, Handle};
use rmi_sync::queue::{Receiver, Sender};

use crate::control::{Acceptor, Admission, Profile, Roster, dial, random};
use crate::engine::{Command, Doorbell, Engine};
use crate::inbox::Inboxes;
use crate::service::Services;
use crate::shared_link::Parts;
use crate::wire::{self, Fabric};
use crate::{Error, Event, Inbox, NodeBuilder, Peer, Result, Transport};

/// How long a drop waits for the reactors, which take at most a second over their goodbyes.
const CLOSING_TIME: Duration = Duration::from_secs(3);

/// This end of a cluster: it listens, connects, serves calls and exposes memory.
///
/// Share it by reference or in an `Arc`. Dropping it sends what is queued, says goodbye to its
/// peers, and waits up to a second for that. Later calls on its peers fail with `Closed`, as they do
/// once its runtime has stopped. Handlers that are running then lose their replies.
///
/// Only connecting and dropping it park.
pub struct Node {
    pub(crate) shared: Arc<Shared>,
    acceptor: Option<Acceptor>,
}

/// What a node's reactors, threads and peers share.
pub(crate) struct Shared {
    pub(crate) settings: NodeBuilder,
    /// What peers are told.
    pub(crate) profile: Profile,
    pub(crate) admission: Admission,
    pub(crate) runtime: Handle,
    pub(crate) fabric: Box<dyn Fabric>,
    /// By reactor.
    pub(crate) doorbells: Vec<Arc<Doorbell>>,
    pub(crate) roster: Roster,
    pub(crate) inboxes: Inboxes,
    pub(crate) services: Services,
    /// Cancelled by the node's drop. Threads get its children, which a shutdown cancels too.
    pub(crate) closing: CancelToken,
    pub(crate) bounces: AtomicU64,
    /// Where the benchmark takes its shared links.
    pub(crate) shared_links: OnceLock<Sender<Parts>>,
    /// Set while the benchmark polls a shared link, so that the engines do not slow it.
    pub(crate) polls_rarely: AtomicBool,
}

impl Shared {
    pub(crate) fn begin_closing(&self) {
        self.closing.cancel();
        self.doorbells
            .iter()
            .for_each(|doorbell| doorbell.ring(Command::Close));
    }

    /// Ends the waits for messages and events, and lets go of the peers, which hold `self`.
    pub(crate) fn release(&self) {
        self.roster.close();
        self.inboxes.close();
        self.services.close();
    }

    /// Runs `f` on a thread of one reactor, for a caller that may be anywhere.
    pub(crate) fn on_reactor<R: Send>(
        &self,
        reactor: usize,
        f: impl FnOnce() -> Result<R> + Send,
    ) -> Result<R> {
        self.runtime.scope(|scope| {
            let thread = rmi_runtime::Builder::new()
                .reactor(reactor)
                .spawn_scoped(scope, f);
            match thread.map_err(|_| Error::closed())?.join() {
                Ok(result) => result,
                Err(payload) if payload.is::<rmi_runtime::Error>() => Err(Error::closed()),
                Err(payload) => panic::resume_unwind(payload),
            }
        })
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
        let fabric = wire::choose(&settings, &addresses)?;
        let doorbells = (0..runtime.reactors()).map(|_| Doorbell::new());
        let incarnation = u64::from_le_bytes(random()?);
        let shared = Arc::new(Shared {
            profile: Profile::new(
                &settings,
                incarnation,
                fabric.transport(),
                runtime.reactors(),
                addresses,
            ),
            admission: Admission::new(&settings)?,
            settings,
            runtime: runtime.clone(),
            fabric,
            doorbells: doorbells.collect::<Result<_>>()?,
            roster: Roster::default(),
            inboxes: Inboxes::default(),
            services: Services::default(),
            closing: CancelToken::new(),
            bounces: AtomicU64::new(0),
            shared_links: OnceLock::new(),
            polls_rarely: AtomicBool::new(false),
        });
        // From here on a failure is undone by the node's drop.
        let mut node = Self {
            shared: Arc::clone(&shared),
            acceptor: None,
        };
        for reactor in 0..runtime.reactors() {
            shared.on_reactor(reactor, || Engine::start(&shared, reactor))?;
        }
        node.acceptor = Acceptor::start(&shared, listeners)?;
        Ok(node)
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
        self.shared.inboxes.inbox(tag)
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
