//! The ring behind `spsc`. Its two ends mirror each other.
//!
//! An end publishes its position after each message, and then checks whether the other end is
//! parked. That store and load need a fence between them, which costs more than the rest of the
//! operation. The [`Pair`] leaves the fence out while both ends are on one reactor.
//!
//! An end that parks with no deadline is sure to finish its call, unless the other end goes. So it
//! takes its step beforehand: a receiver publishes its position past the message that it waits for,
//! and a sender leaves its message in the ring. That needs two *spare* slots, and at capacity 1 it
//! lets three messages pass for each switch.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;
use rmi_runtime::raw::waiting::model::{Arc, AtomicBool, AtomicUsize, UnsafeCell};
use rmi_runtime::raw::waiting::{Ended, Pair, Peer, Wait, may_park, prefetch, spend};

use crate::queue::{RECEIVERS, RecvTimeoutError, SENDERS, TryRecvError};

/// An end looks at the other's position, and pays its thread's budget, at least this often.
const MOST_AT_ONCE: usize = 64;

/// Up to this capacity, a ring is made larger if it would have no spare slots.
const SMALL: usize = 8;

type Slot<T> = UnsafeCell<MaybeUninit<T>>;

/// What every message reads comes first, in one cache line.
#[repr(C)]
struct Ring<T> {
    /// A power of two of them.
    slots: Box<[Slot<T>]>,
    mask: usize,
    /// An end has been dropped. A ring of capacity 0 carries nothing, and starts closed.
    is_closed: AtomicBool,
    /// There are at least two slots more than `capacity`.
    has_spares: bool,
    capacity: usize,
    waits: Pair,
    /// For each side, the messages that it has handled.
    positions: [CachePadded<AtomicUsize>; 2],
    /// Once the receiver has gone, the position of the first message that is yet to be dropped.
    unread: AtomicUsize,
}

// SAFETY: a slot is the receiver's from its position up to the sender's, and else the sender's.
// The spare slots keep the sender's step ahead clear of the slot that the receiver has published
// but not read.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> std::panic::RefUnwindSafe for Ring<T> {}

impl<T> Ring<T> {
    #[inline(always)]
    fn slot(&self, position: usize) -> &Slot<T> {
        // SAFETY: the mask is one less than the length, which is a power of two.
        unsafe { self.slots.get_unchecked(position & self.mask) }
    }

    /// Starts to load the first lines of these slots, all at once.
    #[inline(always)]
    fn warm_up(&self, position: usize, slots: usize) {
        let per_line = (64 / size_of::<T>().max(1)).max(1);
        for ahead in (0..slots).step_by(per_line).take(8) {
            prefetch(std::ptr::from_ref(self.slot(position.wrapping_add(ahead))).addr());
        }
    }

    /// Drops at most `most` of the messages that are in the ring.
    ///
    /// # Safety
    /// `unread` is set, nobody else is reading, and the sender takes none of those messages back.
    unsafe fn discard(&self, most: usize) {
        let mut position = self.unread.load(Relaxed);
        let sent = self.positions[SENDERS].load(Acquire);
        for _ in 0..sent.wrapping_sub(position).min(most) {
            // SAFETY: the slot is written, and is passed before its message is dropped.
            let message = unsafe { (*self.slot(position).for_read()).assume_init_read() };
            position = position.wrapping_add(1);
            self.unread.store(position, Relaxed);
            drop(message);
        }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        // SAFETY: both ends are gone, and the `Arc` orders their last stores before this.
        unsafe { self.discard(usize::MAX) };
    }
}

pub(super) fn new<T>(capacity: usize) -> (End<T, SENDERS>, End<T, RECEIVERS>) {
    let spares = if (1..=SMALL).contains(&capacity) {
        2
    } else {
        0
    };
    let slots = (capacity + spares).checked_next_power_of_two();
    let slots = slots.filter(|&slots| isize::try_from(slots).is_ok());
    let slots = slots.expect("the capacity of an spsc queue is too large");
    let ring = Arc::new(Ring {
        is_closed: AtomicBool::new(capacity == 0),
        has_spares: slots - capacity >= 2,
        capacity,
        waits: Pair::default(),
        mask: slots - 1,
        slots: (0..slots)
            .map(|_| Slot::new(MaybeUninit::uninit()))
            .collect(),
        positions: [0, 0].map(AtomicUsize::new).map(CachePadded::new),
        unread: AtomicUsize::new(0),
    });
    (End::new(Arc::clone(&ring)), End::new(ring))
}

