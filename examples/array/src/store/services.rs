//! What a store does for an owner.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::label::{Epoch, Label, PoolId};
use crate::failure::Rpc;
use crate::shape::Shape;

/// A store obeys one session at a time, and never an older one again. So a request that comes late is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Session {
    pub epoch: Epoch,
    pub number: u64,
}

/// Who attaches, and to which disk it thinks that it does.
#[derive(Serialize, Deserialize)]
pub struct Attachment {
    pub session: Session,
    pub pool: PoolId,
    pub shape: Shape,
    pub node: usize,
}

/// Obey this session from now on. The reply is the label as it was.
pub const ATTACH: Rpc<Attachment, Label> = Rpc::new(1, "attach");
/// Do you still obey it?
pub const PING: Rpc<Session> = Rpc::new(2, "ping");
/// Fill my room from this offset. The reply says whether every page could be read. The others are zeroes.
pub const READ: Rpc<(Session, u64), bool> = Rpc::new(3, "read pages");
/// Write my data at this offset, durably.
pub const WRITE: Rpc<(Session, u64)> = Rpc::new(4, "write pages");
/// Store this root, durably.
pub const PUBLISH: Rpc<(Session, PoolId, Arc<[u8]>)> = Rpc::new(5, "publish");
