//! A *conversation* is the time in which two nodes lose no message. It outlasts broken links, and ends
//! when either node declares the other down.
//!
//! Each node numbers its own conversations. The handshake of every link compares the numbers,
//! so a node that has not noticed an end learns of it before any further message.

use std::collections::BTreeSet;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rmi_runtime::raw::waiting::now;
use serde::{Deserialize, Serialize};

use super::member::State;
use super::{Command, Event, Member, Peer, Shared};
use crate::types::{Error, Result, Severity, lock};

/// How long a node that has hung up on every link has to dial again, unless the timeout is long.
const REDIAL_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Conversation {
    pub(crate) number: u64,
    end: OnceLock<Error>,
}

impl Conversation {
    pub(super) fn new(node: &Shared) -> Arc<Self> {
        let (number, end) = (node.conversations.fetch_add(1, Relaxed), OnceLock::new());
        Arc::new(Self { number, end })
    }

    /// What its operations fail with, once it has ended.
    #[inline]
    pub(crate) fn end(&self) -> Option<&Error> {
        self.end.get()
    }
}

/// What a dialer says of its conversation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Numbers {
    pub(super) own: u64,
    /// The acceptor's, if an earlier link has told it.
    pub(super) other: Option<u64>,
}

/// The streams that may have lost messages, by reactor and tag, until each end has been told.
#[derive(Default)]
pub(crate) struct Gaps {
    /// The next send or flush fails.
    pub(crate) senders: BTreeSet<(usize, u16)>,
    /// The next channel starts by saying so.
    pub(crate) receivers: BTreeSet<(usize, u16)>,
}

impl Member {
    /// Ends the conversation, takes every claim away, and tells the mailboxes, the reactors and then the
    /// subscribers.
    pub(super) fn end(self: &Arc<Self>, state: &mut State, why: Error) {
        let is_clean = mem::take(&mut state.farewells) >= self.terms_in(state).lanes;
        let (was_live, was_up) = (mem::take(&mut state.is_live), mem::take(&mut state.is_up));
        match &why {
            _ if !was_up || self.node.closing.is_cancelled() => {}
            why if is_clean && state.named.is_none() => {
                tracing::debug!("the peer {} has left: {why}", state.label())
            }
            why if why.is_passing() => tracing::info!("the peer {} is down: {why}", state.label()),
            why => tracing::warn!("the peer {} is down: {why}", state.label()),
        }
        state.last_failure = Some(why);
        (state.their_number, state.unlinked) = (None, None);
        state.claims.clear();
        let next = Conversation::new(&self.node);
        let (ended, told) = (
            mem::replace(&mut state.conversation, next),
            self.why_down_in(state),
        );
        // First, so that no link acknowledges a message that a mailbox then finds too late.
        drop(ended.end.set(told.clone()));
        if was_live {
            state.ended_in_gap = !is_clean;
            for mailbox in state.mailboxes.values() {
                mailbox.note_end(self, ended.number, &told, is_clean);
            }
        }
        for doorbell in &self.node.doorbells {
            doorbell.ring(Command::Review(self.id));
        }
        if was_up {
            self.node.roster.announce(Event::Down(Peer::new(self)));
        }
    }

    /// Ends `conversation`, if it is still the present one.
    pub(crate) fn give_up(self: &Arc<Self>, conversation: &Conversation, why: Error) {
        self.change(|state| {
            if conversation.end().is_none() {
                self.end(state, why);
            }
        });
    }

    /// For a live conversation that has no link. It ends, or waits for one to be made again.
    pub(super) fn note_unlinked(self: &Arc<Self>, state: &mut State) {
        let why = state.last_failure.clone().unwrap_or_else(Error::closed);
        if state.farewells > 0 {
            self.end(state, Error::passing("it has closed"));
        } else if why.severity() >= Severity::LastLink || self.node.closing.is_cancelled() {
            self.end(state, why);
        } else {
            state.unlinked.get_or_insert((now(), why));
        }
    }

    /// Ends a conversation that has been without any link for too long. Call it on each tick meanwhile.
    pub(crate) fn check_unlinked(self: &Arc<Self>) {
        let overdue = |state: &State| {
            let ((since, why), timeout) = (state.unlinked.as_ref()?, self.terms_in(state).timeout);
            // A dead process hangs up too, and this node cannot dial to find out.
            let may_be_dead = why.severity() == Severity::HangUp && state.claims.is_empty();
            let allowed = match may_be_dead && state.reconnector.is_none() {
                true => REDIAL_TIME.clamp(timeout / 5, timeout),
                false => timeout,
            };
            (*since + allowed <= now()).then(|| why.clone())
        };
        if overdue(&lock(&self.state)).is_some() {
            self.change(|state| overdue(state).map(|why| self.end(state, why)));
        }
    }

    /// Whether it has no link, and none is being made.
    pub(crate) fn is_abandoned(&self) -> bool {
        let state = lock(&self.state);
        !state.is_live && state.claims.is_empty() && state.reconnector.is_none()
    }

    /// One of the peer's channels has said goodbye, after all of its messages.
    pub(crate) fn note_farewell(&self, conversation: &Conversation) {
        let mut state = lock(&self.state);
        state.farewells += u16::from(conversation.end().is_none());
    }

    /// The acceptor's part of comparing the numbers.
    pub(super) fn hear_dialer(self: &Arc<Self>, state: &mut State, said: Numbers) -> Result<()> {
        if state.their_number.is_some_and(|known| said.own < known) {
            return Err(Error::passing(
                "the link belongs to an earlier conversation",
            ));
        } else if said.other.is_some_and(|it| it != state.conversation.number) {
            return Err(Error::declared_down());
        } else if state.their_number.is_some_and(|known| known < said.own) {
            self.end(state, Error::declared_down());
        }
        state.their_number = Some(said.own);
        Ok(())
    }

    pub(crate) fn gaps<R>(&self, f: impl FnOnce(&mut Gaps) -> R) -> R {
        f(&mut lock(&self.state).gaps)
    }
}
