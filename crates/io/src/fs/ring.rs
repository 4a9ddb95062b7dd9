//! One reactor's io_uring. Threads queue entries, and the poller submits them once in a turn.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::LocalKey;
use std::time::Duration;
use std::{io, ptr};

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};
use rmi_runtime::Error;
use rmi_runtime::poller::{Activity, Rest};
use rmi_runtime::raw::waiting::{Completion, Wait, assert_may_park, watched_token};

use super::batch;
use super::operation::{NO_POSITION, Operation};
use super::worker_yield::WorkerYield;
use crate::driver::Driver;

/// More than this in one turn are submitted early.
const SUBMISSIONS: u32 = 256;
/// The kernel keeps any that overflow.
const COMPLETIONS: u32 = 4096;
/// Invariant 8.
const COMPLETIONS_PER_TURN: usize = 256;

/// The user data of an entry whose completion nobody waits for.
const UNWATCHED: u64 = 0;

/// Lives on the stack of the thread that waits for it. Its address is the entry's user data.
#[derive(Default)]
struct Request {
    result: Cell<i32>,
    completion: Completion,
}

pub(super) struct Ring {
    /// Never borrowed across a park.
    uring: RefCell<IoUring>,
    /// Entries that have been queued, and whose completions have not been taken.
    in_flight: Cell<usize>,
    worker_yield: WorkerYield,
    has_warned: Cell<bool>,
}

std::thread_local! {
    static HOME: RefCell<Weak<Ring>> = const { RefCell::new(Weak::new()) };
    static IS_FORBIDDEN: Cell<bool> = const { Cell::new(false) };
}

impl Ring {
    /// The ring of the caller's reactor, unless the kernel refuses one.
    #[inline]
    pub(super) fn if_allowed() -> Option<Rc<Self>> {
        static HAS_TOLD: AtomicBool = AtomicBool::new(false);
        let give_up = |error: &io::Error| {
            if !matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                if !HAS_TOLD.swap(true, Relaxed) {
                    tracing::info!("files use helper threads, as io_uring is refused: {error}");
                }
                IS_FORBIDDEN.set(true);
            }
        };
        (!IS_FORBIDDEN.get()).then(|| Self::get().inspect_err(give_up).ok())?
    }

    /// Parks the calling thread until the kernel has finished with `operation`.
    #[inline]
    pub(super) fn call(
        &self,
        fd: BorrowedFd<'_>,
        operation: &mut Operation<'_, '_>,
        wait: &Wait,
    ) -> io::Result<usize> {
        let token = operation.is_cancellable().then(watched_token).flatten();
        let request = Request::default();
        let may_need_worker = !matches!(operation, Operation::Read(..));
        let address = ptr::from_ref(&request).expose_provenance() as u64;
        let entry = entry_for(fd, operation).user_data(address);
        let abort = || {
            let abort = opcode::AsyncCancel::new(address).build();
            // SAFETY: it refers to no memory. It cannot hit a later call at this address, since the
            // kernel acts on it at submission, and takes entries in order.
            unsafe { self.queue(&abort.user_data(UNWATCHED)) };
            true
        };
        let is_aborted = self.worker_yield.during(may_need_worker, || {
            // SAFETY: the entry refers to `fd`, the operation's memory and the request. The wait
            // neither returns nor unwinds before the completion has been taken (invariant 6), and a
            // parked thread's stack stays in place (invariant 5).
            unsafe { self.queue(&entry) };
            !request
                .completion
                .wait_or_abort(wait, token.as_ref(), abort)
        });
        match request.result.get() {
            moved @ 0.. => Ok(moved as usize),
            error if is_aborted && matches!(-error, libc::ECANCELED | libc::EINTR) => {
                Err(match token.is_some_and(|token| token.is_cancelled()) {
                    true => Error::Cancelled.into(),
                    false => io::ErrorKind::TimedOut.into(),
                })
            }
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }

    /// Parks the calling thread until the kernel has finished with `entry`, which cannot be cancelled.
    ///
    /// # Safety
    /// Whatever the kernel does for the entry is sound, if it has ended when this returns.
    #[inline]
    pub(super) unsafe fn perform(
        &self,
        entry: squeue::Entry,
        may_need_worker: bool,
        wait: &Wait,
    ) -> i32 {
        let request = Request::default();
        let address = ptr::from_ref(&request).expose_provenance() as u64;
        self.worker_yield.during(may_need_worker, || {
            // SAFETY: the caller answers for the entry. The wait neither returns nor unwinds before the
            // completion has been taken (invariant 6), and the request stays in place (invariant 5).
            unsafe { self.queue(&entry.user_data(address)) };
            request.completion.wait_or_abort(wait, None, || false);
        });
        request.result.get()
    }

    /// # Safety
    /// Whatever the entry refers to stays valid until its completion has been taken. Its user data
    /// is `UNWATCHED`, or the address of a `Request`.
    #[inline]
    unsafe fn queue(&self, entry: &squeue::Entry) {
        // SAFETY: passed on from the caller.
        while unsafe { self.uring.borrow_mut().submission().push(entry) }.is_err() {
            if !self.submit() {
                rmi_runtime::sleep(Duration::from_millis(1));
            }
        }
        self.in_flight.set(self.in_flight.get() + 1);
    }

    /// Says whether the kernel took anything. What it did not take stays queued.
    fn submit(&self) -> bool {
        let outcome = self.uring.borrow().submit();
        if let Err(error) = &outcome
            && !matches!(
                error.raw_os_error(),
                Some(libc::EAGAIN | libc::EBUSY | libc::EINTR)
            )
            && !self.has_warned.replace(true)
        {
            tracing::error!(
                "io_uring refuses submissions ({error}); file I/O waits until it relents"
            );
        }
        outcome.is_ok_and(|taken| taken > 0)
    }

    fn needs_the_kernel(&self) -> bool {
        let mut uring = self.uring.borrow_mut();
        let queue = uring.submission();
        !queue.is_empty() || queue.taskrun() || queue.cq_overflow()
    }
}

