//! The volume as its clients see it, on either node.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rmi::block::{self, BlockDevice, Error, ErrorKind, Info, WriteOptions, ZeroOptions};
use rmi::io::{Bufs, BufsMut};
use rmi::rdma::Node;
use rmi::sync::{Mutex, RwLock};
use rmi::{Builder, CancelToken, Class, Handle, JoinHandle, Priority};

use crate::link::{Failure, Link, Result, Tag};
use crate::order::Order;
use crate::replica::{Change, Replica};
use crate::standing::State;
use crate::watch::Notes;

/// How a node finds its peer, and how long it waits.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where the other node listens.
    pub peer: String,
    /// The peer is lost after this much silence.
    pub timeout: Duration,
    /// How long a request waits for an owner, or for the other node's disk.
    pub patience: Duration,
}

impl Settings {
    /// A timeout of 5 seconds, and a patience of 30.
    pub fn new(peer: impl ToString) -> Self {
        let [timeout, patience] = [5, 30].map(Duration::from_secs);
        Self {
            peer: peer.to_string(),
            timeout,
            patience,
        }
    }

    pub(crate) fn beat(&self) -> Duration {
        self.timeout / 20
    }
}

/// A time in which the follower takes the owner's changes. Every call with data names its session,
/// so one that arrives late is refused.
#[derive(Clone)]
pub struct Session {
    pub id: u64,
    /// Cancelling it ends the session, and every wait for a reply in it.
    pub life: CancelToken,
}

/// What a node's threads share.
pub struct Volume {
    pub replica: Replica,
    pub link: Link,
    pub settings: Settings,
    /// Each request holds it for reading. Starting a session and changing roles hold it for writing,
    /// and so wait for the requests from before.
    pub gate: RwLock<()>,
    pub session: Mutex<Option<Session>>,
    pub order: Order,
    /// The peer's highest. An owner with a lower one is fenced: it serves nothing more.
    pub peer_epoch: AtomicU64,
    /// Whether this owner has made sure, since it started, that it is still the owner.
    pub is_confirmed: AtomicBool,
    /// The changes that need a flush, and how many of them both copies have flushed.
    pub changes: AtomicU64,
    pub flushed: AtomicU64,
    /// Bytes that the latest catch-up has copied.
    pub copied: AtomicU64,
    pub notes: Notes,
    pub stop: CancelToken,
    /// Never cancelled. A change that has begun goes on even if its client has left.
    pub shield: CancelToken,
    pub senders: Class,
}

/// One node of a mirrored volume. Dropping it flushes and stops it, and so parks.
pub struct Mirror {
    pub(crate) volume: Arc<Volume>,
    threads: Vec<JoinHandle<()>>,
}

impl Mirror {
    /// Starts serving `replica`, on the caller's runtime. It does not wait for the peer.
    pub fn start(replica: Replica, node: Node, settings: Settings) -> block::Result<Self> {
        let class = |name: &str, priority| {
            let class = Class::builder(format!("mirror {name}")).priority(priority);
            class.cap(1024).reserve(2).build(&Handle::current())
        };
        let volume = Arc::new(Volume {
            replica,
            link: Link::new(node, settings.peer.clone()),
            settings,
            gate: RwLock::default(),
            session: Mutex::default(),
            order: Order::default(),
            peer_epoch: AtomicU64::default(),
            is_confirmed: AtomicBool::default(),
            changes: AtomicU64::default(),
            flushed: AtomicU64::default(),
            copied: AtomicU64::default(),
            notes: Notes::default(),
            stop: CancelToken::new(),
            shield: CancelToken::new(),
            senders: class("senders", Priority::Normal)?,
        });

        // However busy the node is, its heartbeats go first.
        let heartbeats = class("heartbeats", Priority::High)?;
        let control = class("control", Priority::Normal)?;
        let copies = class("copies", Priority::Normal)?;
        let delegated = class("delegated", Priority::Normal)?;
        let link = &volume.link;
        link.serve(&volume, &heartbeats, Tag::Heartbeat, Volume::on_heartbeat)
            .and(link.serve(&volume, &control, Tag::Join, Volume::on_join))
            .and(link.serve(&volume, &control, Tag::CaughtUp, Volume::on_caught_up))
            .and(link.serve(&volume, &control, Tag::HandOver, Volume::on_hand_over))
            .and(link.serve(&volume, &copies, Tag::Apply, Volume::on_apply))
            .and(link.serve(&volume, &delegated, Tag::Read, Volume::on_read))
            .and(link.serve(&volume, &delegated, Tag::Change, Volume::on_change))
            .map_err(std::io::Error::from)?;

        let mut mirror = Self {
            volume,
            threads: Vec::new(),
        };
        mirror.every_beat("heartbeat", &heartbeats, Volume::beat)?;
        mirror.every_beat("keeper", &control, Volume::keep)?;
        Ok(mirror)
    }

    fn every_beat(&mut self, name: &str, class: &Class, work: fn(&Volume)) -> block::Result<()> {
        let volume = Arc::clone(&self.volume);
        let thread = Builder::new()
            .name(name.into())
            .class(class)
            .cancel_token(&volume.stop);
        self.threads.push(thread.spawn(move || {
            while !volume.stop.is_cancelled() {
                work(&volume);
                volume.stop.wait_timeout(volume.settings.beat());
            }
        })?);
        Ok(())
    }

