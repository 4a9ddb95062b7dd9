//! A peer's calls, with a deadline or a shard.

use std::fmt;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use rmi_io::{Bufs, BufsMut};
use rmi_runtime::raw::hosting::{Flow, IoKind, count_io};
use rmi_runtime::raw::simulation::is_simulated;
use rmi_runtime::raw::waiting::{
    Wait, assert_may_park, deadline_after, doing, is_cancelled, spend,
};

use super::{Call, local};
use crate::engine::{Engine, OutgoingCall, Remote, Target};
use crate::shared::{Activity, Message, Nothing, Peer};
use crate::types::{Error, ErrorKind, Outcome, RemoteBuf, Result};

/// A [`Peer`]'s calls with a deadline or a shard: `peer.timeout(limit).shard(3).call(tag, bytes)`.
///
/// Past the deadline they fail with `TimedOut`. On verbs, a read or a write that is in flight by then breaks
/// its link, since nothing else stops an adapter, and returns once the adapter has let go. The link is made
/// again, and its other operations go on.
///
/// The operations park as the peer's do, and the settings never.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options<'a> {
    pub(super) peer: &'a Peer,
    pub(super) deadline: Option<Instant>,
    pub(super) shard: Option<usize>,
    pub(super) may_queue: bool,
    /// Whether the caller tries again after `Busy`, and so need not wait for a grant at all.
    pub(super) will_retry: bool,
}

impl<'a> Options<'a> {
    pub(crate) fn new(peer: &'a Peer) -> Self {
        Self {
            peer,
            deadline: None,
            shard: None,
            may_queue: true,
            will_retry: false,
        }
    }

