//! The reader-writer lock.
#![allow(unsafe_code)]

use std::fmt;
#[cfg(not(loom))]
use std::time::Duration;
use std::time::Instant;

use rmi_runtime::const_fn;
use rmi_runtime::raw::waiting::{Awaiting, Mode, Wait, note_locked, note_unlocking, spend};

use crate::gate::{At, Gate, Rules};

// The count is the sum of its holders' requests.
pub(crate) const WRITE: usize = 2;
pub(crate) const UPGRADABLE: usize = 4;
pub(crate) const READ: usize = 8;
/// Turns `UPGRADABLE` into `WRITE`.
const UPGRADE: usize = WRITE.wrapping_sub(UPGRADABLE);

struct Holders;

impl Rules for Holders {
    #[inline]
    fn admits(count: usize, request: usize) -> bool {
        match request {
            READ => count & WRITE == 0 && count.checked_add(READ).is_some(),
            UPGRADABLE => count & (WRITE | UPGRADABLE) == 0,
            UPGRADE => count == UPGRADABLE,
            _ => count == 0,
        }
    }

    /// An upgradable reader is no writer yet, and plain readers cannot keep it out.
    const PASSES: Option<(usize, usize)> = Some((READ, UPGRADABLE));
}

/// A reader-writer lock with `parking_lot`'s API, which parks the thread and not its reactor.
///
/// It serves waiters in order, so neither readers nor writers starve. A thread that reads twice
/// can therefore deadlock with a writer that arrives in between, unless it uses [`ReadRecursive`]. It
/// has no poisoning.
///
/// Whatever takes or upgrades the lock may park, except for the `try_` forms without a timeout.
///
/// ```
/// let map = rmi_sync::RwLock::new(vec![1]);
/// map.write().push(2);
/// assert_eq!(map.read().len(), 2);
/// ```
#[cfg(not(loom))]
pub type RwLock<T> = lock_api::RwLock<RawRwLock, T>;

/// Shares an [`RwLock`] until it is dropped.
#[cfg(not(loom))]
pub type RwLockReadGuard<'a, T> = lock_api::RwLockReadGuard<'a, RawRwLock, T>;

/// Holds an [`RwLock`] alone until it is dropped.
#[cfg(not(loom))]
pub type RwLockWriteGuard<'a, T> = lock_api::RwLockWriteGuard<'a, RawRwLock, T>;

/// Shares an [`RwLock`] with plain readers, and can become its writer.
#[cfg(not(loom))]
pub type RwLockUpgradableReadGuard<'a, T> = lock_api::RwLockUpgradableReadGuard<'a, RawRwLock, T>;

/// An [`RwLockReadGuard`] that has been narrowed to a part of the value.
#[cfg(not(loom))]
pub type MappedRwLockReadGuard<'a, T> = lock_api::MappedRwLockReadGuard<'a, RawRwLock, T>;

/// An [`RwLockWriteGuard`] that has been narrowed to a part of the value.
#[cfg(not(loom))]
pub type MappedRwLockWriteGuard<'a, T> = lock_api::MappedRwLockWriteGuard<'a, RawRwLock, T>;

/// The lock behind [`RwLock`], for use with `lock_api`.
pub struct RawRwLock(Gate<Holders>);

const fn place_of(request: usize) -> At {
    match request {
        UPGRADE => At::Front,
        _ => At::Back,
    }
}

const fn mode_of(request: usize) -> Mode {
    match request {
        READ => Mode::Shared,
        UPGRADABLE => Mode::Upgradable,
        UPGRADE => Mode::Upgrade,
        _ => Mode::Exclusive,
    }
}

impl RawRwLock {
    const_fn! {
        pub(crate) fn new() -> Self {
            Self(Gate::new(0))
        }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn acquire(&self, request: usize, deadline: Option<Instant>) -> bool {
        let reason = match request {
            READ | UPGRADABLE => &"RwLock::read",
            _ => &"RwLock::write",
        };
        let wait = Wait::new(reason).until(deadline);
        spend(1);
        self.noted(
            request,
            self.0.try_enter(request, place_of(request)) || self.queue(request, &wait),
        )
    }

    #[cold]
    fn queue(&self, request: usize, wait: &Wait) -> bool {
        let _awaiting = Awaiting::new(self.address(), mode_of(request), wait);
        self.0.queue(request, place_of(request), wait)
    }

    #[inline]
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    #[track_caller]
    fn noted(&self, request: usize, is_taken: bool) -> bool {
        match request {
            _ if !is_taken => {}
            UPGRADE => {
                note_unlocking(self.address());
                note_locked(self.address(), Mode::Exclusive);
            }
            _ => note_locked(self.address(), mode_of(request)),
        }
        is_taken
    }

    /// Gives up `held`, and keeps the weaker `kept`, which may be 0.
    #[inline]
    #[track_caller]
    pub(crate) fn release(&self, held: usize, kept: usize) {
        note_unlocking(self.address());
        self.noted(kept, kept != 0);
        self.0.leave(kept.wrapping_sub(held));
    }
}

impl fmt::Debug for RawRwLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("RawRwLock { .. }")
    }
}

