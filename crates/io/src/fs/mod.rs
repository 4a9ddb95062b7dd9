//! Files, shaped like those of `std::fs`.
//!
//! Reads, writes and syncs park their thread. Each reactor gathers them in an io_uring, and submits
//! them once in a turn. Where io_uring is forbidden, as in many containers, helper threads make the
//! calls instead; they also open files and read their metadata. On a plain OS thread, a call blocks.
//!
//! ```
//! # use rmi_runtime as rmi;
//! # use rmi_io::fs;
//! # fn main() -> std::io::Result<()> {
//! # let path = std::env::temp_dir().join(format!("rmi-doc-{}", std::process::id()));
//! rmi::Runtime::new()?.block_on(|| {
//!     let file = fs::File::create_new(&path)?;
//!     file.write_all_at(b"superblock", 4096)?;
//!     file.sync_data()?;
//!     let mut magic = [0; 5];
//!     file.read_exact_at(&mut magic, 4096)?;
//!     assert_eq!(&magic, b"super");
//! #   std::fs::remove_file(&path)?;
//!     Ok(())
//! })
//! # }
//! ```
//!
//! # Timeouts and cancellation
//!
//! Once a thread's token is cancelled, its reads fail. Its writes to a disk and its syncs go on,
//! since a shutdown cancels every token, and a service has to save its data then.
//!
//! A timeout or a cancellation asks the kernel to abort the call, and waits for the answer, because
//! the kernel may be using the caller's buffer. A call that completes keeps its result. So a read
//! from a pipe ends promptly, but one that has reached a disk ends only when the disk answers.

mod attributes;
pub(crate) mod batch;
mod cursor;
mod file;
pub(crate) mod helpers;
mod operation;
mod options;
mod paths;
pub(crate) mod ring;
mod simulated;
pub(crate) mod volatile;
mod worker_yield;

pub use std::fs::{FileTimes, Metadata, Permissions, TryLockError};

pub use file::File;
pub use options::OpenOptions;
pub use paths::{create_dir_all, metadata, read, read_to_string, remove_file, rename, write};

/// Whether files use io_uring on the caller's reactor, and not helper threads. It is false on an
/// OS thread, and in a simulation. Never parks.
pub fn uses_io_uring() -> bool {
    use rmi_runtime::raw::simulation::is_simulated;
    use rmi_runtime::raw::waiting::is_os_thread;
    !is_os_thread() && !is_simulated() && ring::Ring::if_allowed().is_some()
}
