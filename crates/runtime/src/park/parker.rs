//! The record through which one thread, or one OS thread, waits.
//!
//! Parkers are recycled and never freed. So a reference to one is always safe to hold, and any OS
//! thread can list them without a reactor's help.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{self as std_atomic};
use std::time::Instant;

use crossbeam_queue::SegQueue;

use super::label::Label;
use super::line::OwnNode;
use super::{Mailbox, StaticRef, Wait};
use crate::model::{AtomicU8, AtomicU32};
use crate::sched::{Entry, Fiber, Pause};
use crate::sys::futex;
use crate::{Priority, clock, context};

// | `state` | Meaning | Left by |
// | --- | --- | --- |
// | `IDLE` | not in a wait | the owner, to `WAITING` |
// | `WAITING` | in a wait that nobody has ended | the one claimant, to `CLAIMED` |
// | `CLAIMED` | the claimant owes one delivery | the owner, to `IDLE`, once delivered |
// | `QUEUED` | delivered, and in its reactor's ordinary list | the owner, to `IDLE`; or that reactor |
const IDLE: u8 = 0;
const WAITING: u8 = 1;
const CLAIMED: u8 = 2;
const QUEUED: u8 = 3;

// `signal` carries the delivery to an OS thread.
const PENDING: u32 = 0;
const ASLEEP: u32 = 1;
const DELIVERED: u32 = 2;

// Some Arm cores have lines of 128 bytes.
#[cfg_attr(target_arch = "aarch64", repr(align(128)))]
#[repr(C, align(64))]
pub(crate) struct Parker {
    state: AtomicU8,
    is_high: std_atomic::AtomicBool,
    signal: AtomicU32,
    /// The mailbox of the thread's reactor. Null for an OS thread.
    home: std_atomic::AtomicPtr<Mailbox>,
    /// The link of whichever chain holds this parker between its claim and its delivery.
    pub(crate) next: StaticRef<Parker>,
    pub(crate) entry: Entry,
    pub(super) node: OwnNode,
    pub(crate) fiber: Fiber,
    pub(crate) label: Label,
    /// The parker that was made before this one.
    older: StaticRef<Parker>,
}

pub(super) static NEWEST: std_atomic::AtomicPtr<Parker> =
    std_atomic::AtomicPtr::new(ptr::null_mut());
static UNUSED: SegQueue<&'static Parker> = SegQueue::new();

impl Parker {
    /// For the debugger.
    pub(super) const OFFSETS: [usize; 2] = [offset_of!(Self, state), offset_of!(Self, older)];