    /// A token that is cancelled when this node stops.
    pub fn life(&self) -> CancelToken {
        self.volume.stop.child()
    }

    /// Does a request here if this node is the owner, and else there.
    fn attempt(&self, request: impl FnOnce(Place<'_>) -> Result<()>) -> Result<()> {
        match self.volume.replica.state() {
            State::Diverged => Err(Error::new(ErrorKind::Offline, DIVERGED).into()),
            State::Follower | State::Stale => self.volume.delegate(request),
            _ => self.volume.as_owner(None, || request(Place::Here)),
        }
    }

    /// Keeps trying while the volume has no owner.
    fn submit(&self, mut request: impl FnMut(Place<'_>) -> Result<()>) -> block::Result<()> {
        let (volume, mut deadline) = (&self.volume, None);
        loop {
            let cause = match self.attempt(&mut request) {
                Ok(()) => return Ok(()),
                Err(Failure::Disk(error)) => return Err(error),
                Err(Failure::NotNow(cause) | Failure::Lost(cause)) => cause,
            };
            let deadline = *deadline.get_or_insert(rmi::now() + volume.settings.patience);
            if rmi::now() >= deadline {
                return Err(Error::new(ErrorKind::Offline, cause));
            } else if CancelToken::current().wait_timeout(volume.settings.beat() / 4) {
                return Err(ErrorKind::Cancelled.into());
            }
        }
    }

    fn change(&self, change: Change, data: Bufs<'_>) -> block::Result<()> {
        self.volume.replica.check(change, data)?;
        self.submit(|place| self.change_at(place, change, data))
    }

    fn change_at(&self, place: Place<'_>, change: Change, data: Bufs<'_>) -> Result<()> {
        let Volume { link, settings, .. } = &*self.volume;
        match place {
            Place::Here => self.volume.change_both(change, data),
            // This client would outlive a power cut at the owner, and never hear what its cache lost.
            Place::There(session) => link.push(
                Tag::Change,
                (session.id, change.durable()),
                data,
                settings.patience,
            ),
        }
    }
}

pub const DIVERGED: &str = "the copies have diverged, so this one is not served; \
    `mirror discard` gives up its changes, and `mirror promote --force` those of the other";

pub enum Place<'a> {
    Here,
    There(&'a Session),
}

impl Volume {
    pub fn session(&self) -> Option<Session> {
        self.session
            .lock()
            .clone()
            .filter(|it| !it.life.is_cancelled())
    }

    /// The present session, if it is `id`.
    pub fn in_session(&self, id: u64) -> Result<Session> {
        let session = self.session().filter(|it| it.id == id);
        session.ok_or_else(|| Failure::NotNow("the session has ended".into()))
    }

    /// The caller holds the gate for writing.
    pub fn start_session(&self, id: u64) -> Session {
        self.end_session();
        let session = Session {
            id,
            life: self.stop.child(),
        };
        self.session.lock().insert(session).clone()
    }

    pub fn end_session(&self) {
        self.session.lock().iter().for_each(|it| it.life.cancel());
    }

    pub fn is_fenced(&self) -> bool {
        self.peer_epoch.load(SeqCst) > self.replica.epoch()
    }
}

impl BlockDevice for Mirror {
    fn info(&self) -> Info {
        self.volume.replica.info
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> block::Result<()> {
        let (volume, len) = (&self.volume, into.len());
        self.info().check_read(offset, len)?;
        self.submit(|place| match place {
            Place::Here => Ok(volume.replica.read(offset, into.reborrow())?),
            Place::There(session) => {
                let header = (session.id, offset, len);
                volume
                    .link
                    .pull(Tag::Read, header, into.reborrow(), volume.settings.patience)
            }
        })
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> block::Result<()> {
        let (len, fua) = (from.len() as u64, options.fua);
        self.change(Change::Write { offset, len, fua }, from)
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> block::Result<()> {
        let ZeroOptions {
            fua, may_discard, ..
        } = options;
        self.change(
            Change::Zero {
                offset,
                len,
                fua,
                may_discard,
            },
            Bufs::default(),
        )
    }

    /// A discarded range may hold anything, but both copies must hold the same.
    fn discard(&self, offset: u64, len: u64) -> block::Result<()> {
        self.write_zeroes(offset, len, ZeroOptions::new().with_may_discard(true))
    }

    fn flush(&self) -> block::Result<()> {
        let flush = |place: Place<'_>| self.change_at(place, Change::Flush, Bufs::default());
        if self.volume.replica.state().is_owner() {
            return self.submit(flush);
        }
        match self.attempt(flush) {
            Ok(()) => Ok(()),
            Err(Failure::Disk(error)) if self.volume.replica.state() != State::Diverged => {
                Err(error)
            }
            // What this node has delegated is durable already, so there is no need to wait for an owner.
            Err(_) => self.volume.replica.flush(),
        }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        if let Err(error) = self.volume.settle() {
            tracing::warn!("could not flush both copies before stopping: {error}");
        }
        self.volume.stop.cancel();
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}
