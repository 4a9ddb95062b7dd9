//! A journal on any device. `docs/journal.md` is its manual, and gives its format.

mod area;
mod claim;
mod commit;
mod format;
mod recovery;
mod replay;

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use area::Area;
use commit::State;
use format::{Found, Header, Mark};
pub use replay::{Record, Replay};
use rmi_runtime::CancelToken;
use rmi_sync::{Condvar, Mutex, MutexGuard};

use super::info::invalid;
use super::{BlockDevice, DeviceId, Error, ErrorKind, Result};

/// A thread that waits for a trim, or for the need of one, looks this often at its token.
const CANCEL_POLL: Duration = Duration::from_millis(50);

/// A write-ahead log in a range of a device. Records are numbered from 0, in the order of their arrival,
/// and concurrent appends share a flush.
///
/// After a crash it has every record whose [`append`](Self::append) had succeeded and that was not
/// trimmed, and perhaps some of those that were under way, without a gap. Dropping it is like a crash,
/// and [`close`](Self::close) is a clean stop. Nothing else may write to its range. A second `Journal` of this
/// process is refused with `Busy`.
///
/// If the device fails a write or a flush, the journal stops: that call and all later changes fail, until
/// it is opened again. Every method may park.
///
/// ```
/// # use rmi_block::block;
/// use block::{Journal, MemoryDevice};
/// use std::sync::Arc;
///
/// let disk = Arc::new(MemoryDevice::new(1 << 20, 512)?);
/// let journal = Journal::create(Arc::clone(&disk), 0..1 << 20)?;
/// journal.append(b"first")?;
/// let second = journal.append(b"second")?;
/// journal.trim(second)?;
/// drop(journal);
///
/// let journal = Journal::open(disk, 0..1 << 20)?;
/// for record in journal.replay() {
///     assert_eq!(record?.bytes, b"second");
/// }
/// # Ok::<(), block::Error>(())
/// ```
pub struct Journal<D> {
    area: Area<D>,
    id: [u8; 16],
    epoch: u64,
    /// As both copies have it. It is held while they are written, and is taken first.
    header: Mutex<Header>,
    /// Held from a write until its flush, and taken before `state`. A flush that fails may drop every cached
    /// write, and the flush of another thread would then succeed without its data.
    writing: Mutex<()>,
    state: Mutex<State>,
    /// A batch has become durable.
    committed: Condvar,
    /// The used space has grown or shrunk.
    resized: Condvar,
}

impl<D: BlockDevice> Journal<D> {
    /// Makes an empty journal in `range`, which has at least 32 pages and starts at a multiple of one. A page is
    /// the fewest blocks that hold 4 KiB.
    ///
    /// # Errors
    /// `InvalidInput` if the range will not do, or holds a journal already. The device's errors.
    pub fn create(device: D, range: Range<u64>) -> Result<Self> {
        let area = Area::new(device, range)?;
        for copy in area.read_headers()? {
            if !matches!(copy?, Found::Nothing) {
                return Err(invalid(format!(
                    "there is a journal at offset {} already; open it, or replace it",
                    area.offset()
                )));
            }
        }
        Self::begin(area, None)
    }

    /// Like [`create`](Self::create), whatever the range holds. An earlier journal's records are lost.
    ///
    /// # Errors
    /// `InvalidInput` if the range will not do. The device's errors.
    pub fn replace(device: D, range: Range<u64>) -> Result<Self> {
        let area = Area::new(device, range)?;
        let earlier = recovery::newest(&area.read_headers()?);
        Self::begin(area, earlier)
    }

    /// Opens the journal that was created in `range`. It reads all of the range, checks every record, and
    /// drops a torn tail.
    ///
    /// # Errors
    /// `Corrupted` if a record that was durable is damaged, `Unsupported` for a newer format, and
    /// `InvalidInput` if there is no journal of this size. None of these changes the device. The device's
    /// errors.
    pub fn open(device: D, range: Range<u64>) -> Result<Self> {
        let area = Area::new(device, range)?;
        let (copy, header) = recovery::find_header(&area)?;
        let (batches, end) = recovery::find_batches(&area, &header)?;
        // If only the process has died, the last batch may still be in the device's cache.
        area.device.flush()?;
        let header = Header {
            generation: header.generation + 1,
            epoch: header.epoch + 1,
            sealed_page: end.page,
            ..header
        };
        area.write_headers(&header, copy)?;
        Ok(Self::assemble(area, header, batches, end))
    }

