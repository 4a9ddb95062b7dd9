//! A volume with a copy on each of two nodes. `docs/mirror.md` is its manual.
//!
//! One node is the *owner*: it puts all changes in order, and makes them on both copies. The other
//! is the *follower*, which hands its own clients' requests to the owner. They work together in a
//! *session*, which any failure ends. The next one starts by copying what may differ.
//!
//! | Module | Job |
//! | --- | --- |
//! | `volume` | The `BlockDevice`: does a request here, or delegates it |
//! | `owner` | Changes and flushes both copies |
//! | `repair`, `verify` | Checks what is read, and mends bad blocks from the other copy |
//! | `lead` | Catches the follower up |
//! | `follower` | Applies the owner's changes |
//! | `session`, `watch` | Heartbeats, and acting on what they show |
//! | `standing` | The rules for which copy is right |
//! | `tenure` | Whether an owner may trust that it still is one |
//! | `succession` | Promoting, handing over and stopping |
//! | `status` | What the operator is told |
//! | `link` | The services that the nodes offer each other |
//! | `replica`, `shape`, `upkeep` | One copy on its disk, with its maps and checksums |
//!
//! ```
//! use rmi::block::{BlockDevice, MemoryDevice, WriteOptions};
//! use rmi::rdma::{Node, Transport};
//! use rmi_mirror::{Mirror, Replica, Settings, Shape};
//!
//! rmi::Runtime::new()?.block_on(|| {
//!     let settings = Node::builder().transport(Transport::Tcp).listen("127.0.0.1:0");
//!     let node = || settings.clone().build(&rmi::Handle::current());
//!     let (east, west) = (node()?, node()?);
//!     let addresses = [east.local_addrs()[0], west.local_addrs()[0]];
//!     let start = |node, peer, is_owner| {
//!         let shape = Shape::new("demo", 8 << 20, 512, None)?;
//!         let disk = MemoryDevice::new(shape.disk_size(), 512)?;
//!         Mirror::start(Replica::create(disk, shape, is_owner)?, node, Settings::new(peer))
//!     };
//!     let (east, west) = (start(east, addresses[1], true)?, start(west, addresses[0], false)?);
//!
//!     let mut sector = [0; 512];
//!     west.write(0, (&[7; 512]).into(), WriteOptions::new())?;
//!     east.read(0, (&mut sector).into())?;
//!     assert_eq!(sector, [7; 512]);
//!     anyhow::Ok(())
//! })?;
//! # anyhow::Ok(())
//! ```

#![forbid(unsafe_code)]

mod follower;
mod lead;
mod link;
mod owner;
mod repair;
mod replica;
mod session;
mod shape;
mod standing;
mod status;
mod succession;
mod tenure;
mod upkeep;
mod verify;
mod volume;
mod watch;

pub use replica::Replica;
pub use shape::{DATA_START, Shape};
pub use standing::State;
pub use status::Status;
pub use verify::Findings;
pub use volume::{Mirror, Settings};
