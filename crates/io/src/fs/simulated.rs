//! File calls on a simulated machine. Each takes a while, and takes effect in the middle of that time.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::fs::{FallocateFlags, OFlags};

use super::helpers;
use super::operation::Operation;
use crate::simulated::files::{Files, delay, host_path, with_files};

/// Parks.
pub(super) fn request<R>(act: impl FnOnce(&dyn Files) -> io::Result<R>) -> io::Result<R> {
    delay();
    let outcome = with_files(act).expect("the machine has files");
    delay();
    outcome
}

pub(super) fn call(
    fd: BorrowedFd<'_>,
    operation: &mut Operation<'_, '_>,
    deadline: Option<Instant>,
) -> io::Result<usize> {
    request(|files| match *operation {
        Operation::SyncAll | Operation::SyncData => files.sync(fd).map(|()| 0),
        Operation::Write(slices, Some(offset)) => {
            let (flags, size) = (
                rustix::fs::fcntl_getfl(fd)?,
                rustix::fs::fstat(fd)?.st_size as u64,
            );
            let start = if flags.contains(OFlags::APPEND) {
                size
            } else {
                offset
            };
            let len: u64 = slices.iter().map(|it| it.len() as u64).sum();
            files.before_change(fd, start..start.saturating_add(len), true)?;
            let written = helpers::call(fd, operation, deadline)?;
            // Each of the two flags has this bit.
            let is_synced = flags.bits() & libc::O_DSYNC as u32 != 0;
            is_synced
                .then(|| files.sync(fd))
                .transpose()
                .map(|_| written)
        }
        Operation::Allocate { mode, offset, len } => {
            let zeroes = !mode.is_empty();
            files.before_change(
                fd,
                offset..offset.saturating_add(if zeroes { len } else { 0 }),
                false,
            )?;
            // Not every host can zero a range, and a seed must do the same on all.
            let mode = if zeroes {
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE
            } else {
                mode
            };
            helpers::call(fd, &mut Operation::Allocate { mode, offset, len }, deadline)
        }
        Operation::Read(..) | Operation::Write(_, None) => helpers::call(fd, operation, deadline),
    })
}

pub(super) fn open(
    options: &fs::OpenOptions,
    truncates: bool,
    path: &Path,
) -> io::Result<fs::File> {
    request(|files| {
        let path = host_path(path)?;
        let was_there = path.exists();
        if truncates && let Ok(file) = fs::File::open(&path) {
            files.before_change(file.as_fd(), 0..u64::MAX, false)?;
        }
        let file = options.open(&path)?;
        if !was_there {
            files.note_created(&path)?;
        }
        Ok(file)
    })
}

pub(super) fn set_len(file: &fs::File, size: u64) -> io::Result<()> {
    request(|files| {
        files.before_change(file.as_fd(), size..u64::MAX, false)?;
        file.set_len(size)
    })
}

pub(super) fn relink(from: &Path, to: Option<&Path>) -> io::Result<()> {
    request(|files| files.relink(&host_path(from)?, to.map(host_path).transpose()?.as_deref()))
}

pub(super) fn create_dir_all(path: &Path) -> io::Result<()> {
    request(|files| {
        let path = host_path(path)?;
        let missing = Vec::from_iter(path.ancestors().take_while(|it| !it.exists()));
        fs::create_dir_all(&path)?;
        missing
            .iter()
            .rev()
            .try_for_each(|it| files.note_created(it))
    })
}

/// A blocking call would stop the whole simulation.
pub(super) fn wait_for_lock(try_lock: impl Fn() -> Result<(), fs::TryLockError>) -> io::Result<()> {
    loop {
        match try_lock() {
            Err(fs::TryLockError::WouldBlock) => rmi_runtime::sleep(Duration::from_millis(1)),
            outcome => return Ok(outcome?),
        }
    }
}
