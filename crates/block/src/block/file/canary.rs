//! Noticing that a file has been truncated, even if it has its size again.
//!
//! The canary is a secret word in a private copy of the file's last page. Writes and holes leave
//! such a copy alone, but Linux discards it when the file is cut off before that page.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

/// Only system calls touch the page, since a load from a truncated file would raise SIGBUS.
pub(super) struct Canary {
    address: usize,
    secret: u32,
    /// Where the page starts in the file. A truncation to any greater size goes unnoticed.
    pub(super) offset: u64,
}

impl Canary {
    /// `None` where the file cannot be mapped. Blocks.
    pub(super) fn new(file: &File, size: u64) -> Option<Self> {
        let page = page_size();
        let offset = (size - 1) / page as u64 * page as u64;
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { mm::mmap(ptr::null_mut(), page, rights, flags, file, offset) }.ok()?;
        let canary = Self {
            address: start.expose_provenance(),
            secret: fastrand::u32(1..),
            offset,
        };
        // SAFETY: the range is the new mapping, and the advice only turns off reading ahead.
        let _ = unsafe { mm::madvise(start, page, Advice::Random) };
        let (reader, mut writer) = io::pipe().ok()?;
        writer.write_all(&canary.secret.to_ne_bytes()).ok()?;
        // SAFETY: the four bytes are in the mapping, to which there is no reference.
        unsafe { libc::read(reader.as_raw_fd(), start, 4) };
        canary.compare().is_ok().then_some(canary)
    }

    fn page(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// Has the kernel compare the word with the secret, which is all that a requeue of no waiters
    /// does.
    fn compare(&self) -> io::Result<()> {
        let (word, call) = (
            self.page(),
            libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG,
        );
        // SAFETY: the kernel only reads the word, and reports a fault as an error.
        match unsafe { libc::syscall(libc::SYS_futex, word, call, 0, 0usize, word, self.secret) } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(super) fn is_dead(&self) -> bool {
        // The page shows the file's own bytes again, or is past the end.
        let is_proof =
            |it: io::Error| matches!(it.raw_os_error(), Some(libc::EAGAIN | libc::EFAULT));
        self.compare().is_err_and(is_proof)
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's, and there is no reference to it.
        let _ = unsafe { mm::munmap(self.page(), page_size()) };
    }
}