pub(super) struct End<T, const SIDE: usize> {
    ring: Arc<Ring<T>>,
    position: usize,
    /// The slots from `position` up to here are known to be this end's. A step ahead leaves it behind.
    limit: usize,
    peer: Peer,
}

/// The right to use the next slot.
pub(super) struct Turn<'a, T, const SIDE: usize>(&'a mut End<T, SIDE>);

impl<T, const SIDE: usize> End<T, SIDE> {
    const OTHER: usize = 1 - SIDE;

    fn new(ring: Arc<Ring<T>>) -> Self {
        Self {
            ring,
            position: 0,
            limit: 0,
            peer: Peer::default(),
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.ring.capacity
    }

    pub(super) fn len(&self) -> usize {
        let available = self.available().clamp(0, self.capacity() as isize) as usize;
        match SIDE {
            SENDERS if self.ring.is_closed.load(Relaxed) => 0,
            SENDERS => self.capacity() - available,
            _ => available,
        }
    }

    /// Free slots for the sender, and messages for the receiver. It is -1 for a sender that has
    /// taken its step ahead.
    #[inline(always)]
    fn available(&self) -> isize {
        // Before the atomic load, after which the compiler would read them again.
        let (ring, position) = (&*self.ring, self.position);
        let lead = if SIDE == SENDERS { ring.capacity } else { 0 };
        let other = ring.positions[Self::OTHER].load(Acquire);
        other.wrapping_add(lead).wrapping_sub(position) as isize
    }

    #[inline(always)]
    fn knows_of_a_slot(&self) -> bool {
        (self.position.wrapping_sub(self.limit) as isize) < 0
    }

    /// A turn, if there is one now. The call may yield, since it pays the thread's budget for the turns
    /// that it finds (invariant 8).
    #[inline(always)]
    pub(super) fn turn(&mut self) -> Option<Turn<'_, T, SIDE>> {
        if !self.knows_of_a_slot() {
            spend(self.look()? as u32);
        }
        if SIDE == SENDERS && self.ring.is_closed.load(Relaxed) {
            std::hint::cold_path();
            return None;
        }
        Some(Turn(self))
    }

    /// Never yields. `Empty` stands for a full ring too.
    #[inline]
    pub(super) fn try_turn(&mut self) -> Result<Turn<'_, T, SIDE>, TryRecvError> {
        // In this order, so that a receiver gets what was sent before the close.
        let is_closed = self.ring.is_closed.load(Acquire);
        let has_slot = self.knows_of_a_slot() || self.look().is_some();
        match (has_slot, is_closed) {
            (true, _) if SIDE == RECEIVERS || !is_closed => Ok(Turn(self)),
            (_, true) => Err(TryRecvError::Disconnected),
            _ => Err(TryRecvError::Empty),
        }
    }

    /// Moves the limit on, if it can, and returns by how much.
    #[inline(always)]
    fn look(&mut self) -> Option<usize> {
        debug_assert!(self.available() >= 0, "a step ahead ends with its call");
        let mut slots = Some(self.available() as usize).filter(|&it| it != 0)?;
        if slots > 3 {
            slots = slots.min(MOST_AT_ONCE);
            self.ring.warm_up(self.position, slots);
        }
        self.limit = self.position.wrapping_add(slots);
        Some(slots)
    }

    #[inline(always)]
    fn is_ready(&self, wanted: isize) -> bool {
        self.available() >= wanted || self.ring.is_closed.load(Relaxed)
    }

    /// Parks, having just found fewer than `WANTED` slots and the ring open. Calls `step` first, if the
    /// wait has no deadline.
    #[inline(always)]
    fn park_until<const WANTED: isize>(
        &self,
        waits: &Pair,
        wait: &Wait,
        step: impl FnOnce(),
    ) -> Ended {
        // SAFETY: only this end waits on its side, and its callers have it mutably.
        unsafe { waits.wait(SIDE, &self.peer, wait, step, || self.is_ready(WANTED)) }
    }

    /// A timeout gets one last look.
    #[inline(always)]
    fn check(&self, ended: Ended) -> Result<(), RecvTimeoutError> {
        match ended == Ended::TimedOut && !self.is_ready(1) {
            true => fail(RecvTimeoutError::Timeout),
            false => Ok(()),
        }
    }

    /// Uses the slot at this end's position, and moves past it.
    #[inline(always)]
    fn advance<R>(&mut self, use_slot: impl FnOnce(&Slot<T>) -> R) -> R {
        let (ring, position) = (&*self.ring, self.position);
        let result = use_slot(ring.slot(position));
        self.position = position.wrapping_add(1);
        ring.positions[SIDE].store(position.wrapping_add(1), Release);
        // SAFETY: only this end wakes the other side, and it is borrowed mutably.
        unsafe { ring.waits.wake(Self::OTHER, &mut self.peer) };
        result
    }
}

