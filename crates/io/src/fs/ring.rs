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
use rmi_runtime::poller::{Activity, Rest};
use rmi_runtime::raw::{
    Latch, Latched, LocalEvent, Wait, abort_on_unwind, wait_any, watched_token,
};
use rmi_runtime::{CancelToken, Error};

use super::batch;
use super::courtesy::Courtesy;
use super::operation::{NO_POSITION, Operation};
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
struct Completion {
    result: Cell<Option<i32>>,
    /// For the wait that only the completion ends.
    is_over: LocalEvent,
    /// For the wait before that, which a deadline or a cancellation can end too.
    is_over_in_time: Option<Latch>,
}

pub(super) struct Ring {
    /// Never borrowed across a park.
    uring: RefCell<IoUring>,
    /// Entries that have been queued, and whose completions have not been taken.
    in_flight: Cell<usize>,
    courtesy: Courtesy,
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
        let completion = Completion {
            result: Cell::new(None),
            is_over: LocalEvent::default(),
            is_over_in_time: (token.is_some() || wait.deadline().is_some()).then(|| Latch::new(())),
        };
        let may_need_worker = !matches!(operation, Operation::Read(..));
        let address = ptr::from_ref(&completion).expose_provenance() as u64;
        let entry = entry_for(fd, operation).user_data(address);
        let mut is_aborted = false;
        let call = || {
            // SAFETY: the entry refers to `fd`, the operation's memory and the completion. This
            // call neither returns nor unwinds before the completion has been taken (invariant 6),
            // and a parked thread's stack stays in place (invariant 5).
            unsafe { self.queue(&entry) };
            is_aborted = !completion.comes_in_time(token.as_ref(), wait);
            if is_aborted {
                let abort = opcode::AsyncCancel::new(address).build();
                // SAFETY: it refers to no memory. It cannot hit a later call at this address,
                // since the kernel acts on it at submission, and takes entries in order.
                unsafe { self.queue(&abort.user_data(UNWATCHED)) };
            }
            completion.is_over.wait(wait);
        };
        abort_on_unwind(|| self.courtesy.during(may_need_worker, call));
        match completion.result.get().expect("the completion has come") {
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

    /// # Safety
    /// Whatever the entry refers to stays valid until its completion has been taken. Its user data
    /// is `UNWATCHED`, or the address of a `Completion`.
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

impl Completion {
    /// Parks until the completion, the deadline or the cancellation, if there can be either.
    #[inline]
    fn comes_in_time(&self, token: Option<&CancelToken>, wait: &Wait) -> bool {
        let Some(latch) = &self.is_over_in_time else {
            return true;
        };
        wait_any(2, wait, |enrolment| {
            latch.enrol(enrolment, 0) && token.is_none_or(|token| token.enrol(enrolment, 1))
        });
        latch.is_set()
    }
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
            courtesy: Courtesy::default(),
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
            let completion = ptr::with_exposed_provenance::<Completion>(entry.user_data() as usize);
            // SAFETY: it is null or a completion whose thread is parked in `call`. That thread is
            // this reactor's, so it cannot go on before this poll has ended.
            if let Some(completion) = unsafe { completion.as_ref() } {
                completion.result.set(Some(entry.result()));
                completion.is_over.set();
                completion.is_over_in_time.iter().for_each(Latch::set);
            }
        }
        if has_worked {
            batch::begin_next();
            Activity::Busy
        } else {
            self.courtesy.offer_core();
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
