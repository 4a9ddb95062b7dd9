//! A spin lock for a few instructions' work, which costs no atomic instruction while only one
//! reactor uses it.
//!
//! An atomic read-modify-write costs as much as a whole thread switch, and most queues join
//! threads of one reactor. So a lock that one reactor has taken many times in a row is *biased*
//! to it. Anyone else first *revokes* the bias, which is slow, and doubles the streak that the
//! next bias needs. A lock that is really shared soon stays unbiased.
//!
//! ```text
//! owner                              revoker, holding `locked`
//! me.holding = lock                  owner = REVOKING
//! light barrier                      heavy barrier
//! if owner is still me: enter        wait until me.holding != lock
//! ```
//!
//! The barriers pair as two fences do, so the owner sees the revocation or the revoker sees the
//! owner inside. `holding` belongs to the reactor and not to the lock, or a delayed former owner
//! could overwrite its successor's mark.
//!
//! Unsafe code cites these rules:
//!
//! - **B1.** One OS thread at a time is inside: through its bias, or holding `locked` with no bias left.
//! - **B2.** The streak belongs to the holder of `locked`.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::const_fn;
use crate::switch::BiasOwner;
use crate::sys::barrier;
use crate::sys::model::{AtomicBool, AtomicPtr, Backoff, UnsafeCell, fence};

/// A streak whose atomic instructions cost about as much as one revocation.
const FIRST_STREAK: u32 = if cfg!(loom) { 1 } else { 1024 };
const MOST_DOUBLINGS: u8 = 21;

const NOBODY: *mut BiasOwner = ptr::without_provenance_mut(1);
const REVOKING: *mut BiasOwner = ptr::without_provenance_mut(2);

/// The part of a lock that does not depend on its value.
struct RawLock {
    /// A reactor, `NOBODY` or `REVOKING`. Written only while `locked` is held.
    owner: AtomicPtr<BiasOwner>,
    locked: AtomicBool,
    /// Guarded by `locked`.
    streak: UnsafeCell<Streak>,
}

#[repr(C, packed)]
struct Streak {
    length: u32,
    /// The tag of the reactor that the streak belongs to.
    taker: u16,
    doublings: u8,
}

impl RawLock {
    #[inline(always)]
    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Returns the caller if it entered through its bias.
    #[inline(always)]
    fn lock(&self) -> Option<&'static BiasOwner> {
        let me = BiasOwner::of_caller();
        if self.owner.load(Relaxed) == BiasOwner::id(me) {
            // SAFETY: `owner` is never null, so the caller is a reactor (rule B1).
            let me = unsafe { me.unwrap_unchecked() };
            if me.holding.load(Relaxed) == 0 {
                me.holding.store(self.address(), Release);
                barrier::light();
                if self.owner.load(Acquire) == BiasOwner::id(Some(me)) {
                    return Some(me);
                }
                me.holding.store(0, Release);
            }
        }
        self.lock_unbiased();
        None
    }

    #[inline(never)]
    fn lock_unbiased(&self) {
        let try_lock = || self.locked.compare_exchange(false, true, Acquire, Relaxed);
        while try_lock().is_err() {
            let backoff = Backoff::default();
            while {
                backoff.snooze();
                self.locked.load(Relaxed)
            } {}
        }
        if self.owner.load(Relaxed) != NOBODY {
            self.revoke();
        }
    }

    #[inline(always)]
    fn order_unbiased(&self) {
        fence(SeqCst);
        // An owner elsewhere skips its fence, so it has to be revoked.
        if self.owner.load(Acquire) != NOBODY {
            self.take_away_bias();
        }
    }

    #[cold]
    #[inline(never)]
    fn take_away_bias(&self) {
        self.lock_unbiased();
        // SAFETY: that has taken `locked` (rule B2).
        unsafe { self.unlock_unbiased() };
    }

    #[cold]
    fn revoke(&self) {
        let owner = self.owner.load(Relaxed);
        // The owner itself comes here while it is inside another lock.
        if owner != BiasOwner::id(BiasOwner::of_caller()) {
            self.owner.store(REVOKING, Relaxed);
            barrier::heavy();
            // SAFETY: `locked` is held (rule B2).
            let streak = unsafe { &mut *self.streak.for_write() };
            streak.doublings = MOST_DOUBLINGS.min(streak.doublings + 1);
        }
        // SAFETY: `REVOKING` is only seen without `locked`, so this is an owner, which is never freed
        // (rule B1).
        let holding = unsafe { &(*owner).holding };
        let backoff = Backoff::default();
        while holding.load(Acquire) == self.address() {
            backoff.snooze();
        }
        self.owner.store(NOBODY, Release);
    }

    /// Adds to the caller's streak, and says whether that has earned a bias.
    ///
    /// # Safety
    /// The caller holds `locked`.
    unsafe fn lengthen_streak(&self, uses: u32) -> bool {
        // SAFETY: the caller holds `locked` (rule B2).
        let streak = unsafe { &mut *self.streak.for_write() };
        let me = BiasOwner::of_caller();
        let taker = me.map_or(0, |me| me.tag);
        let so_far = if streak.taker == taker {
            streak.length
        } else {
            0
        };
        streak.taker = taker;
        streak.length = so_far.saturating_add(uses);
        me.is_some() && streak.length >= FIRST_STREAK << streak.doublings
    }

    /// # Safety
    /// The caller holds `locked`.
    #[inline(never)]
    unsafe fn unlock_unbiased(&self) {
        // SAFETY: the caller holds `locked` (rule B2).
        if unsafe { self.lengthen_streak(1) } {
            self.owner
                .store(BiasOwner::id(BiasOwner::of_caller()), Relaxed);
            // With the fence in `order`: it sees the bias, or the owner sees what it wrote.
            fence(SeqCst);
        }
        self.locked.store(false, Release);
    }
}

