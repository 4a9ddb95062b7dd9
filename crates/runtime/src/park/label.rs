//! What any OS thread may read about a thread, to name it in a report.

use std::cell::Cell;
use std::mem::offset_of;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{fmt, mem};

use super::claims::Claims;
use super::{Lock, Parker, StaticRef, Wait};
use crate::debug::printable;
use crate::{CancelToken, Thread, ThreadReport, clock};

#[repr(C)]
pub(crate) struct Label {
    reason: StaticRef<&'static str>,
    parked_at: StaticRef<Location<'static>>,
    /// By the coarse clock.
    parked_since: AtomicU64,
    /// Set while the parker runs a task.
    spawned_at: StaticRef<Location<'static>>,
    /// The address of that task's scope, or 0.
    scope: AtomicUsize,
    /// The id of the runtime that has this parker, or 0.
    runtime: AtomicU64,
    reactor: AtomicU32,
    /// Orders a runtime's threads in a way that a simulation repeats.
    serial: AtomicU32,
    /// Whether `details` may have been changed. Only the parker's owner uses this.
    has_details: AtomicBool,
    details: Lock<Details>,
    /// The address and the length of the name in `details`, for the debugger.
    name: [AtomicUsize; 2],
    pub(crate) claims: Claims,
}

/// What most threads lack, so that starting them takes no lock.
#[derive(Clone, Default)]
pub(crate) struct Details {
    pub(crate) named: Option<Thread>,
    /// The id of the class, or 0.
    pub(crate) class: u64,
    pub(crate) is_on_reserve: bool,
    pub(crate) token: Option<CancelToken>,
}

const ON_HELPER: u32 = u32::MAX;

impl Label {
    /// For the debugger.
    pub(super) const OFFSETS: [usize; 6] = [
        offset_of!(Self, reason),
        offset_of!(Self, parked_at),
        offset_of!(Self, spawned_at),
        offset_of!(Self, name),
        offset_of!(Self, runtime),
        offset_of!(Self, reactor),
    ];

    pub(super) fn new() -> Self {
        Self {
            reason: StaticRef::none(),
            parked_at: StaticRef::none(),
            spawned_at: StaticRef::none(),
            parked_since: AtomicU64::new(0),
            scope: AtomicUsize::new(0),
            name: Default::default(),
            claims: Claims::new(),
            runtime: AtomicU64::new(0),
            reactor: AtomicU32::new(ON_HELPER),
            serial: AtomicU32::new(0),
            has_details: AtomicBool::new(false),
            details: Lock::new(Details::default()),
        }
    }

    #[inline(always)]
    pub(crate) fn set_wait(&self, wait: &Wait) {
        self.reason.set(Some(wait.reason));
        self.parked_at.set(Some(wait.at));
        self.parked_since.store(clock::coarse(), Relaxed);
    }

    pub(crate) fn runtime(&self) -> u64 {
        self.runtime.load(SeqCst)
    }

    pub(crate) fn reactor(&self) -> Option<usize> {
        let reactor = self.reactor.load(Relaxed);
        (reactor != ON_HELPER).then_some(reactor as usize)
    }

    pub(crate) fn scope(&self) -> usize {
        self.scope.load(Relaxed)
    }

    pub(crate) fn has_task(&self) -> bool {
        self.spawned_at.get().is_some()
    }

    fn wait(&self) -> Option<(&'static str, &'static Location<'static>)> {
        self.reason.get().copied().zip(self.parked_at.get())
    }

    /// For a parker that waits, and has no task.
    pub(crate) fn describe_os_thread(&self) -> String {
        let wait = self
            .wait()
            .map(|(reason, at)| format!(": parked in {reason} at {at}"));
        format!("an OS thread{}", wait.unwrap_or_default())
    }

    pub(crate) fn set_runtime(&self, id: u64) {
        std::thread_local!(static GIVEN: Cell<u32> = const { Cell::new(0) });
        if id != 0 {
            self.serial
                .store(GIVEN.replace(GIVEN.get().wrapping_add(1)), Relaxed);
        }
        self.runtime.store(id, SeqCst);
    }

    #[inline]
    pub(crate) fn set_reactor(&self, index: Option<usize>) {
        let index = index.map_or(ON_HELPER, |index| index as u32);
        self.reactor.store(index, Relaxed);
    }

