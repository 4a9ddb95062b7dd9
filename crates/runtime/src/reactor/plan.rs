//! A coming sleep, narrowed to what each poller allows.

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::poller::Rest;

/// Whatever has been idle for a time may be left alone for that time divided by this.
const BACK_OFF_DIVISOR: u32 = 8;

/// A shorter sleep costs more than it saves.
const LEAST_NAP: Duration = Duration::from_micros(25);

pub(crate) struct Plan {
    now: Instant,
    /// What [`Rest::Briefly`] comes to.
    nap: Option<Duration>,
    pub(super) wake_at: Option<Instant>,
    pub(super) watched: SmallVec<[RawFd; 8]>,
}

impl Plan {
    /// `latency` is the scheduler's bound on the back-off, if it allows one.
    pub(super) fn new(now: Instant, idle_for: Duration, latency: Option<Duration>) -> Self {
        let nap = latency.map(|latency| latency.min(idle_for / BACK_OFF_DIVISOR));
        Self {
            now,
            nap: nap.filter(|&nap| nap >= LEAST_NAP),
            wake_at: None,
            watched: SmallVec::new(),
        }
    }

    pub(crate) fn wake_by(&mut self, at: Option<Instant>) {
        self.wake_at = [self.wake_at, at].into_iter().flatten().min();
    }

    /// Returns false if `rest` allows no sleep.
    pub(crate) fn allow(&mut self, rest: Rest<'_>) -> bool {
        match rest {
            Rest::Never => return false,
            Rest::Briefly => return self.nap.is_some_and(|nap| self.allow(Rest::For(nap))),
            Rest::For(longest) => self.wake_by(self.now.checked_add(longest)),
            Rest::UntilReadable(fd) => self.watched.push(fd.as_raw_fd()),
            Rest::UntilWoken => {}
        }
        true
    }
}
