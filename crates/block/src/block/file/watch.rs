//! Noticing that another program has truncated or deleted the file, or the one behind a loop device.
//!
//! | When | Looks at | So that |
//! | --- | --- | --- |
//! | before a change | the canary | a write does not land in what is now another file |
//! | before a change to the last page | the size too | no write brings the size back |
//! | after a change | the size and the links | no write into nothing is acknowledged |
//! | after a read | the canary | no zeroes are given for lost data |
//! | after a sync | everything | |
//!
//! A look is a system call, which costs as much as a cached read. But a reactor learns of finished
//! calls in batches, and one look after a batch holds for all of it.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rmi_io::raw::file_batch;
use rustix::fs::{AtFlags, StatxFlags};

use super::canary::Canary;
use crate::block::{Error, ErrorKind, Result};

const TRUNCATED: &str = "the file has been truncated by another program, so data is lost; restore \
                         it, and open it again";
const DELETED: &str = "the file has been deleted or replaced, so nothing that is written would \
                       last; it can still be read, so copy its data off before it is closed";

#[derive(Clone, Copy)]
enum Moment {
    BeforeChange,
    AfterChange,
    AfterRead,
}

std::thread_local! {
    /// For each moment, the serial number of a watch and the batch in which it last looked.
    static LOOKED: [[Cell<(usize, u64)>; 3]; 16] =
        const { [const { [const { Cell::new((0, 0)) }; 3] }; 16] };
}

/// What it has noticed it never forgets.
pub(super) struct Watch {
    serial: usize,
    file: File,
    /// The file must keep this many bytes.
    size: u64,
    /// A memfd or an `O_TMPFILE` never had one.
    had_name: bool,
    canary: Option<Canary>,
    truncated: OnceLock<()>,
    deleted: OnceLock<()>,
}

/// From what the kernel has cached, so that a network file system does not hold up the reactor.
fn size_and_links(file: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    match rustix::fs::statx(file, c"", flags, StatxFlags::SIZE | StatxFlags::NLINK) {
        Ok(found) => Ok((found.stx_size, found.stx_nlink.into())),
        Err(_) => {
            let found = rustix::fs::fstat(file)?;
            Ok((found.st_size as u64, u64::from(found.st_nlink > 0)))
        }
    }
}

/// NFS and FUSE keep a deleted file under such a name until it is closed.
fn has_stand_in_name(file: BorrowedFd<'_>) -> bool {
    let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
    let name = path.file_name().unwrap_or_default().as_bytes();
    let number = name.strip_prefix(b".nfs");
    let number = number.or_else(|| name.strip_prefix(b".fuse_hidden"));
    number.is_some_and(|it| it.len() >= 16 && it.iter().all(u8::is_ascii_hexdigit))
}

impl Watch {
    /// For a regular file. Blocks.
    pub(super) fn new(file: File, size: u64) -> io::Result<Self> {
        static SERIALS: AtomicUsize = AtomicUsize::new(1);
        let (found, links) = size_and_links(file.as_fd())?;
        if found < size {
            return Err(io::Error::other(TRUNCATED));
        }
        Ok(Self {
            serial: SERIALS.fetch_add(1, Relaxed),
            size,
            canary: Canary::new(&file, size),
            had_name: links > 0 && !has_stand_in_name(file.as_fd()),
            file,
            truncated: OnceLock::new(),
            deleted: OnceLock::new(),
        })
    }

    /// The disk has `bytes_after` beyond the change. The change must reach the kernel next: that
    /// ends the batch, so no later change relies on an old look.
    #[inline]
    pub(super) fn before_change(&self, bytes_after: u64) -> Result<()> {
        let end = self.size.saturating_sub(bytes_after);
        if self.canary.as_ref().is_none_or(|it| end > it.offset) {
            self.look_at_inode()?;
        }
        if self.is_first_in_batch(Moment::BeforeChange) {
            self.look_at_canary();
        }
        self.verdict_on_changes()
    }

    #[inline]
    pub(super) fn after_change(&self) -> Result<()> {
        if self.is_first_in_batch(Moment::AfterChange) {
            self.look_at_inode()?;
        }
        self.verdict_on_changes()
    }

    /// A read that has failed may not have reached the kernel, or may have met the file's new end.
    #[inline]
    pub(super) fn after_read(&self, has_failed: bool) -> Result<()> {
        if has_failed || self.is_first_in_batch(Moment::AfterRead) {
            self.look_at_canary();
            if has_failed || self.canary.is_none() {
                self.look_at_inode()?;
            }
        }
        verdict(&self.truncated, TRUNCATED)
    }

    pub(super) fn after_sync(&self) -> Result<()> {
        self.look_at_canary();
        self.look_at_inode()?;
        if self.had_name && has_stand_in_name(self.file.as_fd()) {
            let _ = self.deleted.set(());
        }
        self.verdict_on_changes()
    }

    #[inline]
    fn is_first_in_batch(&self, moment: Moment) -> bool {
        let look = (self.serial, file_batch());
        self.note_look(moment, look) != look
    }

    /// Returns the look before.
    #[inline]
    fn note_look(&self, moment: Moment, look: (usize, u64)) -> (usize, u64) {
        LOOKED.with(|slots| slots[self.serial % slots.len()][moment as usize].replace(look))
    }

    fn look_at_canary(&self) {
        if self.canary.as_ref().is_some_and(Canary::is_dead) {
            let _ = self.truncated.set(());
        }
    }

    fn look_at_inode(&self) -> Result<()> {
        // A look that fails holds for nobody.
        let (size, links) = size_and_links(self.file.as_fd()).inspect_err(|_| {
            self.note_look(Moment::AfterChange, (0, 0));
            self.note_look(Moment::AfterRead, (0, 0));
        })?;
        if size < self.size {
            let _ = self.truncated.set(());
        }
        if links == 0 && self.had_name {
            let _ = self.deleted.set(());
        }
        Ok(())
    }

    #[inline]
    pub(super) fn verdict_on_changes(&self) -> Result<()> {
        verdict(&self.truncated, TRUNCATED)?;
        verdict(&self.deleted, DELETED)
    }
}

#[inline]
fn verdict(noticed: &OnceLock<()>, message: &'static str) -> Result<()> {
    match noticed.get() {
        None => Ok(()),
        Some(()) => Err(Error::new(ErrorKind::Offline, message)),
    }
}
