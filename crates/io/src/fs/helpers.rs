//! File calls without io_uring: ordinary system calls, on a helper thread.

use std::os::fd::BorrowedFd;
use std::time::Instant;
use std::{io, panic};

use rmi_runtime::raw::{is_os_thread, spend};
use rustix::fs::OFlags;
use rustix::io::ReadWriteFlags;

use super::operation::Operation;
use crate::patience::{Direction, block_until_ready, check_cancellation, check_deadline};

/// Runs `f` on a helper thread and parks meanwhile, unless the caller is an OS thread itself.
#[track_caller]
pub fn off_reactor<T: Send>(f: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    if is_os_thread() {
        return f();
    }
    rmi_runtime::scope(|scope| scope.spawn_blocking(f).join()).unwrap_or_else(|payload| {
        match payload.downcast::<rmi_runtime::Error>() {
            Ok(never_started) => Err((*never_started).into()),
            Err(payload) => panic::resume_unwind(payload),
        }
    })
}

#[track_caller]
pub(super) fn call_from_reactor(
    fd: BorrowedFd<'_>,
    operation: &mut Operation<'_, '_>,
    deadline: Option<Instant>,
) -> io::Result<usize> {
    // What is in the page cache needs no helper. A direct read would wait for the disk even so.
    if let Operation::Read(slices, Some(offset)) = operation
        && !rustix::fs::fcntl_getfl(fd)?.contains(OFlags::DIRECT)
        && let Ok(moved @ 1..) = rustix::io::preadv2(fd, slices, *offset, ReadWriteFlags::NOWAIT)
    {
        spend(16);
        return Ok(moved);
    }
    off_reactor(|| {
        // The call may have waited for a helper.
        if let Operation::Read(..) = operation {
            check_cancellation()?;
        }
        check_deadline(deadline)?;
        call(fd, operation, deadline)
    })
}

/// Blocks the calling OS thread.
pub(super) fn call(
    fd: BorrowedFd<'_>,
    operation: &mut Operation<'_, '_>,
    deadline: Option<Instant>,
) -> io::Result<usize> {
    Ok(match operation {
        Operation::Read(slices, Some(offset)) => rustix::io::preadv(fd, slices, *offset)?,
        Operation::Write(slices, Some(offset)) => rustix::io::pwritev(fd, slices, *offset)?,
        Operation::Read(slices, None) => {
            block_until_ready(fd, Direction::Read, deadline)?;
            rustix::io::readv(fd, slices)?
        }
        Operation::Write(slices, None) => {
            block_until_ready(fd, Direction::Write, deadline)?;
            // A pipe that is ready has room for this much. More could block past the deadline.
            let first = slices.iter().find(|slice| !slice.is_empty());
            let first = first.map_or(&[][..], |slice| slice);
            rustix::io::write(fd, &first[..first.len().min(libc::PIPE_BUF)])?
        }
        Operation::SyncAll => rustix::fs::fsync(fd).map(|()| 0)?,
        Operation::SyncData => rustix::fs::fdatasync(fd).map(|()| 0)?,
        Operation::Allocate { mode, offset, len } => {
            rustix::fs::fallocate(fd, *mode, *offset, *len).map(|()| 0)?
        }
    })
}
