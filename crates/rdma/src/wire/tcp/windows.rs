//! Exposed memory, checked and copied as an adapter would.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::slice;
use std::sync::Arc;

use rmi_runtime::raw::waiting::Monitor;

use super::frame::RemoteAddress;
use crate::Access;
use crate::memory::Keys;
use crate::wire::Window;

/// The first byte, until the window closes. Each access holds the lock for its one copy.
struct Start(Option<*mut u8>);

// SAFETY: the memory is lent to whichever OS thread holds the lock.
unsafe impl Send for Start {}

struct Pane {
    address: u64,
    len: usize,
    access: Access,
    start: Monitor<Start>,
}

#[derive(Default)]
struct Panes {
    by_key: BTreeMap<u32, Arc<Pane>>,
    last_key: u32,
}

pub(crate) struct Windows(Monitor<Panes>);

impl Default for Windows {
    fn default() -> Self {
        Self(Monitor::new(Panes::default()))
    }
}

impl Windows {
    /// # Safety
    /// As for `Fabric::expose`.
    pub(crate) unsafe fn open(
        self: &Arc<Self>,
        bytes: *mut [u8],
        address: u64,
        access: Access,
    ) -> impl Window + use<> {
        let start = Monitor::new(Start(Some(bytes.cast())));
        let pane = Arc::new(Pane {
            address,
            len: bytes.len(),
            access,
            start,
        });
        let mut panes = self.0.lock();
        loop {
            let key = panes.last_key.wrapping_add(1);
            panes.last_key = key;
            if let Entry::Vacant(vacant) = panes.by_key.entry(key) {
                vacant.insert(pane);
                return Open {
                    windows: Arc::clone(self),
                    key,
                };
            }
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
        let pane = Arc::clone(self.0.lock().by_key.get(&place.key)?);
        let offset = usize::try_from(place.address.checked_sub(pane.address)?).ok()?;
        if offset.checked_add(len)? > pane.len || !pane.access.allows(wanted) {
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

struct Open {
    windows: Arc<Windows>,
    key: u32,
}

impl Window for Open {
    fn keys(&self) -> Keys {
        Keys::from_slice(&[self.key])
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let pane = self.windows.0.lock().by_key.remove(&self.key);
        // Waits for an access that found the pane first.
        pane.inspect(|pane| pane.start.lock().0 = None);
    }
}
