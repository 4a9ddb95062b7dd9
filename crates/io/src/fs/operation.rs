//! One call on a file, and the choice of who makes it.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Instant;

use rmi_runtime::raw::simulation::is_simulated;
use rmi_runtime::raw::waiting::{Described, Wait, assert_may_park, doing, is_os_thread};
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;

use super::ring::Ring;
use super::{batch, helpers, simulated};
use crate::deadline::check_cancellation;
use crate::simulated::files::{has_own_files, shown};

/// The most segments in one call.
pub(super) const MOST_SLICES: usize = libc::UIO_MAXIOV as usize;

/// What the kernel takes for an offset of `None`.
pub(super) const NO_POSITION: u64 = u64::MAX;

/// An offset of `None` is for a pipe or a terminal, which has no positions.
pub(super) enum Operation<'a, 'b> {
    Read(&'a mut [IoSliceMut<'b>], Option<u64>),
    Write(&'a [IoSlice<'b>], Option<u64>),
    SyncAll,
    SyncData,
    Allocate {
        mode: FallocateFlags,
        offset: u64,
        len: u64,
    },
}

fn alone_in_batch(outcome: io::Result<usize>) -> io::Result<usize> {
    batch::begin_next();
    outcome
}

impl Operation<'_, '_> {
    pub(super) fn is_cancellable(&self) -> bool {
        matches!(self, Self::Read(..) | Self::Write(_, None))
    }

    #[inline]
    #[track_caller]
    fn wait(&self) -> Wait {
        Wait::new(match self {
            Self::Read(..) => &"File::read",
            Self::Write(..) => &"File::write",
            Self::SyncAll | Self::SyncData => &"File::sync",
            Self::Allocate { .. } => &"File::allocate",
        })
    }

    #[inline]
    fn described(&self) -> Described<'static> {
        fn total(slices: &[impl Deref<Target = [u8]>]) -> u64 {
            slices.iter().map(|it| it.len() as u64).sum()
        }
        match self {
            Self::Read(slices, offset) => Described("read", offset.unwrap_or(0), total(slices)),
            Self::Write(slices, offset) => Described("write", offset.unwrap_or(0), total(slices)),
            Self::SyncAll | Self::SyncData => Described("sync", 0, 0),
            &Self::Allocate { offset, len, .. } => Described("fallocate", offset, len),
        }
    }

    /// Parks until the call has been made, and returns the number of bytes that it moved.
    #[inline]
    #[track_caller]
    pub(super) fn run(
        mut self,
        fd: BorrowedFd<'_>,
        deadline: Option<Instant>,
    ) -> io::Result<usize> {
        let wait = self.wait().until(deadline);
        assert_may_park(&wait);
        if let Self::Read(..) = self {
            check_cancellation()?;
        }
        // io_uring would take the largest for "the current position".
        if let Self::Read(_, Some(offset)) | Self::Write(_, Some(offset)) = self
            && i64::try_from(offset).is_err()
        {
            return Err(Errno::INVAL.into());
        }
        let what = self.described();
        let describe = |f: &mut fmt::Formatter<'_>| {
            let path = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()));
            write!(f, "{what} the file {:?}", shown(path.unwrap_or_default()))
        };
        loop {
            let outcome = doing(describe, || {
                if has_own_files() {
                    alone_in_batch(simulated::call(fd, &mut self, deadline))
                } else if is_os_thread() || is_simulated() {
                    alone_in_batch(helpers::call(fd, &mut self, deadline))
                } else if let Some(ring) = Ring::if_allowed() {
                    ring.call(fd, &mut self, &wait)
                } else {
                    // The helper may take long, and other threads run meanwhile.
                    batch::begin_next();
                    alone_in_batch(helpers::call_from_reactor(fd, &mut self, deadline))
                }
            });
            match outcome {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(self.explain(fd, error)),
                moved => return moved,
            }
        }
    }

    #[cold]
    fn explain(&self, fd: BorrowedFd<'_>, error: io::Error) -> io::Error {
        let (first, len, offset): (Option<&[u8]>, usize, _) = match self {
            Self::Read(slices, Some(offset)) => {
                let len = slices.iter().map(|slice| slice.len()).sum();
                (slices.first().map(|slice| &**slice), len, offset)
            }
            Self::Write(slices, Some(offset)) => {
                let len = slices.iter().map(|slice| slice.len()).sum();
                (slices.first().map(|slice| &**slice), len, offset)
            }
            _ => return error,
        };
        let is_direct = || rustix::fs::fcntl_getfl(fd).is_ok_and(|of| of.contains(OFlags::DIRECT));
        if error.raw_os_error() != Some(libc::EINVAL) || !is_direct() {
            return error;
        }
        let address = first.unwrap_or_default().as_ptr();
        let message = format!(
            "direct I/O of {len} bytes at offset {offset}, with a buffer at {address:p}, was \
             refused; align all three to the disk's block size, for example with an IoBuf"
        );
        io::Error::new(io::ErrorKind::InvalidInput, message)
    }
}
