//! A Network Block Device server for any [`BlockDevice`](rmi_block::block::BlockDevice).
//!
//! Each request runs on a thread of its own, so a device is plain blocking code. By default only
//! the server's own user and root may connect, over a Unix socket or loopback. With [`Tls`],
//! whoever has a certificate may connect from anywhere.
//!
//! ```
//! # use rmi_runtime as rmi;
//! # use {rmi_block::block, rmi_export::nbd};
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
//   `server` -> `handshake` -> `connection`: reads requests through `inbox`, admitted by `ledger`
//                                 |-> `request`: one thread each, which calls the device
//                                 '-> `outbox`: one thread, which sends the replies in batches

mod builder;
mod channel;
mod connection;
mod handshake;
mod inbox;
mod ledger;
mod outbox;
mod request;
mod server;
mod shared;
mod tls;
mod wire;

pub use builder::ServerBuilder;
#[doc(hidden)]
pub use rmi_io::raw::LocalUsers;
pub use server::Server;
pub use tls::Tls;

pub use crate::engine::Stats;
pub use crate::socket::{Address, Listener, User};
