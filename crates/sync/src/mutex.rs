//! The mutex.
//!
//! An unlock wakes one waiter, which competes with newcomers: the lock is not left idle while that
//! waiter's reactor gets round to it. A waiter that has been losing for `STARVING_AFTER` is handed the
//! lock instead, so none starves.
//!
//! An unlock is a plain store while one reactor uses the mutex. The waiter pays for the order:
//!
//! ```text
//! waiter, holding the line's lock    unlocker
//! is_queued = true                   is_locked = false
//! fence                              fence, unless the line's lock is biased to it
//! if is_locked: park                 if is_queued: wake a waiter
//! ```
#![allow(unsafe_code)]

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rmi_runtime::const_fn;
use rmi_runtime::raw::waiting::model::{AtomicBool, fence};
use rmi_runtime::raw::waiting::{
    Awaiting, Guard, Mode, Monitor, Wait, note_locked, note_unlocking, now, spend,
};

/// As a waiter's note: hand it the lock. As a reply: the lock has been handed over.
const HAND_OVER: usize = 1;

const STARVING_AFTER: Duration = Duration::from_micros(500);
const SPINS: u32 = if cfg!(loom) { 0 } else { 4 };

/// A mutual-exclusion lock with `parking_lot`'s API. It has no poisoning.
///
/// `lock` parks the thread, not its reactor, so a thread may sleep or wait while it holds one.
/// With std's mutex, a second thread on that reactor would block the reactor for good.
/// `try_lock_for` and `try_lock_until` park too, as do a guard's `bump` and `unlocked`, which lock again.
///
/// ```
/// let total = rmi_sync::Mutex::new(0);
/// *total.lock() += 1;
/// assert_eq!(total.into_inner(), 1);
/// ```
#[cfg(not(loom))]
pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;

/// Holds a [`Mutex`] until it is dropped. It stays with its thread:
///
/// ```compile_fail,E0277
/// static TOTAL: rmi_sync::Mutex<u32> = rmi_sync::Mutex::new(0);
/// let guard = TOTAL.lock();
/// rmi_runtime::spawn(move || drop(guard));
/// ```
#[cfg(not(loom))]
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;

/// A [`MutexGuard`] that has been narrowed to a part of the value.
#[cfg(not(loom))]
pub type MappedMutexGuard<'a, T> = lock_api::MappedMutexGuard<'a, RawMutex, T>;

/// The lock behind [`Mutex`], for use with `lock_api`.
pub struct RawMutex {
    is_locked: AtomicBool,
    /// Somebody may be in line. It changes only under the line's lock.
    is_queued: AtomicBool,
    line: Monitor<()>,
}

impl RawMutex {
    const_fn! {
        pub(crate) fn new() -> Self {
            Self {
                is_locked: AtomicBool::new(false),
                is_queued: AtomicBool::new(false),
                line: Monitor::new(()),
            }
        }
    }

    #[inline]
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    #[track_caller]
    fn noted(&self, is_taken: bool) -> bool {
        if is_taken {
            note_locked(self.address(), Mode::Exclusive);
        }
        is_taken
    }

    #[inline]
    pub(crate) fn try_acquire(&self) -> bool {
        !self.is_locked.load(Relaxed) && self.take()
    }

    #[inline(always)]
    fn take(&self) -> bool {
        let taken = self
            .is_locked
            .compare_exchange(false, true, Acquire, Relaxed);
        taken.is_ok()
    }

    #[inline]
    #[track_caller]
    pub(crate) fn acquire(&self, deadline: Option<Instant>) -> bool {
        spend(1);
        self.noted(self.take() || self.acquire_slow(deadline))
    }

