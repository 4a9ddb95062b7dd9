//! The volume as its clients see it, on either node.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rmi::block::{self, BlockDevice, Error, ErrorKind, Info, WriteOptions, ZeroOptions};
use rmi::io::{Bufs, BufsMut};
use rmi::rdma::{Context, Node};
use rmi::sync::{Mutex, RangeLock, RateLimiter, RwLock};
use rmi::{Builder, CancelToken, Class, Handle, JoinHandle, Priority};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::link::{self, Failure, Link, Result, Rpc};
use crate::owner::Counts;
use crate::replica::{Change, Replica};
use crate::session::Session;
use crate::standing::State;
use crate::status::Notes;
use crate::tenure::Tenure;

/// How a node finds its peer, and how long it waits.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where the other node listens.
    pub peer: String,
    /// The peer is lost after this much silence.
    pub timeout: Duration,
    /// How long a request waits for an owner, or for the other node's disk.
    pub request_timeout: Duration,
    /// The most bytes a second that a catch-up copies, so that it leaves room for clients.
    pub catch_up_rate: Option<NonZeroU64>,
}

impl Settings {
    /// A timeout of 5 seconds for the peer, and of 30 for a request.
    pub fn new(peer: impl ToString) -> Self {
        let [timeout, request_timeout] = [5, 30].map(Duration::from_secs);
        Self {
            peer: peer.to_string(),
            timeout,
            request_timeout,
            catch_up_rate: None,
        }
    }

    pub(crate) fn beat(&self) -> Duration {
        self.timeout / 20
    }
}

/// What a node's threads share.
pub struct Volume {
    pub replica: Replica,
    pub link: Link,
    pub settings: Settings,
    /// Each request holds it for reading. Starting a session and changing roles hold it for writing,
    /// and so wait for the requests from before.
    pub gate: RwLock<()>,
    pub session: Mutex<Option<Arc<Session>>>,
    /// Overlapping changes take turns, so that both copies see them in one order.
    pub order: RangeLock,
    pub catch_up_limit: Option<RateLimiter>,
    pub counts: Counts,
    pub tenure: Tenure,
    /// The peer's highest. An owner with a lower one is fenced: it serves nothing more.
    pub peer_epoch: AtomicU64,
    /// Whether the owner has stopped, and left this follower with every change. That is not stored,
    /// since a backup would still say so when it was no longer true.
    pub is_released: AtomicBool,
    /// Held while the operator promotes this node.
    pub promotion: Mutex<()>,
    pub last_sweep: Mutex<Instant>,
    pub notes: Notes,
    /// Cancelled when requests should no longer wait for an owner.
    pub stop_waiting: CancelToken,
    pub stop: CancelToken,
    /// Never cancelled. A change that has begun goes on even if its client has left.
    pub shield: CancelToken,
    pub senders: Class,
}

