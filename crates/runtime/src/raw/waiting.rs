//! For whatever blocks: a lock, a queue, a socket or a device.
//!
//! A blocking call [`spend`]s some of its thread's budget, describes itself in a [`Wait`], and parks in
//! one of these:
//!
//! | To wait for | Use |
//! | --- | --- |
//! | a change of some state | a [`Monitor`], or a [`Latch`] if it changes once |
//! | the first of several such changes | [`wait_any`] |
//! | the other end of a ring | a [`Pair`] |
//! | an event on the caller's own reactor | a [`LocalEvent`] |
//! | a request that borrows memory | a [`Completion`] |
//!
//! Its `try_` form calls [`note_failed_try`]. A lock also calls [`note_locked`] and [`note_unlocking`],
//! and waits inside an [`Awaiting`], so that deadlocks are found. A request says what it is [`doing`].

pub use crate::reactor::report_held_guard;
pub use crate::switch::{Described, doing};
pub use crate::sys::clock::{deadline_after, now};
pub use crate::sys::prefetch::prefetch;
pub use crate::sys::{StaticRef, abort_on_unwind};
pub use crate::thread::{is_cancelled, watched_token};
pub use crate::wait::{
    Awaiting, Completion, Ended, Enrolment, Guard, Latch, Latched, LocalEvent, Mode, Monitor, Pair,
    Peer, Wait, assert_may_park, in_scheduler_context, is_os_thread, may_park, note_failed_try,
    note_locked, note_unlocking, spend, wait_any,
};

/// Atomics and cells that loom replaces.
pub mod model {
    #[cfg(loom)]
    pub use crate::switch::harness::{explore, on_reactor};
    pub use crate::sys::model::*;
}
