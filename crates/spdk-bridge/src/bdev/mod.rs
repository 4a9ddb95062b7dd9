//! Any bdev as a `BlockDevice`.

mod descriptor;
mod durable;
mod requests;

use std::fmt;
use std::sync::Arc;

pub(crate) use descriptor::Descriptor;
pub(crate) use durable::{
    adopt_after, between_allocations, check_export, forced_request, keep_write_cache_on,
    modules_own_request, on_examine,
};
use rmi_block::block::Result;

use crate::handles::Listing;

/// An open bdev. It is a `BlockDevice`, which any thread may use.
///
/// Each reactor has a channel of its own to it. From an OS thread or another runtime a call is
/// forwarded to a reactor, and in scheduler context it panics.
///
/// If the bdev is deleted, calls fail with `Offline`, and the handle does not hold the deletion up.
/// Its info follows a resize. A bdev that cannot flush is `Unflushable`. Once a thread's token is
/// cancelled its reads fail; a request that has begun is never given up.
///
/// Requests park; `info`, `name` and `bounces` do not. Dropping the handle parks until the bdev is
/// closed, where it can. [`Spdk`](crate::Spdk) has an example.
pub struct Bdev {
    pub(crate) descriptor: Arc<Descriptor>,
    _listing: Listing,
}

impl Bdev {
    /// Opens the bdev with this name, alias or UUID, for reading and writing. Parks, first
    /// until SPDK's modules have examined all new bdevs.
    ///
    /// If the bdev takes writes only in units of several blocks, as a raid5f does in stripes, then
    /// that unit is the handle's block size.
    ///
    /// # Errors
    /// `Offline` if there is none, and `Busy` if it has been claimed. `Unsupported` if it is zoned,
    /// has metadata with its blocks, or has a write unit of 1 MiB or more.
    #[track_caller]
    pub fn open(name: &str) -> Result<Self> {
        Self::new(name, true)
    }

    /// Like [`open`](Self::open), for reading only, in the bdev's own blocks. That works on a
    /// claimed bdev too.
    #[track_caller]
    pub fn open_read_only(name: &str) -> Result<Self> {
        Self::new(name, false)
    }

    #[track_caller]
    fn new(name: &str, writes: bool) -> Result<Self> {
        let descriptor = Descriptor::open(name, writes)?;
        Ok(Self {
            _listing: Listing::new("the bdev", &descriptor.name),
            descriptor,
        })
    }

    /// The bdev's own name.
    pub fn name(&self) -> &str {
        &self.descriptor.name
    }

    /// How many requests were copied, because their memory was not registered or not aligned. That
    /// of an `IoBuf`, and of a request from SPDK, is both.
    pub fn bounces(&self) -> u64 {
        self.descriptor.needs.bounces()
    }

    /// Has `save_config` leave this bdev out from now on. That is for a base which the call in
    /// [`Registration::saved_as`](crate::Registration::saved_as) makes again itself. Parks.
    ///
    /// # Errors
    /// `Offline` if it has been deleted.
    #[track_caller]
    pub fn omit_from_saved_config(&self) -> Result<()> {
        self.descriptor.omit_from_saved_config()
    }
}

impl Drop for Bdev {
    fn drop(&mut self) {
        self.descriptor.close();
        if rmi_runtime::raw::waiting::may_park() {
            self.descriptor.is_closed.read();
        }
    }
}

impl fmt::Debug for Bdev {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bdev").field(&self.name()).finish()
    }
}
