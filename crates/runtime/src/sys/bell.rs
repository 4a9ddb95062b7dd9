//! What an idle reactor sleeps on. A ring before the sleep ends that sleep at once.
#![allow(unsafe_code)]

#[cfg(not(loom))]
mod imp {
    use std::fs::File;
    use std::io::{self, Read, Write};
    use std::os::fd::{AsRawFd, FromRawFd, RawFd};
    use std::ptr;
    use std::time::Duration;

    use smallvec::SmallVec;

    pub(crate) struct Bell(File);

    impl Bell {
        pub(crate) fn new() -> io::Result<Self> {
            // SAFETY: the call takes no pointers.
            match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
                -1 => Err(io::Error::last_os_error()),
                // SAFETY: the descriptor is new, and nothing else owns it.
                fd => Ok(Self(unsafe { File::from_raw_fd(fd) })),
            }
        }

        pub(crate) fn ring(&self) {
            // This fails only when the counter is full, and then the bell is already ringing.
            let _ = (&self.0).write(&1u64.to_ne_bytes());
        }

        /// Returns after a ring, a signal or the timeout, or when one of `also` is readable.
        pub(crate) fn sleep(&self, also: &[RawFd], timeout: Option<Duration>) {
            let mut watched: SmallVec<[libc::pollfd; 8]> = [self.0.as_raw_fd()]
                .iter()
                .chain(also)
                .map(|&fd| libc::pollfd {
                    fd,
                    events: libc::POLLIN,
                    revents: 0,
                })
                .collect();
            let timeout = timeout.map(crate::sys::timespec);
            let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
            let count = watched.len() as libc::nfds_t;
            // SAFETY: the array has `count` entries, and the timeout is null or valid.
            unsafe { libc::ppoll(watched.as_mut_ptr(), count, timeout, ptr::null()) };
            if watched[0].revents != 0 {
                let _ = (&self.0).read(&mut [0; 8]);
            }
        }
    }
}

#[cfg(loom)]
mod imp {
    use loom::sync::{Condvar, Mutex};
    use std::{io, os::fd::RawFd, time::Duration};

    pub(crate) struct Bell(Mutex<bool>, Condvar);

    impl Bell {
        pub(crate) fn new() -> io::Result<Self> {
            Ok(Self(Mutex::new(false), Condvar::new()))
        }

        pub(crate) fn ring(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }

        pub(crate) fn sleep(&self, _: &[RawFd], _: Option<Duration>) {
            let mut rung = self.0.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = self.1.wait(rung).unwrap();
            }
        }
    }
}

pub(crate) use imp::Bell;

/// Lets the calling OS thread's sleeps end within a microsecond, not the default 50.
pub(crate) fn sharpen_timeouts() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong) };
}