    fn begin(area: Area<D>, earlier: Option<(usize, Header)>) -> Result<Self> {
        let header = Header {
            page_bytes: area.page_bytes as u32,
            id: DeviceId::random().to_bytes(),
            ring_pages: area.ring_pages,
            // A copy that misses this write must not bring the earlier journal back.
            generation: earlier.map_or(0, |(_, it)| it.generation + 1),
            epoch: 0,
            head: Mark::default(),
            first_record: 0,
            sealed_page: 0,
        };
        area.write_headers(&header, earlier.map_or(1, |(copy, _)| copy))?;
        Ok(Self::assemble(area, header, VecDeque::new(), header.head))
    }

    fn assemble(area: Area<D>, header: Header, batches: VecDeque<Mark>, end: Mark) -> Self {
        Self {
            area,
            id: header.id,
            epoch: header.epoch,
            header: Mutex::new(header),
            writing: Mutex::new(()),
            state: Mutex::new(State::new(header.first_record, batches, end)),
            committed: Condvar::new(),
            resized: Condvar::new(),
        }
    }

    /// Adds a record, parks until it is durable, and returns its number. While the journal is full, it
    /// parks until another thread [trims](Self::trim) it.
    ///
    /// # Errors
    /// As for [`wait_for_room`](Self::wait_for_room), [`submit`](Self::submit) and
    /// [`wait_until_durable`](Self::wait_until_durable).
    #[track_caller]
    pub fn append(&self, record: &[u8]) -> Result<u64> {
        let mut state = self.state.lock();
        loop {
            match self.add(&mut state, record)? {
                Some(number) => return self.await_durable(&mut state, number).map(|()| number),
                None => self.await_resize(&mut state)?,
            }
        }
    }

    /// The first half of [`append`](Self::append), which gives the record its place. A caller can do this
    /// under its own lock, and wait without it. The record is written when anybody waits for it or for a later
    /// one, or when its batch is full, so this may park for a flush.
    ///
    /// It never waits for a trim, since the thread that trims may need that lock. If the journal is full it adds
    /// nothing and returns `None`: release the lock, [wait for room](Self::wait_for_room), and try again.
    ///
    /// # Errors
    /// `InvalidInput` if it is over the [longest](Self::longest_record). The error that has stopped the journal.
    /// The record was not added.
    #[track_caller]
    pub fn submit(&self, record: &[u8]) -> Result<Option<u64>> {
        self.add(&mut self.state.lock(), record)
    }

    /// Parks while the journal is full.
    ///
    /// # Errors
    /// `Cancelled` if the caller's token is cancelled meanwhile. The error that has stopped the journal.
    #[track_caller]
    pub fn wait_for_room(&self) -> Result<()> {
        let mut state = self.state.lock();
        while state.check().map(|()| self.is_full(&state))? {
            self.await_resize(&mut state)?;
        }
        Ok(())
    }

    /// Parks until this record and all before it are durable. It is not cancelled.
    ///
    /// # Errors
    /// `InvalidInput` if no record has this number yet. The error that has stopped the journal, and then the
    /// record may or may not be there when it is opened again.
    #[track_caller]
    pub fn wait_until_durable(&self, number: u64) -> Result<()> {
        let mut state = self.state.lock();
        if number >= state.next_record {
            return Err(invalid(format!("record {number} has not been submitted")));
        }
        self.await_durable(&mut state, number)
    }

