//! Heartbeats, and acting on what they show.

use std::sync::atomic::Ordering::SeqCst;

use rmi::sync::Mutex;
use serde::{Deserialize, Serialize};

use crate::link::{Failure, Request, Result, Tag};
use crate::standing::{Generation, Standing, State, Verdict};
use crate::volume::{DIVERGED, Session, Volume};

#[derive(Serialize, Deserialize)]
pub struct Pulse {
    pub standing: Standing,
    session: Option<u64>,
}

/// The latest news for the status. Each is logged when it changes.
#[derive(Default)]
pub struct Notes {
    pub peer: Mutex<String>,
    pub problem: Mutex<String>,
}

impl Volume {
    /// It waits for no disk, and not for the gate.
    pub fn on_heartbeat(&self, (): (), _: &mut Request<'_>) -> Result<Pulse> {
        let (standing, session) = (self.replica.standing(), self.session().map(|it| it.id));
        Ok(Pulse { standing, session })
    }

    pub fn ask_peer(&self) -> Result<Pulse> {
        let pulse: Pulse = self.link.call(Tag::Heartbeat, (), self.settings.timeout)?;
        self.replica
            .standing()
            .check_same_volume(&pulse.standing)
            .map_err(Failure::Lost)?;
        self.peer_epoch.fetch_max(pulse.standing.epoch, SeqCst);
        Ok(pulse)
    }

    /// Ends the session if the peer is silent, or has left it.
    pub fn beat(&self) {
        let session = self.session();
        let was_up_to_date = self.replica.state() == State::Follower;
        let pulse = self.ask_peer();
        let news = match &pulse {
            Ok(Pulse { standing, .. }) => format!("{}, epoch {}", standing.state, standing.epoch),
            Err(cause) => format!("lost: {cause}"),
        };
        let before = std::mem::replace(&mut *self.notes.peer.lock(), news.clone());
        if before != news && !self.stop.is_cancelled() {
            tracing::info!("the peer is {news}");
        }
        let Some(session) = session else { return };
        match pulse {
            // The follower is the first to start a session, so only the owner can miss the other.
            Ok(pulse) if pulse.session != Some(session.id) && self.replica.state().is_owner() => {
                self.give_up(&session, &"the follower has left it");
            }
            // The follower's session has had both ends once its catch-up is over.
            Ok(pulse) if pulse.session != Some(session.id) && was_up_to_date => {
                self.give_up(&session, &"the owner has left it");
            }
            Ok(_) => {}
            Err(cause) => self.give_up(&session, &cause),
        }
    }

    pub fn give_up(&self, session: &Session, cause: &dyn std::fmt::Display) {
        if !session.life.is_cancelled() {
            session.life.cancel();
            tracing::warn!("the session with {} has ended: {cause}", self.link.address);
        }
    }

    /// Between sessions: looks at the peer, and does what its standing calls for.
    pub fn keep(&self) {
        // Read first, so that it is never judged by an answer from before its last change.
        let mine = self.replica.standing();
        if self.session().is_some() {
            return;
        }
        self.notes.problem.lock().clear();
        let Ok(Pulse {
            standing: theirs, ..
        }) = self.ask_peer()
        else {
            // An owner that had recorded the loss carries on. Any other may have been replaced.
            if matches!(self.replica.state(), State::Alone | State::Ahead) {
                self.is_confirmed.store(true, SeqCst);
            }
            return;
        };
        let Err(failure) = self.meet(&mine, theirs) else {
            return;
        };
        if matches!(failure, Failure::Disk(_)) && !self.stop.is_cancelled() {
            tracing::error!("a disk has failed, here or on the peer: {failure}");
            *self.notes.problem.lock() = failure.to_string();
            self.stop.wait_timeout(self.settings.timeout);
        }
    }

    fn meet(&self, mine: &Standing, theirs: Standing) -> Result<()> {
        match mine.judge(&theirs) {
            Verdict::StepDown { may_follow } => self.step_down(&theirs, may_follow),
            Verdict::FallBehind => self.fall_behind(mine),
            Verdict::Lead { is_whole } => {
                let result = self.lead(theirs, is_whole);
                // A follower that refuses may have just been promoted. One whose disk fails has not.
                if matches!(result, Err(Failure::Disk(_))) {
                    self.is_confirmed.store(true, SeqCst);
                }
                result
            }
            Verdict::Nothing => {
                self.is_confirmed.store(true, SeqCst);
                Ok(())
            }
        }
    }

    fn fall_behind(&self, judged: &Standing) -> Result<()> {
        let _quiet = self.gate.write();
        if self.replica.standing() == *judged && self.session().is_none() {
            self.replica.shift(&[State::Follower], State::Stale)?;
        }
        Ok(())
    }

    fn step_down(&self, theirs: &Standing, may_follow: bool) -> Result<()> {
        self.is_confirmed.store(false, SeqCst);
        let _quiet = self.gate.write();
        let has_diverged = self.is_ahead() || !may_follow;
        self.replica.flush()?;
        self.replica.update(|mine| {
            let is_related = mine.shares_history_with(theirs);
            mine.generation = if is_related {
                theirs.generation
            } else {
                Generation::default()
            };
            mine.state = if has_diverged {
                State::Diverged
            } else {
                State::Stale
            };
            mine.epoch = mine.epoch.max(theirs.epoch);
        })?;
        self.flushed.store(self.changes.load(SeqCst), SeqCst);
        match has_diverged {
            true => tracing::error!("{DIVERGED}"),
            false => tracing::warn!("the other node has been promoted, so this one follows"),
        }
        Ok(())
    }
}
