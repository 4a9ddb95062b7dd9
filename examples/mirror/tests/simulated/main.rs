//! The mirror on simulated machines, with power cuts and partitions.

mod disks;
mod labels;
mod mishap_campaign;
mod pair;
mod power_campaign;
mod restores;
mod rules;
