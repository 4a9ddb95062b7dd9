//! Blocking messages, calls, reads and writes between nodes, over RDMA verbs or TCP.
//!
//! A [`Node`] listens, connects, and exposes memory. A [`Peer`] is another node, with the calls
//! [`send`](Peer::send), [`recv`](Peer::recv), [`call`](Peer::call), [`read`](Peer::read) and
//! [`write`](Peer::write). Each reactor has its own *links* to each peer, which on the verbs
//! transport are queue pairs. `docs/rdma.md` is the manual.
//!
//! ```
//! # use rmi_rdma as rdma; use rmi_runtime as rmi; use rmi_io::IoBuf;
//! use rdma::{Access, Node, RemoteBuf};
//!
//! const SUM: u16 = 1;
//! let runtime = rmi::Runtime::new()?;
//! let server = Node::builder().listen("127.0.0.1:0").build(runtime.handle())?;
//! server.serve(SUM, |request| {
//!     let remote = RemoteBuf::from_bytes(&request)?;
//!     let mut bytes = IoBuf::new(remote.len());
//!     request.peer().read(&remote, 0, &mut bytes)?;
//!     Ok(vec![bytes.iter().sum()])
//! })?;
//!
//! let client = Node::builder().build(runtime.handle())?;
//! let peer = client.connect(server.local_addrs()[0])?;
//! let sum = client.with_readable(&[1, 2, 3], |remote| peer.call(SUM, &remote.to_bytes()))??;
//! assert_eq!(*sum, [6]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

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
