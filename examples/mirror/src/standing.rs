//! Where a copy stands, and what follows when two of them meet.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::label::Shape;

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
    /// A former owner with changes that the other copy lacks. It waits for the operator.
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

/// A point in history that two copies share. Their dirty-region maps cover what has changed since.
///
/// It advances as each catch-up begins and ends, so a replaced disk or a restored backup is left
/// behind. The default is shared with nobody.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    pub epoch: u64,
    pub count: u64,
}

/// Everything in a label but the map.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub shape: Shape,
    /// Drawn when the volume is created. A blank follower has none.
    pub origin: Option<[u8; 16]>,
    pub state: State,
    /// Promoting a follower raises it. An owner gives way to any copy with a higher one.
    pub epoch: u64,
    pub generation: Generation,
    /// Counts the changes to the other fields.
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
    /// Record that this follower is stale.
    FallBehind,
    /// Stop being the owner. If `may_follow`, that is safe unless this copy is ahead.
    StepDown {
        may_follow: bool,
    },
}

impl Standing {
    pub fn next_generation(&self) -> Generation {
        Generation {
            epoch: self.epoch,
            count: self.generation.count + 1,
        }
    }

    /// For an owner: whether the two maps cover every difference from `other`. A follower stores a
    /// new generation first, so a crash may leave it one in front.
    pub fn shares_history_with(&self, other: &Self) -> bool {
        other.generation != Generation::default()
            && [self.generation, self.next_generation()].contains(&other.generation)
    }

    pub fn check_same_volume(&self, theirs: &Self) -> Result<(), String> {
        if self.shape != theirs.shape {
            let (mine, theirs) = (&self.shape, &theirs.shape);
            return Err(format!("it holds {theirs}, but this node holds {mine}"));
        }
        match self.origin.zip(theirs.origin) {
            Some((mine, theirs)) if mine != theirs => Err(
                "it holds another volume of this name; only one copy is created as the owner"
                    .into(),
            ),
            _ => Ok(()),
        }
    }

    pub fn judge(&self, theirs: &Self) -> Verdict {
        if !self.state.is_owner() {
            let has_moved_on = theirs.epoch > self.epoch
                || theirs.epoch == self.epoch && theirs.state == State::Ahead;
            return match self.state == State::Follower && has_moved_on {
                true => Verdict::FallBehind,
                false => Verdict::Nothing,
            };
        }
        let is_related = self.shares_history_with(theirs);
        let is_rival = theirs.epoch == self.epoch && theirs.state.is_owner();
        let is_an_old_backup = theirs.generation > self.next_generation();
        if theirs.epoch > self.epoch {
            Verdict::StepDown {
                may_follow: is_related,
            }
        } else if is_rival || is_an_old_backup {
            Verdict::StepDown { may_follow: false }
        } else if matches!(theirs.state, State::Follower | State::Stale) {
            Verdict::Lead {
                is_whole: !is_related,
            }
        } else {
            Verdict::Nothing
        }
    }
}
