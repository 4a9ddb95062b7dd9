//! What is counted for each peer, and how a dump names it.

use std::fmt;

use rmi_runtime::raw::hosting::{Detached, InFlight};

use super::{Member, Peer};

#[derive(Clone, Copy)]
pub(crate) enum Activity {
    Send,
    Call,
    Read,
    Write,
    /// A handler's run, for a call of the peer's.
    Handle,
}

impl Activity {
    /// In the order of the variants.
    pub(super) const NAMES: &[&str] = &["send", "call", "read", "write", "handle"];
}

impl Member {
    #[inline]
    pub(crate) fn begin(&self, activity: Activity) -> InFlight<'_> {
        self.requests.begin(activity as usize)
    }
}

/// What a call asks for: a typed service's name, or else a tag.
#[derive(Clone, Copy)]
pub(crate) struct Method(pub(crate) Option<&'static str>, pub(crate) u16);

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(Some(name), _) => write!(f, "`{name}`"),
            Self(None, tag) => write!(f, "tag {tag}"),
        }
    }
}

/// A call among its peer's figures. Whoever has its result ends it, on any reactor.
pub(crate) struct CountedCall {
    pub(crate) peer: Peer,
    pub(crate) method: Method,
    pub(crate) request_bytes: usize,
    pub(crate) request: Detached,
}

impl CountedCall {
    /// `None` is a failure. Call it once.
    pub(super) fn end(&self, reply_bytes: Option<usize>) {
        let requests = &self.peer.member().requests;
        let request = requests.resume(Activity::Call as usize, self.request);
        if let Some(reply_bytes) = reply_bytes {
            request.succeed((self.request_bytes + reply_bytes) as u64);
        }
    }
}

impl fmt::Display for CountedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a call of {} on the peer {}", self.method, self.peer)
    }
}
