//! A thread's control block and stack, one reactor's ready threads and timers, and the switch between
//! them.
//!
//! ```text
//! reactor's own stack            a thread's pooled stack
//!   Core::start, Core::run_ready ──►  the thread's code
//!                                ◄──  Running::suspend, or the thread's end
//! ```
//!
//! Threads never switch to one another directly. corosensei enters with a `call` and leaves with
//! a `ret`, so the CPU predicts both as long as the suspension is inlined into a frame that does
//! not return in between. That is why the path to `suspend` is `#[inline(always)]`, except
//! for its large steps in debug builds, where every inlined copy would add to the caller's frame.

mod activity;
mod allowance;
mod bias;
pub(crate) mod context;
mod core;
mod doing;
mod entry;
mod fiber;
#[cfg(loom)]
pub(crate) mod harness;
mod list;
mod locals;
mod mailbox;
mod parker;
mod priority;
mod ready;
mod running;
mod spans;
mod spinning;
mod stack;
mod timers;

pub(crate) use activity::ActiveThreads;
pub(crate) use allowance::CALLS_PER_SLICE;
pub(crate) use bias::BiasOwner;
pub(crate) use core::{Core, arm_timer, disarm_timer};
pub use doing::{Described, doing};
pub(crate) use fiber::Fiber;
pub(crate) use locals::Locals;
pub(crate) use mailbox::Mailbox;
pub(crate) use parker::{NEWEST, Parker, Reason};
pub use priority::Priority;
pub(crate) use running::Running;
pub(crate) use stack::{Slabs, Stack, check_mapping_limit, size_if_guarded_at};
