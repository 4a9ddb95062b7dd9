//! The follower's side: it applies the owner's changes, and delegates its own clients' requests.

use fixedbitset::FixedBitSet;
use serde::{Deserialize, Serialize};

use crate::link::{Failure, Request, Result};
use crate::replica::Change;
use crate::standing::{Generation, Standing, State};
use crate::volume::{Place, Volume};

#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub owner: Standing,
    /// The follower as the owner has judged it. If it has changed since, this is void.
    pub follower: Standing,
}

impl Volume {
    /// Starts a session. Returns its id, and this copy's map: a former owner has one.
    pub fn on_join(
        &self,
        invitation: Invitation,
        _: &mut Request<'_>,
    ) -> Result<(u64, FixedBitSet)> {
        let check = || match self.replica.standing() == invitation.follower {
            true => Ok(()),
            false => Err(Failure::NotNow(
                "the follower's state has just changed".into(),
            )),
        };
        check()?;
        // A session that this node's heartbeats would end at once would only leave it stale.
        let deaf = |cause| Failure::NotNow(format!("the follower cannot reach the owner: {cause}"));
        self.ask_peer().map_err(deaf)?;
        let _quiet = self.gate.write();
        check()?;
        let joined = self.replica.update(|mine| {
            mine.origin = invitation.owner.origin;
            mine.state = State::Stale;
            mine.epoch = invitation.owner.epoch;
            mine.generation = invitation.owner.next_generation();
        })?;
        tracing::info!("following {} in epoch {}", self.link.address, joined.epoch);
        Ok((self.start_session(joined.revision).id, self.replica.dirty()))
    }

    pub fn on_apply(&self, (id, change): (u64, Change), request: &mut Request<'_>) -> Result<()> {
        let data = request.take()?;
        self.replica.check(change, data.bufs())?;
        let _open = self.gate.read();
        let session = self.in_session(id)?;
        // The owner's map has this too, but would lose it if its disk were restored from a backup.
        if self.replica.state() == State::Stale {
            self.replica.mark(change.range())?;
        }
        let applied = self.replica.apply(change, data.bufs());
        if applied.is_err() {
            session.life.cancel();
            self.replica.shift(&[State::Follower], State::Stale)?;
        }
        Ok(applied?)
    }

    pub fn on_caught_up(
        &self,
        (id, generation): (u64, Generation),
        _: &mut Request<'_>,
    ) -> Result<()> {
        let _quiet = self.gate.write();
        self.in_session(id)?;
        self.replica.clear_dirty();
        self.replica
            .update(|mine| (mine.state, mine.generation) = (State::Follower, generation))?;
        tracing::info!("this copy is up to date");
        Ok(())
    }

    /// Has the owner do a request. This copy is never read for a client, since it may be stale.
    pub fn delegate(&self, request: impl FnOnce(Place<'_>) -> Result<()>) -> Result<()> {
        let absent =
            "this node follows, and has no owner; start the other node, or promote this one";
        let session = self
            .session()
            .ok_or_else(|| Failure::NotNow(absent.into()))?;
        let result = session.life.run(|| request(Place::There(&session)));
        // A write that is lost could turn up after a later one. In a new session it is refused.
        if let Err(Failure::Lost(_)) = result {
            session.life.cancel();
        }
        result
    }
}
