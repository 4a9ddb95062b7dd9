//! Read-copy-update.
#![cfg(not(loom))]
#![allow(unsafe_code)]

mod hazard;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::Location;
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use rmi_runtime::raw::waiting::{
    Wait, assert_may_park, deadline_after, note_failed_try, now, report_held_guard,
};

use crate::Mutex;

/// Readers tell nobody when they leave, so a writer that waits for them looks again and again.
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

const REPORT_AFTER: Duration = Duration::from_secs(5);

/// A value that is read often and replaced rarely, such as a volume table.
///
/// A reader never waits, writes no cache line that another core writes, and may park while it
/// holds its version. A writer publishes a new version without waiting for readers. An old one is
/// dropped by the first write or [`synchronize`](Self::synchronize) after its last reader has left,
/// and its destructor must not write to the same `Rcu`.
///
/// ```
/// let volumes = rmi_sync::Rcu::new(vec!["a"]);
/// let before = volumes.read();
/// volumes.update(|old| [old.as_slice(), &["b"]].concat());
/// assert_eq!(*before, ["a"]);
/// assert_eq!(*volumes.read(), ["a", "b"]);
/// ```
pub struct Rcu<T> {
    current: AtomicPtr<Version<T>>,
    /// Oldest first. The lock also keeps writers apart.
    retired: Mutex<Vec<Retired<T>>>,
    values: PhantomData<*mut T>,
}

// SAFETY: an `Rcu` owns its versions.
unsafe impl<T: Send> Send for Rcu<T> {}
// SAFETY: a shared `Rcu` lends versions to all threads, and any writer may drop one.
unsafe impl<T: Send + Sync> Sync for Rcu<T> {}

struct Version<T> {
    /// Also gives a version of a zero-sized `T` an address of its own.
    number: u64,
    value: T,
}

/// Owns a version that new readers can no longer reach. Dropping it frees the version, so that
/// must wait until no reader announces it.
struct Retired<T>(NonNull<Version<T>>);

impl<T> Retired<T> {
    fn number(&self) -> u64 {
        // SAFETY: the version lives as long as this does.
        unsafe { self.0.as_ref() }.number
    }
}

impl<T> Drop for Retired<T> {
    fn drop(&mut self) {
        // SAFETY: the version came from a box, and has no readers, as the type requires.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<T> Rcu<T> {
    /// Makes `value` the first version.
    pub fn new(value: T) -> Self {
        Self {
            current: AtomicPtr::new(Box::into_raw(Box::new(Version { number: 0, value }))),
            retired: Mutex::new(Vec::new()),
            values: PhantomData,
        }
    }

    /// The current version, which stays valid until the guard is dropped. Never parks.
    #[inline]
    #[track_caller]
    pub fn read(&self) -> RcuGuard<'_, T> {
        let mut announced = self.current.load(Relaxed);
        let slot = hazard::Slot::new(announced.addr());
        loop {
            // If the version is still current, a writer that retires it will see the slot.
            let current = self.current.load(SeqCst);
            if current == announced {
                return RcuGuard {
                    // SAFETY: `current` is never null.
                    version: unsafe { NonNull::new_unchecked(current) },
                    _slot: slot,
                    rcu: PhantomData,
                };
            }
            announced = current;
            slot.announce(announced.addr());
        }
    }

    /// Publishes `value`. Parks only for another writer.
    #[track_caller]
    pub fn store(&self, value: T) {
        self.update(|_| value);
    }

    /// Publishes what `f` makes of the current version. Writers take turns, so no update is lost.
    /// Parks only for another writer.
    #[track_caller]
    pub fn update(&self, f: impl FnOnce(&T) -> T) {
        let mut retired = self.retired.lock();
        let old = self.current.load(SeqCst);
        // SAFETY: only the holder of the lock retires the current version.
        let (number, value) = unsafe { ((*old).number + 1, f(&(*old).value)) };
        retired.reserve(1);
        let new = Box::into_raw(Box::new(Version { number, value }));
        self.current.store(new, SeqCst);
        retired.extend(NonNull::new(old).map(Retired));
        reclaim(&mut retired);
    }

    /// Parks until the versions that have been replaced so far have no readers, and drops them.
    /// A guard on one of them that is leaked, or that the caller holds, makes it wait for ever. After
    /// five seconds the runtime reports where that guard was taken.
    #[track_caller]
    pub fn synchronize(&self) {
        self.synchronize_until(None);
    }

