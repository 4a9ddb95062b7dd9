//! Where messages wait to be received.
//!
//! Each peer and tag has a mailbox, which all reactors deliver to. An inbox redirects the mailboxes of one
//! tag into one queue. The peer's budget bounds both. The end of a conversation is a letter too, so that
//! a receiver meets it after the last message before it, and before the first after it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::{Arc, Mutex};

use rmi_runtime::raw::waiting::{Monitor, Wait};
use rmi_sync::queue::{self, Receiver, Sender};

use super::{Member, Message, Peer, Receipt};
use crate::types::{Error, Result, lock, stand_in};

/// An empty mailbox keeps room for this many letters.
const KEPT_LETTERS: usize = 64;

pub(crate) enum Letter {
    Message(
        Message,
        #[expect(dead_code, reason = "dropping it frees the budget")] Receipt,
    ),
    /// In a mailbox it names no peer, since that would keep the peer for ever.
    End(Error),
}

impl Letter {
    #[inline]
    pub(crate) fn open(self) -> Result<Message> {
        match self {
            Self::Message(message, _) => Ok(message),
            Self::End(why) => Err(why),
        }
    }
}

/// Why a mailbox has no letter to wait for.
pub(crate) enum Nothing {
    PeerIsDown,
    Redirected,
    Impatient(Error),
}

enum Destination {
    Here,
    Inbox(Sender<Letter>),
    /// The node has closed.
    Nowhere,
}

struct Contents {
    letters: VecDeque<Letter>,
    destination: Destination,
    /// Whether the peer is live, or awaited.
    may_come: bool,
    /// Messages of earlier conversations are too late: their end has been told.
    first_conversation: u64,
    /// Whether the latest letter, taken or not, told of a gap,
    ends_in_gap: bool,
    /// and whether that was so when this conversation's first message came, once it has.
    began_after_gap: Option<bool>,
}

pub(crate) struct Mailbox(Monitor<Contents>);

impl Contents {
    fn is_quiet(&self) -> bool {
        self.letters.is_empty() && self.may_come && matches!(self.destination, Destination::Here)
    }

    /// Returns a letter that was refused, which must be dropped outside the lock.
    #[inline(always)]
    fn put(&mut self, letter: Letter) -> Option<Letter> {
        match &self.destination {
            Destination::Here => self.letters.push_back(letter),
            Destination::Inbox(inbox) => {
                return inbox.try_send(letter).err().map(|it| it.into_inner());
            }
            Destination::Nowhere => return Some(letter),
        }
        None
    }

    /// Ends that follow one another are told once. An inbox hears only of gaps.
    fn put_end(&mut self, from: &Arc<Member>, why: Error) {
        let is_gap = why.is_gap();
        match (&self.destination, self.letters.back_mut()) {
            (Destination::Here, Some(Letter::End(last))) if is_gap => *last = why,
            (Destination::Here, Some(Letter::End(_))) => {}
            (Destination::Here, _) => self.letters.push_back(Letter::End(why)),
            _ if is_gap && !self.ends_in_gap => {
                drop(self.put(Letter::End(why.about(Peer::new(from)))));
            }
            _ => {}
        }
        self.ends_in_gap |= is_gap;
    }
}

impl Mailbox {
    pub(super) fn new(
        inboxes: &Inboxes,
        tag: u16,
        may_come: bool,
        first_conversation: u64,
    ) -> Arc<Self> {
        let destination = match &*lock(&inboxes.0) {
            None => Destination::Nowhere,
            Some(all) => {
                (all.get(&tag)).map_or(Destination::Here, |it| Destination::Inbox(it.0.clone()))
            }
        };
        Arc::new(Self(Monitor::new(Contents {
            letters: VecDeque::new(),
            destination,
            may_come,
            first_conversation,
            ends_in_gap: false,
            began_after_gap: None,
        })))
    }

    /// For a new mailbox of a peer whose earlier self may have sent to its inbox, although nothing came.
    pub(super) fn warn_inbox(&self, from: &Arc<Member>, why: Error) {
        let mut contents = self.0.lock();
        if matches!(contents.destination, Destination::Inbox(_)) {
            contents.put_end(from, why);
        }
    }

