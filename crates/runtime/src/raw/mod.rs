//! The three seams through which the other `rmi` crates plug in. They change with those crates, and
//! `rmi` does not export them.

pub mod hosting;
pub mod simulation;
pub mod waiting;
