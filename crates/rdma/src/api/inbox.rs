//! The messages of one tag from every peer.

use std::fmt;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{
    Enrolment, Wait, deadline_after, is_cancelled, spend, wait_any, watched_token,
};
use rmi_sync::queue::{Receiver, Selectable, TryRecvError};
use rmi_sync::raw::{Operation, Ticket};

use crate::shared::{Letter, Message};
use crate::types::{Error, Result, check_deadline};

/// The messages of one tag from every peer, from [`Node::inbox`](crate::Node::inbox).
///
/// Clones share the queue, and each message goes to one of them. In `select!` it gives a
/// `Result<Message>`. Where a peer's messages may have been lost, because it went down or restarted
/// without a goodbye, the queue has one error, which is a [gap](Error::is_gap). The other peers' messages go on.
#[derive(Clone)]
pub struct Inbox(pub(super) Receiver<Letter>);

impl Inbox {
    /// Parks until the next message.
    ///
    /// # Errors
    /// `PeerDown` for a gap, `Cancelled`, and `Closed` once the node is gone and the queue is empty.
    #[track_caller]
    pub fn recv(&self) -> Result<Message> {
        self.recv_until(None)
    }

    /// Like [`recv`](Self::recv), and fails with `TimedOut` after `timeout`.
    #[track_caller]
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        self.recv_until(deadline_after(timeout))
    }

    /// Like [`recv`](Self::recv), and fails with `TimedOut` at `deadline`.
    #[track_caller]
    pub fn recv_deadline(&self, deadline: Instant) -> Result<Message> {
        self.recv_until(Some(deadline))
    }

    /// The next message, if one is waiting. Never parks.
    ///
    /// # Errors
    /// `PeerDown` for a gap.
    pub fn try_recv(&self) -> Result<Option<Message>> {
        self.0.try_recv().ok().map(Letter::open).transpose()
    }

    /// The number of messages and gaps that are waiting. Never parks.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether no message is waiting. Never parks.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[track_caller]
    fn recv_until(&self, deadline: Option<Instant>) -> Result<Message> {
        spend(1);
        let wait = Wait::new(&"rdma recv").until(deadline);
        // Whoever the queue has woken must look at it, or the wake would be lost to the others.
        let mut is_called = false;
        loop {
            // At once, so that a peer that keeps sending cannot keep a cancelled thread going.
            if !is_called && is_cancelled() {
                return Err(Error::cancelled());
            }
            match self.0.try_recv() {
                Ok(letter) => return letter.open(),
                Err(TryRecvError::Disconnected) => return Err(Error::closed()),
                Err(TryRecvError::Empty) => check_deadline(&wait)?,
            }
            let token = watched_token();
            let woken_by = wait_any(2, &wait, |enrolment| {
                self.0.enrol(enrolment, 0, false)
                    && token
                        .as_ref()
                        .is_none_or(|it| it.enrol(enrolment, 1, false))
            });
            is_called = matches!(woken_by, Some((0, _)));
        }
    }
}

impl Operation for Inbox {
    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, only_watches: bool) -> bool {
        self.0.enrol(enrolment, key, only_watches)
    }

    fn reserve(&self) -> Option<Ticket> {
        self.0.reserve()
    }

    fn abandon(&self, ticket: Ticket) {
        self.0.abandon(ticket);
    }

    fn arrivals(&self) -> usize {
        self.0.arrivals()
    }
}

impl Selectable for Inbox {
    type Output<'a> = Result<Message>;

    fn complete(&self, ticket: Ticket) -> Result<Message> {
        self.0.complete(ticket).map_err(|_| Error::closed())?.open()
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("len", &self.len()).finish()
    }
}
