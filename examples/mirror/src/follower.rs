//! The follower's side: it applies the owner's changes, and delegates its own clients' requests.

use std::time::Instant;

use fixedbitset::FixedBitSet;
use rmi::block::{self, DeviceId};
use rmi::rdma::Context;
use serde::{Deserialize, Serialize};

use crate::link::{Failure, Result, buffer};
use crate::replica::{Block, Change};
use crate::session::SessionId;
use crate::standing::{Generation, Standing, State};
use crate::volume::{Route, Volume};

#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub owner: Standing,
    /// The follower as the owner has judged it. If it has changed since, this is void.
    pub follower: Standing,
    pub dirty: FixedBitSet,
    pub used: FixedBitSet,
}

#[derive(Serialize, Deserialize)]
pub struct Joined {
    pub id: SessionId,
    /// The follower's dirty regions and those that it has used, unless it cannot use its disk.
    pub maps: Option<(FixedBitSet, FixedBitSet)>,
}

impl Volume {
    pub fn on_join(&self, invitation: Invitation, _: &mut Context<'_>) -> Result<Joined> {
        let (replica, owner) = (&self.replica, &invitation.owner);
        let check = || match replica.standing() == invitation.follower {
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

        let mine = replica.maps();
        let has_copy = self.may_use_disk() && {
            replica.expect_catch_up(&invitation.dirty, &invitation.used);
            let joined = replica.update(|mine| {
                *mine = Standing {
                    state: State::Stale,
                    generation: owner.next_generation(),
                    forked_at: None,
                    revision: mine.revision,
                    ..owner.clone()
                };
            });
            joined.is_ok()
        };
        tracing::info!("following {} in epoch {}", self.link.address, owner.epoch);
        let id = DeviceId::random().to_bytes();
        self.start_session(id, has_copy, FixedBitSet::new());
        let maps = has_copy.then_some((mine.dirty, mine.used));
        Ok(Joined { id, maps })
    }

    /// After an error, a follower leaves its disk alone for a timeout, and only serves its clients.
    pub fn may_use_disk(&self) -> bool {
        let is_over = |(_, at): &(String, Instant)| rmi::now() >= *at + self.settings.timeout;
        self.replica.failure().is_none()
            && self.notes.disk_error.lock().as_ref().is_none_or(is_over)
    }

    /// Does the owner's bidding. If that fails, this copy is no longer up to date.
    fn obey<R>(&self, id: SessionId, work: impl FnOnce() -> block::Result<R>) -> Result<R> {
        let _open = self.gate.read();
        let session = self.in_session(id)?;
        Ok(self.shield.run(work).inspect_err(|error| {
            *self.notes.disk_error.lock() = Some((error.to_string(), rmi::now()));
            self.give_up(&session, error);
            drop(self.replica.shift(&[State::Follower], State::Stale));
        })?)
    }

    pub fn on_apply(
        &self,
        (id, change): (SessionId, Change),
        call: &mut Context<'_>,
    ) -> Result<()> {
        let (replica, data) = (&self.replica, call.data());
        replica.check(&change, data.bufs())?;
        self.obey(id, || {
            // The owner sends no changes that overlap, but the upkeep may be reading this range.
            let is_summing = replica.next_to_sum().is_some();
            let _turn = is_summing.then(|| self.order.write(change.range()));
            replica.apply(&change, data.bufs()).or_else(|_| {
                // The owner has the blocks of any checksums that are given up here.
                replica.abandon_unreadable_checksums(change.range())?;
                replica.apply(&change, data.bufs())
            })
        })
    }

    pub fn on_commit(&self, (id, commits): (SessionId, u64), _: &mut Context<'_>) -> Result<()> {
        self.obey(id, || self.replica.commit(commits))
    }

    pub fn on_inspect(
        &self,
        (id, (offset, len)): (SessionId, (u64, u64)),
        call: &mut Context<'_>,
    ) -> Result<Vec<Block>> {
        let mut data = buffer(len)?;
        let blocks = self.obey(id, || self.replica.inspect(offset, &mut data))?;
        if call.room() > 0 {
            call.reply_with(data);
        }
        Ok(blocks)
    }

    /// The owner's clients wait for this, so the label is stored later.
    pub fn on_sweep(
        &self,
        (id, (keep, commits)): (SessionId, (FixedBitSet, u64)),
        _: &mut Context<'_>,
    ) -> Result<()> {
        let _quiet = self.gate.write();
        self.in_session(id)?;
        self.replica.sweep(&keep, commits);
        Ok(())
    }

    pub fn on_caught_up(
        &self,
        (id, (generation, used)): (SessionId, (Generation, FixedBitSet)),
        _: &mut Context<'_>,
    ) -> Result<()> {
        let _quiet = self.gate.write();
        self.in_session(id)?;
        self.replica.keep_used(&used);
        (self.replica)
            .update(|mine| (mine.state, mine.generation) = (State::Follower, generation))?;
        self.notes.disk_error.lock().take();
        tracing::info!("this copy is up to date");
        Ok(())
    }

    /// Has the owner do a request. This copy is never read for a client, since it may be stale.
    pub fn delegate<R>(&self, request: impl FnOnce(Route<'_>) -> Result<R>) -> Result<R> {
        let absent =
            "this node follows, and has no owner; start the other node, or promote this one";
        let session = self
            .session()
            .ok_or_else(|| Failure::NotNow(absent.into()))?;
        let result = session.life.run(|| request(Route::There(&session)));
        // A write that is lost could turn up after a later one. In a new session it is refused.
        if let Err(Failure::Lost(_)) = result {
            session.life.cancel();
        }
        result
    }
}
