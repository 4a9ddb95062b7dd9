//! Errors in starting, configuring and stopping SPDK.

use std::path::PathBuf;
use std::{fmt, io};

use rmi_block::block;

/// What can go wrong with SPDK as a whole. Calls on devices give a `block::Error`.
///
/// `Debug` prints the same message as `Display`, so that `main` can return this type.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each field is explained by its variant's message"
)]
pub enum Error {
    /// The runtime could not start, or not stop.
    #[error(transparent)]
    Runtime(#[from] rmi_runtime::Error),

    /// DPDK cannot be set up twice.
    #[error("SPDK has been started in this process before; it can be started only once")]
    AlreadyStarted,

    /// SPDK has not started, or has stopped.
    #[error("SPDK is not running; call this between Spdk's start and its shutdown")]
    NotRunning,

    /// A step of the start failed.
    #[error("could not {action}: {cause}")]
    #[non_exhaustive]
    Start { action: String, cause: String },

    /// A configuration file cannot be read or applied.
    #[error("{}: {cause}", .file.display())]
    #[non_exhaustive]
    Config { file: PathBuf, cause: String },

    /// An RPC method answered with an error.
    #[error("`{method}` failed: {message} (code {code})")]
    #[non_exhaustive]
    Rpc {
        method: String,
        code: i64,
        message: String,
    },

    /// The deadline of a shutdown passed.
    #[error("shutdown passed its deadline while it waited for {step}{}", still_open(.open))]
    #[non_exhaustive]
    ShutdownTimedOut {
        step: &'static str,
        open: Vec<String>,
    },

    /// Devices could not be flushed as the shutdown removed them.
    #[error("{}", .failures.join("; "))]
    #[non_exhaustive]
    FlushFailed { failures: Vec<String> },

    /// SPDK has stopped, but some handles had not been dropped.
    #[error("handles were leaked; drop them before the shutdown{}", still_open(.open))]
    #[non_exhaustive]
    Leaked { open: Vec<String> },
}

fn still_open(handles: &[String]) -> String {
    handles
        .iter()
        .map(|handle| format!("\n  still open: {handle}"))
        .collect()
}

impl Error {
    pub(crate) fn start(action: impl Into<String>, cause: impl fmt::Display) -> Self {
        Self::Start {
            action: action.into(),
            cause: cause.to_string(),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Error> for block::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::NotRunning => Self::new(block::ErrorKind::Offline, error),
            _ => Self::new(block::ErrorKind::Io, error),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
