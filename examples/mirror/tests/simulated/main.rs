//! The mirror on simulated machines, with power cuts and partitions.

mod contract_campaign;
mod disks;
mod labels;
mod mishap_campaign;
mod pair;
mod power_campaign;
mod restores;
mod rules;
