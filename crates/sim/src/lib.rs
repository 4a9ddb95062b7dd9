//! Runs ordinary code on simulated machines, on one OS thread and in virtual time, with every choice
//! made from a seed.
//!
//! The reactors, the primitives and the RDMA protocol are the real ones. A seed decides which reactor
//! takes the next turn, at which blocking calls a thread loses its core, and how long everything takes.
//!
//! ```should_panic
//! # use rmi_sim as sim;
//! # use rmi_runtime as rmi;
//! use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
//!
//! // Panics with the first seed that loses an update. RMI_SEED replays that one alone.
//! sim::check(|| {
//!     let count = AtomicU32::new(0);
//!     let add_one = || {
//!         let seen = count.load(SeqCst);
//!         rmi::yield_now();
//!         count.store(seen + 1, SeqCst);
//!     };
//!     rmi::scope(|s| drop([s.spawn(add_one), s.spawn(add_one)]));
//!     assert_eq!(count.into_inner(), 2);
//! });
//! ```

mod checker;
mod disk;
mod files;
mod host;
mod machine;
mod simulation;

use std::ops::Range;

pub use checker::Checker;
pub use disk::Disk;
pub use machine::Machine;
pub use rmi_runtime::raw::simulation::is_simulated;
pub use simulation::{Failure, Simulation};

/// [`Simulation::check`], with the default settings. Blocks the calling OS thread.
#[track_caller]
pub fn check(main: impl Fn() + Send + Sync + 'static) {
    Simulation::new().check(main);
}

/// A number in `range` that follows from the seed. Never parks.
///
/// # Panics
/// Outside a simulation, and if the range is empty.
#[track_caller]
pub fn random(range: Range<u64>) -> u64 {
    assert_simulated("sim::random");
    assert!(!range.is_empty(), "the range {range:?} is empty");
    range.start
        + rmi_runtime::raw::simulation::random_below((range.end - range.start) as usize) as u64
}

#[track_caller]
fn assert_simulated(what: &str) {
    assert!(
        is_simulated(),
        "{what} works only inside a simulation, such as sim::check's"
    );
}
