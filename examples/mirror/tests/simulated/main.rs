//! The mirror on simulated machines, with power cuts and partitions.

mod campaign;
mod labels;
mod pair;
mod rules;
