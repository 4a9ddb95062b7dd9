//! The control block of one thread, or of one OS thread that waits.
//!
//! Unsafe code cites these rules:
//!
//! - **P1.** Parkers are recycled and never freed. So a reference to one is always safe to hold, and any
//!   OS thread can list them without a reactor's help.
//! - **P2.** Only the owner's OS thread touches the cells of a parker's fiber. A parker changes hands
//!   only when it has no coroutine, no task and no locals.
//! - **P3.** A thread is in a ready list only while it is suspended, and then in one list, once.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::panic::Location;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{self as std_atomic};
use std::sync::{Mutex, PoisonError};

use crossbeam_queue::SegQueue;

use super::entry::Entry;
use super::fiber::Fiber;
use super::mailbox::Mailbox;
use super::priority::Priority;
use crate::hooks;
use crate::sys::StaticRef;
use crate::sys::model::AtomicU32;

// | `state` | Meaning | Left by |
// | --- | --- | --- |
// | `IDLE` | not in a wait | the owner, to `WAITING` |
// | `WAITING` | in a wait that nobody has ended | the one claimant, to `CLAIMED` |
// | `CLAIMED` | the claimant owes one delivery | the owner, to `IDLE`, once delivered |
// | `QUEUED` | delivered, and in its reactor's ordinary list | the owner, to `IDLE`; or that reactor |
const IDLE: u32 = 0;
const WAITING: u32 = 1;
const CLAIMED: u32 = 2;
const QUEUED: u32 = 3;

/// Set in `home` for a thread of high priority.
const HIGH: usize = 1;

/// Why a thread parks. The double reference fits an atomic pointer.
pub(crate) type Reason = &'static &'static str;

// A switch touches only the first two cache lines. Some Arm cores have lines of 128 bytes.
#[cfg_attr(target_arch = "aarch64", repr(align(128)))]
#[repr(C, align(64))]
pub(crate) struct Parker {
    state: AtomicU32,
    /// Carries a delivery to an OS thread.
    pub(crate) signal: AtomicU32,
    /// With the priority, so that one comparison finds a thread of the caller's own ordinary list.
    home: std_atomic::AtomicPtr<Mailbox>,
    /// The link of whichever chain holds this parker between its claim and its delivery.
    pub(crate) next: StaticRef<Parker>,
    pub(crate) entry: Entry,
    pub(crate) fiber: Fiber,
    pub(crate) node: hooks::WaitNode,
    pub(crate) label: hooks::Label,
    /// The parker that was made before this one.
    older: StaticRef<Parker>,
}

pub(crate) static NEWEST: std_atomic::AtomicPtr<Parker> =
    std_atomic::AtomicPtr::new(ptr::null_mut());
static UNUSED: SegQueue<&'static Parker> = SegQueue::new();

impl Parker {
    /// For the debugger.
    pub(crate) const OFFSETS: [usize; 2] = [offset_of!(Self, state), offset_of!(Self, older)];

    pub(crate) fn obtain() -> &'static Self {
        UNUSED.pop().unwrap_or_else(|| {
            let parker: &'static Self = Box::leak(Box::new(Self {
                state: AtomicU32::new(IDLE),
                signal: AtomicU32::new(0),
                home: std_atomic::AtomicPtr::default(),
                next: StaticRef::none(),
                entry: Entry::new(),
                node: Default::default(),
                fiber: Fiber::new(),
                label: Default::default(),
                older: StaticRef::none(),
            }));
            let _ = NEWEST.try_update(SeqCst, SeqCst, |newest| {
                // SAFETY: the pointer is null or a parker, which is never freed (rule P1).
                parker.older.set(unsafe { newest.as_ref() });
                Some(ptr::from_ref(parker).cast_mut())
            });
            parker
        })
    }

    /// Gives back a parker that is no longer anybody's, and whose label has been cleared.
    pub(crate) fn release(&'static self) {
        self.home.store(ptr::null_mut(), Relaxed);
        // Loom's atomics do not outlive the execution that made them.
        if !cfg!(loom) {
            UNUSED.push(self);
        }
    }

    /// Takes parkers that will never be used again off the list. One who is reading the list may still meet
    /// them, and misses no other, since they keep their links.
    pub(crate) fn unlist(is_lost: impl Fn(&Self) -> bool) {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let next_kept = |parker: &Self| {
            std::iter::successors(parker.older.get(), |it| it.older.get()).find(|it| !is_lost(it))
        };
        let Some(newest) = Self::all().next() else {
            return;
        };
        let mut kept = Some(newest);
        while let Some(parker) = kept {
            kept = next_kept(parker);
            parker.older.set(kept);
        }
        // If another has become the newest meanwhile, this one stays listed.
        if is_lost(newest) {
            let second = newest.older.get().map_or(ptr::null(), ptr::from_ref);
            let newest = ptr::from_ref(newest).cast_mut();
            let _ = NEWEST.compare_exchange(newest, second.cast_mut(), SeqCst, SeqCst);
        }
    }

    /// Every parker of the process, but those of simulations that have ended.
    pub(crate) fn all() -> impl Iterator<Item = &'static Self> {
        // SAFETY: the pointer is null or a parker, which is never freed (rule P1).
        let newest = unsafe { NEWEST.load(SeqCst).as_ref() };
        std::iter::successors(newest, |parker| parker.older.get())
    }

    #[inline(always)]
    pub(crate) fn set_home(&self, home: *const Mailbox, priority: Priority) {
        let tag = usize::from(priority == Priority::High) * HIGH;
        self.home
            .store(home.cast_mut().map_addr(|it| it | tag), Relaxed);
    }

    /// The mailbox of the thread's reactor. Null for an OS thread.
    #[inline(always)]
    pub(crate) fn home(&self) -> *const Mailbox {
        self.home.load(Relaxed).map_addr(|it| it & !HIGH)
    }

    #[inline(always)]
    pub(crate) fn is_os_thread(&self) -> bool {
        self.home.load(Relaxed).is_null()
    }

    #[inline(always)]
    pub(super) fn is_normal_thread_of(&self, home: *const Mailbox) -> bool {
        ptr::eq(self.home.load(Relaxed), home)
    }

    #[inline(always)]
    pub(crate) fn priority(&self) -> Priority {
        match self.home.load(Relaxed).addr() & HIGH {
            0 => Priority::Normal,
            _ => Priority::High,
        }
    }

    /// It is 0 outside a wait, and always below `u8::MAX`.
    #[inline(always)]
    pub(crate) fn state(&self) -> u32 {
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

    /// The owner's first step of a wait. Says no if it is in one already.
    #[inline(always)]
    pub(crate) fn begin(&self, reason: Reason, at: &'static Location<'static>) -> bool {
        self.is_idle() && {
            self.state.store(WAITING, Relaxed);
            self.fiber.reason.set(Some(reason));
            self.fiber.parked_at.set(Some(at));
            true
        }
    }

    /// Tries to be the one who ends the wait. The winner must deliver it.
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

    /// The owner's last step of a wait.
    #[inline(always)]
    pub(crate) fn end(&self) {
        self.state.store(IDLE, Relaxed);
    }
}
