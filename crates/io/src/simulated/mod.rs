//! What stands in for the kernel's sockets and files in a simulation.

mod connection;
pub(crate) mod files;
mod network;
pub(crate) mod socket;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use connection::Stream;
pub use files::{CrashHook, Files, FilesOfMachines, ROOT_NAME, at_crash, file_number, host_path};
pub use network::{Listener, Network};

/// A simulation has one OS thread, and never switches while it holds one of these.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
