//! Calls toward SPDK: a plain call on the reactor that hosts its thread, and else a message.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{PoisonError, RwLock};
use std::{fmt, mem};

use rmi_block::block;
use rmi_runtime::raw::waiting::{Wait, abort_on_unwind, assert_may_park, in_scheduler_context};
use rmi_sync::oneshot::{Writer, oneshot};

use crate::host::{IN_FLIGHT, here, host};
use crate::{Error, sys};

/// SPDK aborts at a message for a thread that has exited. Senders hold this while they send.
static IS_OPEN: RwLock<bool> = RwLock::new(true);

pub(crate) fn refuse_messages() {
    *IS_OPEN.write().unwrap_or_else(PoisonError::into_inner) = false;
}

type Message<'a> = Box<dyn FnOnce() + Send + 'a>;

unsafe extern "C" fn deliver(message: *mut c_void) {
    // SAFETY: `send` passes a box, once.
    let message = unsafe { Box::from_raw(message.cast::<Message<'static>>()) };
    message();
}

/// Runs `f` later on a reactor's own SPDK thread, in scheduler context. It must not panic. Never
/// parks.
pub(crate) fn send(reactor: usize, f: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let own = host()?.lcores[reactor].own.get().ok_or(Error::NotRunning)?;
    let is_open = IS_OPEN.read().unwrap_or_else(PoisonError::into_inner);
    if *is_open {
        let message: Box<Message<'static>> = Box::new(Box::new(f));
        // SAFETY: the thread has not been asked to exit, and takes its messages before it does.
        unsafe {
            sys::spdk_thread_send_msg(
                own.thread.as_ptr(),
                Some(deliver),
                Box::into_raw(message).cast(),
            )
        };
        own.note.wake();
    }
    is_open.then_some(()).ok_or(Error::NotRunning)
}

/// Runs `f` on SPDK's app thread, in scheduler context, and parks until it has returned.
#[track_caller]
pub(crate) fn on_app_thread<R: Send>(f: impl FnOnce() -> R + Send) -> Result<R, Error> {
    if here() == Some(0) && rmi_runtime::raw::waiting::may_park() {
        return Ok(in_scheduler_context(f));
    }
    assert_may_park(&Wait::new(&"SPDK's app thread"));
    let (writer, reader) = oneshot();
    let message: Message<'_> =
        Box::new(move || drop(writer.write(panic::catch_unwind(AssertUnwindSafe(f)))));
    // SAFETY: a message that is refused is dropped at once. Otherwise this neither returns nor
    // unwinds before `f` has been consumed.
    send(0, unsafe {
        mem::transmute::<Message<'_>, Message<'static>>(message)
    })?;
    let outcome = abort_on_unwind(|| reader.read()).map_err(|_| Error::NotRunning)?;
    Ok(outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)))
}

/// Runs `f` with the index of a reactor that hosts SPDK: the caller's, or else any.
#[inline]
#[track_caller]
pub(crate) fn on_a_reactor<R: Send>(
    f: impl FnOnce(usize) -> block::Result<R> + Send,
) -> block::Result<R> {
    #[cold]
    #[track_caller]
    fn forward<R: Send>(f: impl FnOnce(usize) -> block::Result<R> + Send) -> block::Result<R> {
        let there = || f(here().ok_or(Error::NotRunning)?);
        match host()?.runtime.scope(|scope| scope.spawn(there).join()) {
            Ok(outcome) => outcome,
            Err(payload) if payload.is::<rmi_runtime::Error>() => Err(Error::NotRunning.into()),
            Err(payload) => panic::resume_unwind(payload),
        }
    }
    match here() {
        Some(reactor) => f(reactor),
        None => forward(f),
    }
}

/// The right to end one [`call`]. It travels through SPDK as a callback's argument. Its methods
/// never park.
pub struct Done<T>(Box<Writer<T>>);

impl<T: Send> Done<T> {
    /// Wakes the caller with `value`.
    pub fn finish(self, value: T) {
        drop(self.0.write(value));
    }

