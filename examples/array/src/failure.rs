//! Why a request was not carried out.

use rmi::block::{self, ErrorKind};
use rmi::rdma::{CallError, Outcome, Service};
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Failure {
    /// It will not be carried out later, so it may be tried again.
    #[error("{0}")]
    NotNow(String),
    /// It may have been carried out, or may still be.
    #[error("{0}")]
    Lost(String),
    /// The store has promised itself to a newer owner.
    #[error("another node has become the owner")]
    Fenced,
    /// Trying again will not help.
    #[error(transparent)]
    Final(#[from] block::Error),
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub type Rpc<Q, R = ()> = Service<Q, R, Failure>;

impl Failure {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::Final(block::Error::new(kind, message.into()))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub fn corrupted(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Corrupted, message)
    }

    pub fn is(&self, kind: ErrorKind) -> bool {
        matches!(self, Self::Final(error) if error.kind() == kind)
    }
}

impl From<CallError<Self>> for Failure {
    fn from(error: CallError<Self>) -> Self {
        match error {
            CallError::Service(failure) => failure,
            CallError::Transport(error) if error.outcome() == Outcome::NotSent => {
                Self::NotNow(error.to_string())
            }
            CallError::Transport(error) => Self::Lost(error.to_string()),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Final(error.into())
    }
}

impl From<postcard::Error> for Failure {
    fn from(error: postcard::Error) -> Self {
        Self::corrupted(format!(
            "some of the pool's metadata cannot be decoded: {error}"
        ))
    }
}

impl From<Failure> for block::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Final(error) => error,
            passing => Self::new(ErrorKind::Offline, passing.to_string()),
        }
    }
}

/// The bytes of a value, on disk and in the tree.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("the array's types can be encoded")
}