    #[inline]
    pub(crate) fn begin_task(&self, spawned_at: &'static Location<'static>, scope: usize) {
        self.spawned_at.set(Some(spawned_at));
        self.scope.store(scope, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn end_task(&self) {
        self.spawned_at.set(None);
        self.claims.clear();
        if self.has_details.load(Relaxed) {
            self.clear_details();
        }
    }

    #[inline(never)]
    fn clear_details(&self) {
        self.has_details.store(false, Relaxed);
        self.name[1].store(0, Relaxed);
        let details = mem::take(&mut *self.details.lock());
        drop(details);
    }

    /// For the parker's owner.
    pub(crate) fn set_details(&self, mut details: Details) {
        let token = details.token.take();
        if let Some(name) = details.named.as_ref().and_then(Thread::name) {
            self.name[0].store(name.as_ptr().addr(), Relaxed);
            self.name[1].store(name.len(), Relaxed);
        }
        self.has_details.store(true, Relaxed);
        *self.details.lock() = details;
        self.replace_token(token);
    }

    /// For the parker's owner.
    #[inline]
    pub(crate) fn token(&self) -> Option<CancelToken> {
        let token = || self.details.lock().token.clone();
        self.has_details.load(Relaxed).then(token).flatten()
    }

    /// Whether the token is cancelled, if there is one. For the parker's owner.
    #[inline]
    pub(crate) fn is_cancelled(&self) -> Option<bool> {
        let look = || Some(self.details.lock().token.as_ref()?.is_cancelled());
        self.has_details.load(Relaxed).then(look).flatten()
    }

    /// For the parker's owner.
    pub(crate) fn replace_token(&self, token: Option<CancelToken>) -> Option<CancelToken> {
        self.has_details.store(true, Relaxed);
        let before = mem::replace(&mut self.details.lock().token, token.clone());
        token.iter().for_each(CancelToken::cancel_if_stopping);
        before
    }
}

/// One thread at one moment. The thread may be running, so the fields need not agree.
pub(crate) struct Summary {
    pub(crate) details: Details,
    pub(crate) reactor: Option<usize>,
    /// Parked, with no deadline.
    pub(crate) is_stuck: bool,
    pub(crate) spawned_at: &'static Location<'static>,
    pub(crate) wait: Option<(&'static str, &'static Location<'static>)>,
    pub(crate) parked_for: Duration,
    pub(crate) serial: u32,
    /// Where it took the locks that it holds.
    pub(crate) locks: Vec<&'static Location<'static>>,
    pub(crate) stack: Range<usize>,
}

/// The threads of a runtime, and the calls that its helpers are running.
pub(crate) fn threads_of(runtime: u64) -> impl Iterator<Item = Summary> {
    let ours = Parker::all().filter(move |parker| parker.label.runtime() == runtime);
    ours.filter_map(Summary::of)
}

impl Summary {
    /// `None` if the parker runs no task.
    pub(crate) fn of(parker: &Parker) -> Option<Self> {
        let label = &parker.label;
        let details = label.details.lock().clone();
        let is_waiting = parker.is_waiting();
        Some(Self {
            details,
            reactor: label.reactor(),
            is_stuck: is_waiting && !parker.entry.has_timer(),
            spawned_at: label.spawned_at.get()?,
            wait: label.wait().filter(|_| is_waiting),
            serial: label.serial.load(Relaxed),
            parked_for: clock::since_coarse(label.parked_since.load(Relaxed)),
            locks: label.claims.held().filter_map(|(_, _, at)| at).collect(),
            stack: parker.fiber.stack(),
        })
    }

    fn name(&self) -> String {
        printable(
            self.details
                .named
                .as_ref()
                .and_then(Thread::name)
                .unwrap_or("<unnamed>"),
        )
    }

    pub(crate) fn identity(&self) -> String {
        format!("thread '{}', spawned at {},", self.name(), self.spawned_at)
    }

    /// One sorted line for each thread, so that like threads are adjacent.
    pub(crate) fn lines(threads: impl IntoIterator<Item = Self>) -> Vec<ThreadReport> {
        let mut lines: Vec<String> = threads.into_iter().map(|t| t.to_string()).collect();
        lines.sort();
        lines.into_iter().map(ThreadReport).collect()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "thread '{}'", self.name())?;
        match self.reactor {
            Some(index) => write!(f, " on reactor {index}")?,
            None => write!(f, " on a spawn_blocking helper")?,
        }
        write!(f, ", spawned at {}: ", self.spawned_at)?;
        match self.wait {
            Some((reason, at)) => write!(f, "parked in {reason} at {at}"),
            None => write!(f, "running or ready to run"),
        }
    }
}
