//! One link that every reactor uses under a lock: the design that dedicated links replace.
//!
//! It exists only so that `rmi bench rdma` can compare the two. As in the RMI talk, a reactor polls
//! only if it gets the lock at once. It has no credits, tags or keepalives, so it does less work
//! than a dedicated link, and relies on the benchmark to have at most 64 messages on their way.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use rmi_io::IoBuf;
use rmi_io::raw::origin;
use rmi_runtime::poller::{self, Activity};
use rmi_sync::oneshot::{Writer, oneshot};
use rmi_sync::queue::{self, Receiver, Sender};

use super::Node;
use crate::connection::handshake::Purpose;
use crate::connection::{Timed, dial};
use crate::shared::Shared;
use crate::types::packet::PACKET_BYTES;
use crate::types::{Access, Error, RemoteBuf, Result};
use crate::wire::{BareLink, LinkId, Sink, TRANSFER_DEPTH, Transfer};

struct Waiters {
    senders: VecDeque<Writer<()>>,
    /// The buffers are lent to the wire.
    lenders: VecDeque<(Writer<IoBuf>, IoBuf)>,
    /// By pair.
    receivers: Vec<Sender<Vec<u8>>>,
    failure: Option<Error>,
}

struct Locked {
    /// First, so that it is dropped before the buffers that it has borrowed. `None` after a failure.
    bare: Option<BareLink>,
    waiters: Waiters,
}

/// See the module's documentation. Clones are the same link.
#[derive(Clone)]
pub struct SharedLink {
    node: Arc<Shared>,
    locked: Arc<Mutex<Locked>>,
    arrivals: Arc<[Receiver<Vec<u8>>]>,
}

impl SharedLink {
    /// The most threads that may use it at once. Each has a number below this.
    pub const MOST_PAIRS: usize = TRANSFER_DEPTH;
    /// The longest message, read or write.
    pub const MOST_BYTES: usize = PACKET_BYTES;

    /// Has `node` accept shared links. The result gives the next that has been made.
    pub fn listen(node: &Node) -> impl Fn(Duration) -> Result<Self> + Send + Sync + use<> {
        let ((maker, made), shared) = (queue::bounded(4), Arc::clone(&node.shared));
        drop(shared.shared_links.set(maker));
        move |timeout| {
            Ok(Self::new(
                &shared,
                made.recv_timeout(timeout).map_err(|_| Error::timed_out())?,
            ))
        }
    }

    /// Makes one to a node that has called [`listen`](Self::listen).
    pub fn connect(node: &Node, address: &str) -> Result<Self> {
        let connect = |address| Timed::connect(address, node.shared.settings.peer_timeout).ok();
        let stream = dial::resolve(address)?
            .into_iter()
            .find_map(connect)
            .ok_or_else(|| Error::down("nothing answers"))?;
        let mut bare = BareLink::open(&*node.shared.fabric, stream.local_ip()?)?;
        let (stream, welcome) =
            dial::shake_hands(&node.shared, stream, Purpose::SharedLink(bare.endpoint))?;
        bare.aim(&welcome.endpoint, node.shared.settings.peer_timeout)?;
        bare.start(stream.into_socket())?;
        Ok(Self::new(&node.shared, bare))
    }

    fn new(node: &Arc<Shared>, bare: BareLink) -> Self {
        let (receivers, arrivals): (_, Vec<_>) =
            (0..Self::MOST_PAIRS).map(|_| queue::unbounded()).unzip();
        let waiters = Waiters {
            senders: VecDeque::new(),
            lenders: VecDeque::new(),
            receivers,
            failure: None,
        };
        let locked = Arc::new(Mutex::new(Locked {
            bare: Some(bare),
            waiters,
        }));
        node.polls_rarely.store(true, Relaxed);
        for reactor in 0..node.runtime.reactors() {
            let locked = Arc::clone(&locked);
            let poll = move || {
                locked
                    .try_lock()
                    .map_or(Activity::Idle, |mut locked| locked.poll())
            };
            node.runtime.spawn_on(reactor, || {
                poller::every_turn("rdma shared link", poll).detach()
            });
        }
        Self {
            node: Arc::clone(node),
            locked,
            arrivals: arrivals.into(),
        }
    }

