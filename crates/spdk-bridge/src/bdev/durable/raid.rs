//! Keeps a raid from calling a member good while its rebuilt data is still in a cache.
//!
//! At the end of a rebuild SPDK writes the superblocks with no flush before them. So the rebuild's
//! own writes are treated as FUA.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::Io;
use super::origin::starts_with;
use crate::sys;

/// `io`, if it is a write by which a raid rebuilds a member.
///
/// # Safety
/// `io` is being submitted to its module, on this thread.
#[inline]
pub(super) unsafe fn rebuilds_request(io: Io) -> Option<Io> {
    // SAFETY: the request keeps its bdev and its thread alive, and a module is a constant.
    unsafe {
        let bdev = (*io).bdev;
        if u32::from((*io).type_) != sys::SPDK_BDEV_IO_TYPE_WRITE
            || (*bdev).internal.claim_type != sys::SPDK_BDEV_CLAIM_EXCL_WRITE
        {
            return None;
        }
        // The app thread may be renewing the claim.
        let owner = AtomicPtr::from_ptr(&raw mut (*bdev).internal.claim.v1.module).load(Relaxed);
        if owner.is_null() || !starts_with((*owner).name, c"raid") {
            return None;
        }
        let thread = CStr::from_ptr(sys::spdk_thread_get_name(sys::spdk_get_thread()));
        thread.to_bytes().ends_with(b"_rebuild").then_some(io)
    }
}
