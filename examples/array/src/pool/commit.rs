//! Writing the open frame, and moving on to the next segment.

use rmi::sync::MutexGuard;

use super::{Pool, State};
use crate::failure::{Result, encode};
use crate::log::{Kind, Pointer, Position};

impl State {
    /// The frame that has the latest change.
    pub(super) fn latest(&self) -> u64 {
        self.closed + u64::from(!self.records.is_empty())
    }

    pub(super) fn is_durable(&self, pointer: &Pointer) -> bool {
        let end = self.durable_end;
        let is_beyond = |row_bytes: usize| {
            pointer.segment == end.segment && pointer.offset >= end.row * row_bytes as u64
        };
        !self
            .draft
            .as_ref()
            .is_some_and(|it| is_beyond(it.stripe.row_bytes()))
    }
}

impl Pool {
    /// Writes one frame at a time, when someone waits for it. Whatever arrives meanwhile shares the next.
    pub(super) fn keep_committing(&self) {
        /// Wakes those who wait for a frame, however this thread ends.
        struct Farewell<'a>(&'a Pool);
        impl Drop for Farewell<'_> {
            fn drop(&mut self) {
                self.0.log.members.end_term("its committer has stopped");
                let _state = self.0.state.lock();
                self.0.committed.notify_all();
            }
        }
        let _farewell = Farewell(self);
        while self.is_alive() {
            match self.commit() {
                Ok(true) => {}
                Ok(false) => self.committer.wait(self.log.members.settings().timeout),
                // The frame's blocks are in the catalog with their places, so it cannot go elsewhere.
                Err(failure) => drop(self.log.members.end_term(failure)),
            }
        }
    }

    /// Says whether there was a frame to write.
    fn commit(&self) -> Result<bool> {
        let mut state = self.state.lock();
        let is_wanted = state.wanted > state.closed;
        let Some(draft) = state.draft.take_if(|_| is_wanted) else {
            return Ok(false);
        };
        let (frame, next) = draft.finish(
            &encode(&std::mem::take(&mut state.records)),
            self.log.shape().rows(),
        );
        let end = next.position();
        state.log_bytes += (frame.rows.end - frame.rows.start) * frame.stripe.row_bytes() as u64;
        (state.draft, state.closed) = (Some(next), state.closed + 1);
        if self.is_checkpoint_due(&state) {
            self.checkpointer.ring();
        }
        if std::mem::take(&mut state.is_frame_full) {
            self.committed.notify_all();
        }
        drop(state);

        self.log.write(frame)?;
        let mut state = self.state.lock();
        (state.durable, state.durable_end) = (state.durable + 1, end);
        self.committed.notify_all();
        Ok(true)
    }

    /// Asks for the frames up to number `frame`, and parks until `is_met`.
    pub(super) fn wait_until(
        &self,
        state: &mut MutexGuard<'_, State>,
        frame: u64,
        is_met: impl Fn(&State) -> bool,
    ) -> Result<()> {
        if frame > state.wanted {
            state.wanted = frame;
            self.committer.ring();
        }
        while !is_met(state) {
            self.log.members.check_term()?;
            self.committed.wait(state);
        }
        Ok(())
    }

    /// Parks until every change so far is durable.
    pub(super) fn settle(&self) -> Result<()> {
        let mut state = self.state.lock();
        let latest = state.latest();
        self.wait_until(&mut state, latest, |state| state.durable >= latest)
    }

    /// Replaces the open segment, if any, unless another thread does that first.
    pub(super) fn rotate(&self, state: MutexGuard<'_, State>) -> Result<()> {
        let open = |state: &State| state.draft.as_ref().map(|it| it.stripe.number);
        let seen = open(&state);
        drop(state);
        let _alone = self.rotation.lock();
        if open(&self.state.lock()) == seen {
            self.close_segment()?;
            let draft = self.log.open_segment(Kind::Blocks)?;
            let mut state = self.state.lock();
            (state.durable_end, state.draft) = (draft.position(), Some(draft));
            self.cleaner.ring();
        }
        Ok(())
    }

    /// Closes the open segment if it is narrower than it need be, or has lost a node.
    pub(super) fn close_if_outdated(&self) -> Result<()> {
        let _alone = self.rotation.lock();
        let is_outdated = self
            .state
            .lock()
            .draft
            .as_ref()
            .is_some_and(|it| !self.log.is_current(&it.stripe));
        if is_outdated {
            self.close_segment()
        } else {
            Ok(())
        }
    }

    /// The caller holds `rotation`.
    fn close_segment(&self) -> Result<()> {
        self.state.lock().is_closing = true;
        self.settle()?;
        let mut state = self.state.lock();
        if let Some(draft) = state.draft.take() {
            state.durable_end = Position {
                segment: draft.stripe.number + 1,
                row: 0,
            };
        }
        state.is_closing = false;
        Ok(())
    }

    /// Lets the stores know how far the log goes, so that damage to its end is not taken for a torn tail.
    pub(super) fn keep_publishing(&self) {
        let members = &self.log.members;
        while !members.life.wait_timeout(4 * members.settings().beat())
            && self.log.publish_news().is_ok()
        {}
    }
}