impl Volume {
    /// A handler runs to its end even if its caller has left, as a client's change does.
    fn provide<Q: DeserializeOwned + 'static, R: Serialize + 'static>(
        self: &Arc<Self>,
        class: &Class,
        service: Rpc<Q, R>,
        handler: fn(&Self, Q, &mut Context<'_>) -> Result<R>,
    ) -> std::io::Result<()> {
        let volume = Arc::downgrade(self);
        Ok(self
            .link
            .node
            .provide_in(class, service, move |request, call| {
                let volume = volume
                    .upgrade()
                    .ok_or_else(|| Failure::Lost("the other node is stopping".into()))?;
                volume.shield.run(|| handler(&volume, request, call))
            })?)
    }
}

/// One node of a mirrored volume. Dropping it flushes and stops it, and so parks.
pub struct Mirror {
    pub(crate) volume: Arc<Volume>,
    threads: Vec<JoinHandle<()>>,
}

impl Mirror {
    /// Starts a node for `replica`, on the caller's runtime. It returns at once, but requests wait
    /// until the node has met its peer, or has been promoted.
    pub fn start(mut replica: Replica, node: Node, settings: Settings) -> block::Result<Self> {
        replica.renew_seal()?;
        let class = |name: &str, priority| {
            let class = Class::builder(format!("mirror {name}")).priority(priority);
            class.cap(1024).reserve(2).build(&Handle::current())
        };
        let (timeout, beat) = (settings.timeout, settings.beat());
        let link = Link::new(node, settings.peer.clone(), beat)?;
        let volume = Arc::new(Volume {
            replica,
            link,
            catch_up_limit: settings
                .catch_up_rate
                .map(|rate| RateLimiter::new(rate.get())),
            settings,
            gate: RwLock::default(),
            session: Mutex::default(),
            order: RangeLock::new(),
            counts: Counts::default(),
            tenure: Tenure::new(timeout),
            peer_epoch: AtomicU64::default(),
            is_released: AtomicBool::default(),
            promotion: Mutex::default(),
            last_sweep: Mutex::new(rmi::now()),
            notes: Notes::default(),
            stop_waiting: CancelToken::new(),
            stop: CancelToken::new(),
            shield: CancelToken::new(),
            senders: class("senders", Priority::Normal)?,
        });

        // However busy the node is, its heartbeats go first.
        let heartbeats = class("heartbeats", Priority::High)?;
        let control = class("control", Priority::Normal)?;
        let copies = class("copies", Priority::Normal)?;
        let delegated = class("delegated", Priority::Normal)?;
        volume.provide(&heartbeats, link::HEARTBEAT, Volume::on_heartbeat)?;
        volume.provide(&control, link::JOIN, Volume::on_join)?;
        volume.provide(&control, link::SWEEP, Volume::on_sweep)?;
        volume.provide(&control, link::CAUGHT_UP, Volume::on_caught_up)?;
        volume.provide(&control, link::RELEASE, Volume::on_release)?;
        volume.provide(&control, link::HAND_OVER, Volume::on_hand_over)?;
        volume.provide(&copies, link::APPLY, Volume::on_apply)?;
        volume.provide(&copies, link::COMMIT, Volume::on_commit)?;
        volume.provide(&copies, link::INSPECT, Volume::on_inspect)?;
        volume.provide(&delegated, link::READ, Volume::on_read)?;
        volume.provide(&delegated, link::CHANGE, Volume::on_change)?;
        volume.provide(&delegated, link::FLUSH, Volume::on_flush)?;
        volume.provide(&delegated, link::VERIFY, Volume::on_verify)?;

        let mut mirror = Self {
            volume,
            threads: Vec::new(),
        };
        // The peer's timeout may be far shorter than this node's.
        let tick = (2 * beat).min(Duration::from_millis(50));
        mirror.repeat("clock", &heartbeats, tick, |it| it.tenure.tick())?;
        mirror.repeat("heartbeat", &heartbeats, beat, Volume::beat)?;
        mirror.repeat("sessions", &control, beat, Volume::meet_peer)?;
        mirror.repeat("upkeep", &control, timeout, Volume::look_after_disk)?;
        Ok(mirror)
    }

    fn repeat(
        &mut self,
        name: &str,
        class: &Class,
        interval: Duration,
        work: fn(&Volume),
    ) -> block::Result<()> {
        let volume = Arc::clone(&self.volume);
        let thread = Builder::new()
            .name(name.into())
            .class(class)
            .cancel_token(&volume.stop);
        self.threads.push(thread.spawn(move || {
            while !volume.stop.is_cancelled() {
                work(&volume);
                volume.stop.wait_timeout(interval);
            }
        })?);
        Ok(())
    }

    /// A token that is cancelled when this node stops.
    pub fn life(&self) -> CancelToken {
        self.volume.stop.child()
    }

    /// From now on, a request that finds no owner fails at once. Call it before a shutdown.
    pub fn stop_waiting(&self) {
        self.volume.stop_waiting.cancel();
    }

    /// Whether this node has acknowledged writes that no flush has yet made durable.
    pub fn has_unflushed_writes(&self) -> bool {
        self.volume.counts.has_unflushed_writes()
    }