/// `parking_lot`'s recursive reads of an [`RwLock`], which `lock_api` lacks.
///
/// They go ahead of waiting writers, so a thread that holds a read lock can take another. Writers can
/// therefore starve.
///
/// ```
/// use rmi_sync::{ReadRecursive, RwLock};
///
/// let lock = RwLock::new(1);
/// let outer = lock.read();
/// assert_eq!(*lock.read_recursive(), *outer);
/// ```
#[cfg(not(loom))]
pub trait ReadRecursive<T: ?Sized> {
    /// Parks while a writer holds the lock.
    fn read_recursive(&self) -> RwLockReadGuard<'_, T>;

    /// Fails if a writer holds the lock. Never parks.
    fn try_read_recursive(&self) -> Option<RwLockReadGuard<'_, T>>;

    /// Parks like [`read_recursive`](Self::read_recursive), for at most `timeout`.
    fn try_read_recursive_for(&self, timeout: Duration) -> Option<RwLockReadGuard<'_, T>>;

    /// Parks like [`read_recursive`](Self::read_recursive), until `deadline`.
    fn try_read_recursive_until(&self, deadline: Instant) -> Option<RwLockReadGuard<'_, T>>;
}

#[cfg(not(loom))]
mod traits {
    use std::time::{Duration, Instant};

    use lock_api::GuardNoSend as Guard;
    use rmi_runtime::raw::waiting::{deadline_after, note_failed_try};

    use super::{At, READ, RawRwLock, ReadRecursive, RwLock, RwLockReadGuard};
    use super::{UPGRADABLE, UPGRADE, WRITE, place_of};

