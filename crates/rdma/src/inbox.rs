//! The q-structures through which messages arrive.
//!
//! Each peer and tag has a mailbox, which all reactors deliver to. An inbox redirects the mailboxes
//! of one tag into one queue. The queues are unbounded, since each link's window bounds its part.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::waiting::{
    Enrolment, Monitor, Wait, deadline_after, in_scheduler_context, is_cancelled, spend, wait_any,
    watched_token,
};
use rmi_sync::queue::{self, Receiver, Selectable, Sender, TryRecvError};
use rmi_sync::raw::{Operation, Ticket};

use crate::control::{Member, lock};
use crate::engine::Meter;
use crate::waiting::check_deadline;
use crate::{Error, Message, Result};

/// A message that still counts against its sender's window.
pub(crate) struct Letter(pub(crate) Message, pub(crate) Arc<Meter>);

impl Letter {
    fn open(self) -> Message {
        self.1.note_taken(self.0.len());
        self.0
    }
}

/// Why [`receive`] has no message.
enum Nothing {
    Disconnected,
    Lost,
    Impatient(Error),
}

/// A cancelled thread fails at once, so that a peer that keeps sending cannot keep it going.
#[track_caller]
fn receive(
    letters: &Receiver<Letter>,
    lost: Option<&CancelToken>,
    deadline: Option<Instant>,
) -> Result<Message, Nothing> {
    spend(1);
    let wait = Wait::new(&"rdma recv").until(deadline);
    // Whoever the queue has woken must look at it, or the wake would be lost to the others.
    let mut is_called = false;
    loop {
        if !is_called && is_cancelled() {
            return Err(Nothing::Impatient(Error::cancelled()));
        }
        // Read first, since whatever the peer sent was delivered before it counted as lost.
        let is_lost = lost.is_some_and(CancelToken::is_cancelled);
        match letters.try_recv() {
            Ok(letter) => return Ok(letter.open()),
            Err(TryRecvError::Disconnected) => return Err(Nothing::Disconnected),
            Err(TryRecvError::Empty) if is_lost => return Err(Nothing::Lost),
            Err(TryRecvError::Empty) => check_deadline(&wait).map_err(Nothing::Impatient)?,
        }
        let token = watched_token();
        let woken_by = wait_any(3, &wait, |enrolment| {
            let mut tokens = lost.into_iter().chain(&token);
            letters.enrol(enrolment, 0, false) && tokens.all(|it| it.enrol(enrolment, 1, false))
        });
        is_called = matches!(woken_by, Some((0, _)));
    }
}

pub(crate) struct Mailbox {
    /// Into `letters`, or into the tag's inbox. `None` once the node has closed.
    slot: Monitor<Option<Sender<Letter>>>,
    letters: Receiver<Letter>,
}

impl Mailbox {
    pub(crate) fn deliver(&self, letter: Letter) {
        let slot = self.slot.lock();
        let refused = slot.as_ref().map(|slot| slot.try_send(letter));
        drop(slot);
        drop(refused);
    }

    /// Moves the waiting letters under the lock, so that none is overtaken.
    fn redirect(&self, to: Option<&Sender<Letter>>) {
        let mut slot = self.slot.lock();
        // A failed `try_recv` must not yield under the lock.
        in_scheduler_context(|| {
            while let Ok(letter) = self.letters.try_recv() {
                drop(to.map(|to| to.try_send(letter)));
            }
        });
        *slot = to.cloned();
    }
}

/// One peer's messages of one tag.
pub(crate) struct Source {
    pub(crate) mailbox: Arc<Mailbox>,
    /// Cancelled when the peer's last link breaks.
    pub(crate) lost: CancelToken,
}

