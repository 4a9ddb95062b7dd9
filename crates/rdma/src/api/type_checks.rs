//! What the unsafe code relies on the compiler to refuse.
//!
//! Readable memory does not change meanwhile:
//!
//! ```compile_fail,E0502
//! fn f(node: rmi_rdma::Node, mut bytes: Vec<u8>) {
//!     node.with_readable(&bytes, |_| bytes.clear());
//! }
//! ```
//!
//! Shared memory is never exposed to writes:
//!
//! ```compile_fail,E0277
//! fn f(node: rmi_rdma::Node, bytes: &[u8]) {
//!     node.with_exposed(bytes, rmi_rdma::Access::Write, |_| ());
//! }
//! ```
//!
//! Nor is it read into:
//!
//! ```compile_fail,E0277
//! fn f(peer: rmi_rdma::Peer, from: rmi_rdma::RemoteBuf, bytes: &[u8]) {
//!     peer.read(&from, 0, bytes);
//! }
//! ```
//!
//! An exposure, which can be forgotten, holds no borrowed memory:
//!
//! ```compile_fail,E0308
//! fn f(node: rmi_rdma::Node, buffer: &mut rmi_io::IoBuf) {
//!     node.expose(buffer, rmi_rdma::Access::Write);
//! }
//! ```
//!
//! It has no second handle, which could outlive a revoke:
//!
//! ```compile_fail,E0599
//! fn f(exposure: rmi_rdma::Exposure) { exposure.clone(); }
//! ```
//!
//! The handles all cross reactors:
//!
//! ```
//! use rmi_rdma::{Call, Error, Exposure, Inbox, Message, Node, Options, Peer, RemoteBuf, Replies};
//! fn crosses<T: Send + Sync>() {}
//! crosses::<(Node, Peer, Options<'_>, Call, Inbox, Message, Exposure, RemoteBuf, Error)>();
//! crosses::<Replies<u8, u8>>();
//! ```
