//! The owner's side of a session: it catches the follower up, and then keeps the maps small.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use fixedbitset::FixedBitSet;
use rmi::io::Bufs;

use crate::follower::{Invitation, Joined};
use crate::link::{CAUGHT_UP, Failure, JOIN, Result, SWEEP, buffer};
use crate::replica::{Change, MAX_TRANSFER, is_zero};
use crate::session::Session;
use crate::shape::{pieces, runs};
use crate::standing::{Standing, State};
use crate::volume::Volume;

/// A disk that must write its zeroes does this many well within `--patience`.
const MOST_ZEROES: u64 = 64 << 20;

impl Volume {
    /// Runs a whole session.
    pub fn lead(&self, follower: Standing, is_whole: bool) -> Result<()> {
        let (session, their_used) = self.invite(follower, is_whole)?;
        let result = self.shield.run(|| match their_used {
            Some(their_used) => self.mirror(&session, &their_used),
            None => self.every_beat_of(&session, || self.sweep_alone()),
        });
        let _quiet = self.gate.write();
        let resigned = if self.should_resign() {
            self.resign(&session)
        } else {
            Ok(())
        };
        session.life.cancel();
        if !self.stop.is_cancelled() {
            self.record_loss(self.is_ahead())?;
        }
        result.and(resigned)
    }

    fn record_loss(&self, is_ahead: bool) -> Result<()> {
        let state = if is_ahead { State::Ahead } else { State::Alone };
        Ok(self.replica.shift(&[State::Owner], state)?)
    }

    /// Returns the session, and the regions that the follower has used, unless it cannot use its disk.
    fn invite(
        &self,
        follower: Standing,
        is_whole: bool,
    ) -> Result<(Arc<Session>, Option<FixedBitSet>)> {
        let replica = &self.replica;
        // Once the follower has joined, nothing shows that it shared no history.
        if is_whole {
            replica.add_dirty(&replica.shape.full_map());
        }
        // And an owner whose disk has failed must not make its follower stale.
        replica.check_intact()?;
        replica.store_maps()?;

        let (owner, maps, doubts) = (replica.standing(), replica.maps(), self.tenure.doubts());
        let generation = owner.next_generation();
        let was_level = follower.state == State::Follower && follower.commits == owner.commits;
        let invitation = Invitation {
            owner,
            follower,
            dirty: maps.dirty,
            used: maps.used,
        };
        let Joined { id, maps } =
            (self.link).call(JOIN, &invitation, self.settings.request_timeout)?;

        let _quiet = self.gate.write();
        if replica.epoch() != generation.epoch {
            return Err(Failure::NotNow("this node has just been promoted".into()));
        }
        let mut lagging = replica.shape.empty_map();
        if let Some((their_dirty, _)) = &maps {
            let was_in_step = was_level && !is_whole && !self.is_ahead();
            replica.add_dirty(their_dirty);
            replica.update(|mine| {
                (mine.state, mine.generation, mine.forked_at) = (State::Ahead, generation, None);
            })?;
            if !was_in_step {
                lagging = replica.maps().dirty;
            }
        } else {
            self.record_loss(self.is_ahead() || !replica.maps().dirty.is_clear())?;
        }
        let session = self.start_session(id, maps.is_some(), lagging);
        self.tenure.confirm(doubts);
        Ok((session, maps.map(|(_, used)| used)))
    }

    fn every_beat_of(&self, session: &Session, work: impl Fn() -> Result<()>) -> Result<()> {
        while self.replica.failure().is_none() && !session.life.wait_timeout(self.settings.beat()) {
            work()?;
        }
        Ok(())
    }

    /// Meanwhile clients' changes already go to both copies.
    fn mirror(&self, session: &Session, their_used: &FixedBitSet) -> Result<()> {
        let mut pending = self.replica.maps().dirty;
        tracing::info!("catching {} up", self.link.address);
        self.notes.copied.store(0, SeqCst);
        loop {
            for region in pending.clone().ones() {
                if self.copy_region(session, region, their_used.contains(region))? {
                    pending.remove(region);
                    session.lagging.lock().remove(region);
                }
                self.sweep(session, &pending)?;
            }
            if pending.is_clear() {
                break;
            }
            // The rest has damaged blocks, until a client writes them again.
            session.life.wait_timeout(self.settings.timeout);
        }
        self.finish_catch_up(session)?;
        self.every_beat_of(session, || self.sweep(session, &pending))
    }

