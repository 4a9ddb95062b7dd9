//! One node of a pool: its store, its turn as the owner, and the way from its clients to the owner.

mod orders;
mod ownership;
mod services;
mod volume;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use orders::{Order, Remote};
use ownership::{Candidacy, Route};
use rmi::block::{self, DeviceId, ErrorKind};
use rmi::rdma::{Node, Peer};
use rmi::sync::Mutex;
use rmi::{Builder, CancelToken, Class, JoinHandle, Priority};
use volume::Opened;
pub use volume::Volume;

use crate::failure::{Failure, Result};
use crate::members::Cluster;
pub use crate::pool::Outcome;
use crate::pool::{Pool, Ticket};
use crate::settings::Settings;
use crate::status::Status;
use crate::store::Store;
use crate::threads::Bell;

/// The most bytes in one read or write that goes to the owner.
const LONGEST_REQUEST: usize = 1 << 20;

/// What a node's threads share.
struct Shared {
    node: Node,
    cluster: Arc<Cluster>,
    route: Mutex<Route>,
    candidacy: Mutex<Candidacy>,
    /// The threads of this node's latest term. It is held during a takeover.
    term: Mutex<Vec<JoinHandle<()>>>,
    term_class: Class,
    /// Of the epochs that this node has tried.
    highest_count: AtomicU64,
    watcher: Bell,
    /// For this node's tickets.
    start: [u8; 16],
    ticket_number: AtomicU64,
    opened: Mutex<Vec<Weak<Opened>>>,
    /// Cancelled when requests should no longer wait for an owner.
    stop_waiting: CancelToken,
    stop: CancelToken,
}

