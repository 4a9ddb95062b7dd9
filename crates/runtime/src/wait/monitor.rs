//! State and lines of waiters under one short lock. Every blocking primitive is safe code on this.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;

use super::line::{Choice, Claimed, Kind, Line, Node};
use super::lock::{Held, Lock};
use super::parking::Waiting;
use super::terms::Wait;
use crate::const_fn;
use crate::switch::{Parker, context};
use crate::sys::model::fence;

/// Uses that take no lock count toward a bias in batches of this many. It is a prime, so that a sample
/// does not keep step with a loop.
pub(super) const COUNT_EVERY: u32 = if cfg!(loom) { 1 } else { 257 };

/// A value, and `LINES` lines of threads that wait for it to change.
///
/// The lock spins, so a holder does a few instructions' work and runs none of the users' code.
/// A waiter leaves a *note* for wakers to read, and its waker leaves it a *reply*.
pub struct Monitor<T, const LINES: usize = 1>(Lock<Inner<T, LINES>>);

#[repr(C)]
pub(super) struct Inner<T, const LINES: usize> {
    /// Waiters elsewhere that the present holder has woken.
    claimed: Claimed,
    pub(super) lines: [Line; LINES],
    value: T,
}

impl<T, const LINES: usize> std::panic::RefUnwindSafe for Monitor<T, LINES> {}
impl<T, const LINES: usize> std::panic::UnwindSafe for Monitor<T, LINES> {}

impl<T, const LINES: usize> Monitor<T, LINES> {
    const_fn! {
        /// A monitor with empty lines.
        pub fn new(value: T) -> Self {
            Self(Lock::new(Inner { claimed: Claimed::NONE, lines: [Line::EMPTY; LINES], value }))
        }
    }

    /// Takes the lock. Never parks.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T, LINES> {
        Guard {
            held: ManuallyDrop::new(self.0.lock()),
        }
    }

    /// See [`Lock::order`].
    #[inline(always)]
    pub(super) fn order(&self) {
        self.0.order();
    }

    /// See [`Lock::is_ordered`].
    #[inline(always)]
    pub(super) fn is_ordered(&self) -> bool {
        self.0.is_ordered()
    }

    #[inline]
    pub(super) fn count_uses(&self, uses: u32) {
        self.0.count_uses(uses);
    }

    /// Orders the caller's stores before its loads, toward any holder of the lock that makes a `SeqCst`
    /// fence. It is free while the lock is biased to the caller, and counts toward such a bias.
    #[inline(always)]
    pub fn order_toward_holders(&self) {
        if !self.is_ordered() {
            self.fence_and_count();
        }
    }

    /// The count is a sample of the OS thread's calls, so that most of them write no shared memory.
    #[inline(never)]
    fn fence_and_count(&self) {
        std::thread_local!(static CALLS: Cell<u32> = const { Cell::new(0) });
        fence(SeqCst);
        CALLS.set(CALLS.get().wrapping_add(1));
        if CALLS.get().is_multiple_of(COUNT_EVERY) {
            self.count_uses(COUNT_EVERY);
        }
    }

    pub(crate) fn wait_until_released(&self) {
        self.0.wait_until_released();
    }
}

/// Access to a monitor. The threads that it wakes are delivered after the lock is released.
pub struct Guard<'a, T, const LINES: usize = 1> {
    pub(super) held: ManuallyDrop<Held<'a, Inner<T, LINES>>>,
}

impl<T, const LINES: usize> Drop for Guard<'_, T, LINES> {
    /// Kept this small, with a guard of two words, so that the compiler inlines it and keeps the
    /// guard in registers. Otherwise the queues are several times slower.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let held = unsafe { ManuallyDrop::take(&mut self.held) };
        if held.claimed.is_empty() {
            drop(held);
        } else {
            release_and_deliver(held);
        }
    }
}

#[inline(never)]
fn release_and_deliver<T, const LINES: usize>(mut held: Held<'_, Inner<T, LINES>>) {
    let claimed = mem::take(&mut held.claimed);
    drop(held);
    drop(claimed);
}

