//! Whether a controller has failed, and why.

use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use rmi_block::block::{Error, ErrorKind, Result};

#[derive(Clone, Copy)]
pub(super) enum Failure {
    TimedOut(Duration),
    /// The driver has given up on a queue.
    Disconnected,
    /// Its status register says so.
    Fatal,
    Removed,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut(timeout) => write!(f, "it did not answer a command within {timeout:?}"),
            Self::Disconnected => f.write_str("the connection to it was lost"),
            Self::Fatal => f.write_str("it reported a fatal error, or something else has reset it"),
            Self::Removed => f.write_str("it has been removed, or its registers cannot be read"),
        }
    }
}

/// A failure is final, and the first one counts.
pub(super) struct Health {
    address: String,
    failure: OnceLock<Failure>,
}

impl Health {
    pub(super) fn new(address: &str) -> Self {
        Self {
            address: address.to_owned(),
            failure: OnceLock::new(),
        }
    }

    pub(super) fn fail(&self, failure: Failure) {
        self.failure.get_or_init(|| failure);
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |it| Err(self.error(*it)))
    }

    #[cold]
    fn error(&self, failure: Failure) -> Error {
        let message = format!(
            "the NVMe controller `{}` has failed: {failure}; drop it and its namespaces, and connect again",
            self.address
        );
        Error::new(ErrorKind::Offline, message)
    }
}
