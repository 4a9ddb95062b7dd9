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
//! place.holding = lock               owner = REVOKING
//! light barrier                      heavy barrier
//! if owner is still place: enter     wait until place.holding != lock
//! ```
//!
//! The barriers pair as two fences do, so the owner sees the revocation or the revoker sees the
//! owner inside. `holding` belongs to the reactor and not to the lock, or a delayed former owner
//! could overwrite its successor's mark.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_queue::SegQueue;

use crate::model::{AtomicBool, AtomicPtr, AtomicUsize, Backoff, UnsafeCell, fence};
use crate::sys::barrier;
use crate::{const_fn, context};

/// A streak whose atomic instructions cost about as much as one revocation.
const FIRST_STREAK: u32 = if cfg!(loom) { 1 } else { 1024 };
const MOST_DOUBLINGS: u8 = 21;

const NOBODY: *mut Place = ptr::without_provenance_mut(1);
const REVOKING: *mut Place = ptr::without_provenance_mut(2);

/// A reactor's identity as an owner of locks. Recycled with its biases, and never freed.
#[repr(align(128))]
pub(crate) struct Place {
    /// The address of the lock that this reactor is inside through its bias, or 0.
    holding: AtomicUsize,
    /// Tells whose streak a streak is. Never 0, and a repeat only costs a revocation.
    tag: u16,
}

static NEXT_TAG: AtomicU16 = AtomicU16::new(1);
static UNUSED: SegQueue<&'static Place> = SegQueue::new();

impl Place {
    /// Returns `None` where biases could not be revoked.
    pub(crate) fn claim() -> Option<&'static Self> {
        barrier::is_available().then(|| {
            UNUSED.pop().unwrap_or_else(|| {
                Box::leak(Box::new(Self {
                    holding: AtomicUsize::new(0),
                    tag: NEXT_TAG.fetch_add(2, Relaxed),
                }))
            })
        })
    }

    pub(crate) fn release(&'static self) {
        if !cfg!(loom) {
            UNUSED.push(self);
        }
    }

    #[inline(always)]
    fn of_caller() -> Option<&'static Self> {
        context::with(|context| context.place.get())
    }

    #[inline(always)]
    fn id(place: Option<&Self>) -> *mut Self {
        place.map_or(ptr::null(), ptr::from_ref).cast_mut()
    }
}

/// The part of a lock that does not depend on its value.
struct RawLock {
    /// A place, `NOBODY` or `REVOKING`. Written only while `locked` is held.
    owner: AtomicPtr<Place>,
    locked: AtomicBool,
    /// Guarded by `locked`.
    streak: UnsafeCell<Streak>,
}

#[repr(C, packed)]
struct Streak {
    length: u32,
    /// The tag of the place that the streak belongs to.
    taker: u16,
    doublings: u8,
}

impl RawLock {
    #[inline(always)]
    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Returns the caller's place if it entered through its bias.
    #[inline(always)]
    fn lock(&self) -> Option<&'static Place> {
        let place = Place::of_caller();
        if self.owner.load(Relaxed) == Place::id(place) {
            // SAFETY: `owner` is never null, so the caller has a place.
            let place = unsafe { place.unwrap_unchecked() };
            if place.holding.load(Relaxed) == 0 {
                place.holding.store(self.address(), Release);
                barrier::light();
                if self.owner.load(Acquire) == Place::id(Some(place)) {
                    return Some(place);
                }
                place.holding.store(0, Release);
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
        // SAFETY: that has taken `locked`.
        unsafe { self.unlock_unbiased() };
    }

    #[cold]
    fn revoke(&self) {
        let owner = self.owner.load(Relaxed);
        // The owner itself comes here while it is inside another lock.
        if owner != Place::id(Place::of_caller()) {
            self.owner.store(REVOKING, Relaxed);
            barrier::heavy();
            // SAFETY: `locked` is held.
            let streak = unsafe { &mut *self.streak.for_write() };
            streak.doublings = MOST_DOUBLINGS.min(streak.doublings + 1);
        }
        // SAFETY: `REVOKING` is only seen without `locked`, so this is a place, never freed.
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
        // SAFETY: the caller holds `locked`.
        let streak = unsafe { &mut *self.streak.for_write() };
        let place = Place::of_caller();
        let taker = place.map_or(0, |place| place.tag);
        let so_far = if streak.taker == taker {
            streak.length
        } else {
            0
        };
        streak.taker = taker;
        streak.length = so_far.saturating_add(uses);
        place.is_some() && streak.length >= FIRST_STREAK << streak.doublings
    }

    /// # Safety
    /// The caller holds `locked`.
    #[inline(never)]
    unsafe fn unlock_unbiased(&self) {
        // SAFETY: passed on from the caller.
        if unsafe { self.lengthen_streak(1) } {
            self.owner.store(Place::id(Place::of_caller()), Relaxed);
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

// SAFETY: the lock gives one OS thread at a time the value.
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
        barrier::light();
        if self.raw.owner.load(Relaxed) != Place::id(Place::of_caller()) {
            self.raw.order_unbiased();
        }
    }

    /// Counts `uses` calls of [`order`](Self::order) toward a bias.
    #[inline]
    pub(crate) fn count_uses(&self, uses: u32) {
        if self.raw.owner.load(Relaxed) == NOBODY && Place::of_caller().is_some() {
            let held = self.lock();
            if held.bias.is_none() {
                // SAFETY: an unbiased holder has `locked`.
                unsafe { self.raw.lengthen_streak(uses) };
            }
        }
    }
}

pub(crate) struct Held<'a, T> {
    lock: &'a Lock<T>,
    bias: Option<&'static Place>,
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
        // SAFETY: the lock is held.
        unsafe { &*self.lock.value.for_read() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.lock.value.for_write() }
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.bias {
            Some(place) => place.holding.store(0, Release),
            // SAFETY: an unbiased holder has `locked`.
            None => unsafe { self.lock.raw.unlock_unbiased() },
        }
    }
}
