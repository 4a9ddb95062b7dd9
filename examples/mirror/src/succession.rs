//! How the owner's role passes from one node to the other.
//!
//! Two nodes cannot tell a dead peer from a cut cable, and an owner carries on alone after either. So
//! only the owner's own word proves that a follower is current. Without it, the operator must force.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context as _, bail, ensure};
use rmi::rdma::Context;

use crate::link::{Failure, HAND_OVER, RELEASE, Result};
use crate::session::{Session, SessionId};
use crate::standing::{Standing, State, Verdict};
use crate::status::BLANK;
use crate::tenure::Doubts;
use crate::volume::{Mirror, Volume};

impl Mirror {
    /// Makes this node the owner. An owner that can be reached hands over first.
    ///
    /// A copy that cannot prove that it is current refuses, unless `force` gives up what it may lack.
    pub fn promote(&self, force: bool) -> anyhow::Result<()> {
        let (volume, replica) = (&self.volume, &self.volume.replica);
        let _one = (volume.promotion.try_lock()).context("a promotion is under way already")?;
        if let Some(failure) = replica.failure() {
            bail!("{failure}");
        }
        let theirs = volume.ask_peer().ok().map(|pulse| pulse.standing);
        let doubts = volume.tenure.doubts();
        let mine = replica.standing();
        ensure!(mine.origin.is_some(), BLANK);
        let verdict = theirs.as_ref().map(|theirs| mine.judge(theirs));
        ensure!(
            !mine.state.is_owner()
                || !volume.is_fenced() && !matches!(verdict, Some(Verdict::StepDown(_))),
            "this node is just giving way to the other; see its status"
        );

        let epoch = mine.epoch.max(volume.peer_epoch.load(SeqCst)) + 1;
        let is_released = || volume.is_released.load(SeqCst) && !volume.is_fenced();
        let mut is_handed_over = false;
        if mine.state == State::Follower && !is_released() && theirs.is_some() {
            let header = (volume.session().map(|it| it.id), mine.clone(), epoch);
            match (volume.link).call(HAND_OVER, &header, volume.settings.request_timeout) {
                Ok(is_granted) => is_handed_over = is_granted,
                Err(_) if force => {}
                Err(cause) => bail!(
                    "the owner is alive, and did not hand over: {cause}; try again, or stop it"
                ),
            }
        }

        let _quiet = volume.gate.write();
        let state = replica.state();
        if volume.is_sure_owner() {
            return Ok(());
        }
        let is_proven = state == State::Follower && (is_handed_over || is_released());
        if !is_proven && !force {
            // The catch-up may have ended since, too late for a hand-over.
            ensure!(
                mine.state != State::Stale || volume.mirroring().is_none(),
                "the owner is still catching this copy up; try again when its state is `follower`"
            );
            bail!(volume.why_unproven(state, theirs.map(|it| it.state)));
        }
        Ok(volume.take_over(epoch, is_proven, doubts)?)
    }

    /// Gives up the changes of a copy that has diverged. The owner then overwrites them.
    pub fn discard_changes(&self) -> anyhow::Result<()> {
        let (_quiet, replica) = (self.volume.gate.write(), &self.volume.replica);
        let state = replica.state();
        ensure!(
            state == State::Diverged,
            "only a diverged copy is discarded, and this one's state is `{state}`"
        );
        Ok(replica.demote(|mine| mine.state = State::Stale)?)
    }
}

impl Volume {
    fn why_unproven(&self, mine: State, theirs: Option<State>) -> String {
        let doubt = "this copy cannot prove that it is current: the other node may have \
            acknowledged writes without it";
        let force = "`--force` promotes this copy all the same, and gives up any such writes";
        match (self.notes.mismatch(), theirs) {
            (Some(mismatch), _) if mine.is_owner() => mismatch,
            _ if matches!(mine, State::Stale | State::Diverged) => {
                "this copy lacks changes that the \
                other has; `--force` promotes it all the same, and gives them up"
                    .into()
            }
            (None, None) => format!(
                "{doubt}. Start that node if you can. {force}; first make sure that the other node \
                 is stopped"
            ),
            (None, Some(theirs)) if theirs.is_owner() => {
                format!("{doubt}, and its disk has failed. {force}")
            }
            _ => format!("{doubt}, before it lost its own data or its role. {force}"),
        }
    }

