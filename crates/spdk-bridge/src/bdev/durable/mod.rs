//! Makes a flush and forced unit access (FUA) reach the medium on every bdev.
//!
//! SPDK's bdev layer has no FUA, several modules take no flush, and its targets acknowledge both
//! all the same. SPDK stays as it is: each bdev gets a [shim] in front of its module.
//!
//! ```text
//! target --> bdev layer --> shim --+-- read ---------------------------> module
//!                                  +-- write --> origin: is it FUA? ---> module --> fua: flush
//!                                  +-- flush --+-- aio, uring ---------> file: fdatasync
//!                                              +-- lvol, raid5f -------> relay: the bdevs below
//!                                              +-- others -------------> module
//! ```
//!
//! An extra bdev on top would do the same, but it would show in every listing and saved file, and
//! cost each request a second trip through the bdev layer. [`stack`] works out what a bdev can
//! promise, and [`exports`] refuses one that can promise nothing. [`lvol`] keeps a volume's
//! metadata from reaching the medium before what it describes, and [`raid`] does so for a rebuild.
//! [`allocation`] keeps two changes of a volume's map apart, and [`drain`] keeps a flush from
//! overtaking one.

mod allocation;
mod drain;
mod exports;
mod file;
mod fua;
mod lvol;
mod origin;
mod raid;
mod relay;
mod shim;
mod stack;

pub(crate) use exports::{adopt_after, between_allocations, check_export, keep_write_cache_on};
pub(crate) use origin::forced_request;
pub(super) use shim::{adopt_all, omit_from_saved_config};
pub(crate) use shim::{modules_own_request, on_examine};
pub(super) use stack::{durability, write_unit};

type Io = *mut crate::sys::spdk_bdev_io;
