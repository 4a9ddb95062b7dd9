//! Beginning, ending and delivering one wait, for threads and OS threads alike.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Instant;

use super::caller::is_os_thread;
use super::terms::Wait;
use crate::switch::{Mailbox, Parker, Priority, Running, arm_timer, context, disarm_timer};
use crate::sys::{clock, futex};

// A parker's `signal` carries the delivery to an OS thread.
const PENDING: u32 = 0;
const ASLEEP: u32 = 1;
const DELIVERED: u32 = 2;

/// A wait that the caller has begun. It stays in the frame that began it.
#[must_use]
pub(super) struct Waiting {
    parker: &'static Parker,
    not_send: PhantomData<*const ()>,
}

impl Waiting {
    /// `None` if the caller may not park.
    #[inline(always)]
    pub(super) fn begin(wait: &Wait) -> Option<Self> {
        let parker = Parker::of_caller()?;
        let not_send = PhantomData;
        parker
            .begin(wait.reason, wait.at)
            .then_some(Self { parker, not_send })
    }

    #[inline(always)]
    pub(super) fn parker(&self) -> &'static Parker {
        self.parker
    }

    /// Waits for the delivery, or claims the wait at `deadline`.
    #[inline(always)]
    pub(super) fn park(self, deadline: Option<Instant>) {
        let parker = self.parker;
        if parker.is_os_thread() {
            parker.block(deadline);
        } else {
            if let Some(deadline) = deadline {
                arm_timer(parker, deadline, false);
            }
            // SAFETY: a caller whose parker has a home is that thread, running (invariant 1).
            unsafe { Running::new(parker) }.suspend();
            if deadline.is_some() {
                disarm_timer(parker);
            }
        }
        parker.end();
    }

    /// Ends a wait that is no longer needed, or takes its delivery if it has been claimed.
    pub(super) fn abort(self) {
        if self.parker.claim() {
            self.parker.end();
        } else {
            self.park(None);
        }
    }
}

impl Running {
    /// The caller, if it is a thread or an OS thread.
    #[inline]
    pub(crate) fn caller() -> Option<Self> {
        // SAFETY: it is the caller's own parker (rule P2).
        Parker::of_caller().map(|parker| unsafe { Self::new(parker) })
    }
}

impl Parker {
    /// The caller's parker, or `None` in scheduler context.
    #[inline(always)]
    pub(crate) fn of_caller() -> Option<&'static Self> {
        context::current().or_else(Self::of_os_thread)
    }

    #[inline(never)]
    fn of_os_thread() -> Option<&'static Self> {
        if !is_os_thread() {
            return None;
        }
        Some(OF_OS_THREAD.with(|slot| {
            slot.get().unwrap_or_else(|| {
                // This fails while the OS thread exits, and then the parker is not reused.
                #[cfg(not(loom))]
                let _ = AT_EXIT.try_with(|_| ());
                let parker = Self::obtain();
                slot.set(Some(parker));
                parker
            })
        }))
    }

    /// Gives back a parker that is no longer anybody's.
    pub(crate) fn recycle(&'static self) {
        self.label.end_task();
        self.label.set_runtime(0);
        self.release();
    }

    /// Makes a waiter that the caller has claimed, or alone can, ready if it is on the caller's reactor.
    /// Otherwise returns false, and the delivery is still owed.
    #[inline(always)]
    pub(super) fn deliver_here(&'static self) -> bool {
        let Some(core) = context::core_of(self) else {
            return self.priority() == Priority::High && self.deliver_urgently();
        };
        core.make_ordinary(self);
        true
    }

    #[inline(never)]
    fn deliver_urgently(&'static self) -> bool {
        context::with_core(|core| {
            let home = core.filter(|core| core.is_home_of(self));
            home.map(|core| core.make_ready(self)).is_some()
        })
    }

    /// Lets a claimed waiter run again.
    ///
    /// # Safety
    /// The caller has claimed the wait, and delivers it once (invariant 4).
    #[inline]
    pub(super) unsafe fn deliver(&'static self) {
        if self.deliver_here() {
            return;
        }
        let home = self.home();
        if !home.is_null() {
            // SAFETY: a reactor outlives its threads (invariant 5), and this one cannot finish
            // before it is delivered.
            unsafe { Mailbox::post(home, self) };
        } else if self.signal.swap(DELIVERED, AcqRel) == ASLEEP {
            futex::wake(&self.signal);
        }
    }

    #[inline(never)]
    fn block(&self, mut deadline: Option<Instant>) {
        const SPINS: u32 = if cfg!(loom) { 0 } else { 64 };
        self.fiber.note_time();
        for _ in (0..SPINS).take_while(|_| self.signal.load(Relaxed) == PENDING) {
            std::hint::spin_loop();
        }
        while self.signal.swap(ASLEEP, AcqRel) != DELIVERED {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(clock::now()));
            // Under loom every timeout is due at once, and so races with the wake.
            if !left.is_some_and(|left| cfg!(loom) || left.is_zero()) {
                futex::wait(&self.signal, ASLEEP, left);
            } else if self.claim() {
                break;
            } else {
                deadline = None;
            }
        }
        self.signal.store(PENDING, Relaxed);
    }
}

#[cfg(loom)]
loom::thread_local!(static OF_OS_THREAD: Cell<Option<&'static Parker>> = Cell::new(None));

#[cfg(not(loom))]
std::thread_local! {
    static OF_OS_THREAD: Cell<Option<&'static Parker>> = const { Cell::new(None) };
    static AT_EXIT: RecycleAtExit = const { RecycleAtExit };
}

#[cfg(not(loom))]
struct RecycleAtExit;

#[cfg(not(loom))]
impl Drop for RecycleAtExit {
    fn drop(&mut self) {
        if let Some(parker) = OF_OS_THREAD.take() {
            parker.recycle();
        }
    }
}
