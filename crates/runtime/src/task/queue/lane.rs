//! A single-producer, single-consumer ring whose slots carry their own stamp.
//!
//! The consumer polls the next slot and never writes it, so an item costs one cache-line transfer.
//! The producer reads the consumer's position only when the ring looks full.
#![allow(unsafe_code)]
#![cfg_attr(loom, allow(clippy::modulo_one))]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use crossbeam_utils::CachePadded;

use crate::sys::model::{AtomicUsize, UnsafeCell};

/// Small under loom, so that it explores overflow and wrap-around.
const SLOTS: usize = if cfg!(loom) { 1 } else { 128 };

struct Slot<T> {
    /// One more than the position of the item last written here.
    stamp: AtomicUsize,
    item: UnsafeCell<MaybeUninit<T>>,
}

struct Progress {
    popped: AtomicUsize,
    /// Diverted items that the consumer has taken.
    acknowledged: AtomicUsize,
}

struct Lane<T> {
    slots: CachePadded<[Slot<T>; SLOTS]>,
    progress: CachePadded<Progress>,
}

// SAFETY: a slot belongs to the writer until it is stamped, then to the reader until `popped`
// has passed it.
unsafe impl<T: Send> Sync for Lane<T> {}

impl<T> Lane<T> {
    #[inline(always)]
    fn filled(&self, position: usize) -> Option<&Slot<T>> {
        let slot = &self.slots[position % SLOTS];
        (slot.stamp.load(Acquire) == position.wrapping_add(1)).then_some(slot)
    }
}

impl<T> Drop for Lane<T> {
    fn drop(&mut self) {
        let mut position = self.progress.popped.load(Acquire);
        while let Some(slot) = self.filled(position) {
            // SAFETY: the item was written and never popped, and both ends are gone.
            unsafe { (*slot.item.for_write()).assume_init_drop() };
            position = position.wrapping_add(1);
        }
    }
}

pub(super) fn new<T>() -> (Writer<T>, Reader<T>) {
    let lane = Arc::new(Lane {
        slots: CachePadded::new(std::array::from_fn(|_| Slot {
            stamp: AtomicUsize::new(0),
            item: UnsafeCell::new(MaybeUninit::uninit()),
        })),
        progress: CachePadded::new(Progress {
            popped: AtomicUsize::new(0),
            acknowledged: AtomicUsize::new(0),
        }),
    });
    let writer = Writer {
        lane: Arc::clone(&lane),
        pushed: 0,
        limit: SLOTS,
        diverted: 0,
    };
    let reader = Reader {
        lane,
        popped: 0,
        acknowledged: 0,
    };
    (writer, reader)
}

pub(super) struct Writer<T> {
    lane: Arc<Lane<T>>,
    pushed: usize,
    /// Positions before this one are known to be free.
    limit: usize,
    diverted: usize,
}

impl<T> Writer<T> {
    /// Hands the item back if the lane is full or an earlier diversion is unacknowledged. The
    /// caller must then send it the slow way.
    #[inline(always)]
    pub(super) fn push_or_divert(&mut self, item: T) -> Result<(), T> {
        if self.pushed == self.limit {
            let progress = &self.lane.progress;
            if progress.acknowledged.load(Acquire) == self.diverted {
                self.limit = progress.popped.load(Acquire).wrapping_add(SLOTS);
            }
            if self.pushed == self.limit {
                self.diverted = self.diverted.wrapping_add(1);
                return Err(item);
            }
        }
        let slot = &self.lane.slots[self.pushed % SLOTS];
        // SAFETY: the position is before `limit`, so the reader has finished with the slot.
        unsafe { (*slot.item.for_write()).write(item) };
        self.pushed = self.pushed.wrapping_add(1);
        slot.stamp.store(self.pushed, Release);
        Ok(())
    }
}

pub(super) struct Reader<T> {
    lane: Arc<Lane<T>>,
    popped: usize,
    acknowledged: usize,
}

impl<T> Reader<T> {
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<T> {
        let slot = self.lane.filled(self.popped)?;
        // SAFETY: the stamp says that the item is written, and `popped` moves past it.
        let item = unsafe { (*slot.item.for_read()).assume_init_read() };
        self.popped = self.popped.wrapping_add(1);
        self.lane.progress.popped.store(self.popped, Release);
        Some(item)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lane.filled(self.popped).is_none()
    }

    /// Records that one diverted item has been taken.
    pub(super) fn acknowledge(&mut self) {
        self.acknowledged = self.acknowledged.wrapping_add(1);
        let progress = &self.lane.progress;
        progress.acknowledged.store(self.acknowledged, Release);
    }
}
