//! What all threads of a server share.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rmi_runtime::raw::now;
use rmi_runtime::{CancelToken, Class};
use rmi_sync::{Mutex, Semaphore};

use super::access::Access;
use crate::block::{BlockDevice, Info};

/// The longest read or write. The protocol asks every server to take this much.
pub(super) const LONGEST_PAYLOAD: usize = 32 << 20;

#[derive(Clone)]
pub(super) struct Export {
    pub(super) name: String,
    pub(super) device: Arc<dyn BlockDevice>,
    pub(super) read_only: bool,
}

impl Export {
    pub(super) fn info(&self) -> Info {
        let info = self.device.info();
        info.with_read_only(info.read_only || self.read_only)
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) connections: usize,
    pub(super) requests_per_connection: usize,
    pub(super) bytes_in_flight: usize,
    pub(super) handshake: Duration,
    pub(super) stall: Duration,
}

pub(super) struct Shared {
    pub(super) exports: Vec<Export>,
    pub(super) access: Access,
    pub(super) limits: Limits,
    pub(super) connection_class: Class,
    pub(super) request_class: Class,
    /// The connections of each reactor.
    pub(super) connections: Box<[AtomicUsize]>,
    /// A permit for each byte that connections may hold beyond their own allowances.
    pub(super) memory: Semaphore,
    /// Counts the times that a connection could not borrow what it asked for.
    pub(super) shortages: AtomicU64,
    /// Take no new work.
    pub(super) stop: CancelToken,
    /// Give up the work that is left.
    pub(super) abort: CancelToken,
    /// How long after `stop` to abort, if at all.
    pub(super) grace: Mutex<Option<Duration>>,
    pub(super) warnings: Warnings,
}

impl Shared {
    pub(super) fn open_connections(&self) -> usize {
        self.connections
            .iter()
            .map(|count| count.load(Relaxed))
            .sum()
    }
}

/// Keeps clients from flooding the log: 20 warnings at once, and then one in five seconds.
#[derive(Default)]
pub(super) struct Warnings(Mutex<(Option<Instant>, u64)>);

impl Warnings {
    #[cold]
    pub(super) fn warn(&self, message: fmt::Arguments<'_>) {
        const SPACING: Duration = Duration::from_secs(5);
        const BURST: u32 = 20;
        let (now, mut state) = (now(), self.0.lock());
        let (paid_off_at, left_out) = &mut *state;
        let paid_off = paid_off_at.unwrap_or(now).max(now) + SPACING;
        if paid_off > now + SPACING * BURST {
            *left_out += 1;
            return;
        }
        *paid_off_at = Some(paid_off);
        let left_out = std::mem::take(left_out);
        drop(state);
        match left_out {
            0 => tracing::warn!("{message}"),
            _ => tracing::warn!("{message} ({left_out} earlier warnings were left out)"),
        }
    }
}
