//! Reading and changing a copy's blocks, with their checksums.

use std::ops::Range;

use rmi::block::{Error, ErrorKind, Result};
use rmi::io::{Bufs, BufsMut, IoBuf};
use serde::{Deserialize, Serialize};

use super::checksums::{Checksum, Table, UNKNOWN, checksums_of};
use super::{MAX_TRANSFER, Replica};
use crate::shape::{DATA_START, pieces};

/// What both copies must do. A write's data goes beside it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Write(Range<u64>),
    Zero {
        range: Range<u64>,
        may_discard: bool,
    },
}

impl Change {
    pub fn range(&self) -> Range<u64> {
        let (Self::Write(range) | Self::Zero { range, .. }) = self;
        range.clone()
    }
}

/// What a copy has for one block.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Block {
    /// The checksum in the table.
    pub recorded: Checksum,
    /// That of the data, unless it cannot be read.
    pub found: Option<Checksum>,
}

impl Block {
    pub fn is_good(self) -> bool {
        self.found == Some(self.recorded)
    }
}

impl Replica {
    /// Says whether the data could be read, and has the right checksums. A change that overlaps the
    /// read can also make that false.
    pub(crate) fn try_read(&self, offset: u64, mut into: BufsMut<'_>) -> bool {
        let summed = self.summed_part(offset, into.len());
        if self
            .disk
            .read(DATA_START + offset, into.reborrow())
            .is_err()
        {
            return false;
        }
        let (data, _) = (into.as_bufs()).split_at((summed.end - summed.start) as usize);
        let found = checksums_of(data, self.shape.block_size);
        self.recorded(summed)
            .is_ok_and(|recorded| recorded == found)
    }

    /// Reads what can be read, and describes each block. It fails only if the whole disk has.
    pub(crate) fn inspect(&self, offset: u64, into: &mut [u8]) -> Result<Vec<Block>> {
        self.info.check_read(offset, into.len())?;
        let (size, summed) = (self.shape.block_size, self.summed_part(offset, into.len()));
        let read = |offset: u64, into: &mut [u8]| {
            self.disk.read(DATA_START + offset, into.into()).ok()?;
            Some(checksums_of((&*into).into(), size))
        };
        let found: Vec<Option<Checksum>> = match read(offset, into) {
            Some(found) => found.into_iter().map(Some).collect(),
            None => {
                self.check_intact()?;
                let blocks = (offset..).step_by(size as usize);
                let blocks = blocks.zip(into.chunks_mut(size as usize));
                Vec::from_iter(blocks.map(|(offset, into)| Some(read(offset, into)?[0])))
            }
        };
        let count = ((summed.end - summed.start) / u64::from(size)) as usize;
        let recorded = self.recorded(summed).unwrap_or(vec![UNKNOWN; count]);
        let blocks = Vec::from_iter(found.into_iter().enumerate().map(|(index, found)| Block {
            recorded: recorded.get(index).copied().or(found).unwrap_or(UNKNOWN),
            found,
        }));
        if !blocks.iter().all(|block| block.is_good()) {
            self.check_intact()?;
        }
        Ok(blocks)
    }

    /// The error for blocks that neither copy can supply.
    pub(crate) fn damaged(&self, range: &Range<u64>) -> Error {
        let problem = format!(
            "bytes {range:?} of the volume are damaged on {}, and the other copy cannot supply them",
            self.disk.name
        );
        Error::new(ErrorKind::Corrupted, problem)
    }

    pub(crate) fn check(&self, change: &Change, data: Bufs<'_>) -> Result<()> {
        let Range { start, end } = change.range();
        match (change, end.checked_sub(start)) {
            (Change::Zero { .. }, Some(len)) => self.info.check_change(start, len),
            (_, len) if len == Some(data.len() as u64) => self.info.check_write(start, data.len()),
            _ => Err(ErrorKind::InvalidInput.into()),
        }
    }

