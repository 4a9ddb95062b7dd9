//! The array on simulated machines.

mod campaign;
mod disks;
mod owners;
mod rig;
mod space;
mod volumes;
