//! Heartbeats, and acting on what they show.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::rdma::Context;
use serde::{Deserialize, Serialize};

use crate::link::{Failure, HEARTBEAT, Result};
use crate::session::SessionId;
use crate::standing::{Deposed, Standing, State, Verdict};
use crate::tenure::Doubts;
use crate::volume::{DIVERGED, Volume};

#[derive(Clone, Serialize, Deserialize)]
pub struct Pulse {
    pub standing: Standing,
    /// Why its disk is out of use, if it is.
    pub failure: Option<String>,
    /// An error that may pass, such as a lack of space.
    pub disk_error: Option<String>,
    session: Option<SessionId>,
    timeout: Duration,
}

impl Volume {
    /// It waits for no disk, and not for the gate.
    pub fn on_heartbeat(&self, (): (), _: &mut Context<'_>) -> Result<Pulse> {
        Ok(Pulse {
            standing: self.replica.standing(),
            failure: self.replica.failure().map(str::to_owned),
            disk_error: self.notes.disk_error(),
            session: self.session().map(|it| it.id),
            timeout: self.settings.timeout,
        })
    }

    pub fn ask_peer(&self) -> Result<Pulse> {
        let timeout = self.settings.timeout;
        let pulse = self.link.call(HEARTBEAT, &(), timeout)?;
        let same = self.replica.standing().check_same_volume(&pulse.standing);
        *self.notes.mismatch.lock() = same.clone().err();
        same.map_err(Failure::Lost)?;
        self.peer_epoch.fetch_max(pulse.standing.epoch, SeqCst);
        self.tenure.set_timeout(timeout.min(pulse.timeout));
        Ok(pulse)
    }

    /// Ends the session if the peer is silent, or has left it.
    pub fn beat(&self) {
        let (session, doubts) = (self.session(), self.tenure.doubts());
        let state = self.replica.state();
        let pulse = self.ask_peer().map_err(|cause| cause.to_string());
        if let Some(news) = self
            .notes
            .hear(&pulse)
            .filter(|_| !self.stop.is_cancelled())
        {
            tracing::info!("the peer is {news}");
        }
        let Some(session) = session else { return };
        match pulse {
            Err(cause) => self.give_up(&session, &cause),
            Ok(Pulse {
                failure: Some(failure),
                ..
            }) if state.is_owner() && session.has_copy => self.give_up(&session, &failure),
            Ok(pulse) if pulse.session == Some(session.id) => {
                if state.is_owner() && !session.life.is_cancelled() {
                    self.tenure.confirm(doubts);
                }
            }
            // The follower is the first to start a session, so only the owner can miss the other.
            Ok(_) if state.is_owner() => self.give_up(&session, &"the follower has left it"),
            // The follower's session has had both ends once its catch-up is over.
            Ok(pulse) if state == State::Follower || !pulse.standing.state.is_owner() => {
                self.give_up(&session, &"the owner has left it");
            }
            Ok(_) => {}
        }
    }

    /// Between sessions: looks at the peer, and does what its standing calls for.
    pub fn meet_peer(&self) {
        // Read first, so that it is never judged by an answer from before its last change.
        let (mine, doubts) = (self.replica.standing(), self.tenure.doubts());
        // Only a follower comes here in a session.
        if let Some(session) = self.session() {
            if !session.has_copy && self.may_use_disk() {
                self.give_up(&session, &"the disk is to be tried again");
            }
            return drop(self.replica.store_maps_if_shrunk());
        }
        let mut outcome = match self.ask_peer() {
            Ok(pulse) => self.meet(&mine, pulse.standing, doubts),
            Err(_) => {
                self.tenure.note_silence(doubts, self.settings.timeout);
                Ok(())
            }
        };
        if mine.state.is_owner() {
            outcome = outcome.and(self.sweep_alone());
        }
        *self.notes.last_failure.lock() = outcome.as_ref().err().map(Failure::to_string);
        if let Err(failure @ Failure::Disk(_)) = outcome
            && !self.stop.is_cancelled()
            && self.replica.failure().is_none()
        {
            tracing::error!("{failure}");
            self.stop.wait_timeout(self.settings.timeout);
        }
    }

    fn meet(&self, mine: &Standing, theirs: Standing, doubts: Doubts) -> Result<()> {
        match mine.judge(&theirs) {
            Verdict::StepDown(cause) => self.step_down(mine, &theirs, cause),
            Verdict::Become(state) => self.fall_behind(mine, state),
            Verdict::Lead { is_whole } => self.lead(theirs, is_whole),
            Verdict::Nothing => {
                if mine.state.is_owner() {
                    self.tenure.confirm(doubts);
                }
                Ok(())
            }
        }
    }

    fn fall_behind(&self, judged: &Standing, state: State) -> Result<()> {
        let _quiet = self.gate.write();
        if self.replica.standing() == *judged && self.session().is_none() {
            self.is_released.store(false, SeqCst);
            self.replica.demote(|mine| {
                mine.state = state;
                if state == State::Diverged {
                    mine.fork();
                }
            })?;
        }
        Ok(())
    }

    fn step_down(&self, judged: &Standing, theirs: &Standing, cause: Deposed) -> Result<()> {
        self.tenure.give_up();
        let _quiet = self.gate.write();
        let mine = self.replica.standing();
        if mine.epoch != judged.epoch {
            return Ok(());
        }
        let may_follow =
            cause == Deposed::Promoted && !self.is_ahead() && mine.shares_history_with(theirs);
        drop(self.replica.flush());
        self.replica.demote(|mine| {
            mine.state = if may_follow {
                State::Stale
            } else {
                State::Diverged
            };
            // With a higher epoch, it makes a rival step down too.
            mine.epoch = mine.epoch.max(theirs.epoch) + u64::from(cause == Deposed::Rival);
            mine.fork();
        })?;
        self.counts.forget();
        match may_follow {
            true => tracing::warn!("{cause}, so this one follows"),
            false => tracing::error!("{cause}: {DIVERGED}"),
        }
        Ok(())
    }
}