/// Who carries out a request.
enum Owner<'a> {
    Here(&'a Pool),
    There(&'a Peer),
}

/// A running node. Dropping it stops the node, and so parks.
pub struct Array {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Array {
    /// Starts the node of `store`, on the caller's runtime. It returns at once, and requests wait for an owner.
    ///
    /// # Errors
    /// If the settings' addresses are not one for each node, with `node`'s own in its place.
    pub fn start(store: Store, node: Node, settings: Settings) -> block::Result<Self> {
        let peers = peers_of(&store, &node, &settings)?;
        let (full_until, stop) = (Mutex::new(vec![None; peers.len()]), CancelToken::new());
        let shared = Arc::new(Shared {
            node,
            cluster: Arc::new(Cluster {
                store,
                settings,
                peers,
                full_until,
            }),
            route: Mutex::new(Route {
                life: stop.child(),
                ..Route::default()
            }),
            candidacy: Mutex::default(),
            term: Mutex::default(),
            term_class: services::class("term", Priority::Normal)?,
            highest_count: AtomicU64::new(0),
            watcher: Bell::default(),
            start: DeviceId::random().to_bytes(),
            ticket_number: AtomicU64::new(0),
            opened: Mutex::default(),
            stop_waiting: stop.child(),
            stop,
        });
        shared.provide_all()?;
        let mut array = Self {
            shared,
            threads: Vec::new(),
        };
        array.repeat("watcher", Shared::watch)?;
        array.repeat("label", |it| {
            CancelToken::new().run(|| it.cluster.store.check_label())
        })?;
        array.repeat("sizes", Shared::refresh_volumes)?;
        Ok(array)
    }

    fn repeat(&mut self, name: &str, work: fn(&Shared)) -> block::Result<()> {
        let shared = Arc::clone(&self.shared);
        let thread = Builder::new()
            .name(name.into())
            .class(&shared.term_class)
            .cancel_token(&shared.stop);
        self.threads.push(thread.spawn(move || {
            loop {
                work(&shared);
                if shared.stop.wait_timeout(4 * shared.cluster.settings.beat()) {
                    return;
                }
            }
        })?);
        Ok(())
    }

    /// Its end of the network, on which a program may provide services of its own, with tags from 100.
    pub fn node(&self) -> &Node {
        &self.shared.node
    }

    /// Opens a volume or a snapshot. Parks.
    ///
    /// # Errors
    /// If there is none of that name, or no owner answers.
    pub fn open(&self, name: &str) -> block::Result<Volume> {
        Ok(Volume::new(&self.shared, &self.shared.find(name)?)?)
    }

    /// Has the owner carry out an order. Parks.
    ///
    /// # Errors
    /// If the order will not do, or no owner answers. In that case it may have been carried out.
    pub fn order(&self, order: Order) -> block::Result<Outcome> {
        Ok(self.shared.order(order)?)
    }

    /// Asks the other nodes how the pool stands. Parks.
    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Makes this node the owner. That is safe whatever the present owner is doing. Parks.
    ///
    /// # Errors
    /// If too few nodes are up, or the log cannot be read.
    pub fn promote(&self) -> block::Result<()> {
        Ok(self.shared.stop.run(|| self.shared.take_over(true))?)
    }

    /// Says whether an election has chosen this node as the owner. When that has not been said again for `lasts`,
    /// the node goes back to taking over only from itself.
    pub fn set_elected(&self, has_won: bool, lasts: Duration) {
        self.shared.candidacy.lock().election = Some((has_won, rmi::now() + lasts));
        self.shared.watcher.ring();
    }

    /// Whether this node serves as the owner, as far as it knows.
    pub fn is_owner(&self) -> bool {
        self.shared.pool().is_ok()
    }

    /// Why its latest try to become the owner has failed, if it has.
    pub fn setback(&self) -> Option<String> {
        self.shared.candidacy.lock().setback.clone()
    }

    /// From now on, a request that finds no owner fails at once. Call it before a shutdown.
    pub fn stop_waiting(&self) {
        self.shared.stop_waiting.cancel();
    }
}

fn peers_of(store: &Store, node: &Node, settings: &Settings) -> Result<Vec<Peer>> {
    let (given, own) = (settings.nodes.len(), store.node);
    if given != store.shape.nodes {
        return Err(Failure::invalid(format!(
            "the disk is for {}, but {given} addresses were given",
            store.shape
        )));
    }
    let peer = |address| node.peer(address).map_err(std::io::Error::from);
    let peers = settings
        .nodes
        .iter()
        .map(peer)
        .collect::<Result<Vec<_>, _>>()?;
    if peers[own] != node.local() {
        return Err(Failure::invalid(format!(
            "the disk is that of node {own}, but this node does not listen on {}",
            settings.nodes[own]
        )));
    } else if let Some(twice) = (1..given).find(|&it| peers[..it].contains(&peers[it])) {
        return Err(Failure::invalid(format!(
            "{} is in the list of nodes twice",
            settings.nodes[twice]
        )));
    }
    Ok(peers)
}

impl Shared {
    /// Has the owner try a request once.
    fn attempt<R>(&self, request: &mut impl FnMut(Ticket, Owner<'_>) -> Result<R>) -> Result<R> {
        let (Route { epoch, pool, life }, store) = (self.route.lock().clone(), &self.cluster.store);
        let ticket = Ticket {
            epoch,
            node: store.node,
            start: self.start,
            number: self.ticket_number.load(SeqCst),
        };
        let outcome = match pool {
            Some(pool) => request(ticket, Owner::Here(&pool)),
            None if epoch.owner == store.node => self
                .pool()
                .and_then(|pool| request(ticket, Owner::Here(&pool))),
            None => life.run(|| request(ticket, Owner::There(&self.cluster.peers[epoch.owner]))),
        };
        if let Err(Failure::Lost(_)) = outcome {
            self.ticket_number.fetch_max(ticket.number + 1, SeqCst);
        }
        outcome
    }

    /// Has the owner carry out a request, and keeps trying while there is none.
    fn submit<R>(&self, mut request: impl FnMut(Ticket, Owner<'_>) -> Result<R>) -> Result<R> {
        let settings = &self.cluster.settings;
        let (mut deadline, mut pause) = (None, Duration::from_micros(100));
        loop {
            let cause = match self.attempt(&mut request) {
                Err(passing @ (Failure::NotNow(_) | Failure::Lost(_) | Failure::Fenced)) => passing,
                outcome => return outcome,
            };
            if rmi::now() >= *deadline.get_or_insert(rmi::now() + settings.patience)
                || self.stop_waiting.is_cancelled()
            {
                return Err(Failure::new(
                    ErrorKind::Offline,
                    format!("no owner serves the pool: {cause}"),
                ));
            } else if CancelToken::current().wait_timeout(pause) {
                return Err(Failure::Final(ErrorKind::Cancelled.into()));
            }
            pause = (4 * pause).min(settings.beat() / 4);
        }
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        let shared = &self.shared;
        // So that the next owner knows where the log ends.
        if let Ok(pool) = shared.pool() {
            drop(pool.log.members.life.run(|| pool.log.publish_news()));
        }
        shared.stop.cancel();
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
        shared
            .term
            .lock()
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}
