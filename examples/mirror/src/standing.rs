//! Where a copy stands, and what follows when two of them meet.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::shape::Shape;

/// A copy's role, and what it knows of the other. The numbers are the label's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// The owner, whose follower was up to date when last seen.
    Owner = 1,
    /// The owner, which has lost its follower, but has acknowledged nothing that the follower lacks.
    Alone = 2,
    /// The owner, whose follower lacks changes.
    Ahead = 3,
    /// A follower that is up to date, as far as it knows.
    Follower = 4,
    /// A follower that knows that it lacks changes.
    Stale = 5,
    /// A copy whose history has parted from the other's. It waits for the operator.
    Diverged = 6,
}

impl State {
    pub(crate) const ALL: [Self; 6] = [
        Self::Owner,
        Self::Alone,
        Self::Ahead,
        Self::Follower,
        Self::Stale,
        Self::Diverged,
    ];

    /// Whether this is one of the owner's three.
    pub fn is_owner(self) -> bool {
        matches!(self, Self::Owner | Self::Alone | Self::Ahead)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Names the session that two copies last shared. It advances as each catch-up begins and ends, so a
/// replaced disk or an old backup is left behind. The default is shared with nobody.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    pub epoch: u64,
    pub count: u64,
}

/// A copy's role, and its place in the volume's history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub shape: Shape,
    /// Drawn when the volume is created. A blank follower has none.
    pub origin: Option<[u8; 16]>,
    pub state: State,
    /// A promotion raises it. An owner gives way to any copy with a higher one.
    pub epoch: u64,
    pub generation: Generation,
    /// Counts the flushes. The owner stores each count before the follower hears of it, so a follower
    /// with a higher one proves that the owner's disk has gone back in time.
    pub commits: u64,
    /// The dirty regions cover every change since this commit.
    pub map_from: u64,
    /// The count of commits when this copy was promoted or deposed, until it next joins the other.
    /// Later commits are its own.
    pub forked_at: Option<u64>,
    /// Counts the changes of role and generation.
    pub revision: u64,
}

/// What a node must do about its peer.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Nothing,
    /// Catch it up, from the maps or else whole.
    Lead {
        is_whole: bool,
    },
    /// Record that this follower is stale or has diverged.
    Become(State),
    /// Stop being the owner.
    StepDown(Deposed),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Deposed {
    #[error("the other node has been promoted")]
    Promoted,
    #[error("both nodes claim to be the owner")]
    Rival,
    #[error("the other copy is newer, so this one must have been restored from a backup")]
    Restored,
}

impl Standing {
    pub fn next_generation(&self) -> Generation {
        Generation {
            epoch: self.epoch,
            count: self.generation.count + 1,
        }
    }

    /// Records that this copy goes its own way from here.
    pub fn fork(&mut self) {
        self.forked_at = Some(self.shared_commits());
    }

    fn shared_commits(&self) -> u64 {
        self.forked_at.unwrap_or(self.commits)
    }

    /// For an owner: whether the two maps cover every difference from `other`. A follower stores a
    /// new generation first, so a crash may leave it one in front.
    pub fn shares_history_with(&self, other: &Self) -> bool {
        other.generation != Generation::default()
            && [self.generation, self.next_generation()].contains(&other.generation)
            && self.shared_commits().min(other.shared_commits())
                >= self.map_from.max(other.map_from)
    }

    /// For an owner: whether `other` has followed an owner through commits that this copy lacks.
    fn is_older_than(&self, other: &Self) -> bool {
        match other.epoch < self.epoch {
            true => other.forked_at.is_none() && other.commits > self.shared_commits(),
            false if other.generation > self.next_generation() => true,
            false => other.forked_at.is_none() && other.commits > self.commits,
        }
    }

    pub fn check_same_volume(&self, theirs: &Self) -> Result<(), String> {
        if self.shape != theirs.shape {
            let (mine, theirs) = (&self.shape, &theirs.shape);
            return Err(format!("it holds {theirs}, but this node holds {mine}"));
        }
        match self.origin.zip(theirs.origin) {
            Some((mine, theirs)) if mine != theirs => Err(
                "it holds another volume of this name. A copy that replaces a lost one is created \
                 without `--owner`, and then the surviving copy is promoted"
                    .into(),
            ),
            _ => Ok(()),
        }
    }

    pub fn judge(&self, theirs: &Self) -> Verdict {
        match self.state {
            State::Diverged => Verdict::Nothing,
            State::Follower | State::Stale => self.judge_as_follower(theirs),
            _ if theirs.epoch > self.epoch => Verdict::StepDown(Deposed::Promoted),
            _ if theirs.epoch == self.epoch && theirs.state.is_owner() => {
                Verdict::StepDown(Deposed::Rival)
            }
            _ if theirs.epoch == self.epoch && self.is_older_than(theirs) => {
                Verdict::StepDown(Deposed::Restored)
            }
            // The other copy is about to step down, or waits for its operator.
            _ if theirs.state.is_owner() || theirs.state == State::Diverged => Verdict::Nothing,
            _ if self.is_older_than(theirs) => Verdict::Nothing,
            _ => Verdict::Lead {
                is_whole: !self.shares_history_with(theirs),
            },
        }
    }

    fn judge_as_follower(&self, theirs: &Self) -> Verdict {
        let has_moved_on = theirs.epoch > self.epoch || theirs.state == State::Ahead;
        if !theirs.state.is_owner() || theirs.epoch < self.epoch {
            Verdict::Nothing
        } else if theirs.is_older_than(self) {
            // An older copy has been promoted by force. One that has not is about to step down.
            match theirs.epoch > self.epoch {
                true => Verdict::Become(State::Diverged),
                false => Verdict::Nothing,
            }
        } else if self.state == State::Follower && has_moved_on {
            Verdict::Become(State::Stale)
        } else {
            Verdict::Nothing
        }
    }
}