    /// Parks like [`synchronize`](Self::synchronize), for at most `timeout`. Returns true if it
    /// finished.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> bool {
        self.synchronize_until(deadline_after(timeout))
    }

    /// Drops the replaced versions that have no readers, and returns true if none is left. Never
    /// parks, and so returns false while a writer is at work.
    pub fn try_synchronize(&self) -> bool {
        let is_done = self.retired.try_lock().is_some_and(|mut retired| {
            reclaim(&mut retired);
            retired.is_empty()
        });
        if !is_done {
            note_failed_try(self);
        }
        is_done
    }

    #[track_caller]
    fn synchronize_until(&self, deadline: Option<Instant>) -> bool {
        assert_may_park(&Wait::new(&"Rcu::synchronize"));
        let current = self.read().version().number;
        let mut pause = FIRST_PAUSE;
        let mut report_at = deadline_after(REPORT_AFTER).filter(|_| deadline.is_none());
        loop {
            let locked = match deadline {
                Some(deadline) => self.retired.try_lock_until(deadline),
                None => Some(self.retired.lock()),
            };
            let Some(mut retired) = locked else {
                return false;
            };
            reclaim(&mut retired);
            let is_done = retired.first().is_none_or(|old| old.number() >= current);
            let oldest = retired.first().map(|old| old.0.addr().get());
            drop(retired);
            if !is_done
                && report_at.is_some_and(|at| at <= now())
                && let Some(taken_at) = oldest.and_then(hazard::reader_of)
            {
                report_at = None;
                report_held_guard(taken_at, Location::caller(), REPORT_AFTER);
            }
            let left = deadline.map_or(pause, |at| at.saturating_duration_since(now()));
            if is_done || left.is_zero() {
                return is_done;
            }
            rmi_runtime::sleep(pause.min(left));
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// The current version. No reader can exist meanwhile.
    pub fn get_mut(&mut self) -> &mut T {
        // SAFETY: guards borrow the `Rcu`, so there is none.
        unsafe { &mut (**self.current.get_mut()).value }
    }

    /// The current version.
    pub fn into_inner(mut self) -> T {
        let current = mem::take(self.current.get_mut());
        // SAFETY: the version came from a box, has no readers, and is not dropped again.
        unsafe {
            match has_leaked_guard(current) {
                true => current.read().value,
                false => Box::from_raw(current).value,
            }
        }
    }
}

/// For an `Rcu` that is going. Such a version's memory is never freed, since the guard would hold back any
/// later version at that address.
fn has_leaked_guard<T>(version: *mut Version<T>) -> bool {
    hazard::reader_of(version.addr()).is_some()
}

/// Drops under the writers' lock, so that `synchronize` also waits for another writer's drops.
fn reclaim<T>(retired: &mut Vec<Retired<T>>) {
    let announced = hazard::announced();
    let is_unread = |old: &mut Retired<T>| !announced.contains(&old.0.addr().get());
    retired.extract_if(.., is_unread).for_each(drop);
}

impl<T> Drop for Rcu<T> {
    fn drop(&mut self) {
        let current = NonNull::new(*self.current.get_mut()).map(Retired);
        for version in current.into_iter().chain(self.retired.get_mut().drain(..)) {
            if has_leaked_guard(version.0.as_ptr()) {
                // SAFETY: guards borrow the `Rcu`, so none is in use, and nothing else drops the version.
                unsafe { ManuallyDrop::new(version).0.drop_in_place() };
            }
        }
    }
}

impl<T: Default> Default for Rcu<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: fmt::Debug> fmt::Debug for Rcu<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rcu").field(&*self.read()).finish()
    }
}

/// One version of an [`Rcu`]. It stays with its thread:
///
/// ```compile_fail,E0277
/// let table: &'static _ = Box::leak(Box::new(rmi_sync::Rcu::new(0)));
/// let guard = table.read();
/// rmi_runtime::spawn(move || drop(guard));
/// ```
pub struct RcuGuard<'a, T> {
    version: NonNull<Version<T>>,
    _slot: hazard::Slot,
    rcu: PhantomData<&'a Rcu<T>>,
}

impl<T> RcuGuard<'_, T> {
    #[inline]
    fn version(&self) -> &Version<T> {
        // SAFETY: the slot has announced the version since a moment when it was current.
        unsafe { self.version.as_ref() }
    }
}

impl<T> Deref for RcuGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.version().value
    }
}

impl<T: fmt::Debug> fmt::Debug for RcuGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
