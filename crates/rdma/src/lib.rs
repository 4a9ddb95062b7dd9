//! Blocking messages, calls, reads and writes between nodes. `rmi::rdma` has the overview.

// The layers, from the bottom:
//
// wire      reliable, ordered links that carry packets and transfers: verbs, or tcp
// engine    one reactor's links: credits, tags, calls, keepalives; and its poller
// control   the handshake, the roster of peers, and the threads that dial and accept
// the rest  the public API
//
// Comments cite the invariants by their numbers in `docs/architecture.md`.

mod builder;
mod call;
mod control;
mod engine;
mod error;
mod fuzz;
mod inbox;
mod memory;
mod message;
mod node;
mod options;
mod peer;
mod service;
mod shared_link;
#[cfg(doctest)]
mod type_checks;
mod waiting;
mod wire;

pub use builder::{NodeBuilder, Port, Transport};
pub use call::Call;
pub use error::{Error, ErrorKind, Outcome, Result};
pub use inbox::Inbox;
pub use memory::{Access, ExposeError, Exposure, RemoteBuf};
pub use message::Message;
pub use node::Node;
pub use options::Options;
pub use peer::{Event, LinkInfo, Peer};
pub use service::Reply;

/// For the simulator, the benchmark and the fuzz targets. It may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use crate::fuzz::{check_frames, check_handshake};
    pub use crate::shared_link::SharedLink;
    pub use crate::wire::sim::network::Network;
}
