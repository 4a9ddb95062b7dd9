//! Serves any [`BlockDevice`](rmi_block::block::BlockDevice) to a VM, as a virtio disk over
//! vhost-user-blk. It needs no root and no SPDK.
//!
//! The reactors poll the guest's queues, and sleep while those are idle. A server can be killed and
//! started again under a running VM. The guest is not trusted, and the device never sees its memory.
//!
//! ```
//! # use rmi_runtime as rmi;
//! # use {rmi_block::block, rmi_export::vhost_user};
//! use block::MemoryDevice;
//! use std::time::Duration;
//!
//! # fn main() -> std::io::Result<()> {
//! # let path = std::env::temp_dir().join(format!("rmi-doc-vhost-{}", std::process::id()));
//! rmi::Runtime::new()?.block_on(|| {
//!     let server = vhost_user::Server::builder(MemoryDevice::new(64 << 20, 512)?)
//!         .serial("scratch")
//!         .start(&path)?;
//!     println!("give QEMU the socket {}", server.path().display());
//!     server.shutdown(Duration::from_secs(10))
//! })
//! # }
//! ```

//   `server` -> `connection`: an OS thread for each VM, on which a `session` answers control messages
//                 '-> `queue`: a poller and some workers on one reactor
//                       |-> `ring`, `inflight`: take a `chain`, and give it back
//                       '-> `request`: calls the engine

mod chain;
mod connection;
mod inflight;
mod lending;
mod memory;
mod offer;
mod queue;
mod request;
mod ring;
mod server;
mod session;

pub use server::{Server, ServerBuilder};

pub use crate::engine::Stats;
pub use crate::socket::User;
