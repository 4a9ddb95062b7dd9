//! Keeping a copy's label and commit record.
//!
//! Whoever changes the standing holds the volume's gate, and a sweep holds it for writing.

use std::ops::Range;

use fixedbitset::FixedBitSet;
use rmi::block::{Result, WriteOptions};
use rmi::io::IoBuf;

use super::label::{self, COMMIT_RECORD, SLOTS};
use super::{Ledger, Maps, Replica, maps};
use crate::standing::{Standing, State};

impl Replica {
    pub(crate) fn standing(&self) -> Standing {
        Standing {
            state: self.state(),
            ..self.ledger.lock().next.standing.clone()
        }
    }

    pub(crate) fn state(&self) -> State {
        match self.ledger.lock().next.standing.state {
            State::Follower if self.failure().is_some() => State::Stale,
            state => state,
        }
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.ledger.lock().next.standing.epoch
    }

    pub(crate) fn maps(&self) -> Maps {
        self.ledger.lock().next.maps.clone()
    }

    pub(crate) fn is_used(&self, region: usize) -> bool {
        self.ledger.lock().next.maps.used.contains(region)
    }

    /// Why this copy no longer counts, if it does not.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.disk.failure()
    }

    /// Changes the standing durably.
    pub(crate) fn update(&self, change: impl FnOnce(&mut Standing)) -> Result<()> {
        let pen = self.disk.pen.lock();
        let mut standing = self.standing();
        change(&mut standing);
        standing.revision += 1;
        self.store(&pen, Some(standing))
    }

    /// Changes the state durably, if it is one of `from`.
    pub(crate) fn shift(&self, from: &[State], to: State) -> Result<()> {
        let pen = self.disk.pen.lock();
        let mut standing = self.standing();
        if !from.contains(&standing.state) {
            return Ok(());
        }
        (standing.state, standing.revision) = (to, standing.revision + 1);
        self.store(&pen, Some(standing))
    }

    /// Like [`update`](Self::update), for giving up the owner's role, which a failed disk must not
    /// prevent. Its label may then stay an owner's, since no owner serves on its label's word alone.
    pub(crate) fn demote(&self, change: impl Fn(&mut Standing)) -> Result<()> {
        match self.update(&change) {
            Err(_) if self.failure().is_some() => change(&mut self.ledger.lock().next.standing),
            outcome => outcome?,
        }
        Ok(())
    }

    /// Makes every change so far durable, and with them the count of commits.
    pub(crate) fn commit(&self, commits: u64) -> Result<()> {
        let mut pen = self.disk.pen.lock();
        let revision = self.ledger.lock().next.standing.revision;
        let record = label::encode_commit(revision, commits)?;
        self.disk.expect(COMMIT_RECORD, &pen)?;
        self.disk.vital("write its commit record", || {
            let options = WriteOptions::new();
            self.disk
                .device
                .write(COMMIT_RECORD, record.bufs(), options)
        })?;
        *pen = record;
        self.disk.flush()?;
        self.ledger.lock().next.standing.commits = commits;
        Ok(())
    }

    /// Flushes take turns, so that none succeeds while another is finding a failure.
    pub(crate) fn flush(&self) -> Result<()> {
        let _pen = self.disk.pen.lock();
        self.disk.flush()
    }

    /// Fails the disk unless it is still the one that this node has been writing.
    pub(crate) fn check_intact(&self) -> Result<()> {
        self.disk.expect(COMMIT_RECORD, &self.disk.pen.lock())?;
        self.table
            .iter()
            .try_for_each(|it| it.check_seal(&self.disk))
    }

    /// Returns once the disk's maps have `range`. Threads that wait together share one label.
    pub(crate) fn mark(&self, range: &Range<u64>, has_data: bool) -> Result<()> {
        let regions = self.shape.regions_of(range);
        let is_stored = |ledger: &Ledger| ledger.stored.is_marked(regions.clone(), has_data);
        let mut ledger = self.ledger.lock();
        ledger.touched.insert_range(regions.clone());
        if is_stored(&ledger) {
            return Ok(());
        }
        ledger.next.maps.mark(regions.clone(), has_data);
        drop(ledger);
        let pen = self.disk.pen.lock();
        if is_stored(&self.ledger.lock()) {
            return Ok(());
        }
        self.store(&pen, None)
    }

    /// Adds to the dirty regions, for the next label.
    pub(crate) fn add_dirty(&self, regions: &FixedBitSet) {
        maps::add(&mut self.ledger.lock().next.maps.dirty, regions);
    }

    /// Marks, for the next label, all that a catch-up from an owner with these maps will write.
    pub(crate) fn expect_catch_up(&self, dirty: &FixedBitSet, used: &FixedBitSet) {
        let mine = &mut self.ledger.lock().next.maps;
        maps::add(&mut mine.dirty, dirty);
        mine.writing.union_with(&mine.dirty);
        maps::add(&mut mine.used, used);
    }

    /// The regions that have been marked since the last call.
    pub(crate) fn take_touched(&self) -> FixedBitSet {
        std::mem::replace(&mut self.ledger.lock().touched, self.shape.empty_map())
    }

    /// Records, for the next label, that outside `keep` both copies have been durable and equal since
    /// the commit `from`.
    pub(crate) fn sweep(&self, keep: &FixedBitSet, from: u64) {
        self.shrink(|ledger| {
            ledger.next.maps.dirty.intersect_with(keep);
            ledger.next.maps.writing.intersect_with(keep);
            ledger.interrupted.intersect_with(keep);
            ledger.next.standing.map_from = from;
        });
    }

    /// Records, for the next label, that outside `keep` this copy's changes have been flushed.
    pub(crate) fn sweep_alone(&self, mut keep: FixedBitSet) {
        self.shrink(|ledger| {
            keep.union_with(&ledger.interrupted);
            ledger.next.maps.writing.intersect_with(&keep);
        });
    }

    /// Records, for the next label, that the regions outside `used` hold zeroes.
    pub(crate) fn keep_used(&self, used: &FixedBitSet) {
        self.shrink(|ledger| ledger.next.maps.used.intersect_with(used));
    }

    fn shrink(&self, change: impl FnOnce(&mut Ledger)) {
        let ledger = &mut *self.ledger.lock();
        let before = ledger.next.maps.clone();
        change(ledger);
        ledger.has_shrunk |= ledger.next.maps != before;
        ledger.stored.intersect_with(&ledger.next.maps);
    }

    /// The regions in which a block that fails its checksum may just have been half written.
    pub(crate) fn interrupted(&self) -> FixedBitSet {
        self.ledger.lock().interrupted.clone()
    }

    /// Records that every such block in `region` has been dealt with.
    pub(crate) fn set_recovered(&self, region: usize) {
        self.ledger.lock().interrupted.remove(region);
    }

    pub(crate) fn store_maps(&self) -> Result<()> {
        self.store(&self.disk.pen.lock(), None)
    }

    pub(crate) fn store_maps_if_shrunk(&self) -> Result<()> {
        let has_shrunk = self.ledger.lock().has_shrunk;
        if has_shrunk {
            self.store_maps()
        } else {
            Ok(())
        }
    }

    fn store(&self, commit_record: &IoBuf, standing: Option<Standing>) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let mut label = ledger.next.clone();
        ledger.has_shrunk = false;
        drop(ledger);
        label.standing = standing.clone().unwrap_or(label.standing);
        let bytes = label::encode(&label)?;

        // A new label would hide that an older image has been copied over this one.
        self.disk.expect(COMMIT_RECORD, commit_record)?;
        self.disk.vital("write its label", || {
            let durable = WriteOptions::new().with_fua(true);
            let write = |&slot| self.disk.device.write(slot, bytes.bufs(), durable);
            SLOTS.iter().try_for_each(write)
        })?;

        let ledger = &mut *self.ledger.lock();
        label.maps.intersect_with(&ledger.next.maps);
        ledger.stored = label.maps;
        if let Some(standing) = standing {
            ledger.next.standing = standing;
        }
        Ok(())
    }
}
