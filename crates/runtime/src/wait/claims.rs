//! Which locks a thread holds, and which lock or thread it waits for: the edges of a deadlock.
//!
//! Locks and tasks are named by their addresses, which are compared and never followed.

use std::panic::Location;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use super::terms::Wait;
use crate::switch::{Parker, context};
use crate::sys::StaticRef;

/// Locks beyond this many at once are not recorded, so a cycle through one is missed.
const MOST_HELD: usize = 6;

/// Addresses leave these bits free.
const MODE_BITS: usize = 7;

/// Counts the waits of OS threads, which no reactor's pulse shows.
pub(crate) static OS_THREAD_WAITS: AtomicU64 = AtomicU64::new(0);

/// How a lock is held, or what a wait is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// A mutex, or a write lock.
    Exclusive,
    /// A read lock.
    Shared,
    /// An upgradable read lock.
    Upgradable,
    /// The wait of an upgradable holder for the readers to leave.
    Upgrade,
    /// The end of a task, or of a scope's tasks.
    End,
    /// Any of the waits, with a deadline.
    Timed,
}

fn unpack(word: usize) -> (usize, Mode) {
    use Mode::*;
    let modes = [Exclusive, Shared, Upgradable, Upgrade, End];
    (
        word & !MODE_BITS,
        modes.get(word & MODE_BITS).copied().unwrap_or(Timed),
    )
}

/// Only the parker's owner writes these, except as noted.
pub(crate) struct Claims {
    awaited: AtomicUsize,
    /// Tells one wait from the next.
    waits: AtomicU32,
    /// The wait that has been reported as part of a deadlock. Watchdogs write this.
    pub(crate) reported: AtomicU32,
    /// Slots in use. One in the middle may be 0.
    count: AtomicU32,
    unrecorded: AtomicU32,
    held: [(AtomicUsize, StaticRef<Location<'static>>); MOST_HELD],
}

impl Claims {
    pub(super) fn new() -> Self {
        Self {
            awaited: AtomicUsize::new(0),
            waits: AtomicU32::new(0),
            reported: AtomicU32::new(0),
            count: AtomicU32::new(0),
            unrecorded: AtomicU32::new(0),
            held: std::array::from_fn(|_| (AtomicUsize::new(0), StaticRef::none())),
        }
    }

    /// The number of the present wait, and what it is for.
    pub(crate) fn awaited(&self) -> Option<(u32, usize, Mode)> {
        let number = self.waits.load(Acquire);
        let (address, mode) = unpack(self.awaited.load(Acquire));
        (address != 0).then_some((number, address, mode))
    }

    pub(crate) fn held(
        &self,
    ) -> impl Iterator<Item = (usize, Mode, Option<&'static Location<'static>>)> {
        let slots = self.held.iter().take(self.count.load(Relaxed) as usize);
        let locks = slots.map(|(word, at)| (unpack(word.load(Relaxed)), at.get()));
        locks.filter_map(|((address, mode), at)| (address != 0).then_some((address, mode, at)))
    }

    /// Forgets the guards that a task has leaked.
    #[inline]
    pub(super) fn clear(&self) {
        self.count.store(0, Relaxed);
        self.unrecorded.store(0, Relaxed);
    }

    #[inline(always)]
    fn add(&self, count: u32, lock: usize, caller: &'static Location<'static>) {
        let Some((word, at)) = self.held.get(count as usize) else {
            return self
                .unrecorded
                .store(self.unrecorded.load(Relaxed) + 1, Relaxed);
        };
        word.store(lock, Relaxed);
        at.set(Some(caller));
        self.count.store(count + 1, Relaxed);
    }

    #[inline]
    fn remove(&self, address: usize) -> bool {
        let count = self.count.load(Relaxed) as usize;
        let is_it = |(word, _): &(AtomicUsize, _)| word.load(Relaxed) & !MODE_BITS == address;
        let Some(position) = self.held.iter().take(count).rposition(is_it) else {
            return false;
        };
        let (slot, last) = (&self.held[position], &self.held[count - 1]);
        if position + 1 < count {
            slot.0.store(last.0.load(Relaxed), Relaxed);
            slot.1.set(last.1.get());
        }
        self.count.store(count as u32 - 1, Relaxed);
        true
    }

    /// Two threads of one reactor can pass a guard between them (invariant 10). The record of the one
    /// that took the lock must not outlast it.
    #[cold]
    fn release_unknown(&self, address: usize) {
        if let Some(left) = self.unrecorded.load(Relaxed).checked_sub(1) {
            return self.unrecorded.store(left, Relaxed);
        }
        forget_everywhere(address);
    }
}

#[cold]
fn forget_everywhere(address: usize) {
    for (word, _) in Parker::all().flat_map(|parker| &parker.label.claims.held) {
        let _ = word.try_update(Relaxed, Relaxed, |it| {
            (it & !MODE_BITS == address).then_some(0)
        });
    }
}

#[inline(always)]
fn own() -> Option<&'static Parker> {
    if cfg!(loom) {
        None
    } else {
        Parker::of_caller()
    }
}

/// Scheduler context never waits, but it can release a lock that a thread has taken.
#[inline(always)]
fn with_own(f: impl FnOnce(&Claims)) {
    std::thread_local!(static OF_SCHEDULER: Claims = Claims::new());
    match own() {
        Some(parker) => f(&parker.label.claims),
        None if cfg!(loom) => {}
        None => OF_SCHEDULER.with(f),
    }
}

/// The caller's, if it is a thread and holds this many locks.
#[inline(always)]
fn of_thread_holding(count: u32) -> Option<&'static Claims> {
    let claims = &context::current()?.label.claims;
    (!cfg!(loom) && claims.count.load(Relaxed) == count).then_some(claims)
}

/// Records that the caller has taken the lock at `address`.
#[inline(always)]
#[track_caller]
pub fn note_locked(address: usize, mode: Mode) {
    #[inline(never)]
    fn in_general(word: usize, caller: &'static Location<'static>) {
        with_own(|claims| claims.add(claims.count.load(Relaxed), word, caller));
    }
    let (word, caller) = (address | mode as usize, Location::caller());
    match of_thread_holding(0) {
        Some(claims) => claims.add(0, word, caller),
        None => in_general(word, caller),
    }
}

/// Comes before the lock at `address` is released.
#[inline(always)]
pub fn note_unlocking(address: usize) {
    #[inline(never)]
    fn in_general(address: usize) {
        with_own(|claims| {
            if !claims.remove(address) {
                claims.release_unknown(address);
            }
        });
    }
    match of_thread_holding(1).filter(|it| it.held[0].0.load(Relaxed) & !MODE_BITS == address) {
        Some(claims) => claims.count.store(0, Relaxed),
        None => in_general(address),
    }
}

/// Says what the caller waits for, until it is dropped. It covers one park.
#[must_use]
pub struct Awaiting(Option<&'static Claims>);

impl Awaiting {
    /// `wait` gives the deadline.
    pub fn new(address: usize, mode: Mode, wait: &Wait) -> Self {
        let mode = wait.deadline.map_or(mode, |_| Mode::Timed);
        Self(own().map(|parker| {
            let claims = &parker.label.claims;
            claims
                .waits
                .store(claims.waits.load(Relaxed).wrapping_add(1), Release);
            claims.awaited.store(address | mode as usize, Release);
            if parker.is_os_thread() {
                OS_THREAD_WAITS.fetch_add(1, Release);
            }
            claims
        }))
    }
}

impl Drop for Awaiting {
    fn drop(&mut self) {
        if let Some(claims) = self.0 {
            claims.awaited.store(0, Release);
        }
    }
}
