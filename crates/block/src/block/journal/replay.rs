//! Reading the records back.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;

use super::format::pop_record;
use super::{Journal, recovery};
use crate::block::{BlockDevice, Result};

/// A record of a [`Journal`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// What [`append`](Journal::append) returned for it.
    pub number: u64,
    /// Its content.
    pub bytes: Vec<u8>,
}

/// The iterator of [`Journal::replay`]. It holds one batch at a time, and parks to read the next. It
/// ends after an error.
pub struct Replay<'a, D> {
    journal: &'a Journal<D>,
    unread: Range<u64>,
    ready: VecDeque<Record>,
}

impl<'a, D: BlockDevice> Replay<'a, D> {
    pub(super) fn new(journal: &'a Journal<D>) -> Self {
        Self {
            journal,
            unread: journal.records(),
            ready: VecDeque::new(),
        }
    }

    fn read_more(&mut self) -> Result<()> {
        let journal = self.journal;
        let state = journal.state.lock();
        self.unread.start = self.unread.start.max(state.first_record);
        let start = state.batch_of(self.unread.start);
        drop(state);
        if self.unread.is_empty() {
            return Ok(());
        }
        if let Some(batch) = journal.area.read_batch(&journal.id, start)? {
            let mut body = batch.body();
            let records = std::iter::from_fn(|| pop_record(&mut body));
            let numbered = (start.record..batch.end.record).zip(records);
            for (number, bytes) in numbered.filter(|it| self.unread.contains(&it.0)) {
                let bytes = bytes.to_vec();
                self.ready.push_back(Record { number, bytes });
            }
        }
        match self.ready.back() {
            Some(last) => self.unread.start = last.number + 1,
            // It was trimmed meanwhile, and its space may be in use again.
            None if self.unread.start < journal.records().start => {}
            None => {
                let what = format!("record {} cannot be read back", self.unread.start);
                return Err(recovery::damaged(&journal.area, &what));
            }
        }
        Ok(())
    }
}

impl<D: BlockDevice> Iterator for Replay<'_, D> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        while self.ready.is_empty() && !self.unread.is_empty() {
            if let Err(error) = self.read_more() {
                self.unread = 0..0;
                return Some(Err(error));
            }
        }
        self.ready.pop_front().map(Ok)
    }
}

impl<D> fmt::Debug for Replay<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay")
            .field("unread", &self.unread)
            .finish_non_exhaustive()
    }
}
