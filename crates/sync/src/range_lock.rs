//! The range lock.
//!
//! Positions are cut into granules, and each granule belongs to one shard. A request joins the list of
//! every shard that it touches, in one step, so two requests that overlap agree on which came first. It
//! then waits until no earlier request in those lists conflicts with it.
//!
//! To the deadlock search each request is a lock of its own, which its thread holds from the time that it
//! joins the lists. A waiter waits for one such lock at a time.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use rmi_runtime::raw::waiting::{
    Awaiting, Mode, Monitor, Wait, deadline_after, doing, note_failed_try, note_locked,
    note_unlocking, spend,
};
use smallvec::SmallVec;

/// A set of shards is the bits of a `u64`.
const SHARDS: usize = 64;
const DEFAULT_GRANULE: u64 = 64 << 10;

#[derive(Clone, Copy)]
struct Request {
    /// Stands for a lock's address in the deadlock search.
    id: usize,
    first: u64,
    last: u64,
    mode: Mode,
}

impl Request {
    fn conflicts_with(&self, other: &Self) -> bool {
        self.first <= other.last
            && other.first <= self.last
            && (self.mode == Mode::Exclusive || other.mode == Mode::Exclusive)
    }
}

#[derive(Default)]
struct Shard {
    /// Those that hold a range and those that wait for one, oldest first.
    requests: Vec<Request>,
    unused_ids: Range<usize>,
}

impl Shard {
    /// An id that no other request in the process has, and that is no address of a program's memory.
    fn next_id(&mut self) -> usize {
        const BATCH: usize = 4096;
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        if self.unused_ids.is_empty() {
            let first = NEXT.fetch_add(BATCH, Relaxed);
            self.unused_ids = first..first + BATCH;
        }
        self.unused_ids.start += 1;
        1 << (usize::BITS - 1) | self.unused_ids.start << 3
    }

    /// The latest one, so that writers of one range wait in a chain and a release wakes only one.
    fn blocker_of(&self, request: &Request) -> Option<usize> {
        let from_own = self.requests.iter().rev();
        let mut earlier = from_own.skip_while(|it| it.id != request.id).skip(1);
        Some(earlier.find(|it| it.conflicts_with(request))?.id)
    }
}

/// A reader-writer lock for each range of a disk or a file.
///
/// Requests that overlap are served in the order of their arrival, so none starves. Requests that do not
/// overlap never wait for each other. An empty range is granted at once. There is no poisoning.
///
/// A thread that holds one range and waits for a second can deadlock, in whatever order it takes them: a
/// request that spans both may have come in between. Take one range that covers both, or use a `try_` form.
///
/// Whatever takes a range may park, except for the `try_` forms without a timeout. Each panics if its
/// range ends before it starts.
///
/// ```
/// let stripes = rmi_sync::RangeLock::new();
/// let writing = stripes.write(0..4096);
/// let _reading = stripes.read(4096..8192);
/// assert!(stripes.try_read(4000..5000).is_none());
/// drop(writing);
/// assert!(stripes.try_read(4000..5000).is_some());
/// ```
pub struct RangeLock {
    shards: Box<[CachePadded<Monitor<Shard>>]>,
    granule: u64,
}

impl RangeLock {
    /// A lock for ranges of bytes, with a [granule](Self::with_granule) of 64 KiB. Never parks.
    pub fn new() -> Self {
        Self::with_granule(DEFAULT_GRANULE)
    }

    /// A lock whose records are spread over 64 lists, by runs of `granule` positions. That affects only
    /// its speed, which is best if most ranges lie within one run. Never parks.
    ///
    /// # Panics
    /// If `granule` is 0.
    #[track_caller]
    pub fn with_granule(granule: u64) -> Self {
        assert!(granule > 0, "a range lock's granule must be at least 1");
        let shard = |_| CachePadded::new(Monitor::new(Shard::default()));
        Self {
            shards: (0..SHARDS).map(shard).collect(),
            granule,
        }
    }

