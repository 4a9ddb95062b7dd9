//! Thread dumps and live figures.

pub use crate::diagnostics::{
    Dump, GroupStats, IoStats, ReactorStats, Stats, ThreadInfo, ThreadState,
};
pub use crate::error::Frame;
