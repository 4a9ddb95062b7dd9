//! Thread dumps, the watchdog and live figures.

mod deadlock;
mod dump;
mod frames;
mod grouped;
mod overflow;
mod prometheus;
mod stats;
mod unwind;
pub(crate) mod watchdog;

pub(crate) use deadlock::find_deadlock;
pub(crate) use dump::take_dump;
pub use dump::{Dump, ThreadInfo, ThreadState};
pub(crate) use overflow::describe_overflow;
pub use stats::{GroupStats, IoStats, ReactorStats, Stats};
