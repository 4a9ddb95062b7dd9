//! One copy of the volume on its disk.
//!
//! | Module | Job |
//! | --- | --- |
//! | `open` | Creating, opening and migrating a copy |
//! | `data` | Reading and changing blocks, with their checksums |
//! | `ledger` | Keeping the label and the commit record |
//! | `label`, `maps`, `checksums` | The format |
//! | `disk` | The device's errors |

mod checksums;
mod data;
mod disk;
mod label;
mod ledger;
mod maps;
mod open;

use fixedbitset::FixedBitSet;
use rmi::block::Info;
use rmi::sync::Mutex;

pub use self::checksums::is_zero;
pub use self::data::{Block, Change};
pub use self::maps::Maps;
use crate::shape::Shape;

/// The longest read or write.
pub const MAX_TRANSFER: usize = 1 << 20;

/// One node's copy of a volume.
pub struct Replica {
    disk: disk::Disk,
    /// `None` if the disk has no room for one.
    table: Option<checksums::Table>,
    pub(crate) info: Info,
    pub(crate) shape: Shape,
    /// Never held across a request to the disk.
    ledger: Mutex<Ledger>,
}

struct Ledger {
    /// What the next label will say. Its role and history are on the disk already.
    next: label::Label,
    /// The bits of its maps that the disk has.
    stored: Maps,
    /// Whether the disk's maps have bits that the next will lack.
    has_shrunk: bool,
    /// The regions that have been changed since the last sweep.
    touched: FixedBitSet,
    /// Where a crash may have parted a block from its checksum.
    interrupted: FixedBitSet,
    /// The bytes before this have checksums, though these may not be durable yet.
    summed: u64,
}