    /// The argument for SPDK's callback.
    pub fn into_raw(self) -> *mut c_void {
        Box::into_raw(self.0).cast()
    }

    /// Takes it back, in the callback.
    ///
    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw) with this `T`, and is taken back once.
    pub unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: passed on from the caller.
        Self(unsafe { Box::from_raw(raw.cast()) })
    }
}

impl<T> fmt::Debug for Done<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Done")
    }
}

const DROPPED: &str = "a call toward SPDK dropped its Done without finishing it";

/// Makes any callback-style call of SPDK's blocking. Parks.
///
/// `start` runs on SPDK's app thread, in scheduler context, and hands its [`Done`] to the callback.
/// The caller waits until that is finished, so SPDK may use what it has borrowed. It may be on any
/// reactor, or an OS thread. `examples/blobstore.rs` shows more.
///
/// ```
/// # use rmi_spdk::{self as spdk, Done, sys};
/// # let _limit = rmi_testkit::time_limit();
/// # let _spdk = spdk::Spdk::builder().pci(false).huge_pages(false).start()?;
/// unsafe extern "C" fn on_examined(done: *mut std::ffi::c_void) {
///     // SAFETY: SPDK passes the argument that it was given, once.
///     unsafe { Done::from_raw(done) }.finish(());
/// }
/// spdk::call(|done: Done<()>| {
///     // SAFETY: this is the app thread, and the callback takes a `Done<()>`.
///     unsafe { sys::spdk_bdev_wait_for_examine(Some(on_examined), done.into_raw()) };
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If SPDK is not running.
///
/// # Panics
/// With `start`'s panic; if the `Done` is dropped; and in scheduler context.
#[track_caller]
pub fn call<T: Send + 'static>(start: impl FnOnce(Done<T>) + Send) -> Result<T, Error> {
    let (writer, reader) = oneshot();
    let start = AssertUnwindSafe(|| start(Done(Box::new(writer))));
    let started = on_app_thread(|| panic::catch_unwind(start))?;
    finish_call(started, || reader.read().ok())
}

/// Like [`call`], on the SPDK thread of the caller's own reactor, which is where its channels
/// belong. So `start` need not be `Send`. Parks.
///
/// # Errors
/// If the caller is not a thread of SPDK's runtime.
#[track_caller]
pub fn call_here<T: Send + 'static>(start: impl FnOnce(Done<T>)) -> Result<T, Error> {
    here().ok_or(Error::NotRunning)?;
    assert_may_park(&Wait::new(&"spdk::call_here"));
    let (writer, reader) = oneshot();
    let start = AssertUnwindSafe(|| start(Done(Box::new(writer))));
    finish_call(in_scheduler_context(|| panic::catch_unwind(start)), || {
        reader.read().ok()
    })
}

/// Waits even after a panic, since the call may have begun (invariant 6).
fn finish_call<T>(
    started: std::thread::Result<()>,
    wait: impl FnOnce() -> Option<T>,
) -> Result<T, Error> {
    IN_FLIGHT.set(IN_FLIGHT.get() + 1);
    let value = wait();
    IN_FLIGHT.set(IN_FLIGHT.get() - 1);
    started.unwrap_or_else(|payload| panic::resume_unwind(payload));
    Ok(value.expect(DROPPED))
}

/// The callback for SPDK's `void (*)(void *, int)`.
pub(crate) unsafe extern "C" fn finish_with_status(done: *mut c_void, status: std::ffi::c_int) {
    // SAFETY: each user passes a `Done<i32>` as the argument.
    unsafe { Done::from_raw(done) }.finish(status);
}

/// The callback for SPDK's `void (*)(void *)`.
pub(crate) unsafe extern "C" fn finish(done: *mut c_void) {
    // SAFETY: each user passes a `Done<()>` as the argument.
    unsafe { Done::from_raw(done) }.finish(());
}
