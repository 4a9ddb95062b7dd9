//! Serves any [`BlockDevice`](rmi_block::block::BlockDevice) to this machine's kernel, as
//! `/dev/ublkbN`. It needs Linux 6.4 with the `ublk_drv` module, and root.
//!
//! Each reactor serves one of the disk's queues, on its own io_uring. If the server dies, the disk's
//! users wait, and the next server of the same device takes it over.
//!
//! ```no_run
//! # use rmi_runtime as rmi;
//! # use {rmi_block::block, rmi_export::ublk};
//! use block::MemoryDevice;
//! use std::time::Duration;
//!
//! # fn main() -> std::io::Result<()> {
//! rmi::Runtime::new()?.block_on(|| {
//!     let server = ublk::Server::builder(MemoryDevice::new(1 << 30, 512)?).start()?;
//!     println!("try: mkfs.ext4 {}", server.path().display());
//!     rmi::sleep(Duration::from_secs(600));
//!     server.shutdown(Duration::from_secs(10))
//! })
//! # }
//! ```

mod abi;
mod control;
mod devices;
mod fetch;
mod queue;
mod server;

pub use devices::{abandoned, check, remove};
pub use server::{Server, ServerBuilder};

pub use crate::engine::Stats;
