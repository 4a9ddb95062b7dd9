//! Keeping other users off a file. The kernel drops these locks when the process dies.
#![allow(unsafe_code)]

use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rmi_io::raw::simulated::{CrashHook, at_crash};

// QEMU takes a shared lock on one of these bytes for each claim that it makes on an image.
const WRITES: i64 = 101;
const FORBIDS_WRITING: i64 = 201;
const FORBIDS_RESIZING: i64 = 203;

/// Gives the locks up when it is dropped. Closing the file would not do that while a child process,
/// between its fork and its exec, has a copy of the descriptor.
pub(super) struct Claim {
    file: Arc<File>,
    _at_simulated_crash: Option<CrashHook>,
}

fn release(file: &File) {
    for byte in [WRITES, FORBIDS_WRITING, FORBIDS_RESIZING] {
        lock_byte(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte);
    }
    drop(file.unlock());
}

impl Drop for Claim {
    fn drop(&mut self) {
        release(&self.file);
    }
}

/// Takes `flock`'s lock, and makes QEMU's claims.
pub(super) fn claim(file: &File, writes: bool) -> io::Result<Claim> {
    let copy = Arc::new(file.try_clone()?);
    let claim = Claim {
        file: Arc::clone(&copy),
        _at_simulated_crash: at_crash(move || release(&copy)),
    };
    let in_use = || {
        let message = "another server or program has it open; stop that, or serve a copy";
        io::Error::new(io::ErrorKind::ResourceBusy, message)
    };
    match if writes {
        file.try_lock()
    } else {
        file.try_lock_shared()
    } {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Err(in_use()),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    // Each side claims before it looks, so two that race cannot both win. These locks are a
    // courtesy, and a file system that lacks them is no error.
    let ours = [FORBIDS_WRITING, FORBIDS_RESIZING].into_iter();
    for byte in ours.chain(writes.then_some(WRITES)) {
        lock_byte(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte);
    }
    let is_theirs = |byte| {
        let found = lock_byte(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte);
        found.is_some_and(|kind| kind != libc::F_UNLCK)
    };
    match is_theirs(WRITES) || writes && is_theirs(FORBIDS_WRITING) {
        true => Err(in_use()),
        false => Ok(claim),
    }
}

/// Returns the kind of lock that the kernel answers with.
fn lock_byte(file: &File, command: i32, kind: i32, byte: i64) -> Option<i32> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to one `flock`, and use it only during the call.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) };
    (status == 0).then_some(lock.l_type.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_the_descriptor_does_not_keep_a_dropped_claim() {
        let _limit = rmi_testkit::time_limit();
        let open = || File::open(std::env::current_exe().unwrap()).unwrap();
        let first = open();
        let held = claim(&first, true).unwrap();
        assert!(claim(&open(), true).is_err());
        drop(held);
        assert!(claim(&open(), true).is_ok());
    }
}
