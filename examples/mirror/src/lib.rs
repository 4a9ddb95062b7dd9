//! A volume with a copy on each of two nodes. `docs/mirror.md` is its manual.
//!
//! One node is the *owner*: it puts all changes in order, and makes them on both copies. The other
//! is the *follower*, which hands its own clients' requests to the owner. They work together in a
//! *session*, which any failure ends. The next one starts by copying what may differ.
//!
//! | Module | Job |
//! | --- | --- |
//! | `volume` | The `BlockDevice`: does a request here, or delegates it |
//! | `owner` | Changes both copies, and catches the follower up |
//! | `follower` | Applies the owner's changes |
//! | `watch` | Heartbeats, and acting on what they show |
//! | `standing` | The rules for which copy is right |
//! | `operator` | Promoting, discarding and the status |
//! | `link` | The messages between the nodes, and how their data moves |
//! | `replica`, `label` | One copy on its disk, with its dirty-region map; and the format |
//! | `order` | Turns for overlapping changes |
//!
//! ```
//! use rmi::block::{BlockDevice, MemoryDevice, WriteOptions};
//! use rmi::rdma::{Node, Transport};
//! use rmi_mirror::{DATA_START, Mirror, Replica, Settings, Shape};
//!
//! rmi::Runtime::new()?.block_on(|| {
//!     let settings = Node::builder().transport(Transport::Tcp).listen("127.0.0.1:0");
//!     let node = || settings.clone().build(&rmi::Handle::current());
//!     let (east, west) = (node()?, node()?);
//!     let addresses = [east.local_addrs()[0], west.local_addrs()[0]];
//!     let start = |node, peer, is_owner| {
//!         let disk = MemoryDevice::new(DATA_START + (8 << 20), 512)?;
//!         let shape = Shape::new("demo", 8 << 20, 512, None)?;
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
mod label;
mod link;
mod operator;
mod order;
mod owner;
mod replica;
mod standing;
mod volume;
mod watch;

pub use label::{DATA_START, Shape};
pub use operator::Status;
pub use replica::Replica;
pub use standing::State;
pub use volume::{Mirror, Settings};
