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

use super::monitor::{COUNT_EVERY, Monitor};
use super::parking::Waiting;
use super::terms::Wait;
use crate::switch::{Parker, Running, context};
use crate::sys::model::AtomicPtr;

const EMPTY: *mut Parker = ptr::null_mut();
/// The waiter is in the monitor's line. Whoever ends that wait clears this. No parker's address has the
/// top bit set, so one test tells the three apart.
const IN_LINE: *mut Parker = ptr::without_provenance_mut(usize::MAX);

/// The waits of sides 0 and 1.
#[repr(C)]
pub struct Pair {
    slots: [AtomicPtr<Parker>; 2],
    monitor: Monitor<(), 2>,
}

/// What one side remembers of the other.
#[derive(Default)]
pub struct Peer {
    /// The thread that it last woke. It is only a hint.
    woken: Option<&'static Parker>,
    /// Its wakes without a bias, wrapping.
    wakes: u32,
}

/// How a [`Pair`]'s wait has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ended {
    /// The thread took its step, still had to wait, and has been woken. From its first wake on, the other
    /// side sees the step.
    Woken,
    /// It is worth another look, for any other reason.
    Otherwise,
    /// The deadline came first.
    TimedOut,
}

impl Default for Pair {
    fn default() -> Self {
        Self {
            slots: [EMPTY; 2].map(AtomicPtr::new),
            monitor: Monitor::new(()),
        }
    }
}

/// `waiter` is from a slot that is not empty.
#[inline(always)]
fn parker_at(waiter: *mut Parker) -> Option<&'static Parker> {
    // SAFETY: anything else in a slot is a parker, and those are never freed (rule P1).
    (waiter.addr() as isize >= 0).then(|| unsafe { &*waiter })
}

impl Pair {
    /// Ends the wait of `side`, if it has one, after the caller has written what that waits for.
    ///
    /// # Safety
    /// No two calls for one side overlap.
    #[inline(always)]
    pub unsafe fn wake(&self, side: usize, peer: &mut Peer) {
        if self.monitor.is_ordered() {
            let waiter = self.slots[side].load(Acquire);
            if waiter == EMPTY || self.wake_here(side, waiter, peer) {
                return;
            }
        }
        self.wake_in_general(side, peer);
    }

    /// Says whether `waiter`, which is in the slot, was an ordinary thread of the caller's reactor.
    #[inline(always)]
    fn wake_here(&self, side: usize, waiter: *mut Parker, peer: &mut Peer) -> bool {
        let Some(parker) = parker_at(waiter) else {
            return false;
        };
        let Some(core) = context::core_of(parker) else {
            return false;
        };
        // A waiter of this reactor is suspended, so only this call can empty its slot.
        self.slots[side].store(EMPTY, Relaxed);
        peer.woken = Some(parker);
        core.make_ordinary(parker);
        true
    }

    #[inline(never)]
    fn wake_in_general(&self, side: usize, peer: &mut Peer) {
        self.monitor.order();
        let waiter = self.slots[side].load(Acquire);
        if waiter != EMPTY && !self.wake_here(side, waiter, peer) {
            peer.woken = self.wake_elsewhere(side, parker_at(waiter));
        }
        peer.wakes = peer.wakes.wrapping_add(1);
        if peer.wakes.is_multiple_of(COUNT_EVERY) {
            self.monitor.count_uses(COUNT_EVERY);
        }
    }

    /// Of the waiter and its waker, one gets the parker. If the waker fails, any later wait has begun
    /// after its fence, and so sees the condition.
    #[inline]
    fn take(&self, side: usize, parker: &Parker) -> bool {
        let parker = ptr::from_ref(parker).cast_mut();
        let taken = self.slots[side].compare_exchange(parker, EMPTY, AcqRel, Relaxed);
        taken.is_ok()
    }

    /// `waiter` is `None` for one in the line. Returns the one that was woken.
    fn wake_elsewhere(
        &self,
        side: usize,
        waiter: Option<&'static Parker>,
    ) -> Option<&'static Parker> {
        let Some(parker) = waiter else {
            let mut guard = self.monitor.lock();
            if guard.wake_one(side, 0).is_some() {
                self.slots[side].store(EMPTY, Relaxed);
            }
            return guard.held.lines[side].last_woken;
        };
        if self.take(side, parker) {
            parker.claim_alone();
            // SAFETY: it is in a wait that only the taker of its slot ends (invariant 4).
            unsafe { parker.deliver() };
        }
        waiter
    }

    /// Parks as `side` until a wake, and has `peer` run next. A wait with no deadline calls `step` once it is
    /// sure not to be refused.
    ///
    /// The caller has just found `is_ready` false, and has neither switched nor used the pair since. So
    /// under a bias it is not asked again: whoever makes it true revokes the bias, and then finds the
    /// slot full.
    ///
    /// # Safety
    /// No two calls for one side overlap, and the closures neither park nor panic.
    ///
    /// # Panics
    /// In scheduler context.
    #[inline(always)]
    pub unsafe fn wait(
        &self,
        side: usize,
        peer: &Peer,
        wait: &Wait,
        step: impl FnOnce(),
        is_ready: impl FnOnce() -> bool,
    ) -> Ended {
        if wait.deadline.is_some() {
            return match self.wait_in_line(side, peer, *wait, is_ready) {
                true => Ended::Otherwise,
                false => Ended::TimedOut,
            };
        }
        let Some(thread) = Running::thread() else {
            self.wait_as_os_thread(side, *wait, step, is_ready);
            return Ended::Otherwise;
        };
        let parker = thread.parker();
        thread.begin(wait);
        step();
        self.slots[side].store(ptr::from_ref(parker).cast_mut(), Release);
        if !self.monitor.is_ordered() && self.takes_back(side, parker, is_ready) {
            parker.end();
            return Ended::Otherwise;
        }
        peer.run_next();
        thread.suspend();
        parker.end();
        Ended::Woken
    }

    /// Follows the filling of the slot, and says whether the wait is needless after all.
    #[inline(always)]
    fn takes_back(&self, side: usize, parker: &Parker, is_ready: impl FnOnce() -> bool) -> bool {
        self.monitor.order();
        is_ready() && self.take(side, parker)
    }

    #[cold]
    fn wait_as_os_thread(
        &self,
        side: usize,
        wait: Wait,
        step: impl FnOnce(),
        is_ready: impl FnOnce() -> bool,
    ) {
        let waiting = Waiting::begin(&wait).unwrap_or_else(|| wait.refuse());
        let parker = waiting.parker();
        step();
        self.slots[side].store(ptr::from_ref(parker).cast_mut(), Release);
        match self.takes_back(side, parker, is_ready) {
            true => parker.end(),
            false => waiting.park(None),
        }
    }

    #[inline(never)]
    fn wait_in_line(
        &self,
        side: usize,
        peer: &Peer,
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
    fn run_next(&self) {
        if let Some(peer) = self.woken
            && let Some(core) = context::core_of(peer)
        {
            core.hand_over(peer);
        }
    }
}
