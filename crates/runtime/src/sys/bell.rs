//! What an idle reactor sleeps on. A ring before the sleep ends that sleep at once.

use std::num::NonZeroU64;

#[cfg(not(loom))]
mod imp {
    use std::io;
    use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::{Duration, Instant};

    use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
    use smallvec::SmallVec;

    pub(crate) struct Bell {
        eventfd: OwnedFd,
        made_at: Instant,
        /// The time of the latest ring, in nanoseconds since `made_at`.
        rung_at: AtomicU64,
    }

    impl Bell {
        pub(crate) fn new() -> io::Result<Self> {
            Ok(Self {
                eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
                made_at: Instant::now(),
                rung_at: AtomicU64::new(0),
            })
        }

        pub(crate) fn ring(&self) {
            let now = self.made_at.elapsed().as_nanos() as u64;
            self.rung_at.store(now, Relaxed);
            // This fails only when the counter is full, and then the bell is already ringing.
            let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
        }

        /// Returns after a ring, a signal or the timeout, or when one of `also` is readable. If the
        /// bell has rung, it says when.
        #[allow(unsafe_code)]
        pub(crate) fn sleep(&self, also: &[RawFd], timeout: Option<Duration>) -> Option<Instant> {
            // SAFETY: the reactor's pollers lent these for this sleep, and none runs or is dropped
            // before it ends (invariant 1). They are only polled.
            let also = also.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
            let all = [self.eventfd.as_fd()].into_iter().chain(also);
            let mut watched: SmallVec<[PollFd<'_>; 8]> = all
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            let _ = poll(&mut watched, timeout.map(crate::sys::timespec).as_ref());
            (!watched[0].revents().is_empty()).then(|| {
                let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
                self.made_at + Duration::from_nanos(self.rung_at.load(Relaxed))
            })
        }
    }
}

#[cfg(loom)]
mod imp {
    use loom::sync::{Condvar, Mutex};
    use std::time::{Duration, Instant};
    use std::{io, os::fd::RawFd};

    pub(crate) struct Bell(Mutex<bool>, Condvar);

    impl Bell {
        pub(crate) fn new() -> io::Result<Self> {
            Ok(Self(Mutex::new(false), Condvar::new()))
        }

        pub(crate) fn ring(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }

        pub(crate) fn sleep(&self, _: &[RawFd], _: Option<Duration>) -> Option<Instant> {
            let mut rung = self.0.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = self.1.wait(rung).unwrap();
            }
            None
        }
    }
}

pub(crate) use imp::Bell;

/// Lets the calling OS thread's sleeps end within a microsecond, not the default 50.
pub(crate) fn sharpen_timeouts() {
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
}
