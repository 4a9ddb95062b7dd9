//! Which errors are the command line's, and which are not.

use std::io;

use rmi::{block, rdma};

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The user has to change the command line.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Runtime(rmi::Error),
    #[error("{0}")]
    Other(String),
    #[error("could not write the result: {0}")]
    Output(#[from] io::Error),
}

impl From<rmi::Error> for Failure {
    fn from(error: rmi::Error) -> Self {
        match error {
            rmi::Error::NoCores { .. }
            | rmi::Error::CoreNotAllowed { .. }
            | rmi::Error::InvalidSetting { .. } => Self::Usage(error.to_string()),
            _ => Self::Runtime(error),
        }
    }
}

impl From<block::Error> for Failure {
    fn from(error: block::Error) -> Self {
        match error.kind() {
            block::ErrorKind::InvalidInput => Self::Usage(error.to_string()),
            _ => failed(error),
        }
    }
}

impl From<rdma::Error> for Failure {
    fn from(error: rdma::Error) -> Self {
        match error.kind() {
            rdma::ErrorKind::InvalidInput => Self::Usage(error.to_string()),
            _ => failed(error),
        }
    }
}

pub fn failed(error: impl std::fmt::Display) -> Failure {
    Failure::Other(error.to_string())
}
