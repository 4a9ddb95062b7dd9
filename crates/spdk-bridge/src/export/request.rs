//! One request from SPDK: a task toward the device, and a call or a message back.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::slice;
use std::time::Duration;

use rmi_block::block::{Durability, ErrorKind, Result, WriteOptions, ZeroOptions};
use rmi_io::raw::{from_iovecs, from_iovecs_mut};
use rmi_runtime::raw::in_scheduler_context;
use rmi_runtime::{Builder, CancelToken};

use super::module::Export;
use super::queue::Queue;
use crate::bdev::{forced_request, modules_own_request};
use crate::guest::Thread;
use crate::host::here;
use crate::sys;

type Io = *mut sys::spdk_bdev_io;

/// NVMe's flag in dword 12, with which a caller of the bdev layer can ask for it on a write.
const FUA: u32 = sys::SPDK_NVME_IO_FLAGS_FORCE_UNIT_ACCESS;

/// Our part of a request.
pub(super) struct Context {
    /// In its queue. A reset has none, since it waits for all that have.
    place: Option<usize>,
    /// `None` for success.
    failure: Option<ErrorKind>,
    /// Whether it needs forced unit access, for a target's client or for an lvol store.
    is_forced: bool,
}

#[derive(Clone, Copy)]
struct Request(Io);

// SAFETY: SPDK leaves a request alone until it is completed, which happens on its own thread.
unsafe impl Send for Request {}

/// # Safety
/// The request was submitted to one of our bdevs.
#[inline]
unsafe fn context(io: Io) -> *mut Context {
    // SAFETY: the module asked for room for a context, which is aligned to a cache line.
    unsafe { (&raw mut (*io).driver_ctx).cast() }
}

pub(super) unsafe extern "C" fn on_submit(channel: *mut sys::spdk_io_channel, io: Io) {
    // SAFETY: SPDK passes a request for one of our bdevs, on its channel's thread.
    unsafe {
        let export = &*(*(*io).bdev).ctxt.cast::<Export>();
        let has_cache = export.parts.info.durability == Durability::OnFlush;
        context(io).write(Context {
            place: None,
            failure: None,
            is_forced: forced_request(io).is_some()
                || has_cache && modules_own_request(io).is_some(),
        });
        match u32::from((*io).type_) {
            sys::SPDK_BDEV_IO_TYPE_READ => {
                let len = (*io).u.bdev.num_blocks * u64::from((*(*io).bdev).blocklen);
                sys::spdk_bdev_io_get_buf(io, Some(start), len);
            }
            sys::SPDK_BDEV_IO_TYPE_ABORT => {
                Queue::of(channel).cancel((*io).u.abort.bio_to_abort.addr());
                // "Not aborted": the request ends when its device says, and with its own status.
                sys::spdk_bdev_io_complete(io, sys::SPDK_BDEV_IO_STATUS_FAILED);
            }
            _ => start(channel, io, true),
        }
    }
}

unsafe extern "C" fn start(channel: *mut sys::spdk_io_channel, io: Io, has_buffer: bool) {
    // SAFETY: as in `on_submit`. The export outlives its requests.
    unsafe {
        if !has_buffer {
            return sys::spdk_bdev_io_complete(io, sys::SPDK_BDEV_IO_STATUS_FAILED);
        }
        let (export, request) = (&*(*(*io).bdev).ctxt.cast::<Export>(), Request(io));
        if u32::from((*io).type_) == sys::SPDK_BDEV_IO_TYPE_RESET {
            export.queues.cancel_all();
            // Outside the class, which the requests that it waits for may have filled.
            let builder = Builder::new().cancel_token(&CancelToken::new());
            return drop(builder.spawn(move || request.run()));
        }
        let queue = Queue::of(channel);
        let builder = Builder::new().class(&export.parts.class);
        let (place, builder) = queue.enter(io.addr(), &export.queues, builder);
        (*context(io)).place = Some(place);
        let offset = (*io).u.bdev.offset_blocks * u64::from(export.parts.info.block_size);
        let reactor = match &export.parts.shard {
            None => here(),
            Some(shard) => {
                let reactors = export.parts.class.runtime().reactors();
                panic::catch_unwind(AssertUnwindSafe(|| shard(offset) % reactors)).ok()
            }
        };
        let spawn = |reactor| {
            builder
                .reactor(reactor)
                .try_spawn(move || request.run())
                .is_ok()
        };
        let status = match reactor.map(spawn) {
            Some(true) => return,
            Some(false) => sys::SPDK_BDEV_IO_STATUS_NOMEM,
            None => sys::SPDK_BDEV_IO_STATUS_FAILED,
        };
        queue.leave(place);
        sys::spdk_bdev_io_complete(io, status);
    }
}

