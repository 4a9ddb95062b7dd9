//! What went wrong, and whether the peer may have acted.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::{fmt, io};

use crate::hooks::Peer;

/// The result of this module's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with its [`kind`](Self::kind) and its [`outcome`](Self::outcome). No method parks.
#[derive(Clone)]
pub struct Error(Box<Details>);

/// Boxed, so that a result fits in registers.
#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    /// `None` where nothing was to be sent.
    outcome: Option<Outcome>,
    /// It is no fault, or mends itself, so it is no cause to warn or to stop connecting.
    is_passing: bool,
    severity: Severity,
    is_gap: bool,
    peer: Option<Peer>,
    message: String,
}

// The peer is only handed out, and its state is whole after any panic.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// What the failure of a link means for the conversation.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub(crate) enum Severity {
    /// The link can be made again.
    Link,
    /// The other side closed it, and may have died.
    HangUp,
    /// The peer is down, unless it has another link.
    LastLink,
    /// The conversation is over.
    Conversation,
}

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is wrong, or a message is too long.
    InvalidInput,
    /// This machine lacks something: a device, an address, locked memory, receive slots.
    Unavailable,
    /// The handshake failed: a wrong key, another transport, or no node at all.
    Refused,
    /// The peer cannot be reached, or has been down since the last message.
    PeerDown,
    /// The operation would have had to wait, and was told not to.
    Busy,
    /// The deadline passed.
    TimedOut,
    /// The thread's `CancelToken` was cancelled.
    Cancelled,
    /// This node has been dropped, or its runtime has stopped.
    Closed,
    /// The memory is not exposed, or not with those bounds and rights.
    AccessDenied,
    /// The peer does not serve the tag, or is shutting down.
    NoHandler,
    /// The handler returned an error, or panicked.
    HandlerFailed,
    /// The two nodes declare a typed service differently: another name, version or types.
    Incompatible,
}

/// What a failed operation did at the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// Nothing, and it never will. Trying again is safe.
    NotSent,
    /// It may have taken effect, or still may. A read or a write may have done a part.
    Unknown,
    /// The handler ran, and failed.
    Handled,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            outcome: None,
            is_passing: false,
            severity: Severity::Link,
            is_gap: false,
            peer: None,
            message: message.to_string(),
        }))
    }

    fn changed(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(&mut self.0);
        self
    }

    pub(crate) fn is_passing(&self) -> bool {
        self.0.is_passing
    }

    pub(crate) fn severity(&self) -> Severity {
        self.0.severity
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn refused(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub(crate) fn down(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::PeerDown, message)
    }

    pub(crate) fn breach(what: &str) -> Self {
        Self::down(format!("it broke the protocol: {what}")).of(Severity::Conversation)
    }

    pub(crate) fn declared_down() -> Self {
        Self::passing("one of the two nodes had declared the other down").of(Severity::Conversation)
    }

    pub(crate) fn hung_up(how: impl fmt::Display) -> Self {
        Self::down(how).of(Severity::HangUp)
    }

    pub(crate) fn check_length(len: usize, max_message: usize) -> Result<()> {
        let why = || {
            Self::invalid(format!(
                "the message has {len} bytes, and max_message is {max_message}"
            ))
        };
        (len <= max_message)
            .then_some(())
            .ok_or_else(|| why().sent_if(false))
    }

    pub(crate) fn busy(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Busy, message)
    }

    pub(crate) fn of(self, severity: Severity) -> Self {
        self.changed(|it| it.severity = severity)
    }

    pub(crate) fn with_gap(self) -> Self {
        self.changed(|it| it.is_gap = true)
    }

    pub(crate) fn about(self, peer: Peer) -> Self {
        self.changed(|it| it.peer = Some(peer))
    }

    pub(crate) fn passing(message: impl fmt::Display) -> Self {
        Self::down(message).changed(|it| it.is_passing = true)
    }

    /// For a class that could not get its reserve.
    pub(crate) fn no_stacks(stacks: usize, purpose: &str) -> Self {
        Self::unavailable(format!(
            "{purpose} sets {stacks} of the pool's stacks aside, and they are not free; raise max_threads"
        ))
    }

    pub(crate) fn access_refused() -> Self {
        Self::new(
            ErrorKind::AccessDenied,
            "the peer refused the access: the exposure has ended, or does not allow it",
        )
    }

    pub(crate) fn closed() -> Self {
        Self::new(
            ErrorKind::Closed,
            "the node has been dropped, or its runtime has stopped",
        )
    }

    pub(crate) fn timed_out() -> Self {
        Self::new(ErrorKind::TimedOut, "the deadline passed")
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the thread was cancelled")
    }

    pub(crate) fn with(self, outcome: Outcome) -> Self {
        self.changed(|it| it.outcome = Some(outcome))
    }

    pub(crate) fn sent_if(self, was_sent: bool) -> Self {
        self.with(if was_sent {
            Outcome::Unknown
        } else {
            Outcome::NotSent
        })
    }

    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        self.changed(|it| it.message = format!("{context}: {}", it.message))
    }

    /// Whether a link broke before the operation had left, so that another link may take it.
    pub(crate) fn is_worth_rerouting(&self) -> bool {
        self.0.kind == ErrorKind::PeerDown && self.outcome() == Outcome::NotSent
    }

    /// Its text, without its outcome.
    pub(crate) fn reason(&self) -> &str {
        &self.0.message
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What the operation did at the peer.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome.unwrap_or(Outcome::NotSent)
    }

    /// Whether it marks a gap in a stream: messages whose `send` had succeeded may have been lost here,
    /// because the peer was declared down or restarted. Its kind is then `PeerDown`.
    pub fn is_gap(&self) -> bool {
        self.0.is_gap
    }

    /// The peer whose stream has ended or has a [gap](Self::is_gap).
    pub fn peer(&self) -> Option<&Peer> {
        self.0.peer.as_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = match self.0.outcome {
            Some(Outcome::NotSent) => " (not sent)",
            Some(Outcome::Unknown) => " (outcome unknown)",
            Some(Outcome::Handled) | None => "",
        };
        let gap = match self.0.is_gap {
            true => "; earlier messages may have been lost",
            false => "",
        };
        write!(f, "{}{outcome}{gap}", self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("outcome", &self.0.outcome)
            .field("is_gap", &self.0.is_gap)
            .field("message", &self.0.message)
            .finish()
    }
}

impl std::error::Error for Error {}

/// The `io::Error` carries the error, or for a cancellation `rmi::Error::Cancelled`.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.0.kind {
            ErrorKind::Cancelled => return rmi_runtime::Error::Cancelled.into(),
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Refused => io::ErrorKind::ConnectionRefused,
            ErrorKind::PeerDown | ErrorKind::Closed => io::ErrorKind::NotConnected,
            ErrorKind::Busy => io::ErrorKind::WouldBlock,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::AccessDenied => io::ErrorKind::PermissionDenied,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
