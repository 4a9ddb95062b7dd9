//! Where two parties wait for each other, as the two ends of a ring do. Neither takes a lock.
//!
//! Each side has a slot, which holds its parker while it waits. The protocol is a store and a load
//! on each side, with a fence between them:
//!
//! ```text
//! waiter                             waker
//! slot = its parker                  makes the condition true
//! fence                              fence
//! if the condition holds: go back    if the slot is full: take and deliver the parker
//! ```
//!
//! While both sides are on one reactor, the monitor's bias stands in for the fences, and the slot
//! is emptied by a plain store. A wait with a deadline stands in the monitor's line instead, since
//! a timer can end it too.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{Monitor, Parker, Wait};
use crate::context;
use crate::model::AtomicPtr;

const EMPTY: *mut Parker = ptr::null_mut();
/// The waiter is in the monitor's line. Whoever ends that wait clears this.
const IN_LINE: *mut Parker = ptr::without_provenance_mut(1);

/// The waits of sides 0 and 1.
#[repr(C)]
pub struct Pair {
    slots: [AtomicPtr<Parker>; 2],
    monitor: Monitor<(), 2>,
}

/// The thread that a side last woke. It is only a hint.
#[derive(Clone, Copy, Default)]
pub struct Peer(Option<&'static Parker>);

impl Default for Pair {
    fn default() -> Self {
        Self {
            slots: [EMPTY; 2].map(AtomicPtr::new),
            monitor: Monitor::new(()),
        }
    }
}

impl Pair {
    /// Reports that many calls of [`wake`](Self::wake), which get cheaper once they have all come
    /// from one reactor for a while.
    #[inline]
    pub fn count_uses(&self, uses: u32) {
        self.monitor.count_uses(uses);
    }

    /// Ends the wait of `side`, if it has one, after the caller has written what that waits for.
    ///
    /// # Safety
    /// No two calls for one side overlap.
    #[inline(always)]
    pub unsafe fn wake(&self, side: usize, peer: &mut Peer) {
        self.monitor.order();
        let waiter = self.slots[side].load(Acquire);
        if waiter == EMPTY {
            return;
        }
        // SAFETY: anything else in a slot is a parker, and those are never freed.
        let parker = (waiter != IN_LINE).then(|| unsafe { &*waiter });
        // A waiter of this reactor is suspended, so only this call can empty its slot.
        let is_delivered = context::with_core(|core| match (core, parker) {
            (Some(core), Some(parker)) if core.is_home_of(parker) => {
                core.make_ready_compactly(parker);
                true
            }
            _ => false,
        });
        *peer = match is_delivered {
            true => {
                self.slots[side].store(EMPTY, Relaxed);
                Peer(parker)
            }
            false => self.wake_elsewhere(side, parker),
        };
    }

    /// Of the waiter and its waker, one gets the parker. If the waker fails, any later wait has begun
    /// after its fence, and so sees the condition.
    #[inline]
    fn take(&self, side: usize, parker: &Parker) -> bool {
        let parker = ptr::from_ref(parker).cast_mut();
        let taken = self.slots[side].compare_exchange(parker, EMPTY, AcqRel, Relaxed);
        taken.is_ok()
    }

    /// `waiter` is `None` for one in the line.
    #[inline(never)]
    fn wake_elsewhere(&self, side: usize, waiter: Option<&'static Parker>) -> Peer {
        let Some(parker) = waiter else {
            let mut guard = self.monitor.lock();
            if guard.wake_one(side, 0).is_some() {
                self.slots[side].store(EMPTY, Relaxed);
            }
            return Peer(guard.held.lines[side].last_woken);
        };
        if self.take(side, parker) {
            parker.claim_alone();
            // SAFETY: it is in a wait that only the taker of its slot ends.
            unsafe { parker.deliver() };
        }
        Peer(waiter)
    }

    /// Parks as `side` until a wake, unless `is_ready` says that there is no need. Has `peer` run
    /// next. Returns false if the deadline came first.
    ///
    /// # Safety
    /// No two calls for one side overlap, and `is_ready` neither parks nor panics.
    ///
    /// # Panics
    /// In scheduler context.
    #[inline(always)]
    pub unsafe fn wait(
        &self,
        side: usize,
        peer: Peer,
        wait: &Wait,
        is_ready: impl FnOnce() -> bool,
    ) -> bool {
        if wait.deadline.is_some() {
            return self.wait_in_line(side, peer, *wait, is_ready);
        }
        let parker = Parker::begin(wait).unwrap_or_else(|| wait.refuse());
        let slot = &self.slots[side];
        slot.store(ptr::from_ref(parker).cast_mut(), Release);
        self.monitor.order();
        if is_ready() && self.take(side, parker) {
            parker.end();
            return true;
        }
        peer.run_next();
        // SAFETY: the wait was begun above on the caller's parker.
        unsafe { parker.park(None) };
        true
    }

    #[inline(never)]
    fn wait_in_line(
        &self,
        side: usize,
        peer: Peer,
        wait: Wait,
        is_ready: impl FnOnce() -> bool,
    ) -> bool {
        let guard = self.monitor.lock();
        self.slots[side].store(IN_LINE, Release);
        guard.fence();
        if is_ready() {
            self.slots[side].store(EMPTY, Relaxed);
            return true;
        }
        peer.run_next();
        let is_woken = guard.wait(side, 0, &wait).is_some();
        if !is_woken {
            self.slots[side].store(EMPTY, Relaxed);
        }
        is_woken
    }
}

impl Peer {
    #[inline(always)]
    fn run_next(self) {
        context::with_core(|core| {
            if let (Some(core), Some(peer)) = (core, self.0) {
                core.hand_over(peer);
            }
        });
    }
}
