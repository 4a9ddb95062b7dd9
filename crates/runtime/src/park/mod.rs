//! The one parking mechanism (invariant 4).
//!
//! Every thread, and every OS thread that waits, has a [`Parker`]. A wait takes four steps:
//!
//! 1. The waiter *begins*: its parker becomes `WAITING`.
//! 2. It stands in the lines of one or more [`Monitor`]s, arms a timer if it has a deadline, and
//!    suspends.
//! 3. A waker or the timer *claims* the parker. Exactly one claim succeeds.
//! 4. The claimant *delivers* the parker to its reactor, after it has left the monitor.
//!
//! The waiter leaves every line and disarms its timer before it returns, so nothing remains that
//! could reach a later wait. Lines and deliveries link nodes that already exist, so a wake never
//! allocates (invariant 3).

mod any;
mod claims;
mod debugger;
mod label;
mod latch;
mod line;
mod local;
mod lock;
mod mailbox;
mod monitor;
mod owner_lock;
mod pair;
mod parker;
mod static_ref;

use std::panic::Location;
use std::time::Instant;

pub use any::{Enrolment, wait_any};
pub(crate) use claims::OS_THREAD_WAITS;
pub use claims::{Awaiting, Mode, note_locked, note_unlocking};
pub(crate) use label::{Details, Label, Summary, threads_of};
pub use latch::Latch;
pub use local::LocalEvent;
pub(crate) use lock::{Lock, Place};
pub(crate) use mailbox::Mailbox;
pub use monitor::{Guard, Monitor};
pub(crate) use owner_lock::{Owner, Visitor};
pub use pair::{Pair, Peer};
pub(crate) use parker::Parker;
pub use static_ref::StaticRef;

use crate::context;
use crate::sched::{CALLS_PER_SLICE, Calls, Running};

/// Why a thread parks. The double reference fits an atomic pointer.
pub(crate) type Reason = &'static &'static str;

/// The terms of one wait.
#[derive(Clone, Copy)]
pub struct Wait {
    pub(crate) reason: Reason,
    pub(crate) at: &'static Location<'static>,
    pub(crate) deadline: Option<Instant>,
}

impl Wait {
    /// A wait without a deadline, at the caller's location.
    #[inline(always)]
    #[track_caller]
    pub fn new(reason: Reason) -> Self {
        Self {
            reason,
            at: Location::caller(),
            deadline: None,
        }
    }

    /// Sets the deadline.
    #[inline(always)]
    pub fn until(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    /// The deadline.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether the deadline has passed.
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| deadline <= crate::clock::now())
    }

    /// Passes the fields on by value, so that callers can keep a `Wait` in registers.
    #[inline(always)]
    pub(crate) fn refuse(&self) -> ! {
        #[cold]
        fn refuse(reason: Reason, at: &Location<'_>) -> ! {
            panic!(
                "{reason} at {at} would park in scheduler context (a poller, a pending function \
                 or a panic hook), which must not block; use a try_ form, or spawn a task"
            )
        }
        refuse(self.reason, self.at)
    }
}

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
    context::with(|context| context.allowance.renew(Calls::new(CALLS_PER_SLICE)));
    if Running::thread().is_some_and(|it| !it.is_unpreemptible()) {
        Running::yield_now();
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
