//! What can be done with another node.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rmi_io::{Bufs, BufsMut};
use rmi_runtime::raw::waiting::{Wait, deadline_after};

use super::{Call, Options};
use crate::shared::{Message, Peer};
use crate::types::{LinkInfo, RemoteBuf, Result};

impl Peer {
    /// Sends a message, and parks until it has left: on verbs until the peer's adapter has it, and on TCP until
    /// the kernel has. It parks first while the tag's window or the peer's budget is full, or a link is being made.
    ///
    /// Each message arrives once, and one thread's messages of one tag in order, whatever links break. If the
    /// peer is declared down or restarts before it has received them all, this reactor's next send of that tag
    /// fails, and the peer's `recv` does at that place. Both errors are [gaps](crate::Error::is_gap).
    ///
    /// # Errors
    /// `PeerDown`, `InvalidInput` for a message that is too long, and `Cancelled` where it would wait.
    #[track_caller]
    pub fn send<'b>(&self, tag: u16, message: impl Into<Bufs<'b>>) -> Result<()> {
        self.options().send(tag, message)
    }

    /// Parks until the peer's node has every message of `tag` that this reactor has sent to it. Call it
    /// after a stream's last message, which has no later `send` to tell of its loss.
    ///
    /// # Errors
    /// `PeerDown`, as a [gap](crate::Error::is_gap), if some may have been lost. `Cancelled`.
    #[track_caller]
    pub fn flush(&self, tag: u16) -> Result<()> {
        self.options().flush(tag)
    }

    /// Parks until this peer's next message of `tag`, whichever reactor that arrives on.
    ///
    /// # Errors
    /// `PeerDown` once at each place in the stream where the peer went down or restarted, and for as long
    /// as it is down and has no message waiting. `Cancelled`, and `InvalidInput` if
    /// the tag has a [`Node::inbox`](crate::Node::inbox).
    #[inline]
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

    /// Whether the last event was [`Event::Up`](crate::Event::Up). Never parks.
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

    /// Declares this peer down, and stops making links to it. A peer that has connected to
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

    /// A random number that the peer drew when it started. It changes when the peer restarts, and is
    /// 0 until the peer has been met.
    pub fn incarnation(&self) -> u64 {
        self.member().profile().incarnation
    }

    /// The number of the peer's reactors. Until it has been met, that of this node.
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
