//! The root: the segments, the tree's top, and the start of the log.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::members::Nodes;
use crate::shape::PAGE;
use crate::store::Epoch;

/// Where some bytes are, and what they must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    pub segment: u64,
    /// In the segment's content.
    pub offset: u64,
    pub len: u16,
    /// From the start of their frame to the row in which they start.
    pub rows_into_frame: u8,
    pub checksum: [u8; 4],
}

/// The start of a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub segment: u64,
    pub row: u64,
}

/// Where a segment is. Its slots are not reused while anyone has this.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stripe {
    /// Segments are numbered in the order of their opening.
    pub number: u64,
    /// It is in every frame's checksum, so that what a slot held before never passes for a frame.
    pub salt: [u8; 8],
    /// How many of the shards hold content. The rest hold parity.
    pub data: usize,
    /// The node and the slot of each shard.
    pub places: Vec<(usize, u64)>,
}

impl Stripe {
    pub fn row_bytes(&self) -> usize {
        self.data * PAGE
    }

    pub fn nodes(&self) -> Nodes {
        self.places.iter().map(|&(node, _)| node).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Blocks, and the changes to the catalog.
    Blocks,
    /// Pages of the tree.
    Pages,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub stripe: Arc<Stripe>,
    pub kind: Kind,
    /// The rows that are known to have been durable on every shard.
    pub rows: u64,
    /// The bytes of the tree's pages in it. The catalog counts the blocks.
    pub page_bytes: u64,
    /// The nodes that may lack some of it.
    pub suspects: Nodes,
    /// Whether some of it could not be recovered.
    pub is_damaged: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Root {
    /// Who published it, and how many that owner had published before. The newest root counts.
    pub version: (Epoch, u64),
    /// The versions that the latest takeovers have started from.
    pub ancestors: VecDeque<(Epoch, u64)>,
    pub segments: BTreeMap<u64, Segment>,
    pub next_segment: u64,
    /// The segment of blocks that may have frames beyond its known rows.
    pub open: Option<u64>,
    /// Set while new segments are not to take that one's place, since they hold a copy of its last frame.
    #[serde(skip)]
    pub holds_open: bool,
    pub tree: Option<Pointer>,
    /// The tree has every change of the frames before this.
    pub log_start: Position,
}

impl Root {
    /// For a new owner.
    pub fn inherit(&mut self, epoch: Epoch) {
        const KEPT: usize = 64;
        self.ancestors
            .push_back(std::mem::replace(&mut self.version, (epoch, 0)));
        self.ancestors
            .drain(..self.ancestors.len().saturating_sub(KEPT));
    }

    /// Whether a quorum must have had a root that is missing from this one's history, given that some node has
    /// `other`. An owner's last root may have reached too few nodes, but not its last two.
    pub fn has_parted_from(&self, other: &Self) -> bool {
        let (epoch, count) = other.version;
        let is_remembered = self
            .ancestors
            .front()
            .is_some_and(|oldest| oldest.0 <= epoch)
            && epoch < self.version.0;
        let taken = self
            .ancestors
            .iter()
            .find(|it| it.0 == epoch)
            .map_or(0, |it| it.1);
        is_remembered && count > taken + 1
    }

    pub fn tree_bytes(&self) -> u64 {
        self.segments.values().map(|it| it.page_bytes).sum()
    }

    /// Whether a takeover would replay some of it.
    pub fn is_in_log(&self, segment: &Segment) -> bool {
        segment.kind == Kind::Blocks && segment.stripe.number >= self.log_start.segment
    }

    /// Suspects each shard of `node`'s, unless the root that the node has stored shows that it has all of it.
    pub fn suspect(&mut self, node: usize, stored: Option<&Self>) {
        for (number, segment) in &mut self.segments {
            let theirs = stored.and_then(|root| root.segments.get(number));
            let has_all = theirs.is_some_and(|it| {
                it.stripe == segment.stripe && it.rows >= segment.rows && !it.suspects.has(node)
            });
            if !has_all && segment.stripe.nodes().has(node) {
                segment.suspects = segment.suspects.with(node);
            }
        }
    }
}
