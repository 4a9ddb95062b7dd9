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
use rmi_runtime::raw::model::{Arc, AtomicBool, AtomicUsize, UnsafeCell};
use rmi_runtime::raw::{Pair, Peer, Wait, may_park, prefetch, spend};

use crate::queue::{RECEIVERS, RecvTimeoutError, SENDERS, TryRecvError};

/// An end looks at the other's position, and pays its thread's budget, at least this often.
const MOST_AT_ONCE: usize = 64;

/// An end reports its wakes to the pair once for this many messages.
const REPORT_EVERY: usize = if cfg!(loom) { 1 } else { 256 };

/// Up to this capacity, a ring is made larger if it would have no spare slots.
const SMALL: usize = 8;

type Slot<T> = UnsafeCell<MaybeUninit<T>>;

#[repr(C)]
struct Ring<T> {
    /// An end has been dropped.
    is_closed: AtomicBool,
    /// There are at least two slots more than `capacity`.
    has_spares: bool,
    capacity: usize,
    waits: Pair,
    /// A power of two of them.
    slots: Box<[Slot<T>]>,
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
        // SAFETY: the length is a power of two, so the masked index is below it.
        unsafe { self.slots.get_unchecked(position & (self.slots.len() - 1)) }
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
        is_closed: AtomicBool::new(false),
        has_spares: slots - capacity >= 2,
        capacity,
        waits: Pair::default(),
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
    /// The slots from `position` up to here are known to be this end's.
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
        let other = self.ring.positions[Self::OTHER].load(Acquire);
        let lead = if SIDE == SENDERS { self.capacity() } else { 0 };
        other.wrapping_add(lead).wrapping_sub(self.position) as isize
    }

    /// A turn, if there is one without a look at the other end's position.
    #[inline(always)]
    pub(super) fn known_turn(&mut self) -> Option<Turn<'_, T, SIDE>> {
        let has_slot = self.position != self.limit;
        (has_slot && (SIDE == RECEIVERS || !self.ring.is_closed.load(Relaxed)))
            .then_some(Turn(self))
    }

    /// `Empty` stands for a full ring too.
    #[inline]
    pub(super) fn try_turn(&mut self) -> Result<Turn<'_, T, SIDE>, TryRecvError> {
        if self.known_turn().is_none() {
            self.look()?;
        }
        Ok(Turn(self))
    }

    /// Moves the limit on, and returns by how much.
    #[inline(always)]
    fn look(&mut self) -> Result<usize, TryRecvError> {
        // In this order, so that a receiver gets what was sent before the close.
        let is_closed = self.ring.is_closed.load(Acquire);
        let slots = self.available().clamp(0, MOST_AT_ONCE as isize) as usize;
        if is_closed && (SIDE == SENDERS || slots == 0) {
            return Err(TryRecvError::Disconnected);
        } else if slots == 0 {
            return Err(TryRecvError::Empty);
        }
        self.limit = self.position.wrapping_add(slots);
        if slots > 3 {
            self.ring.warm_up(self.position, slots);
        }
        if self.limit ^ self.position >= REPORT_EVERY {
            self.ring.waits.count_uses(REPORT_EVERY as u32);
        }
        Ok(slots)
    }

    /// Parks until there is a known turn.
    #[inline(always)]
    pub(super) fn wait(&mut self, wait: &Wait) -> Result<(), RecvTimeoutError> {
        let mut has_timed_out = false;
        loop {
            match self.look() {
                Ok(slots) => {
                    spend(slots as u32);
                    return Ok(());
                }
                Err(TryRecvError::Disconnected) => return fail(RecvTimeoutError::Disconnected),
                Err(TryRecvError::Empty) if has_timed_out => {
                    return fail(RecvTimeoutError::Timeout);
                }
                Err(TryRecvError::Empty) => {}
            }
            if SIDE == RECEIVERS && self.may_step_ahead(wait) {
                self.ring.positions[SIDE].store(self.position.wrapping_add(1), Release);
            }
            has_timed_out = !self.park_until(1, wait);
        }
    }

    #[inline(always)]
    fn may_step_ahead(&self, wait: &Wait) -> bool {
        self.ring.has_spares && wait.deadline().is_none() && may_park()
    }

    /// Parks unless `wanted` slots are available or the ring is closed. False if the time is up.
    #[inline(always)]
    fn park_until(&mut self, wanted: isize, wait: &Wait) -> bool {
        let ring = &*self.ring;
        let is_ready = || self.available() >= wanted || ring.is_closed.load(Relaxed);
        // SAFETY: only this end waits on its side, in a call that has it mutably.
        unsafe { ring.waits.wait(SIDE, self.peer, wait, is_ready) }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.position = self.position.wrapping_add(1);
        self.ring.positions[SIDE].store(self.position, Release);
        self.wake_other();
    }

    #[inline(always)]
    fn wake_other(&mut self) {
        // SAFETY: only this end wakes the other side, and it is borrowed mutably.
        unsafe { self.ring.waits.wake(Self::OTHER, &mut self.peer) };
    }
}

impl<T> End<T, SENDERS> {
    /// If the ring is full, leaves `message` in a spare slot and parks until the ring has room for
    /// it. Hands it back if it cannot do that, or if the receiver goes first.
    #[inline(always)]
    pub(super) fn send_ahead(&mut self, message: T, wait: &Wait) -> Result<(), T> {
        if !self.may_step_ahead(wait) || self.available() != 0 {
            return Err(message);
        }
        Turn(self).write(message);
        self.limit = self.position;
        loop {
            // In this order, so that the position of a receiver that has gone is its last.
            let is_closed = self.ring.is_closed.load(Acquire);
            if self.available() >= 0 {
                spend(1);
                return Ok(());
            } else if is_closed {
                break;
            }
            self.park_until(0, wait);
        }
        self.position = self.position.wrapping_sub(1);
        self.limit = self.position;
        self.ring.positions[SENDERS].store(self.position, Release);
        // SAFETY: the slot is written, and is past the `capacity` that a dropped receiver discards.
        Err(unsafe { (*self.ring.slot(self.position).for_read()).assume_init_read() })
    }
}

/// A call that fails at once counts against its thread's budget too (invariant 8).
#[cold]
fn fail(error: RecvTimeoutError) -> Result<(), RecvTimeoutError> {
    spend(1);
    Err(error)
}

impl<T> Turn<'_, T, SENDERS> {
    #[inline(always)]
    pub(super) fn write(self, message: T) {
        // SAFETY: the slot is before the limit or is a spare, so the receiver has finished with it.
        unsafe { (*self.0.ring.slot(self.0.position).for_write()).write(message) };
        self.0.advance();
    }
}

impl<T> Turn<'_, T, RECEIVERS> {
    #[inline(always)]
    pub(super) fn read(self) -> T {
        // SAFETY: the slot is before the limit, so it is written, and the position moves past it.
        let message = unsafe { (*self.0.ring.slot(self.0.position).for_read()).assume_init_read() };
        self.0.advance();
        message
    }
}

impl<T, const SIDE: usize> Drop for End<T, SIDE> {
    fn drop(&mut self) {
        if SIDE == RECEIVERS {
            self.ring.unread.store(self.position, Relaxed);
        }
        self.ring.is_closed.store(true, Release);
        self.wake_other();
        if SIDE == RECEIVERS {
            // SAFETY: this is the only reader, and only a message past the capacity is taken back.
            unsafe { self.ring.discard(self.capacity()) };
        }
    }
}
