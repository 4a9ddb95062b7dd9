//! Typed services, messages, calls, reads and writes between nodes. `rmi::rdma` has the overview.
//!
//! A module imports only from the rows above its own, and from `hooks`. `tests/layers.rs` reads this
//! table, and holds that order.
//!
//! | Layer | Job |
//! | --- | --- |
//! | `types` | errors, settings, packets, and what two nodes agree on |
//! | `wire` | links that carry packets and transfers until they break: verbs, tcp, or simulated |
//! | `shared` | what a node's reactors share: its peers, their mailboxes and budgets, and its handlers |
//! | `engine` | one reactor's links, and its channels, which outlast them; and its poller |
//! | `connection` | the handshake, and the threads that dial and accept |
//! | `api` | the public calls, and typed services |
//!
//! Comments cite the invariants by their numbers in `docs/architecture.md`.

mod api;
mod connection;
mod engine;
mod hooks;
mod shared;
mod types;
mod wire;

pub use api::{
    Answer, Call, CallError, Context, ExposeError, Exposure, Fate, Inbox, NoQuorum, Node, Options,
    Pending, Replies, Request, Service,
};
pub use shared::{Event, Message, Peer, Reply};
pub use types::{
    Access, Error, ErrorKind, LinkInfo, NodeBuilder, Outcome, Port, RemoteBuf, Result, Transport,
};

/// For the simulator, the benchmark and the fuzz targets. It may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use crate::api::{SharedLink, check_frames, check_handshake};
}
