//! The gateway on real SPDK and a real Ceph cluster.

mod cipher;
mod cluster;
mod rig;
