//! The handles that the engines give to users: peers, their events, and their messages.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use super::Member;

/// Another node. Clones are the same peer, which lasts through reconnections and restarts.
///
/// A thread uses its own reactor's links. The calls also work from an OS thread, more slowly, and
/// panic in scheduler context. While the peer is down they fail at once, unless it has been
/// [named](crate::Node::peer) and has never been up. A peer does not keep its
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
    reason = "the outer count is one channel's, so that cores do not share it"
)]
pub struct Peer(Arc<Arc<Member>>);

/// A change in a peer, from [`Node::events`](crate::Node::events).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Every reactor has a link to it.
    Up(Peer),
    /// It has been declared down. Messages that were on their way may have been lost.
    Down(Peer),
    /// It is a new process, or a new `Node`, which has none of the old one's state. This comes
    /// between `Down` and `Up`.
    Restarted(Peer),
}

impl Peer {
    pub(crate) fn new(member: &Arc<Member>) -> Self {
        Self(Arc::new(Arc::clone(member)))
    }

    #[inline]
    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.0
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

/// A message, a request or a reply. It dereferences to its bytes. No method parks.
#[derive(Clone)]
pub struct Message {
    pub(crate) peer: Peer,
    pub(crate) incarnation: u64,
    pub(crate) tag: u16,
    pub(crate) bytes: Vec<u8>,
}

impl Message {
    /// Who sent it.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The [`Peer::incarnation`] that sent it. A message can wait through its sender's restart.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> u16 {
        self.tag
    }

    /// Its bytes, without a copy.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<'a> From<&'a Message> for rmi_io::Bufs<'a> {
    fn from(message: &'a Message) -> Self {
        (&message.bytes).into()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("peer", &self.peer)
            .field("tag", &self.tag)
            .field("len", &self.len())
            .finish()
    }
}