    /// The sender says that the last conversation may have lost some. That is news if the mailbox did not exist then.
    pub(crate) fn note_gap(&self, from: &Arc<Member>, conversation: u64) {
        let why = Error::down(format!("the peer {} was out of touch", from.label())).with_gap();
        let mut contents = self.0.lock();
        if conversation >= contents.first_conversation
            && !contents.began_after_gap.unwrap_or(contents.ends_in_gap)
        {
            contents.put_end(from, why);
            contents.began_after_gap = Some(true);
            contents.wake_one(0, 0);
        }
    }

    #[inline(always)]
    pub(crate) fn deliver(&self, message: Message, receipt: Receipt, conversation: u64) {
        let mut contents = self.0.lock();
        if conversation < contents.first_conversation {
            return drop(contents);
        }
        let ends_in_gap = mem::take(&mut contents.ends_in_gap);
        contents.began_after_gap.get_or_insert(ends_in_gap);
        let refused = contents.put(Letter::Message(message, receipt));
        contents.wake_one(0, 0);
        drop(contents);
        drop(refused);
    }

    /// A conversation `is_clean` if the peer said goodbye after all its messages.
    pub(super) fn note_end(
        &self,
        from: &Arc<Member>,
        conversation: u64,
        why: &Error,
        is_clean: bool,
    ) {
        let may_have_gap = !is_clean && !from.node.closing.is_cancelled();
        let why = if may_have_gap {
            why.clone().with_gap()
        } else {
            why.clone()
        };
        let mut contents = self.0.lock();
        contents.put_end(from, why);
        (contents.first_conversation, contents.began_after_gap) = (conversation + 1, None);
        contents.may_come = false;
        contents.wake_all(0);
    }

    pub(super) fn set_may_come(&self, may_come: bool) {
        let mut contents = self.0.lock();
        contents.may_come = may_come;
        contents.wake_all(0);
    }

    /// Parks until the next letter.
    #[inline(always)]
    pub(crate) fn take(&self, wait: &Wait) -> Result<Letter, Nothing> {
        loop {
            let mut contents = self.0.lock();
            match (contents.letters.pop_front(), &contents.destination) {
                (Some(letter), _) => {
                    if contents.letters.is_empty() {
                        contents.letters.shrink_to(KEPT_LETTERS);
                    }
                    return Ok(letter);
                }
                (None, Destination::Inbox(_)) => return Err(Nothing::Redirected),
                (None, _) if !contents.is_quiet() => return Err(Nothing::PeerIsDown),
                (None, _) => drop(contents),
            }
            stand_in(&self.0, wait, Contents::is_quiet).map_err(Nothing::Impatient)?;
        }
    }

    /// Moves the waiting letters under the lock, so that none is overtaken.
    fn redirect(&self, from: &Arc<Member>, to: Destination) {
        let mut contents = self.0.lock();
        if matches!(contents.destination, Destination::Nowhere) {
            return;
        }
        let before = mem::replace(&mut contents.destination, to);
        let letters = mem::take(&mut contents.letters).into_iter();
        let refused = Vec::from_iter(letters.filter_map(|letter| match letter {
            Letter::End(why) if !why.is_gap() => None,
            Letter::End(why) => contents.put(Letter::End(why.about(Peer::new(from)))),
            message => contents.put(message),
        }));
        contents.wake_all(0);
        drop(contents);
        drop((before, refused));
    }
}

impl Member {
    /// Hands the messages of `tag` to its inbox.
    pub(crate) fn redirect(self: &Arc<Self>, tag: u16, inbox: &Sender<Letter>) {
        let mailbox = lock(&self.state).mailboxes.get(&tag).cloned();
        mailbox.inspect(|it| it.redirect(self, Destination::Inbox(inbox.clone())));
    }

    pub(super) fn close_mailboxes(self: &Arc<Self>) {
        let mailboxes = mem::take(&mut lock(&self.state).mailboxes);
        for mailbox in mailboxes.values() {
            mailbox.redirect(self, Destination::Nowhere);
        }
    }
}

type Ends = (Sender<Letter>, Receiver<Letter>);

/// By tag. `None` once the node has closed.
pub(crate) struct Inboxes(Mutex<Option<BTreeMap<u16, Ends>>>);

impl Inboxes {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Some(BTreeMap::new())))
    }

    /// Mailboxes that are made from now on deliver to it.
    pub(crate) fn open(&self, tag: u16) -> Ends {
        match &mut *lock(&self.0) {
            Some(all) => all.entry(tag).or_insert_with(queue::unbounded).clone(),
            None => queue::unbounded(),
        }
    }

    pub(super) fn close(&self) {
        let all = lock(&self.0).take();
        drop(all);
    }
}
