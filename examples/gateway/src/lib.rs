//! Ceph's RBD images, encrypted and exported over NVMe-oF. `docs/gateway.md` is the manual.
//!
//! A request goes from SPDK's NVMe-oF target to a thread in `Encrypted`, and from there to the
//! accel framework and to SPDK's RBD bdev. `Gateway` builds that stack for each volume.

#![cfg(feature = "spdk")]

mod admission;
mod ceph;
mod encrypted;
mod export;
mod header;
mod librbd;
mod private_file;
mod secret;
mod volumes;

pub use admission::Admission;
pub use ceph::{Ceph, Cluster};
pub use encrypted::Encrypted;
pub use export::Portal;
pub use header::{DATA_START, Header, RawImage, SECTOR};
pub use secret::{HostSecret, Secret};
pub use volumes::{Addition, Gateway, Listing, Name, Volume};

/// Runs `f` where it may block, and parks until it has returned.
fn blocking<T: Send>(f: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    let outcome = rmi::scope(|s| s.spawn_blocking(f).join());
    outcome.map_err(|_| anyhow::anyhow!("the gateway is stopping"))?
}
