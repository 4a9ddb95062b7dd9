//! Finds out whether a client asked for forced unit access. Every write passes here, so nothing
//! here allocates or locks.
//!
//! The flag is in the client's command. A target passes its own request, which leads to that
//! command, as the untyped argument of the bdev request's callback. So the work is to know for
//! certain whose argument it is.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::Io;
use crate::sys;

/// The request that must be durable before it is acknowledged, if `io` is that or a part of it.
///
/// # Safety
/// `io` is being submitted to its module, on this thread.
#[inline]
pub(crate) unsafe fn forced_request(io: Io) -> Option<Io> {
    // SAFETY: the request is in flight, and so its thread lives. Each callee is given a request
    // that changes data, on its own target's thread.
    unsafe {
        let changes_data = match u32::from((*io).type_) {
            sys::SPDK_BDEV_IO_TYPE_WRITE
            | sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES
            | sys::SPDK_BDEV_IO_TYPE_COMPARE_AND_WRITE
            | sys::SPDK_BDEV_IO_TYPE_COPY => true,
            sys::SPDK_BDEV_IO_TYPE_ZCOPY => (*io).u.bdev.zcopy.commit() != 0,
            _ => false,
        };
        if !changes_data {
            return None;
        }
        let thread = sys::spdk_thread_get_name(sys::spdk_get_thread());
        if starts_with(thread, c"nvmf_tgt_poll_group_") {
            from_nvme(io)
        } else if starts_with(thread, c"iscsi_poll_group_") {
            from_scsi(io)
        } else {
            None
        }
    }
}

/// # Safety
/// `text` is a C string.
#[inline]
pub(super) unsafe fn starts_with(text: *const c_char, start: &CStr) -> bool {
    // SAFETY: neither string is read past its end.
    unsafe {
        *text == *start.as_ptr() && libc::strncmp(text, start.as_ptr(), start.count_bytes()) == 0
    }
}

/// The request that the bdev layer is splitting or emulating with `io`, or else `io`. That is a
/// part's argument, and begins with the bdev's address. `None` if the whole has no argument.
///
/// # Safety
/// `io` is in flight on this thread, and the whole's own argument is null or begins with a word
/// that is not the bdev's address.
#[inline]
pub(super) unsafe fn whole_of(mut io: Io) -> Option<Io> {
    // SAFETY: an argument lives until its request has completed.
    unsafe {
        loop {
            let argument = (*io).internal.caller_ctx;
            if *argument.cast::<*mut sys::spdk_bdev>().as_ref()? != (*io).bdev {
                return Some(io);
            }
            io = argument.cast();
        }
    }
}

/// On one of the NVMe-oF target's threads, a bdev that the target has claimed has no other writer.
///
/// # Safety
/// `io` changes data, and is being submitted on a thread of the NVMe-oF target.
#[inline]
unsafe fn from_nvme(io: Io) -> Option<Io> {
    // SAFETY: a module is a constant. The whole's argument is the target's request, which begins
    // with its queue pair's address, and has a command of 16 words.
    unsafe {
        let bdev = (*io).bdev;
        if (*bdev).internal.claim_type != sys::SPDK_BDEV_CLAIM_EXCL_WRITE {
            return None;
        }
        // The app thread may be renewing the claim on a raid's member.
        let owner = AtomicPtr::from_ptr(&raw mut (*bdev).internal.claim.v1.module).load(Relaxed);
        if owner.is_null() || !starts_with((*owner).name, c"NVMe-oF Target") {
            return None;
        }
        let io = whole_of(io)?;
        let command = sys::spdk_nvmf_request_get_cmd((*io).internal.caller_ctx.cast());
        // Write, Write Zeroes and Copy have the flag in the same place.
        let flags = command.cast::<u32>().add(12).read_unaligned();
        (flags & sys::SPDK_NVME_IO_FLAGS_FORCE_UNIT_ACCESS != 0).then_some(io)
    }
}

/// The SCSI layer claims nothing, but a WRITE command is known by its vector of buffers, which is
/// a field of the task that is its argument. SPDK refuses FUA on the other commands.
///
/// # Safety
/// `io` changes data, and is being submitted on a thread of the iSCSI target.
#[inline]
unsafe fn from_scsi(mut io: Io) -> Option<Io> {
    const WRITE_10: u8 = 0x2A;
    const WRITE_12: u8 = 0xAA;
    const WRITE_16: u8 = 0x8A;
    const FUA: u8 = 0x08;
    // SAFETY: the argument of a split's part is the whole. Any other is read only once the vector
    // has been found inside it. A task keeps its command until it has completed.
    unsafe {
        if (*io).internal.f.__bindgen_anon_1.child_io() != 0 {
            io = (*io).internal.caller_ctx.cast();
        }
        let (task, vector) = (
            (*io).internal.caller_ctx.cast::<sys::spdk_scsi_task>(),
            (*io).u.bdev.iovs,
        );
        let is_task = u32::from((*io).type_) == sys::SPDK_BDEV_IO_TYPE_WRITE
            && vector.addr().wrapping_sub(task.addr()) == offset_of!(sys::spdk_scsi_task, iov)
            && (*task).iovs == vector;
        let bdev = (*io).bdev;
        // A bdev below the exported one is claimed.
        if (*bdev).blockcnt.is_multiple_of(1 << 32)
            && (is_task || (*bdev).internal.claim_type == sys::SPDK_BDEV_CLAIM_NONE)
        {
            tell_of_writing_through();
            return Some(io);
        }
        let is_forced = is_task
            && matches!(*(*task).cdb, WRITE_10 | WRITE_12 | WRITE_16)
            && *(*task).cdb.add(1) & FUA != 0;
        is_forced.then_some(io)
    }
}

/// SPDK cuts the length of a SYNCHRONIZE CACHE to 32 bits, and does nothing if that leaves 0. No
/// flush of such a disk is ever seen, so each write has to be durable.
#[cold]
fn tell_of_writing_through() {
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    if !HAS_TOLD.load(Relaxed) && !HAS_TOLD.swap(true, Relaxed) {
        tracing::warn!(
            "an iSCSI disk has a multiple of 2^32 blocks, whose flushes SPDK drops, so each write \
             to it is flushed; any other size is faster"
        );
    }
}
