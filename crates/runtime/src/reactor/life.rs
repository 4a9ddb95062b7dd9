//! The phases of a shutdown, and the counts that tell when no task is left.
//!
//! Reactors advance the phases themselves, so a shutdown completes even when nobody is waiting
//! for it any more.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};

use crossbeam_utils::CachePadded;

use crate::wait::Latch;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Running,
    /// Tokens are cancelled, and tasks from outside are refused. Everything else goes on.
    Draining,
    /// No task was left, so the reactors stop calling their pollers. If one has spawned a task
    /// meanwhile, which may need any poller, draining goes on.
    Pausing,
    /// No task was left with all pollers paused, so the reactors drop them. That may spawn a few
    /// more tasks.
    Closing,
    /// Like `Pausing`, for the pollers that have been added since. Otherwise one could start a thread
    /// on a reactor that is about to exit (invariant 5).
    Ending,
    /// No task is left and no poller runs, so the reactors exit.
    Stopped,
}

/// A phase, and the number of steps that led to it, which tells one pause from the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stage(u64);

impl Stage {
    const PHASES: [Phase; 6] = [
        Phase::Running,
        Phase::Draining,
        Phase::Pausing,
        Phase::Closing,
        Phase::Ending,
        Phase::Stopped,
    ];
    const RUNNING: Self = Self(0);

    pub(crate) fn phase(self) -> Phase {
        Self::PHASES[(self.0 % 8) as usize]
    }

    fn then(self, phase: Phase) -> Self {
        Self((self.0 / 8 + 1) * 8 + phase as u64)
    }
}

#[derive(Default)]
struct Counts {
    submitted: AtomicU64,
    finished: AtomicU64,
    /// The latest stage whose demands the reactor has met.
    reached: AtomicU64,
}

/// Set in the outside count of submissions, so that one atomic both admits and counts.
const REFUSING: u64 = 1 << 63;

pub(crate) struct Life {
    stage: CachePadded<AtomicU64>,
    /// Each written by one reactor only.
    inside: Box<[CachePadded<Counts>]>,
    outside: CachePadded<Counts>,
    not_exited: AtomicUsize,
    is_overdue: AtomicBool,
    /// Set when the last reactor has exited.
    pub(crate) exited: Latch,
}

/// Adds one without a read-modify-write (invariant 2).
#[inline(always)]
fn increment(own: &AtomicU64) {
    own.store(own.load(Relaxed) + 1, Release);
}

impl Life {
    pub(crate) fn new(reactors: usize) -> Self {
        Self {
            stage: CachePadded::new(AtomicU64::new(Stage::RUNNING.0)),
            inside: (0..reactors).map(|_| CachePadded::default()).collect(),
            outside: CachePadded::default(),
            not_exited: AtomicUsize::new(reactors),
            is_overdue: AtomicBool::new(false),
            exited: Latch::new(()),
        }
    }

    #[inline(always)]
    pub(crate) fn stage(&self) -> Stage {
        Stage(self.stage.load(SeqCst))
    }

    #[inline(always)]
    pub(crate) fn is_stopping(&self) -> bool {
        self.stage() != Stage::RUNNING
    }

    /// Whether a shutdown has passed its deadline, or has been left to finish unwatched.
    pub(crate) fn is_overdue(&self) -> bool {
        self.is_overdue.load(Relaxed)
    }

    pub(crate) fn set_overdue(&self) {
        self.is_overdue.store(true, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn count_submitted(&self, reactor: usize) {
        increment(&self.inside[reactor].submitted);
    }

    #[inline(always)]
    pub(crate) fn count_finished(&self, reactor: usize) {
        increment(&self.inside[reactor].finished);
    }

    pub(crate) fn finished_on(&self, reactor: usize) -> u64 {
        self.inside[reactor].finished.load(Relaxed)
    }

    /// Counts a task from an OS thread, unless a shutdown has begun. A helper's task is always
    /// taken, since the helper's own call keeps the runtime from stopping.
    pub(crate) fn admit_outside(&self, is_from_helper: bool) -> bool {
        let admit = |count: u64| (is_from_helper || count & REFUSING == 0).then_some(count + 1);
        let submitted = &self.outside.submitted;
        submitted.try_update(SeqCst, SeqCst, admit).is_ok()
    }

    pub(crate) fn count_finished_outside(&self) {
        self.outside.finished.fetch_add(1, SeqCst);
    }

    /// Tasks that have been submitted and have not finished.
    ///
    /// The ends are read before the submissions, and a task is submitted before its parent ends.
    /// So if this is 0, there was a moment with no task at all.
    pub(crate) fn unfinished(&self) -> u64 {
        // Of two reactors that finish at once, at least one sees both ends.
        fence(SeqCst);
        let sum = |count: fn(&Counts) -> &AtomicU64| -> u64 {
            let all = self.inside.iter().chain([&self.outside]);
            all.map(|of| count(of).load(Acquire) & !REFUSING).sum()
        };
        let finished = sum(|counts| &counts.finished);
        sum(|counts| &counts.submitted) - finished
    }

    /// Starts a shutdown, and says whether this call did.
    pub(crate) fn begin_draining(&self) -> bool {
        self.outside.submitted.fetch_or(REFUSING, SeqCst);
        self.step(Stage::RUNNING, Phase::Draining)
    }

    /// Records that `reactor` has done what `stage` asks, and moves on if the time has come. Says
    /// whether this call moved on.
    pub(crate) fn reach(&self, reactor: usize, stage: Stage) -> bool {
        self.inside[reactor].reached.store(stage.0, SeqCst);
        let have_all_reached = self
            .inside
            .iter()
            .all(|of| of.reached.load(SeqCst) == stage.0);
        let next = match (stage.phase(), self.unfinished() == 0) {
            (Phase::Draining, true) => Phase::Pausing,
            (Phase::Pausing, false) => Phase::Draining,
            (Phase::Pausing, true) if have_all_reached => Phase::Closing,
            (Phase::Closing, true) if have_all_reached => Phase::Ending,
            (Phase::Ending, false) => Phase::Closing,
            (Phase::Ending, true) if have_all_reached => Phase::Stopped,
            _ => return false,
        };
        self.step(stage, next)
    }

    fn step(&self, from: Stage, to: Phase) -> bool {
        let stepped = self
            .stage
            .compare_exchange(from.0, from.then(to).0, SeqCst, SeqCst);
        stepped.is_ok()
    }

    /// Says whether that was the last reactor.
    pub(crate) fn count_exit(&self) -> bool {
        self.not_exited.fetch_sub(1, SeqCst) == 1
    }
}
