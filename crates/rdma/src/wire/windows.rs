//! Exposed memory, checked and copied as an adapter would: for the tcp transport, and for a node's reads
//! and writes of its own.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rmi_runtime::raw::simulation::{is_simulated, local};
use rmi_runtime::raw::waiting::Monitor;

use crate::types::Access;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RemoteAddress {
    pub(crate) key: u32,
    pub(crate) address: u64,
}

/// The address by which peers know `bytes`. No two registrations share one, because an adapter reuses a
/// key after as few as 256 others. It keeps the offset in a huge page, as adapters require.
pub(crate) fn fresh_address(bytes: *mut [u8]) -> u64 {
    const PAGE: u64 = 2 << 20;
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let take = |next: &AtomicU64, offset: u64| {
        let span = (offset + bytes.len() as u64).next_multiple_of(PAGE);
        (PAGE + next.fetch_add(span, Relaxed)) % (1 << 62) + offset
    };
    // A simulation has no adapter, and its addresses follow from its seed.
    #[derive(Default)]
    struct NextInSimulation(AtomicU64);
    match is_simulated().then(local::<NextInSimulation>).flatten() {
        Some(next) => take(&next.0, 0),
        None => take(&NEXT, bytes.addr() as u64 % PAGE),
    }
}

/// The first byte, until the window closes. Each access holds the lock for its one copy.
struct Start(Option<*mut u8>);

// SAFETY: the memory is lent to whichever OS thread holds the lock.
unsafe impl Send for Start {}

struct Pane {
    key: u32,
    len: usize,
    access: Access,
    start: Monitor<Start>,
}

/// By address.
pub(crate) struct Windows(Monitor<BTreeMap<u64, Arc<Pane>>>);

impl Windows {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Monitor::new(BTreeMap::new())))
    }

    /// `place` has an address that no open window overlaps.
    ///
    /// # Safety
    /// As for `Fabric::expose`.
    pub(crate) unsafe fn open(
        self: &Arc<Self>,
        bytes: *mut [u8],
        place: RemoteAddress,
        access: Access,
    ) -> OpenWindow {
        let start = Monitor::new(Start(Some(bytes.cast())));
        let pane = Arc::new(Pane {
            key: place.key,
            len: bytes.len(),
            access,
            start,
        });
        let replaced = self.0.lock().insert(place.address, Arc::clone(&pane));
        debug_assert!(replaced.is_none());
        OpenWindow {
            windows: Arc::clone(self),
            address: place.address,
            pane,
        }
    }

    /// Calls `f` with the first of `len` bytes, if the key, the bounds and the rights allow.
    fn reach(
        &self,
        place: RemoteAddress,
        len: usize,
        wanted: Access,
        f: impl FnOnce(*mut u8),
    ) -> Option<()> {
        let (offset, pane) = {
            let panes = self.0.lock();
            let (address, pane) = panes.range(..=place.address).next_back()?;
            (
                usize::try_from(place.address - address).ok()?,
                Arc::clone(pane),
            )
        };
        if pane.key != place.key
            || offset.checked_add(len)? > pane.len
            || !pane.access.allows(wanted)
        {
            return None;
        }
        let start = pane.start.lock();
        f(start.0?.wrapping_add(offset));
        Some(())
    }

    pub(crate) fn read(
        &self,
        place: RemoteAddress,
        len: usize,
        f: impl FnOnce(&[u8]),
    ) -> Option<()> {
        self.reach(place, len, Access::Read, |first| {
            // SAFETY: the window is open and the bytes lie in it. Only peers write them, under the lock.
            f(unsafe { slice::from_raw_parts(first, len) })
        })
    }

    pub(crate) fn write(&self, place: RemoteAddress, bytes: &[u8]) -> Option<()> {
        // SAFETY: the window is open and writable, so only peers use its bytes, under the lock.
        let copy =
            |first: *mut u8| unsafe { first.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.reach(place, bytes.len(), Access::Write, copy)
    }
}

/// No access lands after this has been dropped.
pub(crate) struct OpenWindow {
    windows: Arc<Windows>,
    address: u64,
    pane: Arc<Pane>,
}

impl Drop for OpenWindow {
    fn drop(&mut self) {
        self.windows.0.lock().remove(&self.address);
        // Waits for an access that found the pane first.
        self.pane.start.lock().0 = None;
    }
}
