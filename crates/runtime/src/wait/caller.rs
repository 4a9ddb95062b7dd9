//! Whether the caller may park, and when it must yield (invariants 7 and 8).

use super::terms::Wait;
use crate::switch::{CALLS_PER_SLICE, Running, arm_timer, context};

/// Panics in scheduler context, for calls that could not undo their first steps.
#[inline]
pub fn assert_may_park(wait: &Wait) {
    if !may_park() {
        wait.refuse();
    }
}

/// Whether the caller is not in scheduler context.
#[inline]
pub fn may_park() -> bool {
    context::current().is_some() || is_os_thread()
}

/// Whether the caller is a plain OS thread, not on any reactor.
pub fn is_os_thread() -> bool {
    context::with_core(|core| core.is_none())
}

/// Runs `f` where it cannot park: for a thread, on its reactor's own stack (invariant 7).
#[inline]
pub fn in_scheduler_context<R>(f: impl FnOnce() -> R) -> R {
    match Running::thread() {
        Some(thread) => thread.in_scheduler_context(f),
        None => f(),
    }
}

/// Counts `calls` blocking calls against the current thread's budget, and yields when that is
/// used up (invariant 8).
#[inline(always)]
pub fn spend(calls: u32) {
    if context::with(|context| context.allowance.spend(calls)) {
        overspent();
    }
}

#[cold]
fn overspent() {
    context::with(|context| context.allowance.renew(CALLS_PER_SLICE));
    if let Some(thread) = Running::thread().filter(|it| !it.is_unpreemptible()) {
        thread.yield_now();
    }
}

/// Counts a `try_` call on `object` that has failed. A thread that is plainly spinning yields, since
/// what it waits for may need its reactor (invariant 7).
#[inline]
pub fn note_failed_try<T: ?Sized>(object: &T) {
    if let Some(thread) = Running::thread() {
        thread.note_failed_try(std::ptr::from_ref(object).addr());
    }
}

impl Running {
    /// Begins a wait, which this thread's own code must end.
    #[inline(always)]
    pub(super) fn begin(self, wait: &Wait) {
        if !self.parker().begin(wait.reason, wait.at) {
            wait.refuse();
        }
    }

    /// Parks until `deadline`, which nothing can cut short.
    pub(crate) fn sleep(self, wait: &Wait, deadline: std::time::Instant) {
        self.begin(wait);
        arm_timer(self.parker(), deadline, true);
        self.suspend();
        self.parker().end();
    }

    /// Clears what a task has left behind, once its result has been published or dropped.
    #[inline(always)]
    pub(crate) fn finish_task(self) {
        self.locals().destroy();
        self.parker().label.end_task();
    }
}

/// Drops the calling thread's thread-locals, and forgets the guards that it has leaked. A thread that
/// serves one request after another calls this between them.
#[inline]
pub fn start_afresh() {
    if let Some(thread) = Running::thread() {
        thread.locals().destroy();
        thread.parker().label.claims.clear();
    }
}