    /// A read lock, unless a writer holds the lock. Then the caller holds none, and may stand in line.
    #[track_caller]
    fn pass_waiters<T: ?Sized>(lock: &RwLock<T>) -> Option<RwLockReadGuard<'_, T>> {
        // SAFETY: nothing is unlocked through the raw lock, and the guard gets the share that is taken.
        unsafe {
            let raw = lock.raw();
            let is_taken = raw.noted(READ, raw.0.try_enter(READ, At::Front));
            is_taken.then(|| lock.make_read_guard_unchecked(Guard::new()))
        }
    }

    impl<T: ?Sized> ReadRecursive<T> for RwLock<T> {
        #[track_caller]
        fn read_recursive(&self) -> RwLockReadGuard<'_, T> {
            match pass_waiters(self) {
                Some(guard) => guard,
                None => self.read(),
            }
        }

        #[track_caller]
        fn try_read_recursive(&self) -> Option<RwLockReadGuard<'_, T>> {
            pass_waiters(self).or_else(|| self.try_read())
        }

        #[track_caller]
        fn try_read_recursive_for(&self, timeout: Duration) -> Option<RwLockReadGuard<'_, T>> {
            pass_waiters(self).or_else(|| self.try_read_for(timeout))
        }

        #[track_caller]
        fn try_read_recursive_until(&self, deadline: Instant) -> Option<RwLockReadGuard<'_, T>> {
            pass_waiters(self).or_else(|| self.try_read_until(deadline))
        }
    }

    impl RawRwLock {
        #[inline]
        #[track_caller]
        fn take(&self, request: usize) -> Guard {
            while !self.acquire(request, None) {}
            Guard::new()
        }

        #[inline]
        #[track_caller]
        fn try_take(&self, request: usize) -> Option<Guard> {
            let is_taken = self.0.try_enter(request, place_of(request));
            if !is_taken {
                note_failed_try(self);
            }
            self.noted(request, is_taken).then(Guard::new)
        }

        #[track_caller]
        fn take_until(&self, request: usize, deadline: Option<Instant>) -> Option<Guard> {
            self.acquire(request, deadline).then(Guard::new)
        }

        #[inline]
        fn weaken(&self, held: usize, kept: usize) -> Guard {
            self.release(held, kept);
            Guard::new()
        }
    }

    // SAFETY: `Holders::admits` lets a writer in only alone, and nobody in beside a writer.
    unsafe impl lock_api::RawRwLock for RawRwLock {
        const INIT: Self = Self::new();

        type SharedGuard = Guard;
        type ExclusiveGuard = Guard;

        #[inline]
        #[track_caller]
        fn lock_shared(&self) -> Guard {
            self.take(READ)
        }

        #[inline]
        fn try_lock_shared(&self) -> Option<Guard> {
            self.try_take(READ)
        }

        #[inline]
        unsafe fn unlock_shared(&self, _: Guard) {
            self.release(READ, 0);
        }

        #[inline]
        #[track_caller]
        fn lock_exclusive(&self) -> Guard {
            self.take(WRITE)
        }

        #[inline]
        fn try_lock_exclusive(&self) -> Option<Guard> {
            self.try_take(WRITE)
        }

        #[inline]
        unsafe fn unlock_exclusive(&self, _: Guard) {
            self.release(WRITE, 0);
        }

        fn is_locked(&self) -> bool {
            self.0.count() != 0
        }

        fn is_locked_exclusive(&self) -> bool {
            self.0.count() & WRITE != 0
        }
    }

    // SAFETY: these release just what the plain unlocks do, since every unlock is fair.
    unsafe impl lock_api::RawRwLockFair for RawRwLock {
        unsafe fn unlock_shared_fair(&self, _: Guard) {
            self.release(READ, 0);
        }

        unsafe fn unlock_exclusive_fair(&self, _: Guard) {
            self.release(WRITE, 0);
        }
    }

    // SAFETY: a fair unlock gives up exactly what the plain one does.
    unsafe impl lock_api::RawRwLockUpgradeFair for RawRwLock {
        unsafe fn unlock_upgradable_fair(&self, _: Guard) {
            self.release(UPGRADABLE, 0);
        }
    }

    // SAFETY: the count changes in one step, so no writer gets in between.
    unsafe impl lock_api::RawRwLockDowngrade for RawRwLock {
        unsafe fn downgrade(&self, _: Guard) -> Guard {
            self.weaken(WRITE, READ)
        }
    }

    // SAFETY: a timed call takes the lock by the steps of the plain one, or takes nothing.
    unsafe impl lock_api::RawRwLockTimed for RawRwLock {
        type Duration = Duration;
        type Instant = Instant;

        #[track_caller]
        fn try_lock_shared_for(&self, timeout: Duration) -> Option<Guard> {
            self.take_until(READ, deadline_after(timeout))
        }

        #[track_caller]
        fn try_lock_shared_until(&self, deadline: Instant) -> Option<Guard> {
            self.take_until(READ, Some(deadline))
        }

        #[track_caller]
        fn try_lock_exclusive_for(&self, timeout: Duration) -> Option<Guard> {
            self.take_until(WRITE, deadline_after(timeout))
        }

        #[track_caller]
        fn try_lock_exclusive_until(&self, deadline: Instant) -> Option<Guard> {
            self.take_until(WRITE, Some(deadline))
        }
    }

    // SAFETY: there is one upgradable holder at most, and it upgrades only when it is alone.
    unsafe impl lock_api::RawRwLockUpgrade for RawRwLock {
        type UpgradableGuard = Guard;

        #[track_caller]
        fn lock_upgradable(&self) -> Guard {
            self.take(UPGRADABLE)
        }

        fn try_lock_upgradable(&self) -> Option<Guard> {
            self.try_take(UPGRADABLE)
        }

        unsafe fn unlock_upgradable(&self, _: Guard) {
            self.release(UPGRADABLE, 0);
        }

        #[track_caller]
        unsafe fn upgrade(&self, _: Guard) -> Guard {
            self.take(UPGRADE)
        }

        unsafe fn try_upgrade(&self, held: Guard) -> Result<Guard, Guard> {
            self.try_take(UPGRADE).ok_or(held)
        }
    }

    // SAFETY: each of these weakens the hold in one step, so no writer gets in between.
    unsafe impl lock_api::RawRwLockUpgradeDowngrade for RawRwLock {
        unsafe fn downgrade_upgradable(&self, _: Guard) -> Guard {
            self.weaken(UPGRADABLE, READ)
        }

        unsafe fn downgrade_to_upgradable(&self, _: Guard) -> Guard {
            self.weaken(WRITE, UPGRADABLE)
        }
    }

    // SAFETY: a timed call takes the lock by the steps of the plain one, or keeps what it had.
    unsafe impl lock_api::RawRwLockUpgradeTimed for RawRwLock {
        #[track_caller]
        fn try_lock_upgradable_for(&self, timeout: Duration) -> Option<Guard> {
            self.take_until(UPGRADABLE, deadline_after(timeout))
        }

        #[track_caller]
        fn try_lock_upgradable_until(&self, deadline: Instant) -> Option<Guard> {
            self.take_until(UPGRADABLE, Some(deadline))
        }

        #[track_caller]
        unsafe fn try_upgrade_for(&self, held: Guard, timeout: Duration) -> Result<Guard, Guard> {
            let deadline = deadline_after(timeout);
            self.take_until(UPGRADE, deadline).ok_or(held)
        }

        #[track_caller]
        unsafe fn try_upgrade_until(&self, held: Guard, until: Instant) -> Result<Guard, Guard> {
            self.take_until(UPGRADE, Some(until)).ok_or(held)
        }
    }
}
