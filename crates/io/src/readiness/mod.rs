//! Blocking calls on non-blocking descriptors: try, park until ready, and try again.

mod epoll;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use epoll::Epoll;
use rmi_runtime::raw::simulation::is_simulated;
use rmi_runtime::raw::waiting::{
    Wait, assert_may_park, deadline_after, is_os_thread, note_failed_try, spend,
};
use rustix::net::AddressFamily;

use crate::deadline::{Direction, Timeouts, block_until_ready, check_cancellation, check_deadline};
use crate::driver::Driver;
use crate::simulated::socket::Socket;

/// A full Unix socket raises no event when only its sending side is shut down. So a writer also tries again
/// by the clock, at pauses that double.
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

/// What the clones of a socket share, as std's do.
#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) timeouts: Timeouts,
    /// Calls fail with `WouldBlock` where they would park.
    pub(crate) never_parks: AtomicBool,
}

/// A non-blocking descriptor. It belongs to no reactor: each one that waits for it watches it.
pub(crate) struct Source<T> {
    pub(crate) io: T,
    pub(crate) settings: Arc<Settings>,
    /// What takes the calls in a simulation, where `io` only holds the options.
    pub(crate) simulated: Option<Arc<Socket>>,
    /// Never reused, unlike the descriptor's number.
    id: u64,
}

impl<T: AsFd> Source<T> {
    /// Makes `io` non-blocking.
    pub(crate) fn new(io: T) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&io, true)?;
        Ok(Self::sharing(io, Arc::default()))
    }

    /// For a duplicate of this source's descriptor.
    pub(crate) fn clone_with(&self, duplicate: T) -> Self {
        Self {
            simulated: self.simulated.clone(),
            ..Self::sharing(duplicate, Arc::clone(&self.settings))
        }
    }

    pub(crate) fn simulated(family: AddressFamily, socket: Socket) -> io::Result<Self>
    where
        T: From<OwnedFd>,
    {
        let io = crate::net::new_stream(family)?.into();
        Ok(Self {
            simulated: Some(Arc::new(socket)),
            ..Self::sharing(io, Arc::default())
        })
    }

    fn sharing(io: T, settings: Arc<Settings>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self {
            io,
            settings,
            simulated: None,
            id,
        }
    }

    /// Repeats `attempt` until it does not say `WouldBlock`, within the read timeout. A cancelled
    /// thread fails at once, so that a peer that keeps sending cannot keep it going.
    #[inline]
    #[track_caller]
    pub(crate) fn read<R>(
        &self,
        reason: &'static &'static str,
        attempt: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        self.read_within(self.settings.timeouts.get(Direction::Read), reason, attempt)
    }

    #[inline]
    #[track_caller]
    pub(crate) fn read_within<R>(
        &self,
        timeout: Option<Duration>,
        reason: &'static &'static str,
        attempt: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        check_cancellation()?;
        self.repeat(Direction::Read, timeout, Wait::new(reason), attempt)
    }

    /// Like [`read`](Self::read). A cancelled thread fails only where it would park, so that it can
    /// still say goodbye.
    #[inline]
    #[track_caller]
    pub(crate) fn write<R>(
        &self,
        reason: &'static &'static str,
        attempt: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        let timeout = self.settings.timeouts.get(Direction::Write);
        self.repeat(Direction::Write, timeout, Wait::new(reason), attempt)
    }

    #[inline]
    #[track_caller]
    pub(crate) fn repeat<R>(
        &self,
        direction: Direction,
        timeout: Option<Duration>,
        wait: Wait,
        mut attempt: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        /// A system call takes about as long as this many operations on a queue (invariant 8).
        const COST: u32 = 8;
        let never_parks = self.settings.never_parks.load(Relaxed);
        if !never_parks {
            spend(COST);
        }
        let mut deadline: Option<Option<Instant>> = None;
        let mut retry_after =
            (direction == Direction::Write && self.simulated.is_none()).then_some(FIRST_RETRY);
        loop {
            match attempt(&self.io) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && never_parks => {
                    note_failed_try(self);
                    return Err(error);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let deadline = *deadline.get_or_insert_with(|| deadline_after(timeout?));
                    check_cancellation()?;
                    check_deadline(deadline)?;
                    let retry_at = retry_after.and_then(deadline_after);
                    retry_after = retry_after.map(|time| LONGEST_RETRY.min(time * 2));
                    self.wait(
                        direction,
                        &wait.until(deadline.into_iter().chain(retry_at).min()),
                    )?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Parks until another attempt is worth making, which includes one after the deadline.
    fn wait(&self, direction: Direction, wait: &Wait) -> io::Result<()> {
        if let Some(socket) = &self.simulated {
            assert_may_park(wait);
            socket.wait(direction, wait);
            return Ok(());
        } else if is_simulated() {
            let message =
                "datagrams, signals and sockets from outside cannot be waited for in a simulation";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        } else if is_os_thread() {
            return match block_until_ready(self.io.as_fd(), direction, wait.deadline()) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => Ok(()),
                outcome => outcome,
            };
        }
        assert_may_park(wait);
        Epoll::get()?.wait(self.io.as_fd().as_raw_fd(), self.id, direction, wait)
    }
}