    /// Does a request here if this node is the owner, and else there. It keeps trying while the
    /// volume has no owner.
    pub(crate) fn submit<R>(
        &self,
        mut request: impl FnMut(Route<'_>) -> Result<R>,
    ) -> block::Result<R> {
        let (volume, mut deadline) = (&self.volume, None);
        loop {
            let outcome = match volume.replica.state() {
                State::Diverged => return Err(Error::new(ErrorKind::Offline, DIVERGED)),
                State::Follower | State::Stale => volume.delegate(&mut request),
                _ => volume.as_owner(None, || request(Route::Here)),
            };
            let cause = match outcome {
                Ok(reply) => return Ok(reply),
                Err(Failure::NotNow(cause) | Failure::Lost(cause)) => cause,
                Err(ref failure @ (Failure::Disk(ref error) | Failure::PeerDisk(_, ref error))) => {
                    return Err(Error::new(error.kind(), failure.to_string()));
                }
            };
            let deadline = *deadline.get_or_insert(rmi::now() + volume.settings.request_timeout);
            if rmi::now() >= deadline || volume.stop_waiting.is_cancelled() {
                return Err(Error::new(ErrorKind::Offline, cause));
            } else if CancelToken::current().wait_timeout(volume.settings.beat() / 4) {
                return Err(ErrorKind::Cancelled.into());
            }
        }
    }

    fn change(&self, change: &Change, data: Bufs<'_>, fua: bool) -> block::Result<()> {
        let Volume { link, settings, .. } = &*self.volume;
        self.submit(|place| match place {
            Route::Here => self.volume.change_both(change, data, fua),
            // The owner forces it to disk. This client would outlive a power cut there, and never
            // hear what a cache had lost.
            Route::There(session) => link.with(|peer| {
                let request = (session.id, change.clone());
                link::CHANGE
                    .with(&request)
                    .data(data)
                    .timeout(settings.request_timeout)
                    .call(peer)
            }),
        })
    }
}

pub const DIVERGED: &str = "the copies have diverged, after a forced promotion or a restored \
    backup, so this one is not served; `mirror discard` gives up its data, and \
    `mirror promote --force` that of the other";

pub enum Route<'a> {
    Here,
    There(&'a Session),
}

impl BlockDevice for Mirror {
    fn info(&self) -> Info {
        self.volume.replica.info
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> block::Result<()> {
        let (volume, len) = (&self.volume, into.len());
        self.info().check_read(offset, len)?;
        self.submit(|place| match place {
            Route::Here => volume.read_checked(offset, into.reborrow()),
            Route::There(session) => {
                let request = (session.id, offset);
                let read = link::READ
                    .with(&request)
                    .timeout(volume.settings.request_timeout);
                let ((), got) = volume
                    .link
                    .with(|peer| read.call_into(peer, into.reborrow()))?;
                (got == len)
                    .then_some(())
                    .ok_or_else(|| Failure::Lost("a reply has the wrong length".into()))
            }
        })
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> block::Result<()> {
        self.info().check_write(offset, from.len())?;
        let change = Change::Write(offset..offset + from.len() as u64);
        self.change(&change, from, options.fua)
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> block::Result<()> {
        self.info().check_change(offset, len)?;
        let (range, may_discard) = (offset..offset + len, options.may_discard);
        let change = Change::Zero { range, may_discard };
        self.change(&change, Bufs::default(), options.fua)
    }

    /// A discarded range may hold anything, but both copies must hold the same.
    fn discard(&self, offset: u64, len: u64) -> block::Result<()> {
        self.write_zeroes(offset, len, ZeroOptions::new().with_may_discard(true))
    }

    /// It covers what was written through either node, so it needs the owner.
    fn flush(&self) -> block::Result<()> {
        let volume = &self.volume;
        if volume.is_released.load(SeqCst) && !volume.is_fenced() {
            return Ok(());
        }
        self.submit(|place| match place {
            Route::Here => volume.flush_as_owner(),
            Route::There(session) => {
                (volume.link).call(link::FLUSH, &session.id, volume.settings.request_timeout)
            }
        })
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        if let Err(error) = self.volume.shield.run(|| self.volume.shut_down()) {
            tracing::warn!("could not flush both copies before stopping: {error}");
        }
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}
