//! One request from SPDK: a thread toward the device, and a call or a message back.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::slice;
use std::time::Duration;

use rmi_block::block::{Durability, ErrorKind, Result, WriteOptions, ZeroOptions};
use rmi_io::raw::{VolatileBufs, from_iovecs, from_iovecs_mut};
use rmi_runtime::raw::hosting::start_afresh;
use rmi_runtime::raw::waiting::{Described, doing, spend};
use rmi_runtime::{Builder, CancelToken};

use super::guests::{self, may_have_guests};
use super::module::Export;
use super::queue::{Queue, Slot};
use super::warm::{self, WarmId};
use crate::bdev::{forced_request, modules_own_request};
use crate::host::here;
use crate::spdk_thread::Thread;
use crate::sys;

type Io = *mut sys::spdk_bdev_io;

/// NVMe's flag in dword 12, with which a caller of the bdev layer can ask for it on a write.
const FUA: u32 = sys::SPDK_NVME_IO_FLAGS_FORCE_UNIT_ACCESS;

/// For the figures and dumps.
pub(super) const OPERATIONS: &[&str] =
    &["read", "write", "flush", "discard", "write_zeroes", "reset"];

/// Our part of a request.
pub(super) struct Context {
    /// In its queue. A reset has none, since it waits for all that have.
    slot: Option<usize>,
    /// `None` for success.
    failure: Option<ErrorKind>,
    /// Whether it needs forced unit access, for a target's client or for an lvol store.
    is_forced: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Request(Io);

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
            slot: None,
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
    // SAFETY: SPDK passes a request for one of our bdevs, on its channel's thread. The export
    // outlives its requests.
    unsafe {
        if !has_buffer {
            return sys::spdk_bdev_io_complete(io, sys::SPDK_BDEV_IO_STATUS_FAILED);
        }
        let (export, request) = (&*(*(*io).bdev).ctxt.cast::<Export>(), Request(io));
        if u32::from((*io).type_) == sys::SPDK_BDEV_IO_TYPE_RESET {
            export.queues.cancel_all();
            // Outside the class, which the requests that it waits for may have filled.
            let builder = Builder::new().cancel_token(&CancelToken::new());
            return drop(builder.spawn(move || request.serve(None)));
        }
        let offset = (*io).u.bdev.offset_blocks * u64::from(export.parts.info.block_size);
        let reactor = match &export.parts.shard {
            None => here(),
            Some(shard) => {
                let reactors = export.parts.class.runtime().reactors();
                panic::catch_unwind(AssertUnwindSafe(|| shard(offset) % reactors)).ok()
            }
        };
        let queue = Queue::of(channel);
        let started = queue.enter(io.addr(), &export.queues, |index, slot| {
            (*context(io)).slot = Some(index);
            let reactor = reactor.ok_or(sys::SPDK_BDEV_IO_STATUS_FAILED)?;
            let warm = slot.thread.filter(|_| here() == Some(reactor));
            let has_thread = warm.is_some_and(|it| it.hand_over(reactor, request))
                || request.spawn(export, reactor, slot, queue.in_flight() == 1);
            has_thread
                .then_some(())
                .ok_or(sys::SPDK_BDEV_IO_STATUS_NOMEM)
        });
        if let Err(status) = started {
            sys::spdk_bdev_io_complete(io, status);
        }
    }
}

impl Request {
    /// Says whether the request has a task. SPDK tries a refused one again when another of its channel
    /// completes, and otherwise only every 10 ms. So a channel's only request waits for room here.
    #[inline(never)]
    fn spawn(self, export: &Export, reactor: usize, slot: &mut Slot, is_alone: bool) -> bool {
        let class = &export.parts.class;
        let own = (here() == Some(reactor)).then(|| WarmId::new(reactor, class));
        let own = own.flatten();
        slot.thread = own.or(slot.thread);
        let builder = Builder::new().class(class).cancel_token(&slot.token);
        let (builder, serve) = (builder.reactor(reactor), move || self.serve(own));
        match is_alone {
            true => builder.spawn(serve).is_ok(),
            false => builder.try_spawn(serve).is_ok(),
        }
    }

