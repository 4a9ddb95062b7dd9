//! A Network Block Device server for any [`BlockDevice`](crate::block::BlockDevice).
//!
//! Each request runs on a thread of its own, so a device is plain blocking code. By default only
//! the server's own user and root may connect, over a Unix socket or loopback. There is no TLS.
//!
//! ```
//! # use rmi_runtime as rmi;
//! # use rmi_block::{block, nbd};
//! use block::MemoryDevice;
//! use std::time::Duration;
//!
//! # fn main() -> std::io::Result<()> {
//! rmi::Runtime::new()?.block_on(|| {
//!     let server = nbd::Server::builder()
//!         .export("", MemoryDevice::new(64 << 20, 512)?)
//!         .start(nbd::Listener::bind("127.0.0.1:0")?)?;
//!     println!("try: qemu-img info {}", server.uri(""));
//!     server.shutdown(Duration::from_secs(10))
//! })
//! # }
//! ```

// A connection's threads share a reactor, and so need no locks:
//
//   `accept` -> `handshake` -> `connection`: reads requests through `inbox`, admitted by `ledger`
//                                 |-> `request`: one thread each, which calls the device
//                                 '-> `outbox`: one thread, which sends the replies in batches

mod accept;
mod access;
mod address;
mod builder;
mod connection;
mod handshake;
mod inbox;
mod ledger;
mod listener;
mod outbox;
mod request;
mod server;
mod shared;
mod stream;
mod unsent;
mod user;
pub(crate) mod wire;

pub use address::Address;
pub use builder::ServerBuilder;
pub use listener::Listener;
#[doc(hidden)]
pub use rmi_io::raw::LocalUsers;
pub use server::Server;
pub use user::User;