    /// Says whether the follower now has all of it.
    fn copy_region(&self, session: &Session, region: usize, is_used_there: bool) -> Result<bool> {
        let mut is_whole = true;
        for part in pieces(self.replica.shape.bytes_of(region), MOST_ZEROES) {
            if !self.copy_if_unused(session, region, &part, is_used_there)? {
                for piece in pieces(part, MAX_TRANSFER as u64) {
                    if let Some(limit) = &self.catch_up_limit {
                        // The copy notices if the session has ended meanwhile.
                        let _ = session.life.run(|| limit.acquire(piece.end - piece.start));
                    }
                    is_whole &= self.copy(session, piece)?;
                }
            }
        }
        self.replica.set_recovered(region);
        Ok(is_whole)
    }

    /// A region that was never written need not be read. Says whether this is one.
    fn copy_if_unused(
        &self,
        session: &Session,
        region: usize,
        part: &Range<u64>,
        is_used_there: bool,
    ) -> Result<bool> {
        let _open = self.gate.read();
        self.in_session(session.id)?;
        let _turn = self.order.write(part.clone());
        let is_unused = !self.replica.is_used(region);
        if is_unused && is_used_there {
            self.send_zeroes(session, part.clone())?;
        }
        Ok(is_unused)
    }

    /// Sends the good blocks, and says whether all were. A damaged one is never sent.
    fn copy(&self, session: &Session, range: Range<u64>) -> Result<bool> {
        let mut data = buffer(range.end - range.start)?;
        let _open = self.gate.read();
        self.in_session(session.id)?;
        let _turn = self.order.write(range.clone());
        let blocks = self.read_and_repair(range.start, &mut data)?.blocks;
        for run in runs(blocks.len(), |index| blocks[index].is_good()) {
            let (run, bytes) = self.part_of(range.start, &data, &run);
            if is_zero(bytes) {
                self.send_zeroes(session, run)?;
            } else {
                self.send(session, &Change::Write(run), bytes.into())?;
                self.notes.copied.fetch_add(bytes.len() as u64, SeqCst);
            }
        }
        Ok(blocks.iter().all(|block| block.is_good()))
    }

    fn send_zeroes(&self, session: &Session, range: Range<u64>) -> Result<()> {
        let (len, may_discard) = (range.end - range.start, true);
        let change = Change::Zero { range, may_discard };
        self.send(session, &change, Bufs::default())?;
        self.notes.copied.fetch_add(len, SeqCst);
        Ok(())
    }

    fn finish_catch_up(&self, session: &Session) -> Result<()> {
        // The first commit does most of the work, before clients are held up.
        let open = self.gate.read();
        self.commit_both(session)?;
        drop(open);
        let _quiet = self.gate.write();
        self.empty_maps(session)?;
        let generation = self.replica.standing().next_generation();
        let used = self.replica.maps().used;
        self.tell(session, CAUGHT_UP, (generation, used))?;
        (self.replica).update(|mine| (mine.state, mine.generation) = (State::Owner, generation))?;
        self.notes.damage.lock().take();
        tracing::info!("both copies are up to date");
        Ok(())
    }

    /// Makes all changes durable on both disks, and leaves no region dirty. The caller holds the gate
    /// for writing, and stores the label.
    pub fn empty_maps(&self, session: &Session) -> Result<()> {
        let commits = self.commit_both(session)?;
        self.sweep_both(session, &self.replica.shape.empty_map(), commits)
    }

    fn sweep_both(&self, session: &Session, keep: &FixedBitSet, commits: u64) -> Result<()> {
        self.in_session(session.id)?;
        self.replica.sweep(keep, commits);
        self.tell(session, SWEEP, (keep.clone(), commits))
    }

    fn is_sweep_due(&self) -> bool {
        let mut last_sweep = self.last_sweep.lock();
        let is_due = rmi::now() >= *last_sweep + self.settings.timeout;
        if is_due {
            *last_sweep = rmi::now();
        }
        is_due
    }

    /// Once in a timeout, takes off the maps what has not changed since the last time, and is not
    /// `pending`.
    fn sweep(&self, session: &Session, pending: &FixedBitSet) -> Result<()> {
        if !self.is_sweep_due() || self.replica.maps().dirty.is_clear() {
            return Ok(());
        }
        let open = self.gate.read();
        self.in_session(session.id)?;
        let commits = self.commit_both(session)?;
        drop(open);
        let quiet = self.gate.write();
        let touched = self.replica.take_touched();
        self.sweep_both(session, &(&touched | pending), commits)?;
        self.replica.sweep_alone(touched);
        drop(quiet);
        Ok(self.replica.store_maps_if_shrunk()?)
    }

    /// The same without a follower, when the regions stay dirty.
    pub fn sweep_alone(&self) -> Result<()> {
        if !self.is_sweep_due() || self.replica.maps().writing.is_clear() {
            return Ok(());
        }
        self.replica.flush()?;
        let quiet = self.gate.write();
        self.replica.sweep_alone(self.replica.take_touched());
        drop(quiet);
        Ok(self.replica.store_maps_if_shrunk()?)
    }
}