impl<T> End<T, RECEIVERS> {
    /// Follows a [`turn`](Self::turn) that has just failed. Parks, and returns a message, or else nothing
    /// once it is worth another try.
    #[inline(always)]
    pub(super) fn wait(&mut self, wait: &Wait) -> Result<Option<T>, RecvTimeoutError> {
        let ring = &*self.ring;
        let ahead = self.position.wrapping_add(ring.has_spares.into());
        if ring.is_closed.load(Acquire) {
            std::hint::cold_path();
            // It still gets what was sent before the close.
            return match self.available() {
                0 => fail(RecvTimeoutError::Disconnected),
                _ => Ok(None),
            };
        }
        let step = || ring.positions[RECEIVERS].store(ahead, Release);
        let ended = self.park_until::<1>(&ring.waits, wait, step);
        let (ring, position) = (&*self.ring, self.position);
        if ended != Ended::Woken || !ring.has_spares || self.available() == 0 {
            std::hint::cold_path();
            return self.check(ended).map(|()| None);
        }
        // The sender has seen the step since before this message, so it needs no news of the read.
        // SAFETY: the slot is before the sender's position, so it is written, and ours moves past it.
        let message = unsafe { (*ring.slot(position).for_read()).assume_init_read() };
        self.position = position.wrapping_add(1);
        Ok(Some(message))
    }
}

impl<T> End<T, SENDERS> {
    /// Follows a [`turn`](Self::turn) that has just failed. Parks until it is worth another try.
    #[inline(always)]
    pub(super) fn wait(&mut self, wait: &Wait) -> Result<(), RecvTimeoutError> {
        if self.ring.is_closed.load(Acquire) {
            return fail(RecvTimeoutError::Disconnected);
        }
        self.check(self.park_until::<1>(&self.ring.waits, wait, || ()))
    }

    /// If the ring is full, leaves `message` in a spare slot and parks until the ring has room for
    /// it. Hands it back if it cannot do that, or if the receiver goes first.
    #[inline(always)]
    pub(super) fn send_ahead(&mut self, message: T, wait: &Wait) -> Result<(), T> {
        let may_step_ahead = self.ring.has_spares && wait.deadline().is_none() && may_park();
        if !may_step_ahead || self.available() != 0 {
            return Err(message);
        }
        Turn(self).write(message);
        loop {
            // In this order, so that the position of a receiver that has gone is its last.
            let is_closed = self.ring.is_closed.load(Acquire);
            if self.available() >= 0 {
                spend(1);
                return Ok(());
            } else if is_closed {
                break;
            }
            self.park_until::<0>(&self.ring.waits, wait, || ());
        }
        self.position = self.position.wrapping_sub(1);
        self.ring.positions[SENDERS].store(self.position, Release);
        // SAFETY: the slot is written, and is past the `capacity` that a dropped receiver discards.
        Err(unsafe { (*self.ring.slot(self.position).for_read()).assume_init_read() })
    }
}

/// A call that fails at once counts against its thread's budget too (invariant 8).
#[cold]
fn fail<T>(error: RecvTimeoutError) -> Result<T, RecvTimeoutError> {
    spend(1);
    Err(error)
}

impl<T> Turn<'_, T, SENDERS> {
    #[inline(always)]
    pub(super) fn write(self, message: T) {
        self.0.advance(|slot| {
            // SAFETY: the slot is before the limit or is a spare, so the receiver has finished with it.
            unsafe { (*slot.for_write()).write(message) };
        });
    }
}

impl<T> Turn<'_, T, RECEIVERS> {
    #[inline(always)]
    pub(super) fn read(self) -> T {
        // SAFETY: the slot is before the limit, so it is written, and the position moves past it.
        self.0
            .advance(|slot| unsafe { (*slot.for_read()).assume_init_read() })
    }
}

impl<T, const SIDE: usize> Drop for End<T, SIDE> {
    fn drop(&mut self) {
        if SIDE == RECEIVERS {
            self.ring.unread.store(self.position, Relaxed);
        }
        self.ring.is_closed.store(true, Release);
        // SAFETY: only this end wakes the other side, and it is borrowed mutably.
        unsafe { self.ring.waits.wake(Self::OTHER, &mut self.peer) };
        if SIDE == RECEIVERS {
            // SAFETY: this is the only reader, and only a message past the capacity is taken back.
            unsafe { self.ring.discard(self.capacity()) };
        }
    }
}
