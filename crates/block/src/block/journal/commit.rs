//! Group commit. Records gather in the open batch, and one of the threads that wait for it writes it.
//!
//! Writers that a commit has just released come back a moment after it ends. If the next commit began at
//! once, they would miss it, and each flush would carry only half of the writers. So the next commit waits
//! for as many threads as were waiting at the end of the last, for at most half of the time that took.

use std::collections::VecDeque;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use crc32c::crc32c;
use rmi_runtime::{CancelToken, now};
use rmi_sync::MutexGuard;

use super::Journal;
use super::format::{BatchHeader, Mark};
use crate::block::{BlockDevice, Error, ErrorKind, Result};

/// So that a disk which has stalled once does not delay the next commit too.
const LONGEST_GATHERING: Duration = Duration::from_millis(10);

pub(super) struct State {
    /// The oldest record that has not been trimmed.
    pub(super) first_record: u64,
    /// The start of each durable batch that is still needed.
    pub(super) batches: VecDeque<Mark>,
    /// The end of the durable batches.
    pub(super) durable: Mark,
    /// It is past `durable` while a batch is being written.
    pub(super) open_start: Mark,
    pub(super) open_body: Vec<u8>,
    pub(super) next_record: u64,
    /// The threads that wait for the open batch.
    waiters: usize,
    /// How many of them a commit waits for, and until when.
    gathering: Option<(usize, Instant)>,
    failure: Option<Error>,
}

impl State {
    pub(super) fn new(first_record: u64, batches: VecDeque<Mark>, end: Mark) -> Self {
        Self {
            first_record,
            batches,
            durable: end,
            open_start: end,
            open_body: Vec::new(),
            next_record: end.record,
            waiters: 0,
            gathering: None,
            failure: None,
        }
    }

    /// The start of the batch with a record that has not been trimmed, or else the end of the last.
    pub(super) fn batch_of(&self, record: u64) -> Mark {
        match record < self.durable.record {
            true => self.batches[self.batches.partition_point(|it| it.record <= record) - 1],
            false => self.durable,
        }
    }

    /// The pages before the open batch that may not be overwritten.
    pub(super) fn used_pages(&self) -> u64 {
        self.open_start.page - self.batches.front().unwrap_or(&self.durable).page
    }

    pub(super) fn is_writing(&self) -> bool {
        self.open_start != self.durable
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |cause| {
            let message = format!("the journal has stopped, and must be opened again: {cause}");
            // These two would tell the caller that nothing has happened.
            let kind = match cause.kind() {
                ErrorKind::Cancelled | ErrorKind::Busy => ErrorKind::Io,
                kind => kind,
            };
            Err(Error::new(kind, message))
        })
    }
}

impl<D: BlockDevice> Journal<D> {
    /// Runs `write` without the lock. Others depend on it, so the caller's token does not interrupt it. What a
    /// failed write or flush has left on the disk is unknown, so a failure stops the journal.
    pub(super) fn write_for_all(
        &self,
        state: &mut MutexGuard<'_, State>,
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _alone = MutexGuard::unlocked(state, || self.writing.lock());
        state.check()?;
        let write = AssertUnwindSafe(|| CancelToken::new().run(write));
        let outcome = MutexGuard::unlocked(state, || panic::catch_unwind(write));
        let panicked = |_| Err(Error::new(ErrorKind::Io, "the device panicked"));
        if let Err(cause) = outcome.unwrap_or_else(panicked) {
            state.failure.get_or_insert(cause);
            self.committed.notify_all();
            self.resized.notify_all();
            return state.check();
        }
        Ok(())
    }

    /// Writes the open batch, which has a record. No other is being written.
    pub(super) fn commit(&self, state: &mut MutexGuard<'_, State>) -> Result<()> {
        debug_assert!(!state.is_writing() && !state.open_body.is_empty());
        let (body, start) = (mem::take(&mut state.open_body), state.open_start);
        let end = Mark {
            page: start.page + self.area.pages_for(body.len()),
            record: state.next_record,
        };
        let (released, began) = (mem::take(&mut state.waiters), now());
        state.open_start = end;
        debug_assert!(state.used_pages() <= self.area.ring_pages);
        self.write_for_all(state, || {
            let header = BatchHeader {
                id: self.id,
                epoch: self.epoch,
                start,
                records: (end.record - start.record) as u32,
                body_bytes: body.len() as u32,
                body_checksum: crc32c(&body),
            };
            self.area.write_batch(&header, &body)
        })?;
        state.batches.push_back(start);
        state.durable = end;
        let ended = now();
        let longest_wait = (ended.saturating_duration_since(began) / 2).min(LONGEST_GATHERING);
        state.gathering = Some((released + state.waiters, ended + longest_wait));
        self.committed.notify_all();
        self.resized.notify_all();
        Ok(())
    }

    #[track_caller]
    pub(super) fn await_durable(
        &self,
        state: &mut MutexGuard<'_, State>,
        record: u64,
    ) -> Result<()> {
        state.waiters += usize::from(record >= state.open_start.record);
        while record >= state.durable.record {
            state.check()?;
            match state.gathering {
                _ if state.is_writing() => self.committed.wait(state),
                Some((expected, until))
                    if state.waiters < expected && now() < until && !self.is_batch_full(state) =>
                {
                    self.committed.wait_until(state, until);
                }
                _ => self.commit(state)?,
            }
        }
        Ok(())
    }
}
