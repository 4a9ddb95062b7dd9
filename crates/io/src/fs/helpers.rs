//! File calls without io_uring: ordinary system calls, on a helper thread.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::time::Instant;
use std::{io, panic};

use rmi_runtime::raw::waiting::{is_os_thread, spend};
use rustix::fs::OFlags;
use rustix::io::{Errno, ReadWriteFlags};

use super::operation::{NO_POSITION, Operation};
use crate::deadline::{Direction, block_until_ready, check_cancellation, check_deadline};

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
        Operation::Read(slices, None) => when_ready(fd, Direction::Read, deadline, |flags| {
            rustix::io::preadv2(fd, slices, NO_POSITION, flags)
        })?,
        Operation::Write(slices, None) => {
            // A pipe that is ready has room for this much. More could block past the deadline.
            let first = slices.iter().find(|slice| !slice.is_empty());
            let first = first.map_or(&[][..], |slice| slice);
            let part = [IoSlice::new(&first[..first.len().min(libc::PIPE_BUF)])];
            when_ready(fd, Direction::Write, deadline, |flags| {
                rustix::io::pwritev2(fd, &part, NO_POSITION, flags)
            })?
        }
        Operation::SyncAll => rustix::fs::fsync(fd).map(|()| 0)?,
        Operation::SyncData => rustix::fs::fdatasync(fd).map(|()| 0)?,
        Operation::Allocate { mode, offset, len } => {
            rustix::fs::fallocate(fd, *mode, *offset, *len).map(|()| 0)?
        }
    })
}

/// Another thread may take what `poll` has seen, so the call asks not to wait, where it can.
fn when_ready(
    fd: BorrowedFd<'_>,
    direction: Direction,
    deadline: Option<Instant>,
    mut call: impl FnMut(ReadWriteFlags) -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        block_until_ready(fd, direction, deadline)?;
        match call(ReadWriteFlags::NOWAIT) {
            Err(Errno::AGAIN) => {}
            Err(Errno::OPNOTSUPP) => return Ok(call(ReadWriteFlags::empty())?),
            outcome => return Ok(outcome?),
        }
    }
}