    /// A thread's whole life: this request, and those that it is given while it is [warm](warm).
    #[inline]
    fn serve(self, own: Option<WarmId>) {
        /// A device that never parks takes this few requests in a row, before the others in flight.
        const IN_A_ROW: u32 = 8;
        let mut next = Some(self);
        while let Some(Self(io)) = next {
            // SAFETY: the request is in flight until `finish`, which runs on its own SPDK thread: here
            // if this reactor hosts that, and so is not polling it now.
            next = unsafe {
                let outcome = panic::catch_unwind(AssertUnwindSafe(|| count_and_carry_out(io)));
                (*context(io)).failure =
                    outcome.map_or(Some(ErrorKind::Io), |it| Some(it.err()?.kind()));
                start_afresh();
                spend(256 / IN_A_ROW);
                let thread = Thread(NonNull::new_unchecked(sys::spdk_bdev_io_get_thread(io)));
                let note = thread.to_wake();
                if !thread.is_here() {
                    sys::spdk_thread_send_msg(thread.as_ptr(), Some(finish), io.cast());
                    return note.iter().for_each(|note| note.wake());
                }
                warm::next_after(own, move || {
                    let current = sys::spdk_get_thread();
                    sys::spdk_set_thread(thread.as_ptr());
                    finish(io.cast());
                    sys::spdk_set_thread(current);
                    note.iter().for_each(|note| note.wake());
                })
            };
        }
    }
}

/// # Safety
/// The request is in flight on one of our bdevs.
#[inline]
unsafe fn count_and_carry_out(io: Io) -> Result<()> {
    // SAFETY: the export outlives its requests, and only those with a range have theirs read.
    let (export, (operation, offset, len)) = unsafe {
        let export = &*(*(*io).bdev).ctxt.cast::<Export>();
        let (fields, block) = (
            &raw const (*io).u.bdev,
            u64::from(export.parts.info.block_size),
        );
        let ranged = |index| {
            (
                index,
                (*fields).offset_blocks * block,
                (*fields).num_blocks * block,
            )
        };
        (
            export,
            match u32::from((*io).type_) {
                sys::SPDK_BDEV_IO_TYPE_READ => ranged(0),
                sys::SPDK_BDEV_IO_TYPE_WRITE => ranged(1),
                sys::SPDK_BDEV_IO_TYPE_FLUSH => (2, 0, 0),
                sys::SPDK_BDEV_IO_TYPE_UNMAP => ranged(3),
                sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES => ranged(4),
                _ => (5, 0, 0),
            },
        )
    };
    let request = export.parts.requests.begin(operation);
    let describe = move |f: &mut fmt::Formatter<'_>| {
        let what = Described(OPERATIONS[operation], offset, len);
        write!(f, "{what} the bdev {:?}", export.parts.name)
    };
    // SAFETY: passed on from the caller.
    request.settle(
        len,
        doing(describe, || unsafe { carry_out(io, export, offset, len) }),
    )
}

/// # Safety
/// The request is in flight on `export`, and has that range, if it has any.
#[inline]
unsafe fn carry_out(io: Io, export: &Export, offset: u64, len: u64) -> Result<()> {
    // SAFETY: SPDK lends a request's memory until its completion. A write's may be shared.
    unsafe {
        let (device, kind) = (&export.parts.device, u32::from((*io).type_));
        if kind == sys::SPDK_BDEV_IO_TYPE_RESET {
            // First, since that may be what ends the requests.
            let outcome = device.reset();
            while !export.queues.are_empty() {
                rmi_runtime::sleep(Duration::from_micros(100));
            }
            return outcome;
        }
        let fields = &raw mut (*io).u.bdev;
        let segments = move || slice::from_raw_parts((*fields).iovs, (*fields).iovcnt as usize);
        let is_forced = (*context(io)).is_forced;
        match kind {
            sys::SPDK_BDEV_IO_TYPE_READ if may_have_guests() => guests::read(
                &**device,
                offset,
                len as usize,
                VolatileBufs::new(segments()),
            ),
            sys::SPDK_BDEV_IO_TYPE_READ => device.read(
                offset,
                from_iovecs_mut(segments(), None).split_at(len as usize).0,
            ),
            sys::SPDK_BDEV_IO_TYPE_WRITE => {
                // Not every way of submitting sets the field, so no flag is left for the next use.
                let fua = std::mem::take(&mut (*fields).nvme_cdw12.raw) & FUA != 0;
                let options = WriteOptions::new().with_fua(fua || is_forced);
                if may_have_guests() {
                    return guests::write(
                        &**device,
                        offset,
                        len as usize,
                        VolatileBufs::new(segments()),
                        options,
                    );
                }
                device.write(
                    offset,
                    from_iovecs(segments(), None).split_at(len as usize).0,
                    options,
                )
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
        let Context { slot, failure, .. } = context(io).read();
        if let Some(slot) = slot {
            Queue::of(sys::spdk_bdev_io_get_io_channel(io)).leave(slot);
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
