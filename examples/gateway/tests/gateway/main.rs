//! The gateway on real SPDK and a real Ceph cluster.

mod admission;
mod cipher;
mod cluster;
mod formatting;
mod processes;
mod rig;
