//! The handles that users hold, so that a shutdown can name those that are left.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use crate::lock::Locked;

fn listed() -> MutexGuard<'static, BTreeMap<u64, String>> {
    static LISTED: Mutex<BTreeMap<u64, String>> = Mutex::new(BTreeMap::new());
    LISTED.locked()
}

/// Lists a handle until it is dropped.
pub(crate) struct Listing(u64);

impl Listing {
    #[track_caller]
    pub(crate) fn new(what: &str, name: &str) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Relaxed);
        listed().insert(
            number,
            format!("{what} `{name}`, opened at {}", Location::caller()),
        );
        Self(number)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        listed().remove(&self.0);
    }
}

pub(crate) fn open() -> Vec<String> {
    listed().values().cloned().collect()
}
