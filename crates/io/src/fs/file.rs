//! The file, and its calls that take an offset.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, fs};

use rmi_runtime::raw::hosting::{Flow, IoKind, count_io};
use rmi_sync::Mutex;
use rustix::fs::FallocateFlags;
use smallvec::SmallVec;

use super::OpenOptions;
use super::operation::{MOST_SLICES, Operation};
use crate::deadline::{Direction, Timeouts};
use crate::simulated::CrashHook;
use crate::{Bufs, BufsMut};

/// An open file or device, as `std::fs::File` with `std::os::unix::fs::FileExt`.
///
/// Any number of threads may share it. Calls that take an offset run in parallel, and those that
/// use the cursor take turns. Dropping it closes it on the spot, which a network file system may
/// make slow unless it has been synced.
///
/// `Read`, `Write` and `Seek` park. No other method does unless it says so.
pub struct File {
    pub(super) std: fs::File,
    pub(super) shared: Arc<Shared>,
}

/// What the clones of a file share.
#[derive(Default)]
pub(super) struct Shared {
    timeouts: Timeouts,
    /// Held from reading the cursor until moving it.
    pub(super) cursor: Mutex<()>,
    pub(super) has_positions: OnceLock<bool>,
    /// Has a simulated crash release its lock.
    pub(super) unlocking: OnceLock<Option<CrashHook>>,
}

