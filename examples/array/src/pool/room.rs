//! The limits on space and memory, and waiting for either.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rmi::sync::MutexGuard;

use super::rescue::Tail;
use super::{Pool, State};
use crate::failure::{Failure, Result};
use crate::log::no_space;

/// How many segments a change must leave free, beyond what a checkpoint needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// It leaves none.
    Rescuing = 0,
    Cleaning = 1,
    Deleting = 2,
    /// Discards and zeroes.
    Freeing = 3,
    Storing = 5,
}

/// The segments that are never counted as capacity: those margins, and the open ones.
const KEPT_SEGMENTS: u64 = 12;

/// One transaction's wait.
#[derive(Default)]
pub struct Waiting {
    /// The setbacks that there had been at its start.
    setbacks: Option<u64>,
}

impl Pool {
    /// What volumes may take.
    pub(super) fn capacity(&self) -> u64 {
        let shape = self.log.shape();
        (shape.content_bytes() - KEPT_SEGMENTS * shape.segment_bytes()) / 5 * 4
    }

    /// A discard takes space where it copies the map of a snapshot, so it may go a little past the capacity.
    pub(super) fn most_charge(&self, priority: Priority) -> u64 {
        self.capacity()
            + if priority == Priority::Storing {
                0
            } else {
                self.capacity() / 16
            }
    }

    /// The changes since the last checkpoint and those that it merges each get a quarter of the memory. The cache has the rest.
    fn most_changes(&self) -> usize {
        self.log.members.settings().memory / 4
    }

    /// A takeover replays at most a few times this.
    fn log_limit(&self) -> u64 {
        (self.log.shape().content_bytes() / 16).min(self.log.members.settings().memory as u64)
    }

    pub(super) fn is_checkpoint_due(&self, state: &State) -> bool {
        state.tree.recent.memory() >= self.most_changes() / 4 * 3
            || state.log_bytes >= self.log_limit()
    }

    fn is_checkpoint_overdue(&self, state: &State) -> bool {
        state.tree.recent.memory() >= self.most_changes() || state.log_bytes >= 2 * self.log_limit()
    }

    /// The segments that a second copy of the tree could take, if they were as narrow as can be.
    fn checkpoint_reserve(&self, state: &State) -> u64 {
        let (shape, tree) = (self.log.shape(), &state.tree);
        let changes =
            tree.recent.stored_bytes() + tree.merging.as_ref().map_or(0, |it| it.stored_bytes());
        let narrowest = (shape.layout.data() - shape.layout.parity()) as u64 * shape.slot_bytes;
        ((self.tree_bytes.load(Relaxed) + changes as u64) / 4 * 5).div_ceil(narrowest) + 1
    }

    /// The segments that a change must leave free.
    fn margin(&self, state: &State, priority: Priority) -> u64 {
        let reserve = self.checkpoint_reserve(state);
        // The deletions that make room may rewrite all of the tree, which then stays in narrow segments.
        let is_narrow = self.log.width() != Some(self.log.shape().layout.width());
        let growth = if is_narrow && priority == Priority::Storing {
            (reserve - 1) / 2
        } else {
            0
        };
        reserve + growth + priority as u64
    }

    /// The free segments beyond those that writes must leave.
    pub(super) fn headroom(&self) -> i64 {
        self.log.spare() as i64 - self.margin(&self.state.lock(), Priority::Storing) as i64
    }

    /// Whether writes wait for segments that the cleaner has failed to free.
    pub(super) fn is_out_of_segments(&self) -> bool {
        let state = self.state.lock();
        state.tail != Tail::Firm
            || state.setbacks.1.is_some()
                && self.log.spare() < self.margin(&state, Priority::Storing)
    }

    pub(super) fn lacks_room(&self, state: &State, priority: Priority) -> bool {
        priority != Priority::Rescuing
            && (state.tail != Tail::Firm
                || self.is_checkpoint_overdue(state)
                || self.log.spare() < self.margin(state, priority))
    }

    /// Parks for a moment while the background threads make room. Fails once they have twice given up.
    pub(super) fn wait_for_room(
        &self,
        state: MutexGuard<'_, State>,
        priority: Priority,
        waiting: &mut Waiting,
    ) -> Result<()> {
        let (setbacks, cause) = &state.setbacks;
        if state.tail != Tail::Firm {
            return Err(no_space());
        } else if *setbacks >= *waiting.setbacks.get_or_insert(*setbacks) + 2 {
            return Err(cause
                .as_ref()
                .map_or_else(no_space, |it| Failure::new(it.kind(), it.to_string())));
        } else if self.is_checkpoint_overdue(&state) {
            self.checkpointer.ring();
        } else if priority == Priority::Cleaning {
            return Err(no_space());
        } else {
            self.cleaner.ring();
        }
        drop(state);
        self.log.members.life.wait_timeout(Duration::from_millis(2));
        Ok(())
    }

    pub(super) fn note_setback(&self, failure: Failure) {
        if let Failure::Final(error) = failure {
            let setbacks = &mut self.state.lock().setbacks;
            if setbacks
                .1
                .as_ref()
                .is_none_or(|last| last.kind() != error.kind())
            {
                tracing::warn!("could not make room for changes: {error}");
            }
            *setbacks = (setbacks.0 + 1, Some(error));
        }
    }
}
