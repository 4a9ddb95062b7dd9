//! The counting semaphore.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::const_fn;
use rmi_runtime::raw::waiting::{Wait, deadline_after, note_failed_try};

use crate::gate::{At, Gate, Rules};

/// The count is twice the free permits.
struct Permits;

impl Rules for Permits {
    #[inline]
    fn admits(count: usize, request: usize) -> bool {
        count >= request.wrapping_neg()
    }
}

#[track_caller]
const fn count_of(permits: usize) -> usize {
    assert!(permits <= Semaphore::MAX_PERMITS, "too many permits");
    permits * 2
}

/// A counting semaphore. It serves waiters in order, so a large request is not starved.
///
/// ```
/// let queue_depth = rmi_sync::Semaphore::new(2);
/// let first = queue_depth.acquire();
/// let _second = queue_depth.acquire();
/// assert!(queue_depth.try_acquire().is_none());
/// drop(first);
/// assert!(queue_depth.try_acquire().is_some());
/// ```
pub struct Semaphore(Gate<Permits>);

impl Semaphore {
    /// The most permits that a semaphore can have. Any call panics if it is given more.
    pub const MAX_PERMITS: usize = usize::MAX >> 3;

    const_fn! {
        /// A semaphore with `permits` free.
        pub fn new(permits: usize) -> Self {
            Self(Gate::new(count_of(permits)))
        }
    }

    /// The permits that are free now.
    pub fn available_permits(&self) -> usize {
        self.0.count() / 2
    }

    /// Adds permits, and wakes those who can have them. Never parks.
    #[track_caller]
    pub fn add_permits(&self, permits: usize) {
        count_of(self.available_permits().saturating_add(permits));
        self.0.leave(count_of(permits));
    }

    /// Parks until it has one permit.
    #[track_caller]
    pub fn acquire(&self) -> SemaphorePermit<'_> {
        self.acquire_many(1)
    }

    /// Parks until it has `permits`, which it takes all at once.
    #[track_caller]
    pub fn acquire_many(&self, permits: usize) -> SemaphorePermit<'_> {
        self.acquire_until(permits, None)
            .expect("the wait has no deadline")
    }

    /// Takes a permit if one is free and nobody is waiting. Never parks.
    pub fn try_acquire(&self) -> Option<SemaphorePermit<'_>> {
        self.try_acquire_many(1)
    }

    /// Like [`try_acquire`](Self::try_acquire), for several permits.
    #[track_caller]
    pub fn try_acquire_many(&self, permits: usize) -> Option<SemaphorePermit<'_>> {
        let is_taken = self.0.try_enter(count_of(permits).wrapping_neg(), At::Back);
        if !is_taken {
            note_failed_try(self);
        }
        is_taken.then(|| SemaphorePermit(self, permits))
    }

    /// Parks until it has one permit, for at most `timeout`.
    #[track_caller]
    pub fn acquire_timeout(&self, timeout: Duration) -> Option<SemaphorePermit<'_>> {
        self.acquire_many_timeout(1, timeout)
    }

    /// Parks until it has `permits`, for at most `timeout`.
    #[track_caller]
    pub fn acquire_many_timeout(
        &self,
        permits: usize,
        timeout: Duration,
    ) -> Option<SemaphorePermit<'_>> {
        self.acquire_until(permits, deadline_after(timeout))
    }

    /// Parks like [`acquire`](Self::acquire), for a permit that can move to a new thread.
    #[track_caller]
    pub fn acquire_owned(self: &Arc<Self>) -> OwnedSemaphorePermit {
        self.acquire().into_owned(self)
    }

    /// Like [`try_acquire`](Self::try_acquire), for a permit that can move to a new thread.
    pub fn try_acquire_owned(self: &Arc<Self>) -> Option<OwnedSemaphorePermit> {
        Some(self.try_acquire()?.into_owned(self))
    }

    #[track_caller]
    fn acquire_until(
        &self,
        permits: usize,
        deadline: Option<Instant>,
    ) -> Option<SemaphorePermit<'_>> {
        let wait = Wait::new(&"Semaphore::acquire").until(deadline);
        let request = count_of(permits).wrapping_neg();
        let is_taken = self.0.enter(request, At::Back, wait);
        is_taken.then(|| SemaphorePermit(self, permits))
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore")
            .field("available_permits", &self.available_permits())
            .finish()
    }
}

/// Permits of a [`Semaphore`], which return to it when this is dropped.
#[derive(Debug)]
#[must_use = "dropping a permit releases it"]
pub struct SemaphorePermit<'a>(&'a Semaphore, usize);

impl SemaphorePermit<'_> {
    /// Lets permits that were taken in any way move to a new thread.
    ///
    /// # Panics
    /// If they are not `semaphore`'s.
    #[track_caller]
    pub fn into_owned(self, semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
        let is_theirs = std::ptr::eq(self.0, &**semaphore);
        assert!(is_theirs, "these permits belong to another semaphore");
        let owned = OwnedSemaphorePermit(Arc::clone(semaphore), self.1);
        self.forget();
        owned
    }

    /// Keeps the permits from returning.
    pub fn forget(self) {
        std::mem::forget(self);
    }
}

impl Drop for SemaphorePermit<'_> {
    fn drop(&mut self) {
        self.0.0.leave(count_of(self.1));
    }
}

/// Like [`SemaphorePermit`], for a semaphore in an `Arc`.
#[derive(Debug)]
#[must_use = "dropping a permit releases it"]
pub struct OwnedSemaphorePermit(Arc<Semaphore>, usize);

impl OwnedSemaphorePermit {
    /// Keeps the permits from returning.
    pub fn forget(mut self) {
        self.1 = 0;
    }
}

impl Drop for OwnedSemaphorePermit {
    fn drop(&mut self) {
        drop(SemaphorePermit(&self.0, self.1));
    }
}
