//! A link's entry in its peer's state, from before its handshake until it breaks.
//!
//! Only one of two nodes dials at a time, so that they have one link in each slot. If both do, the higher
//! incarnation gives way.

use std::sync::Arc;

use super::member::State;
use super::{Command, Conversation, Member, Numbers};
use crate::types::{Error, LinkInfo, Result, Severity, Slot, Terms, lock};

pub(crate) struct Taken {
    serial: u64,
    /// Once the link is up.
    pub(crate) info: Option<LinkInfo>,
}

pub(crate) struct LinkClaim {
    pub(crate) member: Arc<Member>,
    pub(crate) conversation: Arc<Conversation>,
    pub(crate) slot: Slot,
    pub(crate) terms: Terms,
    pub(crate) is_dialed: bool,
    pub(crate) numbers: Numbers,
    serial: u64,
    failure: Option<Error>,
}

impl Member {
    /// Whoever had the slot loses it.
    pub(crate) fn claim(
        self: &Arc<Self>,
        state: &mut State,
        slot: Slot,
        is_dialed: bool,
    ) -> LinkClaim {
        state.next_serial += 1;
        state.are_dialed = is_dialed;
        let (serial, info) = (state.next_serial, None);
        if state.claims.insert(slot, Taken { serial, info }).is_some() {
            state.fail(Error::down("it made its link again"));
            let reactor = slot.reactor(self.node.profile.reactors);
            self.node.doorbells[reactor].ring(Command::Review(self.id));
        }
        LinkClaim {
            member: Arc::clone(self),
            conversation: Arc::clone(&state.conversation),
            slot,
            terms: self.terms_in(state),
            is_dialed,
            numbers: Numbers {
                own: state.conversation.number,
                other: state.their_number,
            },
            serial,
            failure: None,
        }
    }

    /// Takes every claim away, and the reactors break the links. The conversation goes on.
    pub(super) fn evict(&self, state: &mut State, why: &str) {
        state.claims.clear();
        state.fail(Error::passing(why));
        for doorbell in &self.node.doorbells {
            doorbell.ring(Command::Review(self.id));
        }
    }
}

impl LinkClaim {
    fn taken<'a>(&self, state: &'a mut State) -> Option<&'a mut Taken> {
        let taken = state.claims.get_mut(&self.slot);
        taken.filter(|taken| taken.serial == self.serial)
    }

    /// Fails if the claim has been taken away.
    pub(crate) fn check(&self) -> Result<()> {
        let is_held = self.taken(&mut lock(&self.member.state)).is_some();
        is_held.then_some(()).ok_or_else(replaced)
    }

    /// The dialer's part of comparing the conversations' numbers.
    pub(crate) fn hear_acceptor(&self, number: u64) -> Result<()> {
        let mut state = lock(&self.member.state);
        self.taken(&mut state).ok_or_else(replaced)?;
        match *state.their_number.get_or_insert(number) == number {
            true => Ok(()),
            false => Err(Error::declared_down()),
        }
    }

    pub(crate) fn mark_up(&self, info: LinkInfo) -> Result<()> {
        self.member.change(|state| {
            self.taken(state).ok_or_else(replaced)?.info = Some(info);
            Ok(())
        })
    }

    pub(crate) fn leave(mut self, why: Error) {
        self.failure = Some(why);
    }
}

fn replaced() -> Error {
    Error::passing("the link was replaced")
}

impl Drop for LinkClaim {
    fn drop(&mut self) {
        let why = self.failure.take().unwrap_or_else(Error::closed);
        self.member.change(|state| {
            if self.taken(state).is_some() {
                tracing::debug!("no link to {} in {:?}: {why}", state.label(), self.slot);
                state.claims.remove(&self.slot);
                state.fail(why.clone());
            }
            if why.severity() == Severity::Conversation && self.conversation.end().is_none() {
                self.member.end(state, why);
            }
        });
    }
}
