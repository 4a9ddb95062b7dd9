//! File calls on memory that another process can change. Only the kernel touches its bytes.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use io_uring::opcode;
use io_uring::types::Fd;
use rmi_runtime::raw::hosting::{Flow, IoKind, count_io};
use rmi_runtime::raw::waiting::{Wait, assert_may_park};

use super::operation::MOST_SLICES;
use super::ring::Ring;
use super::{File, uses_io_uring};
use crate::buf::volatile::VolatileBufs;

/// Says whether one call has filled `into`. If not, an ordinary read can do it, or tell why not. Parks,
/// and cannot be cancelled.
#[inline]
#[track_caller]
pub fn read_volatile_at(file: &File, into: VolatileBufs<'_>, offset: u64) -> bool {
    transfer(file, into, offset, false, &Wait::new(&"File::read"))
}

/// Like [`read_volatile_at`], for a write.
#[inline]
#[track_caller]
pub fn write_volatile_at(file: &File, from: VolatileBufs<'_>, offset: u64) -> bool {
    transfer(file, from, offset, true, &Wait::new(&"File::write"))
}

#[inline]
fn transfer(file: &File, bufs: VolatileBufs<'_>, offset: u64, is_write: bool, wait: &Wait) -> bool {
    let (fd, segments, len) = (Fd(file.as_raw_fd()), bufs.segments, bufs.byte_len());
    let fits = segments.len() <= MOST_SLICES
        && i32::try_from(len).is_ok()
        && i64::try_from(offset).is_ok();
    let Some(ring) = (fits && uses_io_uring()).then(Ring::if_allowed).flatten() else {
        return false;
    };
    assert_may_park(wait);
    let (list, count) = (segments.as_ptr(), segments.len() as u32);
    let entry = match (segments, is_write) {
        ([only], false) => opcode::Read::new(fd, only.iov_base.cast(), len as u32)
            .offset(offset)
            .build(),
        ([only], true) => opcode::Write::new(fd, only.iov_base.cast(), len as u32)
            .offset(offset)
            .build(),
        (_, false) => opcode::Readv::new(fd, list, count).offset(offset).build(),
        (_, true) => opcode::Writev::new(fd, list, count).offset(offset).build(),
    };
    // SAFETY: the entry refers to the file, the list and its memory, which are borrowed for this call. No
    // reference points into that memory.
    let is_whole = unsafe { ring.perform(entry, is_write, wait) } == len as i32;
    if is_whole {
        count_io(
            IoKind::File,
            if is_write { Flow::Write } else { Flow::Read },
            len,
        );
    }
    is_whole
}