impl File {
    /// Opens a file for reading. Parks.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options().read(true).open(path)
    }

    /// Opens a file for writing, and creates or empties it. Parks.
    #[track_caller]
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options()
            .write(true)
            .create(true)
            .truncate(true)
            .open(path)
    }

    /// Creates a file for reading and writing, and fails if it exists. Parks.
    #[track_caller]
    pub fn create_new(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(path)
    }

    /// [`OpenOptions::new`].
    pub fn options() -> OpenOptions {
        OpenOptions::new()
    }

    /// Another handle to the same file, with the same cursor and timeouts. Never parks.
    pub fn try_clone(&self) -> io::Result<Self> {
        let (std, shared) = (self.std.try_clone()?, Arc::clone(&self.shared));
        Ok(Self { std, shared })
    }

    /// Takes over one of std's files.
    pub fn from_std(file: fs::File) -> Self {
        file.into()
    }

    /// Gives the file back to std.
    pub fn into_std(self) -> fs::File {
        self.std
    }

    /// Reads at `offset`, and returns how much that was, or 0 at the end. Parks.
    #[inline]
    #[track_caller]
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_some(&mut [IoSliceMut::new(buf)], Some(offset))
    }

    /// Writes at `offset`, and returns how much that was. Parks.
    #[inline]
    #[track_caller]
    pub fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        self.write_some(&[IoSlice::new(buf)], Some(offset))
    }

    /// Like [`read_at`](Self::read_at), into several buffers. Parks.
    #[track_caller]
    pub fn read_vectored_at(&self, bufs: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
        self.read_some(bufs, Some(offset))
    }

    /// Like [`write_at`](Self::write_at), from several buffers. Parks.
    #[track_caller]
    pub fn write_vectored_at(&self, bufs: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
        self.write_some(bufs, Some(offset))
    }

    /// Fills `buf` from `offset`, or fails with `UnexpectedEof`. Parks.
    #[track_caller]
    pub fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_bufs_at(buf.into(), offset)
    }

    /// Writes all of `buf` at `offset`. Parks.
    #[track_caller]
    pub fn write_all_at(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        self.write_bufs_at(buf.into(), offset)
    }

    /// Like [`read_exact_at`](Self::read_exact_at), into a scatter list. Parks.
    #[track_caller]
    pub fn read_bufs_at(&self, mut into: BufsMut<'_>, mut offset: u64) -> io::Result<()> {
        while !into.is_empty() {
            let slices = into.iter_mut().take(MOST_SLICES).map(IoSliceMut::new);
            let moved = self.read_some(&mut SmallVec::<[_; 4]>::from_iter(slices), Some(offset))?;
            if moved == 0 {
                let message = format!("the file has no data at offset {offset}");
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
            (into, offset) = (into.split_at(moved).1, offset + moved as u64);
        }
        Ok(())
    }

    /// Like [`write_all_at`](Self::write_all_at), from a scatter list. Parks.
    #[track_caller]
    pub fn write_bufs_at(&self, mut from: Bufs<'_>, mut offset: u64) -> io::Result<()> {
        while !from.is_empty() {
            let slices = from.iter().take(MOST_SLICES).map(IoSlice::new);
            let moved = self.write_some(&SmallVec::<[_; 4]>::from_iter(slices), Some(offset))?;
            if moved == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            (from, offset) = (from.split_at(moved).1, offset + moved as u64);
        }
        Ok(())
    }

    #[inline]
    #[track_caller]
    pub(super) fn read_some(
        &self,
        slices: &mut [IoSliceMut<'_>],
        offset: Option<u64>,
    ) -> io::Result<usize> {
        let count = slices.len().min(MOST_SLICES);
        let deadline = self.shared.timeouts.deadline(Direction::Read);
        let read = Operation::Read(&mut slices[..count], offset).run(self.as_fd(), deadline);
        read.inspect(|&bytes| count_io(IoKind::File, Flow::Read, bytes))
    }

    #[inline]
    #[track_caller]
    pub(super) fn write_some(
        &self,
        slices: &[IoSlice<'_>],
        offset: Option<u64>,
    ) -> io::Result<usize> {
        let count = slices.len().min(MOST_SLICES);
        let deadline = self.shared.timeouts.deadline(Direction::Write);
        let written = Operation::Write(&slices[..count], offset).run(self.as_fd(), deadline);
        written.inspect(|&bytes| count_io(IoKind::File, Flow::Write, bytes))
    }

    /// Parks until the data and the metadata are on the disk.
    #[track_caller]
    pub fn sync_all(&self) -> io::Result<()> {
        Operation::SyncAll.run(self.as_fd(), None).map(drop)
    }

    /// Parks until the data is on the disk, with the metadata that it takes to read it back.
    #[track_caller]
    pub fn sync_data(&self) -> io::Result<()> {
        Operation::SyncData.run(self.as_fd(), None).map(drop)
    }

    /// Reserves disk space for a range, and extends the file to hold it. Parks.
    ///
    /// # Errors
    /// The kind is `Unsupported` where the file system cannot do this.
    #[track_caller]
    pub fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(FallocateFlags::empty(), offset, len)
    }

    /// Frees the disk space of a range, which then reads as zeroes. The size stays. Parks.
    ///
    /// # Errors
    /// As for [`allocate`](Self::allocate).
    #[track_caller]
    pub fn punch_hole(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            len,
        )
    }

    /// Makes a range read as zeroes, with its disk space reserved. The size stays. Parks.
    ///
    /// # Errors
    /// As for [`allocate`](Self::allocate).
    #[track_caller]
    pub fn zero_range(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(
            FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE,
            offset,
            len,
        )
    }

    #[track_caller]
    fn fallocate(&self, mode: FallocateFlags, offset: u64, len: u64) -> io::Result<()> {
        if len == 0 {
            return Ok(());
        }
        Operation::Allocate { mode, offset, len }
            .run(self.as_fd(), None)
            .map(drop)
    }

    /// Has each later read ask for an abort after `timeout`; see [the module](super). Zero is an
    /// error.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.shared.timeouts.set(Direction::Read, timeout)
    }

    /// Like [`set_read_timeout`](Self::set_read_timeout), for writes.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.shared.timeouts.set(Direction::Write, timeout)
    }

    /// The timeout of reads.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.shared.timeouts.get(Direction::Read))
    }

    /// The timeout of writes.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.shared.timeouts.get(Direction::Write))
    }
}

impl std::os::unix::fs::FileExt for File {
    #[track_caller]
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_at(buf, offset)
    }

    #[track_caller]
    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        self.write_at(buf, offset)
    }
}

impl From<fs::File> for File {
    fn from(std: fs::File) -> Self {
        let shared = Arc::default();
        Self { std, shared }
    }
}

impl From<OwnedFd> for File {
    fn from(fd: OwnedFd) -> Self {
        fs::File::from(fd).into()
    }
}

impl From<File> for OwnedFd {
    fn from(file: File) -> Self {
        file.std.into()
    }
}

impl From<File> for std::process::Stdio {
    fn from(file: File) -> Self {
        file.std.into()
    }
}

impl IntoRawFd for File {
    fn into_raw_fd(self) -> RawFd {
        self.std.into_raw_fd()
    }
}

impl AsFd for File {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.std.as_fd()
    }
}

impl AsRawFd for File {
    fn as_raw_fd(&self) -> RawFd {
        self.std.as_raw_fd()
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.std.fmt(f)
    }
}
