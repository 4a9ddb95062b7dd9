//! How the rest of the process reaches a reactor: wakes for its threads, and the sleep handshake.
//!
//! One word holds both, so a waker learns that the reactor sleeps from the same compare-and-swap
//! that posts its wake.
//!
//! | `word` | Meaning |
//! | --- | --- |
//! | null | nothing to do |
//! | `ASLEEP` | nothing to do, and whoever changes that must ring the bell |
//! | `QUIET` | nothing to do, and the reactor takes no turn for its task queue until that changes |
//! | `NUDGED` | no wakes, but the reactor must take another turn before it sleeps |
//! | a parker | the latest of a chain of wakes |
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};
use std::{io, iter, ptr};

use crossbeam_utils::CachePadded;

use super::parker::Parker;
use crate::sys::bell::Bell;
use crate::sys::clock;
use crate::sys::model::{AtomicPtr, fence};

const EMPTY: *mut Parker = ptr::null_mut();
const QUIET: *mut Parker = ptr::without_provenance_mut(1);
const ASLEEP: *mut Parker = ptr::without_provenance_mut(2);
const NUDGED: *mut Parker = ptr::without_provenance_mut(3);

#[repr(align(128))]
pub(crate) struct Mailbox {
    word: AtomicPtr<Parker>,
    /// `None` in a simulation, where the driver looks at the word.
    bell: Option<Arc<Bell>>,
    stamps: CachePadded<Stamps>,
}

/// Shows that a reactor makes progress, at the cost of one comparison for each switch.
struct Stamps {
    /// Odd. Whoever wants a sign of life changes it.
    stamp: AtomicU32,
    /// The stamp at the reactor's latest turn or switch.
    beat: AtomicU32,
}

fn chain(word: *mut Parker) -> Option<&'static Parker> {
    // SAFETY: apart from the markers, the word only holds parkers, which are never freed (rule P1).
    (word.addr() > NUDGED.addr()).then(|| unsafe { &*word })
}

impl Mailbox {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            word: AtomicPtr::new(EMPTY),
            bell: (!clock::is_virtual())
                .then(Bell::new)
                .transpose()?
                .map(Arc::new),
            stamps: CachePadded::new(Stamps {
                stamp: AtomicU32::new(1),
                beat: AtomicU32::new(0),
            }),
        })
    }

    #[inline(always)]
    pub(crate) fn stamp(&self) -> u32 {
        self.stamps.stamp.load(Relaxed)
    }

    /// For the reactor only. Returns the stamp.
    #[inline(always)]
    pub(crate) fn beat(&self) -> u32 {
        let stamp = self.stamps.stamp.load(Acquire);
        self.stamps.beat.store(stamp, Relaxed);
        stamp
    }

    pub(crate) fn beats(&self) -> u64 {
        self.stamps.beat.load(Relaxed).into()
    }

    /// Has every later beat differ from those that have been read.
    pub(crate) fn change_stamp(&self) {
        self.stamps.stamp.fetch_add(2, SeqCst);
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.word.load(Relaxed) == ASLEEP
    }

    /// Hands a claimed parker to its reactor.
    ///
    /// # Safety
    /// The mailbox lives until the parker has been posted. It may be freed from that moment on.
    pub(crate) unsafe fn post(this: *const Self, parker: &'static Parker) {
        // SAFETY: the parker has not been posted yet, so its reactor lives (invariant 5).
        let word = unsafe { &(*this).word };
        let mut seen = word.load(Relaxed);
        loop {
            // SAFETY: the parker is still unposted, so its reactor lives (invariant 5). The clone
            // lets us ring after the mailbox has gone.
            let bell = (seen == ASLEEP)
                .then(|| unsafe { &(*this).bell }.clone())
                .flatten();
            parker.next.set(chain(seen));
            let posted = ptr::from_ref(parker).cast_mut();
            match word.compare_exchange_weak(seen, posted, AcqRel, Relaxed) {
                Ok(_) => return bell.iter().for_each(|bell| bell.ring()),
                Err(now) => seen = now,
            }
        }
    }

    /// Makes the reactor take a turn that sees what the caller has written.
    pub(crate) fn nudge(&self) {
        let keep_wakes = |seen| Some(if chain(seen).is_some() { seen } else { NUDGED });
        if self.word.fetch_update(AcqRel, Relaxed, keep_wakes) == Ok(ASLEEP) {
            self.bell.iter().for_each(|bell| bell.ring());
        }
    }

    /// A cheaper [`nudge`](Self::nudge), after work that `sleep`'s `has_work` looks for.
    #[inline]
    pub(crate) fn nudge_if_away(&self) {
        fence(SeqCst);
        if matches!(self.word.load(Relaxed), ASLEEP | QUIET) {
            self.nudge();
        }
    }

    #[inline(always)]
    pub(crate) fn has_mail(&self) -> bool {
        !matches!(self.word.load(Relaxed), EMPTY | QUIET)
    }

    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        self.word.load(Relaxed) == QUIET
    }

    /// Has whoever brings work nudge the reactor, unless there is some already. For the reactor only.
    pub(crate) fn begin_quiet(&self, has_work: impl FnOnce() -> bool) {
        if !self.is_quiet() {
            self.mark(QUIET, has_work);
        }
    }

    #[cold]
    pub(crate) fn end_quiet(&self) {
        self.unmark(QUIET);
    }

    /// Takes the wakes, oldest first. For the reactor only.
    pub(crate) fn take(&self) -> impl Iterator<Item = &'static Parker> {
        let mut newer = chain(self.word.swap(EMPTY, Acquire));
        let mut oldest = None;
        while let Some(parker) = newer {
            newer = parker.next.get();
            parker.next.set(oldest);
            oldest = Some(parker);
        }
        iter::successors(oldest, |parker| parker.next.get())
    }

    /// Sleeps unless there is mail or other work. If a wake or a nudge has ended the sleep, it says
    /// when that came. For the reactor only.
    pub(crate) fn sleep(
        &self,
        has_work: impl FnOnce() -> bool,
        watched: &[RawFd],
        timeout: Option<Duration>,
    ) -> Option<Instant> {
        self.begin_doze(has_work).then_some(())?;
        let rung_at = self
            .bell
            .as_ref()
            .and_then(|bell| bell.sleep(watched, timeout));
        self.end_doze();
        rung_at
    }

    /// Says whether the reactor now counts as asleep.
    pub(crate) fn begin_doze(&self, has_work: impl FnOnce() -> bool) -> bool {
        self.mark(ASLEEP, has_work)
    }

    pub(crate) fn end_doze(&self) {
        self.unmark(ASLEEP);
    }

    fn mark(&self, marker: *mut Parker, has_work: impl FnOnce() -> bool) -> bool {
        let marked = self.word.compare_exchange(EMPTY, marker, AcqRel, Relaxed);
        if marked.is_err() {
            return false;
        }
        // With the fence in `nudge_if_away`: it sees the marker, or `has_work` sees its work.
        fence(SeqCst);
        let has_work = has_work();
        if has_work {
            self.unmark(marker);
        }
        !has_work
    }

    fn unmark(&self, marker: *mut Parker) {
        let _ = self.word.compare_exchange(marker, EMPTY, AcqRel, Relaxed);
    }
}