    pub(crate) fn obtain() -> &'static Self {
        UNUSED.pop().unwrap_or_else(|| {
            // Keeps the linker from dropping it.
            std::hint::black_box(&super::debugger::RMI_PARKER_LAYOUT);
            let parker: &'static Self = Box::leak(Box::new(Self {
                state: AtomicU8::new(IDLE),
                is_high: std_atomic::AtomicBool::new(false),
                signal: AtomicU32::new(PENDING),
                home: std_atomic::AtomicPtr::default(),
                next: StaticRef::none(),
                entry: Entry::new(),
                node: OwnNode::new(),
                fiber: Fiber::new(),
                label: Label::new(),
                older: StaticRef::none(),
            }));
            let _ = NEWEST.try_update(SeqCst, SeqCst, |newest| {
                // SAFETY: the pointer is null or a leaked parker.
                parker.older.set(unsafe { newest.as_ref() });
                Some(ptr::from_ref(parker).cast_mut())
            });
            parker
        })
    }

    /// Gives back a parker that is no longer anybody's.
    pub(crate) fn recycle(&'static self) {
        self.home.store(ptr::null_mut(), Relaxed);
        self.label.end_task();
        self.label.set_runtime(0);
        // Loom's atomics do not outlive the execution that made them.
        if !cfg!(loom) {
            UNUSED.push(self);
        }
    }

    /// Every parker of the process.
    pub(crate) fn all() -> impl Iterator<Item = &'static Self> {
        // SAFETY: the pointer is null or a leaked parker.
        let newest = unsafe { NEWEST.load(SeqCst).as_ref() };
        std::iter::successors(newest, |parker| parker.older.get())
    }

    /// The caller's parker, or `None` in scheduler context.
    #[inline(always)]
    pub(crate) fn of_caller() -> Option<&'static Self> {
        context::current().or_else(Self::of_os_thread)
    }

    #[inline(never)]
    fn of_os_thread() -> Option<&'static Self> {
        if !super::is_os_thread() {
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

    #[inline(always)]
    pub(crate) fn set_home(&self, home: *const Mailbox) {
        self.home.store(home.cast_mut(), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn home(&self) -> *const Mailbox {
        self.home.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn priority(&self) -> Priority {
        match self.is_high.load(Relaxed) {
            true => Priority::High,
            false => Priority::Normal,
        }
    }

    #[inline(always)]
    pub(crate) fn set_priority(&self, priority: Priority) {
        self.is_high.store(priority == Priority::High, Relaxed);
    }

    /// It is 0 outside a wait, and always below `u8::MAX`.
    #[inline(always)]
    pub(crate) fn state(&self) -> u8 {
        self.state.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.state.load(Relaxed) == IDLE
    }

    #[inline(always)]
    pub(crate) fn is_waiting(&self) -> bool {
        self.state.load(Relaxed) == WAITING
    }

    /// Starts a wait of the caller's, or returns `None` if it may not park. The caller must go
    /// on to [`park`](Self::park) or [`abort`](Self::abort).
    #[inline(always)]
    pub(crate) fn begin(wait: &Wait) -> Option<&'static Self> {
        Self::of_caller()?.begin_own(wait)
    }

    /// Like [`begin`](Self::begin), for the caller's own parker.
    #[inline(always)]
    pub(crate) fn begin_own(&'static self, wait: &Wait) -> Option<&'static Self> {
        self.is_idle().then(|| {
            self.state.store(WAITING, Relaxed);
            self.label.set_wait(wait);
            self
        })
    }

    /// Tries to be the one who ends the wait. The winner must [`deliver`](Self::deliver).
    #[inline]
    pub(crate) fn claim(&self) -> bool {
        self.state
            .compare_exchange(WAITING, CLAIMED, AcqRel, Acquire)
            .is_ok()
    }

    /// Claims a wait that nobody else can end, with no read-modify-write (invariant 2).
    #[inline(always)]
    pub(crate) fn claim_alone(&self) {
        self.state.store(CLAIMED, Relaxed);
    }

    /// For the thread's reactor, which has claimed its wait or been given it.
    #[inline(always)]
    pub(crate) fn mark_queued(&self) {
        self.state.store(QUEUED, Relaxed);
    }

    /// For the thread's reactor.
    #[inline(always)]
    pub(crate) fn is_queued(&self) -> bool {
        self.state.load(Relaxed) == QUEUED
    }

    /// Makes a waiter that the caller has claimed, or alone can, ready if it is on the caller's reactor.
    /// Otherwise returns false, and the delivery is still owed.
    #[inline(always)]
    pub(super) fn deliver_here(&'static self) -> bool {
        context::with_core(|core| {
            let home = core.filter(|core| core.is_home_of(self));
            home.map(|core| core.make_ready(self)).is_some()
        })
    }

    /// Lets a claimed waiter run again.
    ///
    /// # Safety
    /// The caller has claimed the wait, and delivers it once.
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

    /// Waits for the delivery, or claims the wait at `deadline`.
    ///
    /// # Safety
    /// This is the caller's parker, in a wait that it has begun.
    #[inline(always)]
    pub(crate) unsafe fn park(&'static self, deadline: Option<Instant>) {
        if self.home().is_null() {
            self.block(deadline);
        } else {
            if let Some(deadline) = deadline {
                crate::sched::arm_timer(self, deadline, false);
            }
            self.entry.note_frame();
            // SAFETY: a caller whose parker has a home is that thread, running.
            unsafe { self.fiber.suspend(Pause::PARKED) };
            if deadline.is_some() {
                crate::sched::disarm_timer(self);
            }
        }
        self.end();
    }

    /// Ends a wait that is no longer needed, or takes its delivery if it has been claimed.
    ///
    /// # Safety
    /// As for [`park`](Self::park).
    pub(crate) unsafe fn abort(&'static self) {
        if self.claim() {
            self.end();
        } else {
            // SAFETY: passed on from the caller.
            unsafe { self.park(None) };
        }
    }

    /// The owner's last step of a wait.
    #[inline(always)]
    pub(crate) fn end(&self) {
        self.state.store(IDLE, Relaxed);
    }

    #[inline(never)]
    fn block(&self, mut deadline: Option<Instant>) {
        const SPINS: u32 = if cfg!(loom) { 0 } else { 64 };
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
