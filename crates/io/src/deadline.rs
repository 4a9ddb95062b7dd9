//! Timeouts and cancellation.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rmi_runtime::Error;
use rmi_runtime::raw::waiting::{deadline_after, is_cancelled, now, watched_token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// Whether a call failed because its thread's [`CancelToken`](rmi_runtime::CancelToken) was
/// cancelled. Such an error has the kind `Other`, and carries `rmi::Error::Cancelled`. Never parks.
pub fn is_cancellation(error: &io::Error) -> bool {
    let payload = error.get_ref().and_then(|payload| payload.downcast_ref());
    matches!(payload, Some(Error::Cancelled))
}

#[inline]
pub(crate) fn check_cancellation() -> io::Result<()> {
    match is_cancelled() {
        true => Err(Error::Cancelled.into()),
        false => Ok(()),
    }
}

pub(crate) fn check_deadline(deadline: Option<Instant>) -> io::Result<()> {
    match deadline.is_some_and(|deadline| deadline <= now()) {
        true => Err(io::ErrorKind::TimedOut.into()),
        false => Ok(()),
    }
}

/// Refuses a timeout of zero, as std does.
pub(crate) fn check_timeout(timeout: Option<Duration>) -> io::Result<()> {
    if timeout == Some(Duration::ZERO) {
        let message = "a timeout cannot be zero; give a longer one, or None for no timeout";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(())
}

/// Nanoseconds for each direction, with 0 for none.
#[derive(Debug, Default)]
pub(crate) struct Timeouts([AtomicU64; 2]);

impl Timeouts {
    pub(crate) fn set(&self, direction: Direction, timeout: Option<Duration>) -> io::Result<()> {
        check_timeout(timeout)?;
        let nanos = timeout.map_or(0, |time| time.as_nanos().try_into().unwrap_or(u64::MAX));
        self.0[direction as usize].store(nanos, Relaxed);
        Ok(())
    }

    #[inline]
    pub(crate) fn get(&self, direction: Direction) -> Option<Duration> {
        let nanos = self.0[direction as usize].load(Relaxed);
        (nanos > 0).then(|| Duration::from_nanos(nanos))
    }

    #[inline]
    pub(crate) fn deadline(&self, direction: Direction) -> Option<Instant> {
        self.get(direction).and_then(deadline_after)
    }
}

/// Blocks an OS thread until `fd` is ready, the deadline passes or the thread is cancelled.
pub(crate) fn block_until_ready(
    fd: BorrowedFd<'_>,
    direction: Direction,
    deadline: Option<Instant>,
) -> io::Result<()> {
    /// A token cannot interrupt `poll`, so a thread that has one looks at it this often.
    const GLANCE: Duration = Duration::from_millis(20);
    let glance = watched_token().map(|_| GLANCE);
    let events = match direction {
        Direction::Read => PollFlags::IN,
        Direction::Write => PollFlags::OUT,
    };
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(now()));
        let longest = [left, glance].into_iter().flatten().min();
        let longest = longest.and_then(|time| Timespec::try_from(time).ok());
        match rustix::event::poll(&mut [PollFd::new(&fd, events)], longest.as_ref()) {
            Ok(0) | Err(Errno::INTR) => check_cancellation().and(check_deadline(deadline))?,
            Ok(_) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        }
    }
}
