//! Reads that are checked, and blocks that the owner repairs from the follower.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use rmi::io::{BufsMut, IoBuf};

use crate::link::{Failure, INSPECT, Result, buffer};
use crate::replica::{Block, Change};
use crate::session::Session;
use crate::shape::runs;
use crate::volume::Volume;

pub struct Reading {
    /// Those that are still not good are damaged beyond repair.
    pub blocks: Vec<Block>,
    /// Bytes that came from the follower.
    pub repaired: u64,
}

impl Volume {
    /// The caller holds the gate.
    pub fn read_checked(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
        if self.replica.try_read(offset, into.reborrow()) {
            return Ok(());
        }
        let mut data = buffer(into.len() as u64)?;
        let _turn = self.order.write(offset..offset + data.len() as u64);
        let blocks = self.read_and_repair(offset, &mut data)?.blocks;
        if let Some(damaged) = self.damaged(offset, &blocks).first() {
            return Err(self.replica.damaged(damaged).into());
        }
        into.copy_from_slice(&data);
        Ok(())
    }

    /// The caller holds the gate, and has the turn for the range.
    pub fn read_and_repair(&self, offset: u64, data: &mut IoBuf) -> Result<Reading> {
        let (replica, len) = (&self.replica, data.len() as u64);
        let before = replica.inspect(offset, data)?;
        let (mut blocks, mut repaired) = (before.clone(), 0);
        if blocks.iter().all(|block| block.is_good()) {
            return Ok(Reading { blocks, repaired });
        }
        if let Some(session) = self.mirroring() {
            repaired = self.take_from_follower(&session, offset, data, &mut blocks)?;
        }

        // A write that a crash cut short may have stored the data or the checksum alone.
        let interrupted = replica.interrupted();
        for (index, block) in blocks.iter_mut().enumerate() {
            if interrupted.contains(self.region_of(offset, index)) {
                block.recorded = block.found.unwrap_or(block.recorded);
            }
        }

        if blocks.iter().all(|block| block.is_good()) {
            replica.abandon_unreadable_checksums(offset..offset + len)?;
        }
        let is_mended = |index: usize| blocks[index].is_good() && !before[index].is_good();
        for run in runs(blocks.len(), is_mended) {
            let (run, bytes) = self.part_of(offset, data, &run);
            if let Err(error) = replica.apply(&Change::Write(run), bytes.into()) {
                tracing::warn!("could not write a repaired block back: {error}");
            }
        }
        if let Some(damaged) = self.damaged(offset, &blocks).first() {
            self.note_damage(damaged);
        }
        Ok(Reading { blocks, repaired })
    }

    /// Replaces each bad block for which the follower has the right data. Returns their bytes.
    fn take_from_follower(
        &self,
        session: &Session,
        offset: u64,
        data: &mut [u8],
        blocks: &mut [Block],
    ) -> Result<u64> {
        let (mut their_data, len) = (buffer(data.len() as u64)?, data.len() as u64);
        let request = (session.id, (offset, len));
        let inspect = INSPECT
            .with(&request)
            .timeout(self.settings.request_timeout);
        let pull = || {
            self.link
                .with(|peer| inspect.call_into(peer, &mut their_data))
        };
        let (theirs, _) = self
            .with_follower(session, pull)
            .map_err(|failure| Failure::NotNow(failure.to_string()))?;

        let (size, mut repaired) = (self.replica.shape.block_size as usize, 0);
        let (lagging, interrupted) = (session.lagging.lock(), self.replica.interrupted());
        for (index, (mine, theirs)) in blocks.iter_mut().zip(theirs).enumerate() {
            let region = self.region_of(offset, index);
            let is_current = !lagging.contains(region);
            // A checksum that has been wiped would match the zeroes of a block that the follower lacks.
            let may_be_wiped = mine.recorded == 0 && !interrupted.contains(region);
            let is_a_match = theirs.found == Some(mine.recorded) && !may_be_wiped;
            if !mine.is_good() && (is_a_match || is_current && theirs.is_good()) {
                let bytes = index * size..(index + 1) * size;
                data[bytes.clone()].copy_from_slice(&their_data[bytes]);
                (mine.found, mine.recorded) = (theirs.found, theirs.found.unwrap_or(mine.recorded));
                repaired += size as u64;
            }
        }
        if repaired > 0 {
            let range = offset..offset + len;
            tracing::warn!("took {repaired} bad bytes within {range:?} from the other copy");
            self.notes.repaired.fetch_add(repaired, SeqCst);
        }
        Ok(repaired)
    }

    fn note_damage(&self, range: &Range<u64>) {
        let error = self.replica.damaged(range);
        let note = format!("{error}; bring back the other copy, or write them again");
        if self.notes.damage.lock().replace(note.clone()).is_none() {
            tracing::error!("{note}");
        }
    }

    /// The bytes of the blocks that are not good, of those that start at `offset`.
    pub fn damaged(&self, offset: u64, blocks: &[Block]) -> Vec<Range<u64>> {
        let bad = runs(blocks.len(), |index| !blocks[index].is_good());
        let bytes = |run| self.replica.shape.bytes_of_blocks(offset, run);
        bad.iter().map(bytes).collect()
    }

    /// Where a run of the blocks in `data` lies in the volume, and its bytes.
    pub fn part_of<'a>(
        &self,
        offset: u64,
        data: &'a [u8],
        blocks: &Range<usize>,
    ) -> (Range<u64>, &'a [u8]) {
        let range = self.replica.shape.bytes_of_blocks(offset, blocks);
        let bytes = &data[(range.start - offset) as usize..(range.end - offset) as usize];
        (range, bytes)
    }

    fn region_of(&self, offset: u64, block: usize) -> usize {
        let shape = &self.replica.shape;
        (shape.regions_of(&shape.bytes_of_blocks(offset, &(block..block + 1)))).start
    }
}