impl<T, const LINES: usize> Guard<'_, T, LINES> {
    #[inline(always)]
    fn claim(
        &mut self,
        line: usize,
        reply: usize,
        choose: impl FnMut(&Node) -> Choice,
        proceed: impl FnMut(&Node) -> bool,
    ) {
        let Inner { claimed, lines, .. } = &mut **self.held;
        lines[line].claim(claimed, reply, choose, proceed);
    }

    /// Whether nobody stands in `line`. A waiter that has timed out may still stand there.
    #[inline(always)]
    pub fn is_empty(&self, line: usize) -> bool {
        self.held.lines[line].is_empty()
    }

    /// The notes of those in `line`, from the front.
    pub fn notes(&self, line: usize) -> impl Iterator<Item = usize> {
        self.held.lines[line].iter().map(Node::note)
    }

    /// Whether [`wake_one`](Self::wake_one) would find somebody other than the caller.
    pub fn has_waiter(&self, line: usize) -> bool {
        let caller = Parker::of_caller().map_or(ptr::null(), ptr::from_ref);
        self.held.lines[line].iter().any(|node| {
            !node.is_watching() && node.parker().is_waiting() && !ptr::eq(node.parker(), caller)
        })
    }

    /// Wakes the first waiter, and any watchers before it. Returns its note.
    #[inline(always)]
    pub fn wake_one(&mut self, line: usize, reply: usize) -> Option<usize> {
        #[inline(never)]
        fn wake_any(line: &mut Line, claimed: &mut Claimed, reply: usize) -> Option<usize> {
            line.claim_first(claimed, reply, |_| true)
        }
        let Inner { claimed, lines, .. } = &mut **self.held;
        let line = &mut lines[line];
        if line.is_empty() {
            return None;
        }
        line.claim_sole(claimed, reply)
            .or_else(|| wake_any(line, claimed, reply))
    }

    /// Like [`wake_one`](Self::wake_one), but passes over waiters whose note `accept` refuses.
    #[inline(always)]
    pub fn wake_first(
        &mut self,
        line: usize,
        reply: usize,
        accept: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let Inner { claimed, lines, .. } = &mut **self.held;
        lines[line].claim_first(claimed, reply, accept)
    }

    /// Wakes waiters from the front while `admit` accepts their notes, passing over those that `skip`
    /// accepts. Calls `admitted` with the note of each one that had not timed out.
    pub fn wake_while(
        &mut self,
        line: usize,
        admit: impl Fn(usize) -> bool,
        skip: impl Fn(usize) -> bool,
        mut admitted: impl FnMut(usize),
    ) {
        let choose = |node: &Node| match admit(node.note()) || !node.parker().is_waiting() {
            true => Choice::Take,
            false if skip(node.note()) => Choice::Skip,
            false => Choice::Stop,
        };
        self.claim(line, 0, choose, |node| {
            admitted(node.note());
            true
        });
    }

    /// Wakes everybody in `line` with the reply 0, and returns how many that was.
    #[inline]
    pub fn wake_all(&mut self, line: usize) -> usize {
        let mut woken = 0;
        let count = |_: &Node| {
            woken += 1;
            true
        };
        self.claim(line, 0, |_| Choice::Take, count);
        woken
    }

    /// Wakes the watchers in `line`.
    pub fn wake_watchers(&mut self, line: usize) {
        let choose = |node: &Node| match node.is_watching() {
            true => Choice::Take,
            false => Choice::Skip,
        };
        self.claim(line, 0, choose, |_| true);
    }

    /// See [`Lock::order`].
    #[inline(always)]
    pub(super) fn fence(&self) {
        self.held.fence();
    }

    /// Asks that the thread last woken from `line` run next, if it is ready on this reactor. A
    /// caller that is about to wait for that thread's work calls this.
    #[inline(always)]
    pub fn hand_over(&self, line: usize) {
        if let Some(peer) = self.held.lines[line].last_woken
            && let Some(core) = context::core_of(peer)
        {
            core.hand_over(peer);
        }
    }

    /// Releases the lock and parks at the back of `line`. Returns the reply, or `None` if the
    /// deadline came first.
    ///
    /// # Panics
    /// In scheduler context.
    #[inline(always)]
    pub fn wait(self, line: usize, note: usize, wait: &Wait) -> Option<usize> {
        self.stand(line, note, false, false, wait)
    }

    /// Like [`wait`](Self::wait), at the front of the line.
    pub fn wait_at_front(self, line: usize, note: usize, wait: &Wait) -> Option<usize> {
        self.stand(line, note, true, false, wait)
    }

    /// Like [`wait`](Self::wait), as a watcher, whose wake is not taken from a waiter.
    pub fn watch(self, line: usize, wait: &Wait) -> Option<usize> {
        self.stand(line, 0, false, true, wait)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn stand(
        mut self,
        line: usize,
        note: usize,
        at_front: bool,
        watching: bool,
        wait: &Wait,
    ) -> Option<usize> {
        assert!(line < LINES);
        if wait.is_over() {
            return None;
        }
        let Some(waiting) = Waiting::begin(wait) else {
            drop(self);
            wait.refuse()
        };
        let kind = match (watching, wait.deadline) {
            (true, _) => Kind::Watching,
            (false, Some(_)) => Kind::Shared,
            (false, None) => Kind::Sole,
        };
        let (lock, parker) = (self.held.source(), waiting.parker());
        // SAFETY: the wait has begun on the caller's parker, and a parked thread is never unwound
        // (invariant 5), so the node has a reply or is removed before the parker's next wait (rule L1).
        unsafe {
            let node = parker.node.fill(Node::new(parker, note, kind));
            self.held.lines[line].insert(node, at_front);
            drop(self);
            waiting.park(wait.deadline);
            let reply = node.reply();
            if reply.is_none() {
                lock.leave(line, node);
            }
            reply
        }
    }
}

/// A monitor's lock, whatever its type.
pub(super) trait Lines {
    /// # Safety
    /// The node was inserted into this line.
    unsafe fn leave(&self, line: usize, node: &Node);
}

impl<T, const LINES: usize> Lines for Lock<Inner<T, LINES>> {
    #[inline(never)]
    unsafe fn leave(&self, line: usize, node: &Node) {
        // SAFETY: the node joined this line, whose lock is taken here (rule L2).
        unsafe { self.lock().lines[line].remove(node) };
    }
}

impl<T, const LINES: usize> Deref for Guard<'_, T, LINES> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.held.value
    }
}

impl<T, const LINES: usize> DerefMut for Guard<'_, T, LINES> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.held.value
    }
}