    /// Spins, as a verbs provider does.
    fn lock(&self) -> MutexGuard<'_, Locked> {
        loop {
            match self.locked.try_lock() {
                Ok(locked) => return locked,
                Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => std::hint::spin_loop(),
            }
        }
    }

    fn failure(&self) -> Error {
        self.lock()
            .waiters
            .failure
            .clone()
            .unwrap_or_else(Error::closed)
    }

    /// Sends to the peer's thread of the same number.
    pub fn send(&self, pair: u8, message: &[u8]) -> Result<()> {
        if message.len() >= Self::MOST_BYTES {
            return Err(Error::invalid("the message is too long for a shared link"));
        }
        let (writer, sent) = oneshot();
        if let Locked {
            bare: Some(bare),
            waiters,
        } = &mut *self.lock()
        {
            bare.wire.post_packet(bare.link, &[pair], message);
            waiters.senders.push_back(writer);
        } else {
            drop(writer);
        }
        sent.read().map_err(|_| self.failure())
    }

    /// Receives from the peer's thread of the same number.
    pub fn recv(&self, pair: u8) -> Result<Vec<u8>> {
        self.arrivals[usize::from(pair)]
            .recv()
            .map_err(|_| self.failure())
    }

    /// Reads or writes the start of `remote`, and gives the buffer back.
    pub fn transfer(&self, remote: &RemoteBuf, access: Access, mut buffer: IoBuf) -> Result<IoBuf> {
        let unfit = || Error::invalid("the memory is unfit for a shared link");
        let segment = remote
            .segments
            .first()
            .filter(|_| (1..=Self::MOST_BYTES).contains(&buffer.len()))
            .ok_or_else(unfit)?;
        let (writer, done) = oneshot();
        if let Locked {
            bare: Some(bare),
            waiters,
        } = &mut *self.lock()
        {
            let transfer = Transfer {
                is_read: access == Access::Read,
                local_key: bare
                    .wire
                    .local_key(bare.link, &buffer, origin(buffer.bufs()))
                    .ok_or_else(unfit)?,
                local: &raw mut *buffer,
                address: segment.address,
                key: *segment.keys.get(bare.their_port).ok_or_else(unfit)?,
            };
            waiters.lenders.push_back((writer, buffer));
            // SAFETY: the buffer stays in `lenders` until the transfer ends or the wire is dropped.
            unsafe { bare.wire.post_transfer(bare.link, transfer) };
        } else {
            drop(writer);
        }
        done.read().map_err(|_| self.failure())
    }

    /// Fails whoever waits, and ends the pollers.
    pub fn close(&self) {
        self.lock()
            .waiters
            .failure
            .get_or_insert_with(Error::closed);
        self.node.polls_rarely.store(false, Relaxed);
    }
}

impl Locked {
    fn poll(&mut self) -> Activity {
        let Some(BareLink { wire, .. }) = self
            .bare
            .as_mut()
            .filter(|_| self.waiters.failure.is_none())
        else {
            self.bare = None;
            self.waiters.senders.clear();
            self.waiters.lenders.clear();
            self.waiters.receivers.clear();
            return Activity::Done;
        };
        wire.flush(&mut self.waiters);
        if wire.poll(&mut self.waiters) {
            Activity::Busy
        } else {
            Activity::Idle
        }
    }
}

impl Sink for Waiters {
    fn received(&mut self, _: LinkId, packet: &[u8]) {
        if let Some((&pair, message)) = packet.split_first() {
            self.receivers
                .get(usize::from(pair))
                .inspect(|receiver| drop(receiver.try_send(message.to_vec())));
        }
    }

    fn sent(&mut self, _: LinkId) {
        self.senders.pop_front().map(|sender| sender.write(()));
    }

    fn transferred(&mut self, link: LinkId, result: Result<()>) {
        match (self.lenders.pop_front(), result) {
            (Some((lender, buffer)), Ok(())) => drop(lender.write(buffer)),
            (_, result) => self.broke(link, result.err().unwrap_or_else(Error::closed)),
        }
    }

    fn broke(&mut self, _: LinkId, why: Error) {
        self.failure
            .get_or_insert(why.within("the shared link broke"));
    }

    fn released(&mut self, _: LinkId) {}
}
