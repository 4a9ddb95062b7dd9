//! A parker's links in its reactor's lists and timers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::parker::Parker;
use super::timers::UNARMED;
use crate::sys::StaticRef;
use crate::sys::prefetch::{prefetch, stack_pointer};

/// A reactor's stamps are odd.
pub(super) const UNSTAMPED: u32 = 0;

/// Only the parker's reactor writes this. The atomics are plain loads and stores that keep the
/// lists and the timers safe code.
pub(crate) struct Entry {
    pub(super) previous: StaticRef<Parker>,
    pub(super) next: StaticRef<Parker>,
    /// The stack pointer of the frame that parked.
    frame: AtomicUsize,
    /// The top of the stack, where every switch keeps a link.
    pub(super) top: AtomicUsize,
    /// The position in the heap of timers.
    pub(super) timer: AtomicU32,
    /// Its reactor's stamp when it last ran, or `UNSTAMPED`. While the two agree, a switch to the
    /// thread keeps no books.
    pub(super) stamp: AtomicU32,
}

impl Entry {
    pub(crate) const fn new() -> Self {
        Self {
            previous: StaticRef::none(),
            next: StaticRef::none(),
            frame: AtomicUsize::new(0),
            top: AtomicUsize::new(0),
            timer: AtomicU32::new(UNARMED),
            stamp: AtomicU32::new(UNSTAMPED),
        }
    }

    pub(crate) fn has_timer(&self) -> bool {
        self.timer.load(Relaxed) != UNARMED
    }

    /// Called by the thread as it parks.
    #[inline(always)]
    pub(crate) fn note_frame(&self) {
        self.frame.store(stack_pointer(), Relaxed);
    }
}

impl Parker {
    /// Starts to load what [`warm_up`](Self::warm_up) reads.
    #[inline(always)]
    pub(super) fn warm_up_entry(&self) {
        prefetch(std::ptr::from_ref(self).addr());
    }

    /// Starts to load what resuming the thread will touch. Among thousands of threads, waiting
    /// for each of these in turn costs many times the switch itself.
    #[inline(always)]
    pub(super) fn warm_up(&self) {
        let own = std::ptr::from_ref(self).addr();
        prefetch(own + 64);
        prefetch(self.entry.top.load(Relaxed).wrapping_sub(16));
        let lowest = self.entry.frame.load(Relaxed).wrapping_sub(32);
        (0..6).for_each(|line| prefetch(lowest.wrapping_add(line * 64)));
    }
}
