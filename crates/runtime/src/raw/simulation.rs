//! For whatever has a stand-in in a simulation, and for `rmi::sim` itself.
//!
//! [`drive`] runs real reactors in turns on one OS thread, in virtual time. Code that [finds
//! itself](is_simulated) there keeps its stand-in in a [`local`], has it [polled](poll_at) when it is
//! due, and takes its choices from [`random_below`], so that a seed replays (invariant 12).

pub use crate::api::{Limits, drive, start_on};
pub use crate::simulation::{
    halt, has_leaked, is_simulated, local, machine, poll_at, set_paused, without_preemption,
};
pub use crate::sys::clock::random_below;
