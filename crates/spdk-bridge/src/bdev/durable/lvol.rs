//! Keeps a power cut from damaging what an lvol has flushed.
//!
//! An lvol store takes a write for durable once it has completed, and then writes metadata that
//! depends on it. A volatile cache can keep the second and lose the first. A clone would then own a
//! cluster whose flushed contents were never copied into it. So the store's own writes to its base
//! are treated as FUA. So is its zeroing of metadata, which is how it deletes a volume.
//!
//! The exception is the common one: a page of the map of clusters that only gains an entry. Nothing
//! depends on that until the client flushes, so a thin volume fills as fast as it would otherwise.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::slice;
use std::sync::Mutex;

use super::Io;
use super::origin::{starts_with, whole_of};
use crate::lock::Locked;
use crate::sys;

/// The entries in each page of a map when it was last written, by the base's address and the block.
/// A base's pages are forgotten at any other change of its metadata, which may give them a new use.
static PAGES: Mutex<BTreeMap<(usize, u64), usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    static IS_PASSING_ZEROES_ON: Cell<bool> = const { Cell::new(false) };
}

/// Runs `submit`, which gives an lvol a client's zeroes. At the base, nothing else tells those from
/// the store's own. Any that the lvol holds back until later cost a flush.
pub(super) fn passing_zeroes_on(submit: impl FnOnce()) {
    let before = IS_PASSING_ZEROES_ON.replace(true);
    submit();
    IS_PASSING_ZEROES_ON.set(before);
}

/// The request that must be durable before it completes, if `io` is that or a part of it.
///
/// # Safety
/// `io` is being submitted to its module, on this thread.
#[inline]
pub(super) unsafe fn stores_own_request(io: Io) -> Option<Io> {
    // SAFETY: this kind of claim allows one writer, and stays while that has a request in flight.
    // The store's arguments begin with a function's address. A plain buffer has one entry.
    unsafe {
        let (bdev, kind) = ((*io).bdev, u32::from((*io).type_));
        if !matches!(
            kind,
            sys::SPDK_BDEV_IO_TYPE_WRITE
                | sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES
                | sys::SPDK_BDEV_IO_TYPE_COPY
        ) || (*bdev).internal.claim_type != sys::SPDK_BDEV_CLAIM_READ_MANY_WRITE_ONE
        {
            return None;
        }
        let claim = (*bdev).internal.claim.v2.claims.tqh_first;
        if claim.is_null() || (*claim).module.is_null() {
            return None;
        }
        if !starts_with((*(*claim).module).name, c"lvol") {
            return None;
        }
        let io = whole_of(io)?;
        let is_due = match u32::from((*io).type_) {
            sys::SPDK_BDEV_IO_TYPE_COPY => true,
            // Only the app thread changes metadata.
            sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES => {
                sys::spdk_get_thread() == sys::spdk_thread_get_app_thread()
                    && !IS_PASSING_ZEROES_ON.get()
            }
            // A client's data comes as a vector, and the store's own as a plain buffer.
            sys::SPDK_BDEV_IO_TYPE_WRITE if (*io).u.bdev.iovs == &raw mut (*io).iov => {
                let bytes = slice::from_raw_parts((*io).iov.iov_base.cast(), (*io).iov.iov_len);
                may_be_depended_on(bdev.addr(), (*io).u.bdev.offset_blocks, bytes)
            }
            _ => false,
        };
        is_due.then_some(io)
    }
}

#[inline(never)]
fn may_be_depended_on(base: usize, block: u64, bytes: &[u8]) -> bool {
    /// Anything longer is a cluster that is being copied.
    const LONGEST_PAGE: usize = 64 << 10;
    if bytes.len() > LONGEST_PAGE {
        return true;
    }
    let mut pages = PAGES.locked();
    match entries_in(bytes) {
        Some(entries) => pages
            .insert((base, block), entries)
            .is_none_or(|before| entries <= before),
        None => {
            pages.retain(|(of, _), _| *of != base);
            true
        }
    }
}

/// The allocated clusters that a page lists, if it is an extent page of the blobstore's format.
fn entries_in(page: &[u8]) -> Option<usize> {
    const HEADER: usize = 16;
    const EXTENT_PAGE: u8 = 6;
    let (&kind, rest) = page.get(HEADER..)?.split_first()?;
    let (len, rest) = rest.split_first_chunk().filter(|_| kind == EXTENT_PAGE)?;
    // The first word is the number of the first cluster.
    let entries = rest.get(4..u32::from_le_bytes(*len) as usize)?;
    Some(entries.chunks(4).filter(|it| *it != [0; 4]).count())
}
