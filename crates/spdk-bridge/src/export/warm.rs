//! Threads that have finished one request, and take the next straight away.
//!
//! Starting a thread takes a task, two permits and a token, which cost more than a fast device's work.
//! So a thread that has completed a request stays *warm*, and keeps all of those. Warm threads hold at
//! most half of a class or of the pool. A reactor dismisses them every millisecond and before it sleeps,
//! so that other work soon gets their permits.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ptr;

use rmi_runtime::Class;
use rmi_runtime::raw::waiting::{Completion, Wait, in_scheduler_context};

use super::request::Request;
use crate::sys;

const DISMISSALS_PER_SECOND: u64 = 1000;

/// Names one thread until its reactor's next dismissal.
#[derive(Clone, Copy)]
pub(super) struct WarmId {
    reactor: usize,
    generation: u64,
    index: usize,
}

/// On the stack of a thread that waits for a request.
#[derive(Default)]
struct Handover {
    request: Cell<Option<Request>>,
    completion: Completion,
}

struct Table {
    generation: u64,
    /// In SPDK's ticks.
    dismiss_at: Option<u64>,
    /// Null for a thread that is busy.
    threads: Vec<*const Handover>,
}

std::thread_local! {
    static TABLE: RefCell<Table> = const {
        RefCell::new(Table { generation: 0, dismiss_at: None, threads: Vec::new() })
    };
}

impl WarmId {
    /// For a thread of `class` that is about to start on `reactor`, which is the caller's. `None` if the
    /// reactor has its share of warm threads.
    pub(super) fn new(reactor: usize, class: &Class) -> Option<Self> {
        let runtime = class.runtime();
        let room = runtime.max_threads().min(class.cap().unwrap_or(usize::MAX));
        TABLE.with_borrow_mut(|table| {
            let index = table.threads.len();
            (index < room / 2 / runtime.reactors()).then(|| {
                table.threads.push(ptr::null());
                Self {
                    reactor,
                    generation: table.generation,
                    index,
                }
            })
        })
    }

    /// Replaces the thread's entry, unless it has been dismissed. The caller is on its reactor.
    #[inline(always)]
    fn replace(self, entry: *const Handover) -> Option<*const Handover> {
        TABLE.with_borrow_mut(|table| {
            (table.generation == self.generation)
                .then(|| std::mem::replace(&mut table.threads[self.index], entry))
        })
    }

    /// Gives the thread a request, if it is waiting for one on the caller's `reactor`. Never parks.
    #[inline]
    pub(super) fn hand_over(self, reactor: usize, request: Request) -> bool {
        let entry = (self.reactor == reactor)
            .then(|| self.replace(ptr::null()))
            .flatten();
        // SAFETY: a thread stays in `next_after` from when it enters the table until it is completed,
        // and its stack stays in place (invariant 5).
        let waiting = entry.and_then(|entry| unsafe { entry.as_ref() });
        waiting.is_some_and(|handover| {
            handover.request.set(Some(request));
            handover.completion.complete();
            true
        })
    }
}

/// Calls `finish` in scheduler context, with no switch before it. Then parks until the calling thread
/// is given its next request, or is dismissed.
#[inline(always)]
pub(super) fn next_after(own: Option<WarmId>, finish: impl FnOnce()) -> Option<Request> {
    let handover = Handover::default();
    match own.and_then(|own| own.replace(&handover)) {
        Some(_) => handover
            .completion
            .start_and_wait(&Wait::new(&"a bdev's next request"), finish),
        None => in_scheduler_context(finish),
    }
    handover.request.take()
}

#[inline]
pub(crate) fn has_warm_threads() -> bool {
    TABLE.with_borrow(|table| !table.threads.is_empty())
}

/// For a reactor that has warm threads, with the time in SPDK's ticks.
pub(crate) fn dismiss_if_due(now: u64) {
    // SAFETY: the environment has been set up.
    let period = || unsafe { sys::spdk_get_ticks_hz() } / DISMISSALS_PER_SECOND;
    if now >= TABLE.with_borrow_mut(|table| *table.dismiss_at.get_or_insert_with(|| now + period()))
    {
        dismiss_warm_threads();
    }
}

/// Those that are busy end after their present request.
pub(crate) fn dismiss_warm_threads() {
    TABLE.with_borrow_mut(|table| {
        (table.generation, table.dismiss_at) = (table.generation + 1, None);
        // SAFETY: a thread that is in the table is parked in `next_after` (invariant 5).
        let waiting = table
            .threads
            .drain(..)
            .filter_map(|entry| unsafe { entry.as_ref() });
        waiting.for_each(|handover| handover.completion.complete());
    });
}
