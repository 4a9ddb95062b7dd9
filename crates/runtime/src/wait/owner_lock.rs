//! A lock that costs its owner no atomic instruction, and that a visitor pays for (invariant 2).
//!
//! ```text
//! owner                              visitor, having set `is_visited`
//! is_inside = true                   heavy barrier
//! light barrier                      if is_inside: give up
//! if is_visited: step out and wait
//! ```
//!
//! The barriers pair as two fences do, so at least one of the two sees the other.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::barrier;
use crate::sys::model::{AtomicBool, Backoff, UnsafeCell};

#[repr(align(128))]
struct Shared<T, P> {
    is_inside: AtomicBool,
    is_visited: AtomicBool,
    public: P,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above gives the value to one OS thread at a time.
unsafe impl<T: Send, P: Sync> Sync for Shared<T, P> {}

/// The owner's handle of a value `T`, and of a part `P` that anyone may read without the lock.
pub(crate) struct Owner<T, P> {
    shared: Arc<Shared<T, P>>,
    not_sync: PhantomData<Cell<()>>,
}

/// Anybody else's handle.
pub(crate) struct Visitor<T, P>(Arc<Shared<T, P>>);

/// Clears a flag when it is dropped.
struct Leave<'a>(&'a AtomicBool);

impl Drop for Leave<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl<T, P> Owner<T, P> {
    pub(crate) fn new(value: T, public: P) -> (Self, Visitor<T, P>) {
        let shared = Arc::new(Shared {
            is_inside: AtomicBool::new(false),
            is_visited: AtomicBool::new(false),
            public,
            value: UnsafeCell::new(value),
        });
        let visitor = Visitor(Arc::clone(&shared));
        let not_sync = PhantomData;
        (Self { shared, not_sync }, visitor)
    }

    #[inline(always)]
    pub(crate) fn public(&self) -> &P {
        &self.shared.public
    }

    /// Lends out the value, after any visit that has begun. `f` must not park.
    ///
    /// # Panics
    /// If `f` calls this again.
    #[inline(always)]
    pub(crate) fn with<R>(&self, f: impl FnOnce(&mut T, &P) -> R) -> R {
        let shared = &*self.shared;
        assert!(!shared.is_inside.load(Relaxed), "the owner is inside");
        if !shared.try_enter() {
            shared.wait_and_enter();
        }
        let _leave = Leave(&shared.is_inside);
        // SAFETY: there is one owner, which was not inside, and no visitor is or will be.
        f(unsafe { &mut *shared.value.for_write() }, &shared.public)
    }
}

impl<T, P> Shared<T, P> {
    #[inline(always)]
    fn try_enter(&self) -> bool {
        self.is_inside.store(true, Release);
        barrier::light();
        !self.is_visited.load(Acquire)
    }

    #[cold]
    fn wait_and_enter(&self) {
        let backoff = Backoff::default();
        loop {
            self.is_inside.store(false, Release);
            while self.is_visited.load(Relaxed) {
                backoff.snooze();
            }
            if self.try_enter() {
                return;
            }
        }
    }
}

impl<T, P> Visitor<T, P> {
    pub(crate) fn public(&self) -> &P {
        &self.0.public
    }

    /// Lends out the value, unless somebody has it or the kernel forbids `membarrier`. It never
    /// waits, but the owner may wait for `f`.
    pub(crate) fn try_with<R>(&self, f: impl FnOnce(&mut T, &P) -> R) -> Option<R> {
        let shared = &*self.0;
        let visit = || {
            shared
                .is_visited
                .compare_exchange(false, true, Acquire, Relaxed)
        };
        if !barrier::is_available() || visit().is_err() {
            return None;
        }
        let _leave = Leave(&shared.is_visited);
        barrier::heavy();
        // SAFETY: the owner is outside, and sees `is_visited` before it enters again.
        let lend = || f(unsafe { &mut *shared.value.for_write() }, &shared.public);
        (!shared.is_inside.load(Acquire)).then(lend)
    }
}