    #[cold]
    #[track_caller]
    fn acquire_slow(&self, deadline: Option<Instant>) -> bool {
        let wait = &Wait::new(&"Mutex::lock").until(deadline);
        let mut first_parked: Option<Instant> = None;
        loop {
            // Briefly, since a holder on this reactor cannot run meanwhile.
            let is_first_in_line = || self.is_locked.load(Relaxed) && !self.is_queued.load(Relaxed);
            for round in (0..SPINS).take_while(|_| is_first_in_line()) {
                (0..1 << round).for_each(|_| std::hint::spin_loop());
            }
            if self.try_acquire() {
                return true;
            }
            let now = now();
            let _awaiting = Awaiting::new(self.address(), Mode::Exclusive, wait);
            let line = self.line.lock();
            self.is_queued.store(true, Relaxed);
            fence(SeqCst);
            if !self.is_locked.load(Relaxed) {
                self.is_queued.store(!line.is_empty(0), Relaxed);
                continue;
            }
            let is_starving =
                first_parked.is_some_and(|at| cfg!(loom) || now - at > STARVING_AFTER);
            let note = usize::from(is_starving) * HAND_OVER;
            let reply = match first_parked {
                Some(_) => line.wait_at_front(0, note, wait),
                None => line.wait(0, note, wait),
            };
            match reply {
                None => return false,
                Some(reply) if is_starving || reply == HAND_OVER => return true,
                Some(_) => first_parked = first_parked.or(Some(now)),
            }
        }
    }

    /// The caller holds the lock.
    #[inline]
    pub(crate) fn release(&self, is_fair: bool) {
        note_unlocking(self.address());
        if self.is_queued.load(Relaxed) {
            return self.release_slow(is_fair);
        }
        self.is_locked.store(false, Release);
        self.line.order_toward_holders();
        if self.is_queued.load(Relaxed) {
            self.wake_latecomer();
        }
    }

    /// For a waiter that has joined the line during an unlock. If another thread has the mutex by now,
    /// its unlock finds that waiter.
    #[cold]
    fn wake_latecomer(&self) {
        let line = self.line.lock();
        if !line.is_empty(0) && self.try_acquire() {
            self.pass_on(line, false);
        }
    }

    #[cold]
    fn release_slow(&self, is_fair: bool) {
        self.pass_on(self.line.lock(), is_fair);
    }

    fn pass_on(&self, mut line: Guard<'_, ()>, is_fair: bool) {
        let woken = line.wake_one(0, usize::from(is_fair) * HAND_OVER);
        let is_handed_over = woken.is_some_and(|note| is_fair || note == HAND_OVER);
        self.is_queued.store(!line.is_empty(0), Relaxed);
        if !is_handed_over {
            self.is_locked.store(false, Release);
        }
    }
}

impl fmt::Debug for RawMutex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("RawMutex { .. }")
    }
}

#[cfg(not(loom))]
mod traits {
    use lock_api::GuardNoSend;
    use rmi_runtime::raw::waiting::{deadline_after, note_failed_try};

    use super::{Duration, Instant, RawMutex, Relaxed};

    // SAFETY: `is_locked` is set by one acquirer at a time, and only its holder clears or passes it.
    unsafe impl lock_api::RawMutex for RawMutex {
        const INIT: Self = Self::new();

        type Guard = GuardNoSend;

        #[inline]
        #[track_caller]
        fn lock(&self) -> GuardNoSend {
            while !self.acquire(None) {}
            GuardNoSend::new()
        }

        #[inline]
        #[track_caller]
        fn try_lock(&self) -> Option<GuardNoSend> {
            let is_taken = self.noted(self.try_acquire());
            if !is_taken {
                note_failed_try(self);
            }
            is_taken.then(GuardNoSend::new)
        }

        #[inline]
        unsafe fn unlock(&self, _: GuardNoSend) {
            self.release(false);
        }

        fn is_locked(&self) -> bool {
            self.is_locked.load(Relaxed)
        }
    }

    // SAFETY: a fair unlock passes `is_locked` to exactly one waiter, or clears it.
    unsafe impl lock_api::RawMutexFair for RawMutex {
        unsafe fn unlock_fair(&self, _: GuardNoSend) {
            self.release(true);
        }
    }

    // SAFETY: a timed call sets `is_locked` by the steps of the plain one, or takes nothing.
    unsafe impl lock_api::RawMutexTimed for RawMutex {
        type Duration = Duration;
        type Instant = Instant;

        #[track_caller]
        fn try_lock_for(&self, timeout: Duration) -> Option<GuardNoSend> {
            self.acquire(deadline_after(timeout)).then(GuardNoSend::new)
        }

        #[track_caller]
        fn try_lock_until(&self, deadline: Instant) -> Option<GuardNoSend> {
            self.acquire(Some(deadline)).then(GuardNoSend::new)
        }
    }
}
