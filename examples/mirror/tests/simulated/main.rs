//! The mirror on simulated machines, with power cuts and partitions.

mod campaign;
mod disks;
mod labels;
mod mishaps;
mod pair;
mod restores;
mod rules;