/// See the module. A holder must not park, and must not run users' code.
#[repr(C)]
pub(crate) struct Lock<T> {
    raw: RawLock,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one OS thread at a time the value (rule B1).
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    const_fn! {
        pub(crate) fn new(value: T) -> Self {
            let streak = Streak { length: 0, taker: 0, doublings: 0 };
            Self {
                raw: RawLock {
                    owner: AtomicPtr::new(NOBODY),
                    locked: AtomicBool::new(false),
                    streak: UnsafeCell::new(streak),
                },
                value: UnsafeCell::new(value),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Held<'_, T> {
        Held {
            bias: self.raw.lock(),
            lock: self,
            not_send: PhantomData,
        }
    }

    /// Waits until a holder whose write the caller has seen has let go, so that the lock can be
    /// freed.
    #[inline]
    pub(crate) fn wait_until_released(&self) {
        // The order matters: a bias is granted before `locked` is released.
        if self.raw.locked.load(Acquire) || self.raw.owner.load(Acquire) != NOBODY {
            drop(self.lock());
        }
    }

    /// Orders the caller's stores before its loads, as a `SeqCst` fence does, toward the other
    /// callers of this and of [`Held::fence`]. It is free while the lock is biased to the caller.
    #[inline(always)]
    pub(crate) fn order(&self) {
        if !self.is_ordered() {
            self.raw.order_unbiased();
        }
    }

    /// Does what [`order`](Self::order) does if that is free, and says whether it was.
    #[inline(always)]
    pub(crate) fn is_ordered(&self) -> bool {
        barrier::light();
        self.raw.owner.load(Relaxed) == BiasOwner::id(BiasOwner::of_caller())
    }

    /// Counts `uses` calls of [`order`](Self::order) toward a bias.
    #[inline]
    pub(crate) fn count_uses(&self, uses: u32) {
        if self.raw.owner.load(Relaxed) == NOBODY && BiasOwner::of_caller().is_some() {
            let held = self.lock();
            if held.bias.is_none() {
                // SAFETY: an unbiased holder has `locked` (rule B1).
                unsafe { self.raw.lengthen_streak(uses) };
            }
        }
    }
}

pub(crate) struct Held<'a, T> {
    lock: &'a Lock<T>,
    bias: Option<&'static BiasOwner>,
    not_send: PhantomData<*mut T>,
}

impl<'a, T> Held<'a, T> {
    #[inline(always)]
    pub(crate) fn source(&self) -> &'a Lock<T> {
        self.lock
    }

    /// See [`Lock::order`].
    #[inline(always)]
    pub(crate) fn fence(&self) {
        if self.bias.is_none() {
            fence(SeqCst);
        }
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held (rule B1).
        unsafe { &*self.lock.value.for_read() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held (rule B1).
        unsafe { &mut *self.lock.value.for_write() }
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.bias {
            Some(me) => me.holding.store(0, Release),
            // SAFETY: an unbiased holder has `locked` (rule B1).
            None => unsafe { self.lock.raw.unlock_unbiased() },
        }
    }
}
