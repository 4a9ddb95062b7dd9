//! What is fixed when a pool's disks are formatted.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use indicatif::BinaryBytes;
use serde::{Deserialize, Serialize};

/// The unit of deduplication, of parity and of every write to a disk.
pub const PAGE: usize = 4096;

/// The two copies of the label come before the slots.
pub const LABEL_BYTES: u64 = 256 << 10;

pub const MOST_NODES: usize = 16;

/// Over all nodes. This bounds the root, so larger disks get larger slots.
const MOST_SLOTS: u64 = 4096;
/// On each node. Fewer would leave too little beside the reserve.
const LEAST_SLOTS: u64 = 64;
/// Opening a segment costs two syncs, so slots are this large where they can be.
const USUAL_SLOT_BYTES: u64 = 4 << 20;
const LEAST_SLOT_BYTES: u64 = 64 << 10;

/// How many shards of data and of parity a stripe has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// Survives the loss of one node.
    #[serde(rename = "2+1")]
    TwoPlusOne,
    /// Survives the loss of two.
    #[serde(rename = "4+2")]
    FourPlusTwo,
}

impl Layout {
    /// The shards of data.
    pub fn data(self) -> usize {
        2 * self.parity()
    }

    /// The shards of parity.
    pub fn parity(self) -> usize {
        match self {
            Self::TwoPlusOne => 1,
            Self::FourPlusTwo => 2,
        }
    }

    /// Both.
    pub fn width(self) -> usize {
        self.data() + self.parity()
    }
}

impl FromStr for Layout {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "2+1" => Ok(Self::TwoPlusOne),
            "4+2" => Ok(Self::FourPlusTwo),
            _ => bail!("write 2+1 or 4+2"),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{}", self.data(), self.parity())
    }
}

/// What all disks of a pool have in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub(crate) name: String,
    pub(crate) layout: Layout,
    pub(crate) nodes: usize,
    pub(crate) slots: u64,
    pub(crate) slot_bytes: u64,
}

/// For pools and volumes, whose names go into paths, URIs and terminals.
pub fn check_name(name: &str) -> Result<()> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.@".contains(it);
    ensure!(
        name.len() <= 64
            && name.starts_with(|it: char| it.is_ascii_alphanumeric())
            && name.chars().all(is_allowed),
        "the name {name:?} will not do; write 1 to 64 ASCII letters, digits, `-`, `_`, `.` or `@`, and start with a \
         letter or a digit"
    );
    Ok(())
}

impl Shape {
    /// The least that a disk can have.
    pub const LEAST_DISK_BYTES: u64 = 2 * LABEL_BYTES + LEAST_SLOTS * LEAST_SLOT_BYTES;

    /// For a pool that uses up to `disk_bytes` of each node's disk.
    ///
    /// # Errors
    /// If the name, the number of nodes or the size will not do.
    pub fn new(name: &str, layout: Layout, nodes: usize, disk_bytes: u64) -> Result<Self> {
        check_name(name)?;
        let (width, least) = (layout.width(), Self::LEAST_DISK_BYTES);
        ensure!(
            (width..=MOST_NODES).contains(&nodes),
            "the layout {layout} needs {width} to {MOST_NODES} nodes, and not {nodes}"
        );
        ensure!(
            (least..=1 << 50).contains(&disk_bytes),
            "a disk needs {least} bytes to 1 PiB, and not {disk_bytes}"
        );
        let room = disk_bytes - 2 * LABEL_BYTES;
        let slots = (room / USUAL_SLOT_BYTES).clamp(LEAST_SLOTS, MOST_SLOTS / nodes as u64);
        Ok(Self {
            name: name.to_owned(),
            layout,
            nodes,
            slots,
            slot_bytes: room / slots / PAGE as u64 * PAGE as u64,
        })
    }

    /// The bytes that it uses of each disk.
    pub fn disk_bytes(&self) -> u64 {
        self.offset_of(self.slots, 0)
    }

    /// The pool's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of the pool's nodes.
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// An owner needs this many nodes.
    pub(crate) fn quorum(&self) -> usize {
        self.nodes - self.layout.parity()
    }

    /// Any this many nodes include one of every quorum.
    pub(crate) fn witnesses(&self) -> usize {
        self.layout.parity() + 1
    }

    /// The rows of a segment.
    pub(crate) fn rows(&self) -> u64 {
        self.slot_bytes / PAGE as u64
    }

    pub(crate) fn offset_of(&self, slot: u64, row: u64) -> u64 {
        2 * LABEL_BYTES + slot * self.slot_bytes + row * PAGE as u64
    }

    /// What all segments hold together, without their parity.
    pub(crate) fn content_bytes(&self) -> u64 {
        self.nodes as u64 * self.slots / self.layout.width() as u64 * self.segment_bytes()
    }

    /// What a segment of full width holds.
    pub(crate) fn segment_bytes(&self) -> u64 {
        self.layout.data() as u64 * self.slot_bytes
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            layout,
            nodes,
            ..
        } = self;
        let (name, bytes) = (name.escape_debug(), self.disk_bytes());
        write!(
            f,
            "the pool `{name}` ({layout} on {nodes} disks of {}, or {bytes} bytes)",
            BinaryBytes(bytes)
        )
    }
}
