//! How the rest of the process reaches a reactor: wakes for its threads, and the sleep handshake.
//!
//! One word holds both, so a waker learns that the reactor sleeps from the same compare-and-swap
//! that posts its wake.
//!
//! | `word` | Meaning |
//! | --- | --- |
//! | null | nothing to do |
//! | `ASLEEP` | nothing to do, and whoever changes that must ring the bell |
//! | `NUDGED` | no wakes, but the reactor must take another turn before it sleeps |
//! | a parker | the latest of a chain of wakes |
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::time::Duration;
use std::{io, iter, ptr};

use crossbeam_utils::CachePadded;

use super::Parker;
use crate::model::{AtomicPtr, fence};
use crate::sys::bell::Bell;

const EMPTY: *mut Parker = ptr::null_mut();
const ASLEEP: *mut Parker = ptr::without_provenance_mut(1);
const NUDGED: *mut Parker = ptr::without_provenance_mut(2);

static EPOCH: AtomicU64 = AtomicU64::new(1);

#[repr(align(128))]
pub(crate) struct Mailbox {
    word: AtomicPtr<Parker>,
    /// `None` in a simulation, where the driver looks at the word.
    bell: Option<Arc<Bell>>,
    /// The epoch of the reactor's latest turn or switch. A count would chain each switch to the last.
    beats: CachePadded<AtomicU64>,
}

fn chain(word: *mut Parker) -> Option<&'static Parker> {
    // SAFETY: apart from the markers, the word only holds parkers, which are never freed.
    (word.addr() > NUDGED.addr()).then(|| unsafe { &*word })
}

impl Mailbox {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            word: AtomicPtr::new(EMPTY),
            bell: (!crate::clock::is_virtual())
                .then(Bell::new)
                .transpose()?
                .map(Arc::new),
            beats: CachePadded::default(),
        })
    }

    /// For the reactor only.
    #[inline(always)]
    pub(crate) fn beat(&self) {
        self.beats.store(EPOCH.load(Relaxed), Relaxed);
    }

    pub(crate) fn beats(&self) -> u64 {
        self.beats.load(Relaxed)
    }

    /// Has every later beat differ from those that have been read.
    pub(crate) fn new_epoch() {
        EPOCH.fetch_add(1, SeqCst);
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.word.load(Relaxed) == ASLEEP
    }

    /// Hands a claimed parker to its reactor.
    ///
    /// # Safety
    /// The mailbox lives until the parker has been posted. It may be freed from that moment on.
    pub(super) unsafe fn post(this: *const Self, parker: &'static Parker) {
        // SAFETY: the parker has not been posted yet.
        let word = unsafe { &(*this).word };
        let mut seen = word.load(Relaxed);
        loop {
            // SAFETY: the same. The clone lets us ring after the mailbox has gone.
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
    pub(crate) fn nudge_if_asleep(&self) {
        fence(SeqCst);
        if self.word.load(Relaxed) == ASLEEP {
            self.nudge();
        }
    }

    #[inline(always)]
    pub(crate) fn has_mail(&self) -> bool {
        self.word.load(Relaxed) != EMPTY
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

    /// Sleeps unless there is mail or other work. For the reactor only.
    pub(crate) fn sleep(
        &self,
        has_work: impl FnOnce() -> bool,
        watched: &[RawFd],
        timeout: Option<Duration>,
    ) {
        if self.begin_doze(has_work) {
            self.bell
                .iter()
                .for_each(|bell| bell.sleep(watched, timeout));
            self.end_doze();
        }
    }

    /// Says whether the reactor now counts as asleep.
    pub(crate) fn begin_doze(&self, has_work: impl FnOnce() -> bool) -> bool {
        if self
            .word
            .compare_exchange(EMPTY, ASLEEP, AcqRel, Relaxed)
            .is_err()
        {
            return false;
        }
        // With the fence in `nudge_if_asleep`: it sees `ASLEEP`, or `has_work` sees its work.
        fence(SeqCst);
        let has_work = has_work();
        if has_work {
            self.end_doze();
        }
        !has_work
    }

    pub(crate) fn end_doze(&self) {
        let _ = self.word.compare_exchange(ASLEEP, EMPTY, AcqRel, Relaxed);
    }
}
