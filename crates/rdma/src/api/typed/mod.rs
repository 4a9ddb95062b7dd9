//! Typed services, over calls.

mod envelope;
mod many;
mod pending;
mod provide;
mod request;

use std::fmt;
use std::marker::PhantomData;

pub use many::{Fate, NoQuorum, Replies};
pub use pending::{Answer, Pending};
pub use provide::Context;
pub use request::Request;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::shared::Peer;
use crate::types::{Error, Outcome};

/// A remote procedure that takes a `Q`, and gives an `R` or an `E`. Declare it once, as a constant that
/// the callers and the [provider](crate::Node::provide) share.
///
/// ```
/// # use rmi_rdma::{CallError, Node, Service};
/// const HALVE: Service<u64, u64, String> = Service::new(1, "halve");
///
/// # let runtime = rmi_runtime::Runtime::new()?;
/// # let node = Node::builder().build(runtime.handle())?;
/// node.provide(HALVE, |number, _| match number % 2 {
///     0 => Ok(number / 2),
///     _ => Err(format!("{number} is odd")),
/// })?;
/// assert_eq!(HALVE.call(&node.local(), &6)?, 3);
/// assert!(matches!(HALVE.call(&node.local(), &7), Err(CallError::Service(_))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Service<Q, R, E> {
    identity: Identity,
    types: PhantomData<fn(Q) -> Result<R, E>>,
}

/// What two nodes must agree on.
#[derive(Clone, Copy, Debug)]
struct Identity {
    tag: u16,
    name: &'static str,
    version: u32,
}

impl<Q, R, E> Service<Q, R, E> {
    /// Version 1 of the service `name`, which takes `tag` from the tags of calls.
    pub const fn new(tag: u16, name: &'static str) -> Self {
        let identity = Identity {
            tag,
            name,
            version: 1,
        };
        Self {
            identity,
            types: PhantomData,
        }
    }

    /// Another version. Raise it when a type changes, so that a node which has the old one refuses with
    /// `Incompatible`, and does not misread it.
    #[must_use]
    pub const fn version(mut self, version: u32) -> Self {
        self.identity.version = version;
        self
    }

    /// Its tag, as for [`Node::stop_serving`](crate::Node::stop_serving).
    pub const fn tag(&self) -> u16 {
        self.identity.tag
    }
}

impl<Q: Serialize, R: DeserializeOwned, E: DeserializeOwned> Service<Q, R, E> {
    /// Runs the peer's handler, at most once, and parks until its reply.
    ///
    /// # Errors
    /// The handler's own, or a failure as for [`Peer::call`], or `Incompatible`.
    #[track_caller]
    pub fn call(self, peer: &Peer, request: &Q) -> Result<R, CallError<E>> {
        self.with(request).call(peer)
    }

    /// Begins a request that has bulk data or a deadline, or that goes to several peers. Never parks.
    pub fn with(self, request: &Q) -> Request<'_, Q, R, E> {
        Request::new(self, request)
    }
}

impl<Q, R, E> Clone for Service<Q, R, E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Q, R, E> Copy for Service<Q, R, E> {}

impl<Q, R, E> fmt::Debug for Service<Q, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Service({})", self.identity)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version {} of `{}`", self.version, self.name)
    }
}

/// Why a typed call has no reply.
#[derive(Clone, Debug)]
pub enum CallError<E> {
    /// The handler returned this.
    Service(E),
    /// The call failed on its way, or its handler panicked.
    Transport(Error),
}

impl<E> CallError<E> {
    /// What the call did at the peer.
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Service(_) => Outcome::Handled,
            Self::Transport(error) => error.outcome(),
        }
    }
}

impl<E> From<Error> for CallError<E> {
    fn from(error: Error) -> Self {
        Self::Transport(error)
    }
}

impl<E: fmt::Display> fmt::Display for CallError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(error) => error.fmt(f),
            Self::Transport(error) => error.fmt(f),
        }
    }
}

impl<E: fmt::Display + fmt::Debug> std::error::Error for CallError<E> {}
