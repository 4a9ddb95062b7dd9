//! The API that mirrors `std::thread`.

mod builder;
mod cancel;
mod closure;
mod current;
mod future;
mod handle;
mod join;
mod local_key;
mod per_reactor;
mod scope;
mod submit;

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

pub use builder::Builder;
pub use cancel::{is_cancelled, watched_token};
pub use current::{current, park, park_timeout};
pub use future::block_on_future;
pub use join::{JoinHandle, ScopedJoinHandle};
pub use local_key::LocalKey;
pub use per_reactor::PerReactor;
pub use scope::{Scope, scope};

use crate::error::TrySpawnError;
use crate::reactor::{Handle, with_reactor};
use crate::switch::Running;
use crate::sys::clock;
use crate::wait::{Wait, assert_may_park};
use submit::submit_plain;

/// Submits `f` as a task, which becomes a thread when a reactor starts it. Never parks.
///
/// The task prefers the caller's reactor, and moves if that levels the load. While the pool is
/// full it waits. Dropping the handle detaches the thread.
///
/// ```
/// # use rmi_runtime as rmi;
/// rmi::Runtime::new()?.block_on(|| {
///     let answer = rmi::spawn(|| 6 * 7);
///     assert_eq!(answer.join().unwrap(), 42);
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
///
/// # Panics
/// If the caller is on no runtime. An OS thread uses [`Handle::spawn`].
#[inline]
#[track_caller]
pub fn spawn<F, T>(f: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    JoinHandle(submit_plain(f))
}

/// Like [`spawn`], on the reactor with this index. Never parks.
///
/// Tasks that one reactor or OS thread sends to a reactor start in the order sent.
///
/// # Panics
/// If the caller is on no runtime, or there is no such reactor.
#[inline]
#[track_caller]
pub fn spawn_on<F, T>(reactor: usize, f: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    Builder::new().reactor(reactor).spawn_or_panic(None, f)
}

/// Like [`spawn`], on the caller's reactor, so that `f` need not be `Send`. Never parks.
///
/// The handle of a result that is not `Send` cannot leave the reactor either:
///
/// ```compile_fail,E0277
/// # use rmi_runtime as rmi;
/// let handle = rmi::spawn_local(|| std::rc::Rc::new(1));
/// rmi::spawn(move || drop(handle));
/// ```
///
/// # Panics
/// If the caller is not on a reactor.
#[inline]
#[track_caller]
pub fn spawn_local<F, T>(f: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + 'static,
    T: 'static,
{
    match Builder::new().spawn_local(f) {
        Ok(handle) => handle,
        Err(error) => panic!("{error}"),
    }
}

/// Like [`spawn`], but only if the pool has room for the thread now. Never parks.
///
/// # Errors
/// Hands `f` back if the pool is full, or the caller is on no runtime.
#[track_caller]
pub fn try_spawn<F, T>(f: F) -> Result<JoinHandle<T>, TrySpawnError<F>>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    Builder::new().try_spawn(f)
}

/// Runs `f` on an unpinned OS thread, for calls that would hold a reactor. Never parks.
///
/// `f` has the caller's [`CancelToken`](crate::CancelToken), and may spawn tasks.
///
/// ```
/// # use rmi_runtime as rmi;
/// rmi::Runtime::new()?.block_on(|| {
///     let lookup = rmi::spawn_blocking(|| std::fs::canonicalize("/"));
///     assert!(lookup.join().unwrap().is_ok());
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
///
/// # Panics
/// If the caller is on no runtime.
#[track_caller]
pub fn spawn_blocking<F, T>(f: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    Handle::current().spawn_blocking(f)
}

/// Parks while the reactor takes a turn: timers, pollers, waiting tasks and the other ready threads.
/// On an OS thread it is `std::thread::yield_now`.
///
/// # Panics
/// In scheduler context.
#[inline(always)]
#[track_caller]
pub fn yield_now() {
    #[cold]
    fn off_thread(wait: &Wait) {
        assert_may_park(wait);
        std::thread::yield_now();
    }
    match Running::thread() {
        Some(thread) => thread.yield_now(),
        None => off_thread(&Wait::new(&"yield_now")),
    }
}

/// Parks for at least `time`. On an OS thread it is `std::thread::sleep`.
///
/// Nothing cuts it short, not even a shutdown. For a sleep that can be cancelled, use
/// [`CancelToken::wait_timeout`](crate::CancelToken::wait_timeout).
///
/// # Panics
/// In scheduler context.
#[track_caller]
pub fn sleep(time: Duration) {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    sleep_until(clock::now() + time.min(CENTURY));
}

/// Parks like [`sleep`], until `deadline`.
///
/// # Panics
/// In scheduler context.
#[track_caller]
pub fn sleep_until(deadline: Instant) {
    let wait = Wait::new(&"sleep");
    assert_may_park(&wait);
    match Running::thread() {
        Some(thread) => thread.sleep(&wait, deadline),
        None => std::thread::sleep(deadline.saturating_duration_since(clock::now())),
    }
}

/// The index of the caller's reactor, or `None` on an OS thread. It never changes for a thread.
/// Never parks.
#[inline]
pub fn current_reactor() -> Option<usize> {
    with_reactor(|reactor| Some(reactor?.index))
}

/// The number of reactors of the caller's runtime. Off any runtime it is std's answer, which on a
/// reactor would be 1, because of its pin. Never parks.
///
/// # Errors
/// Where std's fails.
pub fn available_parallelism() -> std::io::Result<NonZeroUsize> {
    let reactors = Handle::try_current().and_then(|runtime| NonZeroUsize::new(runtime.reactors()));
    reactors.map_or_else(std::thread::available_parallelism, Ok)
}
