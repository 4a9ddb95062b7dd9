//! The pools' settings, in the option structs that SPDK keeps until its subsystems start.
#![allow(unsafe_code)]

use crate::sizing::{Pool, Pools};
use crate::sys;

/// A request, with the context of the module that needs most and the pool's own header.
const REQUEST_BYTES: u64 = size_of::<sys::spdk_bdev_io>() as u64 + 1024;

#[derive(Default)]
struct Options {
    iobuf: sys::spdk_iobuf_opts,
    bdev: sys::spdk_bdev_opts,
    accel: sys::spdk_accel_opts,
}

impl Options {
    fn get() -> Self {
        let mut all = Self::default();
        // SAFETY: SPDK copies plain variables, within each size.
        unsafe {
            sys::spdk_iobuf_get_opts(&mut all.iobuf, size_of::<sys::spdk_iobuf_opts>());
            sys::spdk_bdev_get_opts(&mut all.bdev, size_of::<sys::spdk_bdev_opts>());
            sys::spdk_accel_get_opts(&mut all.accel, size_of::<sys::spdk_accel_opts>());
        }
        all
    }
}

/// The caller is the app thread, or there is none yet.
pub(super) fn get() -> Pools {
    let Options { iobuf, bdev, accel } = Options::get();
    [
        Pool {
            count: iobuf.small_pool_count,
            item_bytes: iobuf.small_bufsize.into(),
            caches: [bdev.iobuf_small_cache_size, accel.small_cache_size].map(u64::from),
        },
        Pool {
            count: iobuf.large_pool_count,
            item_bytes: iobuf.large_bufsize.into(),
            caches: [bdev.iobuf_large_cache_size, accel.large_cache_size].map(u64::from),
        },
        Pool {
            count: bdev.bdev_io_pool_size.into(),
            item_bytes: REQUEST_BYTES,
            caches: [bdev.bdev_io_cache_size.into(), 0],
        },
    ]
}

/// Whether SPDK took them. The caller is the app thread, and the subsystems have not begun to start.
pub(super) fn set([small, large, requests]: &Pools) -> bool {
    let Options {
        mut iobuf,
        mut bdev,
        mut accel,
    } = Options::get();
    let narrow = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
    (iobuf.small_pool_count, iobuf.large_pool_count) = (small.count, large.count);
    [bdev.iobuf_small_cache_size, accel.small_cache_size] = small.caches.map(narrow);
    [bdev.iobuf_large_cache_size, accel.large_cache_size] = large.caches.map(narrow);
    bdev.bdev_io_pool_size = narrow(requests.count);
    bdev.bdev_io_cache_size = narrow(requests.caches[0]);
    // SAFETY: SPDK copies the options, whose sizes it has filled in.
    unsafe {
        sys::spdk_iobuf_set_opts(&iobuf) == 0
            && sys::spdk_bdev_set_opts(&mut bdev) == 0
            && sys::spdk_accel_set_opts(&accel) == 0
    }
}
