//! One link that every reactor uses under a lock: the design that dedicated links replace.
//!
//! It exists only so that `rmi bench rdma` can compare the two. As in the RMI talk, a reactor polls
//! only if it gets the lock at once. It has no credits, tags or keepalives, so it does less work
//! than a dedicated link, and relies on the benchmark to have at most 64 messages on their way.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use rmi_io::IoBuf;
use rmi_io::raw::origin;
use rmi_runtime::poller::{self, Activity};
use rmi_sync::oneshot::{Writer, oneshot};
use rmi_sync::queue::{self, Receiver, Sender};

use crate::control::handshake::Purpose;
use crate::control::{Timed, dial};
use crate::node::Shared;
use crate::wire::{Endpoint, LinkId, PACKET_BYTES, Sink, Socket, TRANSFER_DEPTH, Transfer, Wire};
use crate::{Access, Error, Node, RemoteBuf, Result};

/// A wire of its own, with one link.
pub(crate) struct Parts {
    wire: Box<dyn Wire>,
    link: LinkId,
    endpoint: Endpoint,
    their_port: usize,
}

impl Parts {
    pub(crate) fn open(node: &Shared, local: IpAddr) -> Result<Self> {
        let mut wire = node.fabric.new_wire(None)?;
        let (link, endpoint) = wire.open(0, local)?;
        Ok(Self {
            wire,
            link,
            endpoint,
            their_port: 0,
        })
    }

    pub(crate) fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    pub(crate) fn aim(&mut self, node: &Shared, theirs: &Endpoint) -> Result<()> {
        self.their_port = theirs.port.into();
        self.wire.aim(self.link, theirs, node.settings.peer_timeout)
    }

    pub(crate) fn start(&mut self, socket: Socket) -> Result<()> {
        self.wire.start(self.link, socket)
    }
}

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
    parts: Option<Parts>,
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
        let mut parts = Parts::open(&node.shared, stream.local_ip()?)?;
        let (stream, _, theirs) =
            dial::shake_hands(&node.shared, stream, Purpose::SharedLink(parts.endpoint))?;
        parts.aim(&node.shared, &theirs)?;
        parts.start(stream.into_socket())?;
        Ok(Self::new(&node.shared, parts))
    }

    fn new(node: &Arc<Shared>, parts: Parts) -> Self {
        let (receivers, arrivals): (_, Vec<_>) =
            (0..Self::MOST_PAIRS).map(|_| queue::unbounded()).unzip();
        let waiters = Waiters {
            senders: VecDeque::new(),
            lenders: VecDeque::new(),
            receivers,
            failure: None,
        };
        let locked = Arc::new(Mutex::new(Locked {
            parts: Some(parts),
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
            parts: Some(parts),
            waiters,
        } = &mut *self.lock()
        {
            parts.wire.post_packet(parts.link, &[pair], message);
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
            parts: Some(parts),
            waiters,
        } = &mut *self.lock()
        {
            let transfer = Transfer {
                is_read: access == Access::Read,
                local_key: parts
                    .wire
                    .local_key(parts.link, &buffer, origin(buffer.bufs()))
                    .ok_or_else(unfit)?,
                local: &raw mut *buffer,
                address: segment.address,
                key: *segment.keys.get(parts.their_port).ok_or_else(unfit)?,
            };
            waiters.lenders.push_back((writer, buffer));
            // SAFETY: the buffer stays in `lenders` until the transfer ends or the wire is dropped.
            unsafe { parts.wire.post_transfer(parts.link, transfer) };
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
        let Some(Parts { wire, .. }) = self
            .parts
            .as_mut()
            .filter(|_| self.waiters.failure.is_none())
        else {
            self.parts = None;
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
