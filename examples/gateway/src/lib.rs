//! Ceph's RBD images, encrypted and exported over NVMe-oF. `docs/gateway.md` is the manual.
//!
//! A request goes from SPDK's NVMe-oF target to a thread in `Encrypted`, and from there to the
//! accel framework and to SPDK's RBD bdev. `Gateway` builds that stack for each volume.

#![cfg(feature = "spdk")]
#![forbid(unsafe_code)]

mod encrypted;
mod export;
mod header;
mod secret;
mod volumes;

pub use encrypted::Encrypted;
pub use export::Portal;
pub use header::{DATA_START, Header};
pub use secret::Secret;
pub use volumes::{Addition, Ceph, Gateway, Listing, Name, Volume};
