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
mod caller;
mod claims;
mod completion;
mod debugger;
mod details;
mod identity;
mod label;
mod latch;
mod line;
mod local;
mod lock;
mod monitor;
mod owner_lock;
mod pair;
mod parking;
mod terms;
mod token;

pub use any::{Enrolment, wait_any};
pub use caller::{
    assert_may_park, in_scheduler_context, is_os_thread, may_park, note_failed_try, spend,
    start_afresh,
};
pub(crate) use claims::OS_THREAD_WAITS;
pub use claims::{Awaiting, Mode, note_locked, note_unlocking};
pub use completion::Completion;
pub(crate) use details::Details;
pub use identity::{Thread, ThreadId};
pub(crate) use label::{Label, Summary, threads_of};
pub use latch::{Latch, Latched};
pub(crate) use line::OwnNode;
pub use local::LocalEvent;
pub(crate) use lock::Lock;
pub use monitor::{Guard, Monitor};
pub(crate) use owner_lock::{Owner, Visitor};
pub use pair::{Ended, Pair, Peer};
pub use terms::Wait;
pub use token::CancelToken;