    /// The durable records that have not been trimmed, oldest first. Those that are added later are left out,
    /// and those that are trimmed meanwhile may be.
    pub fn replay(&self) -> Replay<'_, D> {
        Replay::new(self)
    }

    /// Drops the records before number `first_kept` for good, and frees their space. Whatever they describe
    /// must be durable elsewhere by then. It costs two flushes.
    ///
    /// # Errors
    /// `InvalidInput` if a record that is not durable would be dropped. The error that has stopped the journal.
    pub fn trim(&self, first_kept: u64) -> Result<()> {
        let mut written = self.header.lock();
        let mut state = self.state.lock();
        state.check()?;
        if first_kept > state.durable.record {
            return Err(invalid(format!(
                "the journal cannot be trimmed up to record {first_kept}, since only those before {} are durable",
                state.durable.record
            )));
        }
        let first_record = first_kept.max(state.first_record);
        let header = Header {
            generation: written.generation + 1,
            head: state.batch_of(first_record),
            first_record,
            sealed_page: state.durable.page,
            ..*written
        };
        if (first_record, header.sealed_page) == (written.first_record, written.sealed_page) {
            return Ok(());
        }
        // The space is reused only when neither copy leads to it.
        self.write_for_all(&mut state, || self.area.write_headers(&header, 1))?;
        *written = header;
        state.first_record = first_record;
        let freed = state
            .batches
            .partition_point(|it| it.page < header.head.page);
        state.batches.drain(..freed);
        self.resized.notify_all();
        Ok(())
    }

    /// Makes the submitted records durable, and notes where the journal ends. Damage to the last of them is then
    /// reported, and not taken for a torn tail.
    ///
    /// # Errors
    /// The error that has stopped the journal.
    pub fn close(self) -> Result<()> {
        let last = self.state.lock().next_record.checked_sub(1);
        last.map_or(Ok(()), |last| self.wait_until_durable(last))?;
        self.trim(0)
    }

    /// Parks until at least half of the journal is used by durable records, so that it is time for a
    /// checkpoint and a [trim](Self::trim). No append has to wait for space before then.
    ///
    /// # Errors
    /// `Cancelled` if the caller's token is. The error that has stopped the journal.
    #[track_caller]
    pub fn wait_until_half_full(&self) -> Result<()> {
        let mut state = self.state.lock();
        let durable_pages = |it: &State| it.used_pages() - (it.open_start.page - it.durable.page);
        while durable_pages(&state) < self.area.ring_pages / 2 {
            state.check()?;
            self.await_resize(&mut state)?;
        }
        state.check()
    }

    /// The numbers of the durable records that have not been trimmed.
    pub fn records(&self) -> Range<u64> {
        let state = self.state.lock();
        state.first_record..state.durable.record
    }

    /// The bytes that are in use, of its [capacity](Self::capacity). Each flush's records take whole pages.
    pub fn used(&self) -> u64 {
        self.state.lock().used_pages() * self.area.page_bytes as u64
    }

    /// The bytes of its ring. Never parks.
    pub fn capacity(&self) -> u64 {
        self.area.ring_pages * self.area.page_bytes as u64
    }

    /// The most bytes in a record: 1 MiB, or about an eighth of the capacity if that is less. Never parks.
    pub fn longest_record(&self) -> usize {
        self.area.longest_record()
    }

    #[track_caller]
    fn add(&self, state: &mut MutexGuard<'_, State>, record: &[u8]) -> Result<Option<u64>> {
        if record.len() > self.longest_record() {
            return Err(invalid(format!(
                "a record of {} bytes is longer than this journal's limit of {}; split it",
                record.len(),
                self.longest_record()
            )));
        }
        state.check()?;
        while self.is_batch_full(state) {
            match state.is_writing() {
                true => self.committed.wait(state),
                false => self.commit(state)?,
            }
            state.check()?;
        }
        if self.is_full(state) {
            return Ok(None);
        }
        format::push_record(&mut state.open_body, record);
        state.next_record += 1;
        Ok(Some(state.next_record - 1))
    }

    /// Neither this nor the next depends on a record's length, so short records cannot starve a long one.
    fn is_batch_full(&self, state: &State) -> bool {
        state.open_body.len() >= self.area.longest_record()
    }

    fn is_full(&self, state: &State) -> bool {
        state.used_pages() + self.area.pages_for(self.area.longest_body()) > self.area.ring_pages
    }

    #[track_caller]
    fn await_resize(&self, state: &mut MutexGuard<'_, State>) -> Result<()> {
        if CancelToken::current().is_cancelled() {
            return Err(Error::from(ErrorKind::Cancelled));
        }
        self.resized.wait_for(state, CANCEL_POLL);
        Ok(())
    }
}

impl<D: BlockDevice> fmt::Debug for Journal<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Journal")
            .field("device", &self.area.device.info().id)
            .field("offset", &self.area.offset())
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}
