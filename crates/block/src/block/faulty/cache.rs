//! The changes that a power cut can still lose.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use rmi_io::BufsMut;

use crate::block::{BlockDevice, Result, WriteOptions, ZeroOptions};

/// Past either limit the oldest changes are written back, as a real cache's are.
const MOST_CHANGES: usize = 16_384;
const MOST_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub(super) enum Content {
    /// Bytes, and the offset of the first.
    Data(Arc<[u8]>, u64),
    Zeroes(ZeroOptions),
    Discarded,
}

#[derive(Clone)]
pub(super) struct Change {
    pub(super) range: Range<u64>,
    pub(super) content: Content,
}

impl Change {
    fn part(&self, range: Range<u64>) -> Option<Self> {
        let range = range.start.max(self.range.start)..range.end.min(self.range.end);
        let content = || self.content.clone();
        (!range.is_empty()).then(|| Self {
            range,
            content: content(),
        })
    }

    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Empty for a change without data.
    fn bytes(&self) -> &[u8] {
        match &self.content {
            Content::Data(bytes, at) => {
                &bytes[(self.range.start - at) as usize..][..self.len() as usize]
            }
            _ => &[],
        }
    }

    pub(super) fn apply(&self, medium: &impl BlockDevice) -> Result<()> {
        let offset = self.range.start;
        match self.content {
            Content::Data(..) => medium.write(offset, self.bytes().into(), WriteOptions::new()),
            Content::Zeroes(options) => medium.write_zeroes(offset, self.len(), options),
            Content::Discarded => medium.discard(offset, self.len()),
        }
    }

    /// Some runs of its sectors.
    fn torn(&self, sector: u64, rng: &mut Rng) -> Vec<Self> {
        let Range { start, end } = self.range;
        let mut cuts = vec![start, end];
        cuts.extend((0..rng.u32(1..=6)).map(|_| rng.u64(start..end) / sector * sector));
        cuts.sort_unstable();
        cuts.dedup();
        let runs = cuts.windows(2).skip(rng.usize(..2)).step_by(2);
        runs.filter_map(|run| self.part(run[0]..run[1])).collect()
    }
}

/// Oldest first. No change is empty.
#[derive(Default)]
pub(super) struct Cache {
    changes: VecDeque<Change>,
    bytes: usize,
}

impl Cache {
    pub(super) fn push(&mut self, change: Change) {
        if change.len() > 0 {
            self.bytes += change.bytes().len();
            self.changes.push_back(change);
        }
    }

    /// Puts the changes on top of what was read from the medium.
    pub(super) fn overlay(&self, offset: u64, mut into: BufsMut<'_>) {
        let read = offset..offset + into.len() as u64;
        for change in self.changes.iter().filter_map(|of| of.part(read.clone())) {
            let from_start = into
                .reborrow()
                .split_at((change.range.start - offset) as usize)
                .1;
            let mut covered = from_start.split_at(change.len() as usize).0;
            match change.content {
                Content::Data(..) => covered.copy_from_slice(change.bytes()),
                Content::Zeroes(_) => covered.fill(0),
                Content::Discarded => {}
            }
        }
    }

    /// Drops what is cached for `range`, whose newer content is on the medium.
    pub(super) fn forget(&mut self, range: &Range<u64>) {
        for change in std::mem::take(self).changes {
            let kept = [
                change.part(0..range.start),
                change.part(range.end..u64::MAX),
            ];
            kept.into_iter().flatten().for_each(|part| self.push(part));
        }
    }

    pub(super) fn make_room(&mut self, medium: &impl BlockDevice) -> Result<()> {
        self.write_back(medium, |cache| {
            cache.changes.len() >= MOST_CHANGES || cache.bytes >= MOST_BYTES
        })
    }

    pub(super) fn empty(&mut self, medium: &impl BlockDevice) -> Result<()> {
        self.write_back(medium, |_| true)
    }

    fn write_back(&mut self, medium: &impl BlockDevice, goes_on: fn(&Self) -> bool) -> Result<()> {
        while goes_on(self)
            && let Some(oldest) = self.changes.front()
        {
            oldest.apply(medium)?;
            self.bytes -= oldest.bytes().len();
            self.changes.pop_front();
        }
        Ok(())
    }

    /// Loses, tears or keeps each change, and applies what is left in any order.
    pub(super) fn crash(&mut self, medium: &impl BlockDevice, rng: &mut Rng) -> Result<()> {
        let sector = 512u64.next_multiple_of(medium.info().block_size.into());
        // The odds vary from cut to cut, or else losing all of many writes would never be tried.
        let (loss, tearing) = match rng.u32(..8) {
            0 => (1.0, 0.0),
            1 => (0.0, 0.0),
            _ => (rng.f64(), rng.f64()),
        };
        let mut survivors = Vec::new();
        for change in std::mem::take(self).changes {
            match (rng.f64() < loss, rng.f64() < tearing) {
                (true, _) => {}
                (false, true) => survivors.extend(change.torn(sector, rng)),
                (false, false) => survivors.push(change),
            }
        }
        rng.shuffle(&mut survivors);
        survivors.iter().try_for_each(|change| change.apply(medium))
    }
}
