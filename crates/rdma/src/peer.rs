//! Another node.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_io::{Bufs, BufsMut};
use rmi_runtime::raw::waiting::{Wait, deadline_after};

use crate::control::Member;
use crate::{Call, Message, Options, RemoteBuf, Result};

/// Another node. Clones are the same peer, which lasts through reconnections and restarts.
///
/// A thread uses its own reactor's links. The calls also work from an OS thread, more slowly, and
/// panic in scheduler context. While the peer is down they fail at once. A peer does not keep its
/// [`Node`](crate::Node) alive. No method parks unless it says so.
///
/// ```
/// # use rmi_rdma::{ErrorKind, Node};
/// # let runtime = rmi_runtime::Runtime::new()?;
/// # let server = Node::builder().listen("127.0.0.1:0").build(runtime.handle())?;
/// # let client = Node::builder().build(runtime.handle())?;
/// const NEWS: u16 = 1;
/// let peer = client.connect(server.local_addrs()[0])?;
/// peer.send(NEWS, b"hello")?;
/// assert_eq!(*server.inbox(NEWS).recv()?, *b"hello");
///
/// let silence = peer.timeout(std::time::Duration::ZERO).recv(NEWS);
/// assert_eq!(silence.unwrap_err().kind(), ErrorKind::TimedOut);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[allow(
    clippy::redundant_allocation,
    reason = "the outer count is one link's, so that cores do not share it"
)]
pub struct Peer(Arc<Arc<Member>>);

/// A change in a peer, from [`Node::events`](crate::Node::events).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Every reactor has a link to it.
    Up(Peer),
    /// Its last link has broken.
    Down(Peer),
    /// It is a new process, or a new `Node`, which has none of the old one's state. This comes
    /// between `Down` and `Up`.
    Restarted(Peer),
}

/// One link that is up, from [`Peer::links`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The reactor that owns it.
    pub reactor: usize,
    /// The peer's reactor.
    pub peer_reactor: usize,
    /// Which pair of ports it joins, from 0.
    pub port: usize,
    /// On verbs, the MTU that the two sides agreed on.
    pub mtu: Option<usize>,
    /// On verbs, this side's entry of the GID table.
    pub gid_index: Option<u8>,
}

impl Peer {
    pub(crate) fn new(member: &Arc<Member>) -> Self {
        Self(Arc::new(Arc::clone(member)))
    }

    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.0
    }

    /// Sends a message, and parks until it has left: on verbs until the peer's adapter has it, and
    /// on TCP until the kernel has. It parks first while the tag's window is full.
    ///
    /// A message arrives at most once, and one thread's messages of one tag in order. Only a
    /// [`call`](Self::call) tells that the peer has acted.
    ///
    /// # Errors
    /// `PeerDown`, `InvalidInput` for a message that is too long, and `Cancelled` where it would
    /// wait for the window.
    #[track_caller]
    pub fn send<'b>(&self, tag: u16, message: impl Into<Bufs<'b>>) -> Result<()> {
        self.options().send(tag, message)
    }

    /// Parks until this peer's next message of `tag`, whichever reactor that arrives on.
    ///
    /// # Errors
    /// `PeerDown` once the peer is down and its messages have been taken, `Cancelled`, and
    /// `InvalidInput` if the tag has a [`Node::inbox`](crate::Node::inbox).
    #[track_caller]
    pub fn recv(&self, tag: u16) -> Result<Message> {
        self.options().recv(tag)
    }

    /// Has the peer's handler of `tag` run on a thread, at most once, and parks until its reply.
    ///
    /// # Errors
    /// As for [`send`](Self::send); `Cancelled`; `NoHandler` and `HandlerFailed`.
    #[track_caller]
    pub fn call<'b>(&self, tag: u16, request: impl Into<Bufs<'b>>) -> Result<Message> {
        self.options().call(tag, request)
    }

    /// Like [`call`](Self::call), but returns a handle, which can be selected on and which gives
    /// any error. It parks only while the tag's window is full, or a link is being made again.
    #[track_caller]
    pub fn start_call<'b>(&self, tag: u16, request: impl Into<Bufs<'b>>) -> Call {
        self.options().start_call(tag, request)
    }

    /// Fills `into` from memory that the peer has exposed, starting `offset` bytes in. Parks until
    /// nothing can land in `into` any more, whatever happens.
    ///
    /// # Errors
    /// `AccessDenied` and `PeerDown`. Then `into` may be partly filled.
    #[track_caller]
    pub fn read<'b>(
        &self,
        from: &RemoteBuf,
        offset: usize,
        into: impl Into<BufsMut<'b>>,
    ) -> Result<()> {
        self.options().read(from, offset, into)
    }

    /// Writes `from` to memory that the peer has exposed, starting `offset` bytes in. Parks until
    /// the peer's adapter, or on TCP its poller, has stored all of it.
    ///
    /// # Errors
    /// `AccessDenied` and `PeerDown`. Then a part may have been written.
    #[track_caller]
    pub fn write<'b>(
        &self,
        to: &RemoteBuf,
        offset: usize,
        from: impl Into<Bufs<'b>>,
    ) -> Result<()> {
        self.options().write(to, offset, from)
    }

    fn options(&self) -> Options<'_> {
        Options::new(self)
    }

    /// The same calls, with [`Options::timeout`].
    pub fn timeout(&self, timeout: Duration) -> Options<'_> {
        self.options().timeout(timeout)
    }

    /// The same calls, with [`Options::deadline`].
    pub fn deadline(&self, deadline: Instant) -> Options<'_> {
        self.options().deadline(deadline)
    }

    /// The same calls, with [`Options::shard`].
    pub fn shard(&self, shard: usize) -> Options<'_> {
        self.options().shard(shard)
    }

    /// The same calls, with [`Options::no_wait`].
    pub fn no_wait(&self) -> Options<'_> {
        self.options().no_wait()
    }

    /// Whether the last event was [`Event::Up`]. Never parks.
    pub fn is_up(&self) -> bool {
        self.member().is_up()
    }

    /// Parks until the peer is up, for at most `timeout`.
    ///
    /// # Errors
    /// `PeerDown` with the last failure, `Cancelled` and `Closed`.
    #[track_caller]
    pub fn wait_until_up(&self, timeout: Duration) -> Result<()> {
        self.member()
            .wait_until_up(&Wait::new(&"an rdma peer").until(deadline_after(timeout)))
    }

    /// Breaks the links to this peer, and stops making them again. A peer that has connected to
    /// this node still makes them from its side. Never parks.
    pub fn disconnect(&self) {
        self.member().disconnect();
    }

    /// The name that the peer gave itself, if any.
    pub fn name(&self) -> Option<String> {
        Some(self.member().profile().name).filter(|name| !name.is_empty())
    }

    /// Where it was reached, or else where its first link came from.
    pub fn addr(&self) -> SocketAddr {
        self.member().address()
    }

    /// A random number that the peer drew when it started. It changes when the peer restarts.
    pub fn incarnation(&self) -> u64 {
        self.member().profile().incarnation
    }

    /// The number of the peer's reactors.
    pub fn reactors(&self) -> usize {
        self.member().profile().reactors.into()
    }

    /// The longest message that both nodes allow.
    pub fn max_message(&self) -> usize {
        self.member().terms().max_message
    }

    /// The links that are up. Never parks.
    pub fn links(&self) -> Vec<LinkInfo> {
        self.member().links()
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.member(), other.member())
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.member().id.hash(state);
    }
}

/// Its name, or else its address.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.member().label())
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({self})")
    }
}