    /// Sets the deadline to `timeout` from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            deadline: deadline_after(timeout),
            ..self
        }
    }

    /// Sets the deadline.
    pub fn deadline(self, deadline: Instant) -> Self {
        Self {
            deadline: Some(deadline),
            ..self
        }
    }

    /// Has a call's handler run on the peer's reactor `shard % peer.reactors()`, and not on the one
    /// where the request arrives. The other operations ignore it.
    pub fn shard(self, shard: usize) -> Self {
        Self {
            shard: Some(shard),
            ..self
        }
    }

    /// Has a message or a call fail with `Busy` while its tag's window or the peer's budget is full, or
    /// a link is being made. So `start_call` never waits for a slow peer. The other operations ignore it.
    pub fn no_wait(self) -> Self {
        Self {
            may_queue: false,
            ..self
        }
    }

    /// Like [`Peer::send`].
    #[track_caller]
    pub fn send<'b>(self, tag: u16, message: impl Into<Bufs<'b>>) -> Result<()> {
        let (wait, message) = (self.wait(&"rdma send"), message.into());
        count_io(IoKind::Rdma, Flow::Write, message.len());
        let what = format_args!("a send of tag {tag} to");
        self.counted(Activity::Send, message.len(), what, || {
            self.with_engine(&wait, |engine| {
                engine.send(self.target(tag), message, &wait)
            })
        })
    }

    /// Like [`Peer::flush`].
    #[track_caller]
    pub fn flush(self, tag: u16) -> Result<()> {
        let wait = self.wait(&"rdma flush");
        self.described(format_args!("a flush of tag {tag} to"), || {
            self.with_engine(&wait, |engine| engine.flush(self.peer, tag, &wait))
        })
    }

    /// Like [`Peer::recv`]. With a timeout of zero it never waits for a message.
    #[inline]
    #[track_caller]
    pub fn recv(self, tag: u16) -> Result<Message> {
        spend(1);
        // At once, so that a peer that keeps sending cannot keep a cancelled thread going.
        if is_cancelled() {
            return Err(Error::cancelled());
        }
        let (member, wait) = (self.peer.member(), self.wait(&"rdma recv"));
        let mailbox = Engine::here(&member.node).and_then(|engine| engine.mailbox(member, tag));
        let mailbox = mailbox.unwrap_or_else(|| Rc::new(member.mailbox(tag)));
        let letter = self.described(format_args!("a wait for tag {tag} from"), || {
            mailbox.take(&wait)
        });
        match letter {
            Ok(letter) => letter.open().map_err(|why| why.about(self.peer.clone())),
            Err(Nothing::Impatient(error)) => Err(error),
            Err(Nothing::Redirected) => Err(Error::invalid(
                "this tag's messages go to Node::inbox; receive them there",
            )),
            Err(Nothing::PeerIsDown) => Err(member.why_down()),
        }
    }

    /// Like [`Peer::call`].
    #[track_caller]
    pub fn call<'b>(self, tag: u16, request: impl Into<Bufs<'b>>) -> Result<Message> {
        let request = request.into();
        loop {
            match self.try_start_call(tag, request)?.wait() {
                Err(error) if error.is_worth_rerouting() => {}
                result => return result,
            }
        }
    }

    /// Like [`Peer::start_call`]. The handle becomes ready at the deadline.
    #[track_caller]
    pub fn start_call<'b>(self, tag: u16, request: impl Into<Bufs<'b>>) -> Call {
        self.try_start_call(tag, request.into())
            .unwrap_or_else(Call::failed)
    }

    #[track_caller]
    fn try_start_call(self, tag: u16, request: Bufs<'_>) -> Result<Call> {
        // Checked again against the peer's. This keeps a huge one from being copied first.
        Error::check_length(request.len(), self.peer.member().node.settings.max_message)?;
        let call = OutgoingCall {
            bytes: request.to_vec(),
            name: None,
            shard: self.shard,
            is_cancellable: false,
            kept: None,
        };
        self.begin_call(tag, call)
    }

    #[track_caller]
    pub(super) fn begin_call(self, tag: u16, call: OutgoingCall) -> Result<Call> {
        let wait = self.wait(&"rdma call");
        count_io(IoKind::Rdma, Flow::Write, call.bytes.len());
        let started = self.with_engine(&wait, |engine| {
            engine.start_call(self.target(tag), call, &wait)
        });
        started.map(|(state, canceller)| Call { state, canceller })
    }

    /// Like [`Peer::read`].
    #[track_caller]
    pub fn read<'b>(
        self,
        from: &RemoteBuf,
        offset: usize,
        into: impl Into<BufsMut<'b>>,
    ) -> Result<()> {
        let (wait, into) = (self.wait(&"rdma read"), into.into());
        count_io(IoKind::Rdma, Flow::Read, into.len());
        let len = into.len();
        self.counted(
            Activity::Read,
            len,
            format_args!("a read of {len} bytes from"),
            || {
                self.with_engine(&wait, |engine| match self.peer.member() {
                    member if member.is_local => local::read(&member.node, from, offset, into),
                    _ => engine.read(self.remote(from, offset), into, &wait),
                })
            },
        )
    }

    /// Like [`Peer::write`].
    #[track_caller]
    pub fn write<'b>(self, to: &RemoteBuf, offset: usize, from: impl Into<Bufs<'b>>) -> Result<()> {
        self.write_to(self.remote(to, offset), from.into())
    }

    /// For a write that does no harm if it lands twice. Says whether it still may.
    #[track_caller]
    pub(super) fn write_on_any_link(self, to: &RemoteBuf, from: Bufs<'_>) -> Result<bool> {
        let was_repeated = AtomicBool::new(false);
        self.write_to(
            Remote {
                was_repeated: Some(&was_repeated),
                ..self.remote(to, 0)
            },
            from,
        )?;
        Ok(was_repeated.into_inner())
    }

    #[track_caller]
    fn write_to(self, to: Remote<'_>, from: Bufs<'_>) -> Result<()> {
        let wait = self.wait(&"rdma write");
        count_io(IoKind::Rdma, Flow::Write, from.len());
        let len = from.len();
        self.counted(
            Activity::Write,
            len,
            format_args!("a write of {len} bytes to"),
            || {
                self.with_engine(&wait, |engine| match self.peer.member() {
                    member if member.is_local => {
                        local::write(&member.node, to.memory, to.offset, from)
                    }
                    _ => engine.write(to, from, &wait),
                })
            },
        )
    }

    /// Has a dump say `what`, and then which peer.
    #[inline(always)]
    fn described<R>(self, what: fmt::Arguments<'_>, work: impl FnOnce() -> R) -> R {
        doing(|f| write!(f, "{what} the peer {}", self.peer), work)
    }

    #[inline(always)]
    fn counted(
        self,
        activity: Activity,
        bytes: usize,
        what: fmt::Arguments<'_>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let request = self.peer.member().begin(activity);
        request.settle(bytes as u64, self.described(what, work))
    }

    fn remote(self, memory: &'a RemoteBuf, offset: usize) -> Remote<'a> {
        Remote {
            peer: self.peer,
            memory,
            offset,
            was_repeated: None,
        }
    }

    fn target(self, tag: u16) -> Target<'a> {
        Target {
            peer: self.peer,
            tag,
            may_queue: self.may_queue,
            will_retry: self.will_retry,
        }
    }

    #[track_caller]
    fn wait(self, reason: &'static &'static str) -> Wait {
        Wait::new(reason).until(self.deadline)
    }

    /// Calls `f` on a thread of one of the node's reactors: this one, if it is such a thread.
    #[inline(always)]
    #[track_caller]
    fn with_engine<R: Send>(
        self,
        wait: &Wait,
        f: impl FnOnce(Rc<Engine>) -> Result<R> + Send,
    ) -> Result<R> {
        assert_may_park(wait);
        spend(1);
        let node = &self.peer.member().node;
        let result = match Engine::here(node) {
            Some(engine) => f(engine),
            None if node.closing.is_cancelled() => Err(Error::closed()),
            None => node.on_reactor(outsider_number() % node.runtime.reactors(), || {
                f(Engine::here(node).ok_or_else(Error::closed)?)
            }),
        };
        result.map_err(|error| {
            let was_sent = error.outcome() != Outcome::NotSent;
            match error.kind() {
                ErrorKind::TimedOut | ErrorKind::Busy => {
                    error.within(format_args!("the peer {}", self.peer))
                }
                _ => error,
            }
            .sent_if(was_sent)
        })
    }
}

/// An OS thread always borrows the same reactor, so that its messages stay in order.
fn outsider_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    std::thread_local!(static NUMBER: usize = if is_simulated() { 0 } else { NEXT.fetch_add(1, Relaxed) });
    NUMBER.with(|number| *number)
}
