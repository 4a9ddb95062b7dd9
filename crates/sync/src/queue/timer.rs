//! The receivers of `after`, `at` and `tick`. They need no thread: whoever waits sets a deadline.

use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Monitor, now};

pub(super) struct Timer {
    /// When the next message is due, if ever.
    due: Monitor<Option<Instant>>,
    period: Option<Duration>,
}

impl Timer {
    pub(super) fn new(due: Option<Instant>, period: Option<Duration>) -> Self {
        let due = Monitor::new(due);
        Self { due, period }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        *self.due.lock()
    }

    pub(super) fn is_due(&self) -> bool {
        self.due().is_some_and(|due| due <= now())
    }

    /// Undoes a [`take`](Self::take).
    pub(super) fn put_back(&self, due: Instant) {
        *self.due.lock() = Some(due);
    }

    /// Takes the message if it is due. A tick keeps its rhythm unless it has missed a whole period.
    pub(super) fn take(&self) -> Option<Instant> {
        let now = now();
        let mut next = self.due.lock();
        let due = next.filter(|&due| due <= now)?;
        *next = self.period.and_then(|period| {
            let in_rhythm = due.checked_add(period).filter(|&next| next > now);
            in_rhythm.or_else(|| now.checked_add(period))
        });
        Some(due)
    }
}
