//! What any OS thread may read about a thread, to name it in a report.

use std::cell::Cell;
use std::fmt;
use std::mem::offset_of;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use super::claims::Claims;
use super::details::{Details, DetailsSlot};
use super::identity::Thread;
use crate::error::{ThreadReport, printable};
use crate::switch::Parker;
use crate::sys::StaticRef;

#[repr(C)]
pub(crate) struct Label {
    /// Set while the parker runs a task.
    spawned_at: StaticRef<Location<'static>>,
    /// The address of that task's scope, or 0.
    scope: AtomicUsize,
    /// The id of the runtime that has this parker, or 0.
    runtime: AtomicU64,
    reactor: AtomicU32,
    /// Orders a runtime's threads in a way that a simulation repeats.
    serial: AtomicU32,
    pub(super) details: DetailsSlot,
    pub(crate) claims: Claims,
}

const ON_HELPER: u32 = u32::MAX;

impl Default for Label {
    fn default() -> Self {
        // Keeps the linker from dropping it.
        std::hint::black_box(&super::debugger::RMI_PARKER_LAYOUT);
        Self {
            spawned_at: StaticRef::none(),
            scope: AtomicUsize::new(0),
            runtime: AtomicU64::new(0),
            reactor: AtomicU32::new(ON_HELPER),
            serial: AtomicU32::new(0),
            details: DetailsSlot::new(),
            claims: Claims::new(),
        }
    }
}

impl Label {
    /// For the debugger.
    pub(super) const OFFSETS: [usize; 4] = [
        offset_of!(Self, spawned_at),
        offset_of!(Self, details) + DetailsSlot::NAME_OFFSET,
        offset_of!(Self, runtime),
        offset_of!(Self, reactor),
    ];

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
        self.details.clear();
    }
}

impl Parker {
    /// For a parker that waits, and has no task.
    pub(crate) fn describe_os_thread(&self) -> String {
        let wait = self
            .fiber
            .wait()
            .map(|(reason, at)| format!(": parked in {reason} at {at}"));
        format!("an OS thread{}", wait.unwrap_or_default())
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
    /// Innermost first. Only its own reactor can tell.
    pub(crate) doing: Vec<String>,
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
        let details = label.details.read();
        let is_waiting = parker.is_waiting();
        Some(Self {
            details,
            reactor: label.reactor(),
            is_stuck: is_waiting && !parker.entry.has_timer(),
            spawned_at: label.spawned_at.get()?,
            wait: parker.fiber.wait().filter(|_| is_waiting),
            doing: Vec::new(),
            serial: label.serial.load(Relaxed),
            parked_for: parker.fiber.idle_for(),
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
