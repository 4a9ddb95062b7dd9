//! What a server has done.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::Operation;

/// What a server has asked of its devices since it started. A request that was served in pieces
/// counts once for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Reads that have succeeded.
    pub reads: u64,
    /// Their bytes.
    pub bytes_read: u64,
    /// Writes that have succeeded.
    pub writes: u64,
    /// Their bytes.
    pub bytes_written: u64,
    /// Flushes, discards, writes of zeroes and questions about holes that have succeeded.
    pub others: u64,
    /// Requests that the device has failed.
    pub failures: u64,
    /// Bytes that passed through a private buffer, on their way to or from a VM's memory.
    pub bytes_copied: u64,
}

#[derive(Default)]
pub(super) struct Counters {
    reads: AtomicU64,
    bytes_read: AtomicU64,
    writes: AtomicU64,
    bytes_written: AtomicU64,
    others: AtomicU64,
    failures: AtomicU64,
    bytes_copied: AtomicU64,
}

/// Only one reactor's threads count here, so nothing comes between the load and the store.
#[inline]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Counters {
    #[inline]
    pub(super) fn count_success(&self, operation: Operation, len: u64) {
        let (requests, bytes) = match operation {
            Operation::Read => (&self.reads, &self.bytes_read),
            Operation::Write => (&self.writes, &self.bytes_written),
            _ => return add(&self.others, 1),
        };
        add(requests, 1);
        add(bytes, len);
    }

    pub(super) fn count_failure(&self) {
        add(&self.failures, 1);
    }

    #[inline]
    pub(super) fn count_copy(&self, len: usize) {
        add(&self.bytes_copied, len as u64);
    }
}

impl Stats {
    pub(super) fn sum<'a>(all: impl Iterator<Item = &'a Counters> + Clone) -> Self {
        let total = |field: fn(&Counters) -> &AtomicU64| {
            all.clone()
                .map(|counters| field(counters).load(Relaxed))
                .sum()
        };
        Self {
            reads: total(|it| &it.reads),
            bytes_read: total(|it| &it.bytes_read),
            writes: total(|it| &it.writes),
            bytes_written: total(|it| &it.bytes_written),
            others: total(|it| &it.others),
            failures: total(|it| &it.failures),
            bytes_copied: total(|it| &it.bytes_copied),
        }
    }
}
