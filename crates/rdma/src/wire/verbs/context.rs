//! An open device, and the memory regions that it has.
//!
//! Queues keep a context open, and regions do not. So a device that is being removed is closed once its
//! links have gone, however long users keep their exposures. Some drivers' removal waits for that.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use super::sys::{self, Owned, ibv_access_flags};
use crate::types::lock;

/// The fields are dropped in order, each before what it depends on.
pub(super) struct Context {
    /// By the address of the library's object.
    regions: Mutex<BTreeMap<usize, Region>>,
    pub(super) pd: Owned<sys::ibv_pd>,
    pub(super) raw: Owned<sys::ibv_context>,
}

struct Region {
    window: Option<Owned<sys::ibv_mw>>,
    region: Owned<sys::ibv_mr>,
}

impl Drop for Region {
    fn drop(&mut self) {
        self.window.iter_mut().for_each(Owned::destroy_surely);
        self.region.destroy_surely();
    }
}

/// A memory region, perhaps with a window. Neither gives any access after this has been dropped.
pub(super) struct Registration {
    context: Weak<Context>,
    /// The library's objects, which are alive while the context is.
    pub(super) region: *mut sys::ibv_mr,
    pub(super) window: *mut sys::ibv_mw,
    pub(super) local_key: u32,
    pub(super) remote_key: u32,
}

// SAFETY: libibverbs' regions and windows may be used from any OS thread.
unsafe impl Send for Registration {}
// SAFETY: a shared one gives only its pointers and keys.
unsafe impl Sync for Registration {}

impl Context {
    /// # Safety
    /// `device` is in a list of devices that has not been freed.
    pub(super) unsafe fn open(device: *mut sys::ibv_device) -> io::Result<Arc<Self>> {
        // SAFETY: passed on from the caller. The context is dropped after the protection domain.
        unsafe {
            let raw = Owned::new(sys::ibv_open_device(device), sys::ibv_close_device)?;
            let pd = Owned::new(sys::ibv_alloc_pd(raw.as_ptr()), sys::ibv_dealloc_pd)?;
            Ok(Arc::new(Self {
                regions: Mutex::default(),
                pd,
                raw,
            }))
        }
    }

    /// With the right to bind windows, it gets one.
    ///
    /// # Safety
    /// The bytes are mapped, and the result is used for no access once they have been unmapped.
    pub(super) unsafe fn register(
        self: &Arc<Self>,
        bytes: *mut [u8],
        address: u64,
        rights: ibv_access_flags,
    ) -> io::Result<Registration> {
        let pd = self.pd.as_ptr();
        let has_window = (rights & ibv_access_flags::IBV_ACCESS_MW_BIND).0 != 0;
        // SAFETY: passed on from the caller. The context drops its regions first, and a region's keys are fixed.
        let (owned, (local_key, remote_key)) = unsafe {
            let region = sys::ibv_reg_mr_iova2(pd, bytes.cast(), bytes.len(), address, rights.0);
            let region = Owned::new(region, sys::ibv_dereg_mr)?;
            let window = has_window.then(|| Owned::new(sys::rmi_alloc_mw(pd), sys::rmi_dealloc_mw));
            let keys = ((*region.as_ptr()).lkey, (*region.as_ptr()).rkey);
            (
                Region {
                    window: window.transpose()?,
                    region,
                },
                keys,
            )
        };
        let (region, window) = (
            owned.region.as_ptr(),
            owned.window.as_ref().map(Owned::as_ptr),
        );
        lock(&self.regions).insert(region.addr(), owned);
        Ok(Registration {
            context: Arc::downgrade(self),
            region,
            window: window.unwrap_or_default(),
            local_key,
            remote_key,
        })
    }
}

impl Drop for Registration {
    /// A context that is being closed has no queue pair left, and so gives no access.
    fn drop(&mut self) {
        if let Some(context) = self.context.upgrade() {
            let region = lock(&context.regions).remove(&self.region.addr());
            drop(region);
        }
    }
}