impl Source {
    #[track_caller]
    pub(crate) fn recv(&self, from: &Member, deadline: Option<Instant>) -> Result<Message> {
        receive(&self.mailbox.letters, Some(&self.lost), deadline).map_err(
            |nothing| match nothing {
                Nothing::Impatient(error) => error,
                Nothing::Disconnected if !from.node.closing.is_cancelled() => {
                    Error::invalid("this tag's messages go to Node::inbox; receive them there")
                }
                Nothing::Disconnected | Nothing::Lost => from.why_down(),
            },
        )
    }
}

#[derive(Default)]
pub(crate) struct Inboxes(Mutex<Boxes>);

#[derive(Default)]
struct Boxes {
    /// By peer and tag.
    mailboxes: BTreeMap<(u64, u16), Arc<Mailbox>>,
    inboxes: BTreeMap<u16, (Sender<Letter>, Receiver<Letter>)>,
    /// The number of mailboxes at which the unused ones are next swept out.
    sweep_at: usize,
    is_closed: bool,
}

impl Inboxes {
    pub(crate) fn mailbox(&self, peer: u64, tag: u16) -> Arc<Mailbox> {
        let Boxes {
            mailboxes,
            inboxes,
            sweep_at,
            is_closed,
        } = &mut *lock(&self.0);
        if mailboxes.len() >= *sweep_at {
            mailboxes.retain(|_, it| Arc::get_mut(it).is_none_or(|it| !it.letters.is_empty()));
            *sweep_at = 2 * mailboxes.len() + 16;
        }
        Arc::clone(mailboxes.entry((peer, tag)).or_insert_with(|| {
            let (own, letters) = queue::unbounded();
            let slot = inboxes.get(&tag).map_or(own, |(inbox, _)| inbox.clone());
            Arc::new(Mailbox {
                slot: Monitor::new((!*is_closed).then_some(slot)),
                letters,
            })
        }))
    }

    pub(crate) fn inbox(&self, tag: u16) -> Inbox {
        let Boxes {
            mailboxes,
            inboxes,
            is_closed,
            ..
        } = &mut *lock(&self.0);
        if *is_closed {
            return Inbox(queue::unbounded().1);
        }
        let (_, letters) = inboxes.entry(tag).or_insert_with(|| {
            let (slot, letters) = queue::unbounded();
            let of_tag = mailboxes.iter().filter(|((_, of), _)| *of == tag);
            of_tag.for_each(|(_, mailbox)| mailbox.redirect(Some(&slot)));
            (slot, letters)
        });
        Inbox(letters.clone())
    }

    pub(crate) fn close(&self) {
        let closed = Boxes {
            is_closed: true,
            ..Boxes::default()
        };
        let boxes = mem::replace(&mut *lock(&self.0), closed);
        boxes
            .mailboxes
            .values()
            .for_each(|mailbox| mailbox.redirect(None));
    }
}

/// The messages of one tag from every peer, from [`Node::inbox`](crate::Node::inbox).
///
/// Clones share the queue, and each message goes to one of them. In `select!` it gives a
/// `Result<Message>`. The loss of one peer is no error here; [`Node::events`](crate::Node::events)
/// tells of that.
#[derive(Clone)]
pub struct Inbox(Receiver<Letter>);

impl Inbox {
    /// Parks until the next message.
    ///
    /// # Errors
    /// `Cancelled`, and `Closed` once the node is gone and the queue is empty.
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
    pub fn try_recv(&self) -> Option<Message> {
        self.0.try_recv().ok().map(Letter::open)
    }

    /// The number of messages that are waiting. Never parks.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether no message is waiting. Never parks.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[track_caller]
    fn recv_until(&self, deadline: Option<Instant>) -> Result<Message> {
        receive(&self.0, None, deadline).map_err(|nothing| match nothing {
            Nothing::Impatient(error) => error,
            Nothing::Disconnected | Nothing::Lost => Error::closed(),
        })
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
        self.0
            .complete(ticket)
            .map(Letter::open)
            .map_err(|_| Error::closed())
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("len", &self.len()).finish()
    }
}