    /// Parks until it shares `range` with other readers.
    #[track_caller]
    pub fn read(&self, range: impl RangeBounds<u64>) -> RangeGuard<'_> {
        self.take(range, Mode::Shared, None)
            .expect("the wait has no deadline")
    }

    /// Parks until it has `range` alone.
    #[track_caller]
    pub fn write(&self, range: impl RangeBounds<u64>) -> RangeGuard<'_> {
        self.take(range, Mode::Exclusive, None)
            .expect("the wait has no deadline")
    }

    /// Fails if a writer holds or waits for any of `range`. Never parks.
    #[track_caller]
    pub fn try_read(&self, range: impl RangeBounds<u64>) -> Option<RangeGuard<'_>> {
        self.try_take(range, Mode::Shared)
    }

    /// Fails if anybody holds or waits for any of `range`. Never parks.
    #[track_caller]
    pub fn try_write(&self, range: impl RangeBounds<u64>) -> Option<RangeGuard<'_>> {
        self.try_take(range, Mode::Exclusive)
    }

    /// Parks like [`read`](Self::read), for at most `timeout`.
    #[track_caller]
    pub fn try_read_for(
        &self,
        range: impl RangeBounds<u64>,
        timeout: Duration,
    ) -> Option<RangeGuard<'_>> {
        self.take(range, Mode::Shared, deadline_after(timeout))
    }

    /// Parks like [`write`](Self::write), for at most `timeout`.
    #[track_caller]
    pub fn try_write_for(
        &self,
        range: impl RangeBounds<u64>,
        timeout: Duration,
    ) -> Option<RangeGuard<'_>> {
        self.take(range, Mode::Exclusive, deadline_after(timeout))
    }

    /// Parks like [`read`](Self::read), until `deadline`.
    #[track_caller]
    pub fn try_read_until(
        &self,
        range: impl RangeBounds<u64>,
        deadline: Instant,
    ) -> Option<RangeGuard<'_>> {
        self.take(range, Mode::Shared, Some(deadline))
    }

    /// Parks like [`write`](Self::write), until `deadline`.
    #[track_caller]
    pub fn try_write_until(
        &self,
        range: impl RangeBounds<u64>,
        deadline: Instant,
    ) -> Option<RangeGuard<'_>> {
        self.take(range, Mode::Exclusive, Some(deadline))
    }

    #[track_caller]
    fn try_take(&self, range: impl RangeBounds<u64>, mode: Mode) -> Option<RangeGuard<'_>> {
        let joined = self.join(range, mode, false);
        if joined.is_none() {
            note_failed_try(self);
        }
        joined.map(|(guard, _)| guard)
    }

    #[track_caller]
    fn take(
        &self,
        range: impl RangeBounds<u64>,
        mode: Mode,
        deadline: Option<Instant>,
    ) -> Option<RangeGuard<'_>> {
        let reason = match mode {
            Mode::Shared => &"RangeLock::read",
            _ => &"RangeLock::write",
        };
        let wait = Wait::new(reason).until(deadline);
        spend(1);
        let (guard, blocked) = self.join(range, mode, true)?;
        for shard in self.shards_in(blocked) {
            loop {
                let shard = shard.lock();
                let Some(blocker) = shard.blocker_of(&guard.request) else {
                    break;
                };
                let _awaiting = Awaiting::new(blocker, Mode::Exclusive, &wait);
                let Request { first, last, .. } = guard.request;
                let describe =
                    |f: &mut fmt::Formatter<'_>| write!(f, "a wait for the range {first}..={last}");
                doing(describe, || shard.wait(0, blocker, &wait))?;
            }
        }
        Some(guard)
    }

    /// Adds a request to its lists, and says in which of them it has to wait. One that may not wait is
    /// added only if it need not.
    #[track_caller]
    fn join(
        &self,
        range: impl RangeBounds<u64>,
        mode: Mode,
        may_wait: bool,
    ) -> Option<(RangeGuard<'_>, u64)> {
        let bounds = first_and_last(&range);
        let (first, last) = bounds.unwrap_or_default();
        let mut request = Request {
            id: 0,
            first,
            last,
            mode,
        };
        let shards = bounds.map_or(0, |_| self.shards_of(first, last));
        // Everybody locks shards in ascending order.
        let mut locked = SmallVec::<[_; 4]>::with_capacity(shards.count_ones() as usize);
        locked.extend(self.shards_in(shards).map(Monitor::lock));
        let blocked = bits_of(shards)
            .zip(&locked)
            .filter(|(_, shard)| shard.requests.iter().any(|it| it.conflicts_with(&request)))
            .fold(0, |set, (index, _)| set | 1 << index);
        if blocked != 0 && !may_wait {
            return None;
        }
        if let Some(lowest) = locked.first_mut() {
            request.id = lowest.next_id();
            note_locked(request.id, Mode::Exclusive);
        }
        for shard in &mut locked {
            shard.requests.push(request);
        }
        let guard = RangeGuard {
            lock: self,
            request,
            shards,
            stays_on_its_reactor: PhantomData,
        };
        Some((guard, blocked))
    }

    fn shards_of(&self, first: u64, last: u64) -> u64 {
        let (first, last) = (first / self.granule, last / self.granule);
        if last - first >= SHARDS as u64 {
            return u64::MAX;
        }
        // A hash, so that streams whose positions differ by a power of two do not share a shard.
        let shard = |granule: u64| granule.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58;
        (first..=last).fold(0, |set, granule| set | 1 << shard(granule))
    }

    fn shards_in(&self, set: u64) -> impl Iterator<Item = &Monitor<Shard>> {
        bits_of(set).map(|index| &*self.shards[index])
    }
}

fn bits_of(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

/// `None` for an empty range.
#[track_caller]
fn first_and_last(range: &impl RangeBounds<u64>) -> Option<(u64, u64)> {
    let start = match range.start_bound() {
        Bound::Included(&it) => u128::from(it),
        Bound::Excluded(&it) => u128::from(it) + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&it) => u128::from(it) + 1,
        Bound::Excluded(&it) => u128::from(it),
        Bound::Unbounded => 1 << u64::BITS,
    };
    assert!(
        start <= end,
        "the range {start}..{end} ends before it starts"
    );
    (start < end).then(|| (start as u64, (end - 1) as u64))
}

impl Default for RangeLock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RangeLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RangeLock")
            .field("granule", &self.granule)
            .finish_non_exhaustive()
    }
}

/// Holds a range of a [`RangeLock`] until it is dropped. Like the other guards, it is not `Send`.
#[must_use = "dropping the guard releases the range"]
pub struct RangeGuard<'a> {
    lock: &'a RangeLock,
    request: Request,
    /// None for an empty range.
    shards: u64,
    stays_on_its_reactor: PhantomData<std::sync::MutexGuard<'a, ()>>,
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        let id = self.request.id;
        if self.shards != 0 {
            note_unlocking(id);
        }
        for shard in self.lock.shards_in(self.shards) {
            let mut shard = shard.lock();
            shard.requests.retain(|it| it.id != id);
            shard.wake_while(0, |awaited| awaited == id, |_| true, drop);
        }
    }
}

impl fmt::Debug for RangeGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Request { first, last, .. } = self.request;
        f.debug_struct("RangeGuard")
            .field("range", &(self.shards != 0).then_some(first..=last))
            .field("mode", &self.request.mode)
            .finish()
    }
}
