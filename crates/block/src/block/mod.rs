//! Disks as one blocking trait, [`BlockDevice`].
//!
//! | Item | Use |
//! | --- | --- |
//! | [`MemoryDevice`] | a sparse disk in memory |
//! | [`FileDevice`] | a file, or a raw device |
//! | [`FaultyDevice`] | errors, delay, corruption and power cuts, for tests |
//! | [`Throttled`] | caps another device in requests and bytes |
//! | [`Journal`] | a write-ahead log on any device |
//! | [`conformance`] | checks any implementation against the trait's contract |
//!
//! `rmi::nbd`, `rmi::vhost_user` and `rmi::ublk` serve any of them to VMs, tools and the kernel.
//!
//! A device's requests may park. Nothing else here does unless it says so.
//!
//! ```
//! # use rmi_block::block;
//! use block::{BlockDevice, MemoryDevice, WriteOptions};
//!
//! let disk = MemoryDevice::new(1 << 20, 512)?;
//! disk.write(4096, (&[7; 512]).into(), WriteOptions::new())?;
//! let mut sector = [0; 512];
//! disk.read(4096, (&mut sector).into())?;
//! assert_eq!(sector, [7; 512]);
//! # Ok::<(), block::Error>(())
//! ```

pub mod conformance;
mod device;
mod error;
mod extent;
mod faulty;
mod file;
mod id;
mod info;
mod journal;
mod memory;
mod throttled;

pub use device::{BlockDevice, WriteOptions, ZeroOptions};
pub use error::{Error, ErrorKind, Result};
pub use extent::{Extent, ExtentKind};
pub use faulty::{Fault, FaultyDevice, Operation};
pub use file::{FileDevice, FileOptions};
pub use id::DeviceId;
pub use info::{Durability, Info};
pub use journal::{Journal, Record, Replay};
pub use memory::MemoryDevice;
pub use throttled::Throttled;
