//! Lets many reactors share a few CPUs, as in a test of a large server.
//!
//! A producer on one of DPDK's rings spins until the one before it has finished. If that one has
//! been preempted, the others queue up behind it, and each item then costs a round of time slices.
//! Threads return their caches to the pools an item at a time, so a shutdown would take many
//! minutes. Crowded reactors therefore poll SPDK one at a time. They also nap for longer, since
//! their wake-ups alone would fill the CPUs.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::lock::Locked;

/// A longer poll may be spinning for another reactor's work, so the others go on beside it.
const LONGEST_POLL: Duration = Duration::from_secs(1);

/// They still pause for this long each time, to leave it the CPU.
const PAUSE: Duration = Duration::from_millis(10);

/// When the poll that has the turn began.
static BEGAN: Mutex<Option<Instant>> = Mutex::new(None);
static HAS_ENDED: Condvar = Condvar::new();

/// How many reactors there are to a CPU, if that is more than two.
pub(crate) fn reactors_to_a_cpu(cpus: &[usize]) -> Option<u32> {
    let crowd = cpus.len().div_ceil(BTreeSet::from_iter(cpus).len());
    (crowd > 2).then_some(crowd as u32)
}

/// The right to poll, until it is dropped.
pub(crate) struct Turn(());

impl Turn {
    /// Blocks the reactor. `None` if another's poll has lasted too long.
    #[cold]
    pub(crate) fn take() -> Option<Self> {
        let mut began = BEGAN.locked();
        while let Some(time) = *began {
            let left = LONGEST_POLL.saturating_sub(time.elapsed());
            let woken = HAS_ENDED.wait_timeout(began, left.max(PAUSE));
            began = woken.unwrap_or_else(PoisonError::into_inner).0;
            if left.is_zero() && *began == Some(time) {
                return None;
            }
        }
        *began = Some(Instant::now());
        Some(Self(()))
    }
}

impl Drop for Turn {
    #[cold]
    fn drop(&mut self) {
        *BEGAN.locked() = None;
        HAS_ENDED.notify_one();
    }
}
