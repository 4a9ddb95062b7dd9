//! The services that the two nodes offer each other.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fixedbitset::FixedBitSet;
use rmi::block;
use rmi::io::IoBuf;
use rmi::rdma::{CallError, Node, Peer, Service};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::follower::{Invitation, Joined};
use crate::replica::{Block, Change, MAX_TRANSFER};
use crate::session::SessionId;
use crate::standing::{Generation, Standing};
use crate::verify::Findings;
use crate::watch::Pulse;

pub type Rpc<Q, R = ()> = Service<Q, R, Failure>;
/// One whose request names its session.
pub type InSession<Q, R = ()> = Rpc<(SessionId, Q), R>;

/// Either way: how do you stand?
pub const HEARTBEAT: Rpc<(), Pulse> = Service::new(41, "heartbeat");

// From the owner.
/// Start a session.
pub const JOIN: Rpc<Invitation, Joined> = Service::new(42, "join");
/// Make this change.
pub const APPLY: InSession<Change> = Service::new(43, "apply");
/// Make your changes durable, as the commit of this number.
pub const COMMIT: InSession<u64> = Service::new(44, "commit");
/// As of this commit, the copies are equal outside these regions.
pub const SWEEP: InSession<(FixedBitSet, u64)> = Service::new(45, "sweep");
/// You are up to date, and these regions are in use.
pub const CAUGHT_UP: InSession<(Generation, FixedBitSet)> = Service::new(46, "caught up");
/// Describe the blocks at this offset and of this length, and send them if I have room.
pub const INSPECT: InSession<(u64, u64), Vec<Block>> = Service::new(47, "inspect");
/// I serve no more, and you have every change. Perhaps take over, in this epoch.
pub const RELEASE: InSession<Option<u64>> = Service::new(48, "release");

// From the follower, for its clients and its operator.
/// Fill my room from this offset.
pub const READ: InSession<u64> = Service::new(49, "read");
pub const CHANGE: InSession<Change> = Service::new(50, "change");
pub const FLUSH: Rpc<SessionId> = Service::new(51, "flush");
pub const VERIFY: InSession<Range<u64>, Findings> = Service::new(52, "verify");
/// Let me be the owner, in this epoch.
pub const HAND_OVER: Rpc<(Option<SessionId>, Standing, u64), bool> = Service::new(53, "hand over");

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Failure {
    /// A later try may work.
    #[error("{0}")]
    NotNow(String),
    /// The call may have been carried out, or may still be.
    #[error("{0}")]
    Lost(String),
    #[error("on this node, {0}")]
    Disk(#[from] block::Error),
    #[error("on the peer {0}, {1}")]
    PeerDisk(String, block::Error),
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub struct Link {
    pub node: Node,
    pub address: String,
    peer: Peer,
    /// Until the peer has first been up, a call waits for that for only this long.
    beat: Duration,
    has_met: AtomicBool,
}

impl Link {
    pub fn new(node: Node, address: String, beat: Duration) -> block::Result<Self> {
        let peer = node.peer(&address).map_err(std::io::Error::from)?;
        if peer == node.local() {
            let problem = format!(
                "{address} is this node's own address, and the peer must be the other node"
            );
            return Err(block::Error::new(block::ErrorKind::InvalidInput, problem));
        }
        Ok(Self {
            node,
            address,
            peer,
            beat,
            has_met: AtomicBool::new(false),
        })
    }

    /// Makes a call that has no data.
    pub fn call<Q: Serialize, R: DeserializeOwned>(
        &self,
        service: Rpc<Q, R>,
        request: &Q,
        timeout: Duration,
    ) -> Result<R> {
        self.with(|peer| service.with(request).timeout(timeout).call(peer))
    }

    /// Makes any call. The peer's "this node" and "the peer" change places in its error.
    pub fn with<R>(&self, call: impl FnOnce(&Peer) -> Result<R, CallError<Failure>>) -> Result<R> {
        let lost = |why: &dyn std::fmt::Display| Failure::Lost(why.to_string());
        if !self.has_met.load(Relaxed) {
            self.peer
                .wait_until_up(self.beat)
                .map_err(|why| lost(&why))?;
            self.has_met.store(true, Relaxed);
        }
        call(&self.peer).map_err(|error| match error {
            CallError::Service(Failure::Disk(error)) => {
                Failure::PeerDisk(self.address.clone(), error)
            }
            CallError::Service(Failure::PeerDisk(_, error)) => Failure::Disk(error),
            CallError::Service(failure) => failure,
            CallError::Transport(error) => lost(&error),
        })
    }
}

/// Room for one request's data.
pub fn buffer(len: u64) -> block::Result<IoBuf> {
    match len as usize {
        len @ ..=MAX_TRANSFER => Ok(IoBuf::try_unzeroed(len)?),
        _ => Err(block::ErrorKind::InvalidInput.into()),
    }
}