impl Request {
    #[inline]
    fn run(self) {
        let io = self.0;
        // SAFETY: the request is in flight until `finish`, which runs on its own SPDK thread: here
        // if this reactor hosts that, and so is not polling it now.
        unsafe {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| carry_out(io)));
            (*context(io)).failure =
                outcome.map_or(Some(ErrorKind::Io), |it| Some(it.err()?.kind()));
            let thread = Thread(NonNull::new_unchecked(sys::spdk_bdev_io_get_thread(io)));
            let note = thread.to_wake();
            if thread.is_here() {
                in_scheduler_context(|| {
                    let own = sys::spdk_get_thread();
                    sys::spdk_set_thread(thread.as_ptr());
                    finish(io.cast());
                    sys::spdk_set_thread(own);
                });
            } else {
                sys::spdk_thread_send_msg(thread.as_ptr(), Some(finish), io.cast());
            }
            note.iter().for_each(|note| note.wake());
        }
    }
}

/// # Safety
/// The request is in flight on one of our bdevs.
#[inline]
unsafe fn carry_out(io: Io) -> Result<()> {
    // SAFETY: SPDK lends a request's memory until its completion. A write's may be shared.
    unsafe {
        let export = &*(*(*io).bdev).ctxt.cast::<Export>();
        let (device, kind) = (&export.parts.device, u32::from((*io).type_));
        if kind == sys::SPDK_BDEV_IO_TYPE_RESET {
            // First, since that may be what ends the requests.
            let outcome = device.reset();
            while !export.queues.are_empty() {
                rmi_runtime::sleep(Duration::from_micros(100));
            }
            return outcome;
        }
        let (fields, block) = (
            &raw mut (*io).u.bdev,
            u64::from(export.parts.info.block_size),
        );
        let (offset, len) = (
            (*fields).offset_blocks * block,
            (*fields).num_blocks * block,
        );
        let segments = move || slice::from_raw_parts((*fields).iovs, (*fields).iovcnt as usize);
        let is_forced = (*context(io)).is_forced;
        match kind {
            sys::SPDK_BDEV_IO_TYPE_READ => device.read(
                offset,
                from_iovecs_mut(segments(), None).split_at(len as usize).0,
            ),
            sys::SPDK_BDEV_IO_TYPE_WRITE => {
                // Not every way of submitting sets the field, so no flag is left for the next use.
                let fua = std::mem::take(&mut (*fields).nvme_cdw12.raw) & FUA != 0;
                let from = from_iovecs(segments(), None).split_at(len as usize).0;
                device.write(offset, from, WriteOptions::new().with_fua(fua || is_forced))
            }
            sys::SPDK_BDEV_IO_TYPE_FLUSH => device.flush(),
            sys::SPDK_BDEV_IO_TYPE_UNMAP => device.discard(offset, len),
            sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES => {
                device.write_zeroes(offset, len, ZeroOptions::new().with_fua(is_forced))
            }
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }
}

#[inline]
unsafe extern "C" fn finish(io: *mut c_void) {
    let io: Io = io.cast();
    // SAFETY: this is the request's own thread, and the last use of the request.
    unsafe {
        let Context { place, failure, .. } = context(io).read();
        if let Some(place) = place {
            Queue::of(sys::spdk_bdev_io_get_io_channel(io)).leave(place);
        }
        match failure.map(|kind| (kind, kind.nvme_status())) {
            None => sys::spdk_bdev_io_complete(io, sys::SPDK_BDEV_IO_STATUS_SUCCESS),
            Some((ErrorKind::Cancelled, _)) => {
                sys::spdk_bdev_io_complete(io, sys::SPDK_BDEV_IO_STATUS_ABORTED)
            }
            Some((_, (code_type, code))) => {
                sys::spdk_bdev_io_complete_nvme_status(io, 0, code_type.into(), code.into())
            }
        }
    }
}