    /// The caller holds the gate, and no other change overlaps this one.
    pub(crate) fn apply(&self, change: &Change, data: Bufs<'_>) -> Result<()> {
        let (disk, range) = (&self.disk, change.range());
        self.mark(&range, matches!(change, Change::Write(_)))?;
        let on_disk = DATA_START + range.start..DATA_START + range.end;
        let applied = match change {
            Change::Write(_) => (self.table.iter())
                .try_for_each(|table| table.reserve(disk, range.clone()))
                .and_then(|()| disk.write(on_disk.start, data)),
            Change::Zero { may_discard, .. } => disk.zero(on_disk, *may_discard),
        };
        let applied = applied.and_then(|()| match (&self.table, change) {
            (None, _) => Ok(()),
            (Some(table), Change::Zero { .. }) => table.clear(disk, range),
            (Some(table), _) => table.put(disk, range, checksums_of(data, self.shape.block_size)),
        });
        applied.map_err(|error| self.check_intact().err().unwrap_or(error))
    }

    /// Lets `range` be rewritten, even if its old checksums cannot be read.
    pub(crate) fn abandon_unreadable_checksums(&self, range: Range<u64>) -> Result<()> {
        let abandon = |table: &Table| table.abandon_unreadable(&self.disk, range);
        self.table.as_ref().map_or(Ok(()), abandon)
    }

    /// How many bytes have checksums. `None` if the disk has no room for any.
    pub(crate) fn summed(&self) -> Option<u64> {
        let ledger = self.ledger.lock();
        ledger.next.summed.map(|_| ledger.summed)
    }

    /// The next bytes that need checksums.
    pub(crate) fn next_to_sum(&self) -> Option<Range<u64>> {
        let start = self.summed().filter(|&summed| summed < self.shape.size)?;
        Some(start..self.shape.size.min(start + MAX_TRANSFER as u64))
    }

    /// Gives checksums to [`next_to_sum`](Self::next_to_sum), which no change may overlap.
    pub(crate) fn sum(&self, range: Range<u64>) -> Result<()> {
        self.record_checksums(range.clone())?;
        self.ledger.lock().summed = range.end;
        Ok(())
    }

    /// After a failed change, its range may hold anything, but must stay readable.
    pub(crate) fn accept_failed(&self, change: &Change) {
        let record = || self.record_checksums(change.range());
        drop(self.disk.vital("write its checksums", record));
    }

    /// Takes whatever `range` holds to be right. No change may overlap it.
    fn record_checksums(&self, range: Range<u64>) -> Result<()> {
        let Some(table) = &self.table else {
            return Ok(());
        };
        for range in pieces(range, MAX_TRANSFER as u64) {
            let mut data = IoBuf::try_unzeroed((range.end - range.start) as usize)?;
            let blocks = self.inspect(range.start, &mut data)?;
            let checksums = Vec::from_iter(blocks.iter().map(|it| it.found.unwrap_or(it.recorded)));
            table.abandon_unreadable(&self.disk, range.clone())?;
            // A hole in the table stays one.
            if table.get(&self.disk, range.clone())? != checksums {
                table.put(&self.disk, range, checksums)?;
            }
        }
        Ok(())
    }

    /// Makes the progress of [`sum`](Self::sum) durable.
    pub(crate) fn store_summed(&self) -> Result<()> {
        let summed = self.summed();
        self.flush()?;
        self.ledger.lock().next.summed = summed;
        self.store_maps()
    }

    fn summed_part(&self, offset: u64, len: usize) -> Range<u64> {
        offset..(self.ledger.lock().summed).clamp(offset, offset + len as u64)
    }

    fn recorded(&self, range: Range<u64>) -> Result<Vec<Checksum>> {
        let get = |table: &Table| table.get(&self.disk, range);
        self.table.as_ref().map_or(Ok(Vec::new()), get)
    }
}
