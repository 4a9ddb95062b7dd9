//! Starting and stopping runtimes and simulations, and the public modules.

mod build;
pub mod debug;
mod launch;
mod panic_hook;
mod poll_group;
pub mod poller;
mod runtime;
pub mod scheduler;
mod shutdown;
mod simulate;

pub use launch::{ReactorBody, build_with};
pub use runtime::Runtime;
pub use simulate::{Limits, drive, start_on};