/// Sends a command to the driver behind `fd`, on the ring of the caller's reactor. Parks until the
/// answer, however long that takes.
///
/// # Safety
/// Whatever the driver does for the command is sound, if it has ended when this returns.
#[inline]
pub unsafe fn driver_command(
    fd: BorrowedFd<'_>,
    code: u32,
    bytes: [u8; 16],
    wait: &Wait,
) -> io::Result<u32> {
    assert_may_park(wait);
    let entry = opcode::UringCmd16::new(Fd(fd.as_raw_fd()), code).cmd(bytes);
    // SAFETY: the caller gives the same promise.
    let result = unsafe { Ring::get()?.perform(entry.build(), false, wait) };
    u32::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

#[inline]
fn entry_for(fd: BorrowedFd<'_>, operation: &mut Operation<'_, '_>) -> squeue::Entry {
    let fd = Fd(fd.as_raw_fd());
    let capped = |len: usize| len.min(i32::MAX as usize) as u32;
    match operation {
        Operation::Read([only], offset) => {
            let read = opcode::Read::new(fd, only.as_mut_ptr(), capped(only.len()));
            read.offset(offset.unwrap_or(NO_POSITION)).build()
        }
        Operation::Read(slices, offset) => {
            let read = opcode::Readv::new(fd, slices.as_ptr().cast(), capped(slices.len()));
            read.offset(offset.unwrap_or(NO_POSITION)).build()
        }
        Operation::Write([only], offset) => {
            let write = opcode::Write::new(fd, only.as_ptr(), capped(only.len()));
            write.offset(offset.unwrap_or(NO_POSITION)).build()
        }
        Operation::Write(slices, offset) => {
            let write = opcode::Writev::new(fd, slices.as_ptr().cast(), capped(slices.len()));
            write.offset(offset.unwrap_or(NO_POSITION)).build()
        }
        Operation::SyncAll => opcode::Fsync::new(fd).build(),
        Operation::SyncData => opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
        Operation::Allocate { mode, offset, len } => {
            let allocate = opcode::Fallocate::new(fd, *len).offset(*offset);
            allocate.mode(mode.bits() as i32).build()
        }
    }
}

/// A ring that has been seen to work, and has all that is used here (Linux 5.6).
fn working_ring() -> io::Result<IoUring> {
    let mut plain = IoUring::builder();
    plain.setup_cqsize(COMPLETIONS);
    // Since Linux 6.0: completions raise a flag for the poller, and do not interrupt the reactor.
    let mut quiet = plain.clone();
    quiet.setup_coop_taskrun().setup_taskrun_flag();
    quiet.setup_single_issuer().setup_submit_all();
    let mut uring: IoUring = quiet
        .build(SUBMISSIONS)
        .or_else(|_| plain.build(SUBMISSIONS))?;
    let mut probe = Probe::new();
    uring.submitter().register_probe(&mut probe)?;
    let newest = [
        opcode::Read::CODE,
        opcode::Write::CODE,
        opcode::Fallocate::CODE,
    ];
    if !uring.params().is_feature_nodrop() || !newest.iter().all(|&it| probe.is_supported(it)) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // SAFETY: the entry refers to nothing.
    unsafe { uring.submission().push(&opcode::Nop::new().build()) }.map_err(io::Error::other)?;
    uring.submit()?;
    uring
        .completion()
        .next()
        .ok_or(io::ErrorKind::Unsupported)?;
    Ok(uring)
}

impl Driver for Ring {
    const NAME: &str = "rmi files";
    const HOME: &LocalKey<RefCell<Weak<Self>>> = &HOME;

    fn new() -> io::Result<Self> {
        Ok(Self {
            uring: RefCell::new(working_ring()?),
            in_flight: Cell::new(0),
            worker_yield: WorkerYield::default(),
            has_warned: Cell::new(false),
        })
    }

    #[inline]
    fn poll(&self) -> Activity {
        if self.in_flight.get() == 0 {
            return Activity::Idle;
        }
        let mut has_worked = self.needs_the_kernel() && self.submit();
        for entry in self
            .uring
            .borrow_mut()
            .completion()
            .take(COMPLETIONS_PER_TURN)
        {
            has_worked = true;
            self.in_flight.set(self.in_flight.get() - 1);
            let request = ptr::with_exposed_provenance::<Request>(entry.user_data() as usize);
            // SAFETY: it is null or a request whose thread is in `call` (invariant 6). That thread is
            // this reactor's, so it cannot go on before this poll has ended.
            if let Some(request) = unsafe { request.as_ref() } {
                request.result.set(entry.result());
                request.completion.complete();
            }
        }
        if has_worked {
            batch::begin_next();
            Activity::Busy
        } else {
            self.worker_yield.offer_core();
            Activity::Idle
        }
    }

    fn rest(&self) -> Rest<'_> {
        if self.in_flight.get() == 0 {
            Rest::UntilWoken
        } else if self.needs_the_kernel() {
            Rest::For(Duration::from_micros(100))
        } else {
            let fd = self.uring.borrow().as_raw_fd();
            // SAFETY: the ring keeps its descriptor open for as long as it lives.
            Rest::UntilReadable(unsafe { BorrowedFd::borrow_raw(fd) })
        }
    }
}
