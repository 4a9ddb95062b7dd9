//! How a pool stands, for its operator.

use std::fmt;

use indicatif::BinaryBytes;
use serde::{Deserialize, Serialize};

/// A pool, as one of its nodes sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The pool's name.
    pub pool: String,
    /// `2+1` or `4+2`.
    pub layout: String,
    /// In one word.
    pub health: Health,
    /// What needs the operator, if anything.
    pub problem: Option<String>,
    /// The node that is or last was the owner.
    pub owner: usize,
    /// It grows with each takeover.
    pub epoch: u64,
    /// By number.
    pub nodes: Vec<NodeStatus>,
    /// `None` while there is no owner.
    pub space: Option<Space>,
    /// Of the segments that are being rebuilt or widened, if any are.
    pub rebuild: Option<Progress>,
    /// Of the latest scrub of this term.
    pub scrub: Option<Progress>,
    /// The segments in which something could not be recovered.
    pub damaged_segments: u64,
    /// The bytes that have been repaired in this term.
    pub repaired: u64,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Every node is in use, and has all of its shards.
    Healthy,
    /// Every node is in use, and some shards are still being written.
    Rebuilding,
    /// Some node is out of use, or its disk is full.
    Degraded,
    /// Some data could not be recovered.
    Damaged,
    /// No owner serves.
    Offline,
}

/// One node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    /// Where it listens.
    pub address: String,
    /// Why it is out of use, if it is.
    pub problem: Option<String>,
    /// Its shards that wait to be checked or rebuilt.
    pub suspect_shards: u64,
    /// The volumes that it has open.
    pub exports: Vec<String>,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Space {
    /// What volumes may take, after deduplication and compression.
    pub capacity: u64,
    /// What they take of that, with an allowance for their metadata.
    pub used: u64,
    /// What all volumes and snapshots hold, without zeroes.
    pub logical: u64,
    /// The same after deduplication.
    pub unique: u64,
    /// The same after compression.
    pub compressed: u64,
    /// The tree, as of the last checkpoint.
    pub metadata: u64,
    /// All slots of all disks.
    pub raw_capacity: u64,
    /// Those that are taken, with parity and garbage.
    pub raw_used: u64,
    /// Whether the space of deleted volumes is still being released.
    pub is_releasing: bool,
    /// What clients have written in this term.
    pub client_writes: u64,
    /// What the owner has written to all segments in this term.
    pub disk_writes: u64,
}

/// In segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// So far.
    pub done: u64,
    /// In all.
    pub total: u64,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ratio = |before: u64, after: u64| {
            if after == 0 {
                1.0
            } else {
                before as f64 / after as f64
            }
        };
        let [used, capacity, logical, raw_used, raw_capacity] = [
            self.used,
            self.capacity,
            self.logical,
            self.raw_used,
            self.raw_capacity,
        ]
        .map(BinaryBytes);
        let releasing = if self.is_releasing {
            "; deleted volumes are being released"
        } else {
            ""
        };
        writeln!(f, "space:    {used} of {capacity}{releasing}")?;
        writeln!(
            f,
            "disks:    {raw_used} of {raw_capacity}, with parity and garbage"
        )?;
        writeln!(
            f,
            "savings:  {:.2}x of {logical}: {:.2}x by deduplication and {:.2}x by compression",
            ratio(self.logical, self.compressed),
            ratio(self.logical, self.unique),
            ratio(self.unique, self.compressed),
        )
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain = |text: &str| text.replace(char::is_control, "?");
        writeln!(
            f,
            "pool:     {}, {}",
            plain(&self.pool),
            plain(&self.layout)
        )?;
        writeln!(f, "health:   {}", self.health)?;
        self.problem
            .iter()
            .try_for_each(|it| writeln!(f, "problem:  {}", plain(it)))?;
        writeln!(f, "owner:    node {}, in epoch {}", self.owner, self.epoch)?;
        self.space.iter().try_for_each(|it| it.fmt(f))?;
        for (name, progress) in [("rebuild: ", self.rebuild), ("scrub:   ", self.scrub)] {
            progress
                .iter()
                .try_for_each(|it| writeln!(f, "{name} {} of {} segments", it.done, it.total))?;
        }
        if self.repaired > 0 {
            writeln!(f, "repaired: {}", BinaryBytes(self.repaired))?;
        }
        for (number, node) in self.nodes.iter().enumerate() {
            let state = match (&node.problem, node.suspect_shards) {
                (Some(problem), _) => problem.clone(),
                (None, 0) => "up".to_owned(),
                (None, shards) => format!("up, with {shards} shards to rebuild"),
            };
            let exports = if node.exports.is_empty() {
                String::new()
            } else {
                format!("; exports {}", node.exports.join(", "))
            };
            writeln!(
                f,
                "{:<9} {}",
                format!("node {number}:"),
                plain(&format!("{}, {state}{exports}", node.address))
            )?;
        }
        Ok(())
    }
}
