//! A storage array: thin, deduplicated, compressed and erasure-coded volumes on three or more nodes.
//!
//! `docs/array.md` is its manual, and `docs/array-design.md` explains how it works. Each module uses those above it:
//!
//! | Module | Job |
//! | --- | --- |
//! | `shape` | what is fixed when a pool's disks are formatted |
//! | `store` | one node's disk, which obeys the owner with the newest epoch |
//! | `members` | the owner's view of the stores |
//! | `log` | segments and frames, with their parity and their checksums |
//! | `tree` | a table of keys and values: recent changes in memory, over a B-tree in the log |
//! | `catalog` | what that table holds: volumes, their maps, and the blocks |
//! | `pool` | one owner's term: requests, commits, checkpoints, cleaning and repair |
//! | `node` | a node: who the owner is, and how a request gets there |
#![forbid(unsafe_code)]

mod catalog;
mod failure;
mod log;
mod members;
mod node;
mod pool;
mod settings;
mod shape;
mod status;
mod store;
mod threads;
mod tree;

pub use catalog::{Audit, Loss, VolumeInfo};
pub use node::{Array, Order, Outcome, Remote, Volume};
pub use settings::Settings;
pub use shape::{Layout, Shape};
pub use status::{Health, NodeStatus, Progress, Space, Status};
pub use store::Store;