    /// The caller holds the gate for writing.
    fn take_over(&self, epoch: u64, is_proven: bool, doubts: Doubts) -> Result<()> {
        self.end_session();
        self.is_released.store(false, SeqCst);
        self.replica.flush()?;
        self.notes.disk_error.lock().take();
        self.replica.update(|mine| {
            mine.epoch = epoch.max(mine.epoch + 1);
            mine.state = if is_proven {
                State::Alone
            } else {
                State::Ahead
            };
            mine.fork();
        })?;
        self.tenure.confirm(doubts);
        let epoch = self.replica.epoch();
        tracing::warn!("promoted: this node is the owner, in epoch {epoch}");
        Ok(())
    }

    /// Becomes the follower in `epoch`, if the caller is known to have every change. Says whether it is.
    pub fn on_hand_over(
        &self,
        (id, theirs, epoch): (Option<SessionId>, Standing, u64),
        _: &mut Context<'_>,
    ) -> Result<bool> {
        let busy = || Failure::NotNow("it is being promoted itself".into());
        let _one = self.promotion.try_lock().ok_or_else(busy)?;
        let _quiet = self.gate.write();
        let mine = self.replica.standing();
        let is_level = theirs.state == State::Follower
            && (theirs.generation, theirs.commits) == (mine.generation, mine.commits);
        if mine.state.is_owner() && self.replica.failure().is_some() {
            // It can catch nobody up, but knows whether it has gone on alone.
            if !is_level || self.is_ahead() || !self.is_sure_owner() {
                return Ok(false);
            }
        } else if mine.state.is_owner() {
            let session = id.and_then(|id| self.in_session(id).ok());
            let session = session.filter(|_| mine.state == State::Owner);
            let early = || Failure::NotNow("it has not yet caught this copy up".into());
            self.shield
                .run(|| self.empty_maps(&*session.ok_or_else(early)?))?;
        } else if !is_level || mine.state != State::Follower || mine.epoch == theirs.epoch {
            // Two level followers in different epochs are what an interrupted hand-over leaves.
            return Ok(false);
        }
        // The next epoch is the other node's, even if this one never hears of it again.
        self.tenure.give_up();
        self.end_session();
        self.is_released.store(false, SeqCst);
        (self.replica).demote(|mine| (mine.state, mine.epoch) = (State::Follower, epoch))?;
        self.notes.expect_take_over();
        tracing::info!("handed the volume over to {}", self.link.address);
        Ok(true)
    }

    /// For an owner whose disk has failed: has the follower take over. The caller holds the gate for
    /// writing.
    pub fn resign(&self, session: &Session) -> Result<()> {
        let epoch = self.replica.epoch() + 1;
        self.tenure.give_up();
        let told = self.release(session, Some(epoch));
        // Without a reply, the follower may or may not have flushed the writes that clients were told of.
        let state = match told.is_err() && self.is_ahead() {
            true => State::Diverged,
            false => State::Stale,
        };
        self.replica.demote(|mine| {
            (mine.state, mine.epoch) = (state, epoch);
            mine.fork();
        })?;
        self.counts.forget();
        self.notes.expect_take_over();
        told.inspect(|()| tracing::warn!("handed the volume over to {}", self.link.address))
    }

    /// The follower leaves the session before it replies, so the session's end must not end the call.
    fn release(&self, session: &Session, epoch: Option<u64>) -> Result<()> {
        (self.link).call(RELEASE, &(session.id, epoch), self.settings.request_timeout)
    }

    /// The owner serves no more. It may ask this node to take over, in the given epoch.
    pub fn on_release(
        &self,
        (id, epoch): (SessionId, Option<u64>),
        _: &mut Context<'_>,
    ) -> Result<()> {
        let (doubts, _quiet) = (self.tenure.doubts(), self.gate.write());
        let session = self.in_session(id)?;
        session.life.cancel();
        if self.replica.state() != State::Follower {
            return Err(Failure::NotNow("the follower is not up to date".into()));
        }
        match epoch {
            Some(epoch) => self.take_over(epoch, true, doubts),
            None => {
                self.is_released.store(true, SeqCst);
                Ok(())
            }
        }
    }

    /// Stops serving, and leaves the least for the next start to do.
    pub fn shut_down(&self) -> Result<()> {
        let _quiet = self.gate.write();
        let state = self.replica.state();
        let outcome = match self.mirroring().filter(|_| state == State::Owner) {
            Some(session) if self.should_resign() => self.resign(&session),
            Some(session) => (self.empty_maps(&session)).and_then(|()| {
                self.tenure.give_up();
                self.release(&session, None)
            }),
            None if self.is_sure_owner() && self.counts.has_unflushed_writes() => {
                self.flush_as_owner()
            }
            None => Ok(()),
        };
        self.tenure.give_up();
        self.stop.cancel();
        self.replica.flush()?;
        self.replica.sweep_alone(self.replica.shape.empty_map());
        self.replica.store_maps_if_shrunk()?;
        outcome
    }
}
