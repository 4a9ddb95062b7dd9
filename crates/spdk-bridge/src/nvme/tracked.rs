//! What is known of a namespace, which the admin thread keeps up to date.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::identity::NamespaceIdentity;
use crate::sys;

/// What tells a namespace from another that later has its number.
#[derive(PartialEq, Eq)]
struct Nature {
    block_size: u32,
    metadata_size: u32,
    uuid: [u8; 16],
    nguid: [u8; 16],
    eui64: u64,
    /// Only for a namespace with none of those three names, whose resize could be a replacement.
    size: Option<u64>,
}

impl Nature {
    /// # Safety
    /// The namespace is alive, and is not being rebuilt.
    unsafe fn of(raw: *mut sys::spdk_nvme_ns) -> Self {
        // SAFETY: passed on from the caller. A UUID is null or has 16 bytes, and the Identify data
        // has the NGUID at byte 104 and the EUI-64 at byte 120.
        unsafe {
            let name = |start: *const [u8; 16]| start.as_ref().copied().unwrap_or_default();
            let uuid = name(sys::spdk_nvme_ns_get_uuid(raw).cast());
            let data = sys::spdk_nvme_ns_get_data(raw).cast::<u8>();
            let (nguid, eui64) = (
                name(data.add(104).cast()),
                data.add(120).cast::<u64>().read_unaligned(),
            );
            let is_nameless = (uuid, nguid, eui64) == ([0; 16], [0; 16], 0);
            Self {
                block_size: sys::spdk_nvme_ns_get_sector_size(raw),
                metadata_size: sys::spdk_nvme_ns_get_md_size(raw),
                uuid,
                nguid,
                eui64,
                size: is_nameless.then(|| sys::spdk_nvme_ns_get_size(raw)),
            }
        }
    }
}

pub(super) struct Tracked {
    pub(super) id: u32,
    pub(super) flags: sys::spdk_nvme_ns_flags,
    /// The most bytes for one command.
    pub(super) longest: usize,
    nature: Nature,
    size: AtomicU64,
    is_replaced: AtomicBool,
}

impl Tracked {
    /// # Safety
    /// The controller is attached and has this namespace, and this is its admin thread.
    pub(super) unsafe fn new(
        controller: *mut sys::spdk_nvme_ctrlr,
        identity: &NamespaceIdentity,
    ) -> Self {
        // SAFETY: passed on from the caller.
        unsafe {
            let raw = sys::spdk_nvme_ctrlr_get_ns(controller, identity.id);
            Self {
                id: identity.id,
                flags: sys::spdk_nvme_ns_get_flags(raw),
                longest: sys::spdk_nvme_ns_get_max_io_xfer_size(raw).min(1 << 20) as usize,
                nature: Nature::of(raw),
                size: identity.size.into(),
                is_replaced: false.into(),
            }
        }
    }

    /// # Safety
    /// The controller is this namespace's and is attached, and this is its admin thread.
    pub(super) unsafe fn update(&self, controller: *mut sys::spdk_nvme_ctrlr) {
        // SAFETY: passed on from the caller. An active namespace is not null.
        let size = unsafe {
            let raw = sys::spdk_nvme_ctrlr_get_ns(controller, self.id);
            (sys::spdk_nvme_ctrlr_is_active_ns(controller, self.id)
                && Nature::of(raw) == self.nature)
                .then(|| sys::spdk_nvme_ns_get_size(raw))
        };
        match size {
            Some(size) if !self.is_replaced() => self.size.store(size, Relaxed),
            _ => self.is_replaced.store(true, Relaxed),
        }
    }

    #[inline]
    pub(super) fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// Whether it has been removed, reformatted or replaced. That is final.
    #[inline]
    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced.load(Relaxed)
    }
}
