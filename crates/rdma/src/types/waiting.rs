//! Waits that a deadline or a cancellation can end.

use rmi_runtime::raw::waiting::{Latched, Monitor, Wait, is_cancelled, wait_any, watched_token};

use super::{Error, Result};

/// Fails if the caller should wait no longer.
pub(crate) fn check_may_wait(wait: &Wait) -> Result<()> {
    match is_cancelled() {
        true => Err(Error::cancelled()),
        false => check_deadline(wait),
    }
}

#[inline]
pub(crate) fn check_deadline(wait: &Wait) -> Result<()> {
    match wait.is_over() {
        true => Err(Error::timed_out()),
        false => Ok(()),
    }
}

/// Parks in the monitor's line, unless its value says otherwise. The caller looks again afterwards,
/// and a wait that was cut short fails the next time.
#[inline(always)]
pub(crate) fn stand_in<T>(
    line: &Monitor<T>,
    wait: &Wait,
    should_wait: impl FnOnce(&T) -> bool,
) -> Result<()> {
    check_may_wait(wait)?;
    let token = watched_token();
    wait_any(2, wait, |enrolment| {
        let mut guard = line.lock();
        if !should_wait(&guard) {
            return false;
        }
        enrolment.join(&mut guard, 0, Some(0), 0);
        drop(guard);
        token.as_ref().is_none_or(|token| token.enrol(enrolment, 1))
    });
    Ok(())
}

/// A count of changes. Read it, look at what it stands for, and then wait for it to move on.
pub(crate) struct Changes(Monitor<u64>);

impl Changes {
    pub(crate) fn new() -> Self {
        Self(Monitor::new(0))
    }

    pub(crate) fn count(&self) -> u64 {
        *self.0.lock()
    }

    pub(crate) fn note(&self) {
        let mut count = self.0.lock();
        *count += 1;
        count.wake_all(0);
    }

    pub(crate) fn wait_past(&self, seen: u64, wait: &Wait) -> Result<()> {
        stand_in(&self.0, wait, |&count| count == seen)
    }
}
