//! A way to reach a runtime from anywhere.

use std::sync::Arc;
use std::{fmt, panic};

use super::{Shared, helpers};
use crate::thread::{self, Builder, JoinHandle, Scope};
use crate::{Error, TrySpawnError, context};

/// A cheap reference to a [`Runtime`](crate::Runtime), for OS threads and other runtimes.
///
/// It does not keep the runtime running. Once a shutdown has begun, a task from outside is
/// dropped unrun, and joining it gives an `Err` whose payload is [`Error::ShutDown`].
///
/// No method parks unless it says so.
///
/// ```
/// # use rmi_runtime as rmi;
/// let runtime = rmi::Runtime::new()?;
/// let handle = runtime.handle().clone();
/// let os_thread = std::thread::spawn(move || handle.spawn_on(0, rmi::current_reactor).join());
/// assert_eq!(os_thread.join().unwrap().unwrap(), Some(0));
/// # Ok::<(), rmi::Error>(())
/// ```
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

impl Handle {
    pub(super) fn new(shared: Shared) -> Self {
        Self(Arc::new(shared))
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0
    }

    /// The runtime of the calling thread, poller or [`spawn_blocking`](crate::spawn_blocking)
    /// call.
    ///
    /// # Panics
    /// If the caller is on no runtime.
    #[track_caller]
    pub fn current() -> Self {
        match Self::try_current() {
            Some(handle) => handle,
            None => panic!("{}", Error::NotInRuntime),
        }
    }

    /// Like [`current`](Self::current), with `None` for a caller on no runtime.
    pub fn try_current() -> Option<Self> {
        context::with_reactor(|reactor| Some(reactor?.handle.clone()))
            .or_else(helpers::served_runtime)
    }

    /// The id of [`try_current`](Self::try_current), without touching its reference count.
    #[inline]
    pub(crate) fn current_id() -> Option<u64> {
        context::with_reactor(|reactor| Some(reactor?.shared().id))
            .or_else(|| Some(helpers::served_runtime()?.shared().id))
    }

    /// The number of reactors.
    pub fn reactors(&self) -> usize {
        self.0.cores.len()
    }

    /// The CPU of each reactor.
    pub fn cores(&self) -> &[usize] {
        &self.0.cores
    }

    /// The size of the pool of threads.
    pub fn max_threads(&self) -> usize {
        self.0.settings.max_threads
    }

    /// Runs `f` on a thread, and parks until it returns. `f` may borrow from the caller.
    ///
    /// # Panics
    /// With `f`'s panic; if the runtime is shutting down; and in scheduler context.
    #[track_caller]
    pub fn block_on<F, T>(&self, f: F) -> T
    where
        F: FnOnce() -> T + Send,
        T: Send,
    {
        thread::run_borrowing(self, None, f)
    }

    /// Like [`spawn`](crate::spawn), on this runtime. Never parks.
    #[track_caller]
    pub fn spawn<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        Builder::new().spawn_or_panic(Some(self), f)
    }

    /// Like [`spawn_on`](crate::spawn_on), on this runtime. Never parks.
    ///
    /// # Panics
    /// If there is no such reactor.
    #[track_caller]
    pub fn spawn_on<F, T>(&self, reactor: usize, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let builder = Builder::new().reactor(reactor);
        builder.spawn_or_panic(Some(self), f)
    }

    /// Like [`try_spawn`](crate::try_spawn), on this runtime. Never parks.
    ///
    /// # Errors
    /// Hands `f` back if the pool is full or the runtime is shutting down.
    #[track_caller]
    pub fn try_spawn<F, T>(&self, f: F) -> Result<JoinHandle<T>, TrySpawnError<F>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        Builder::new().runtime(self).try_spawn(f)
    }

    /// Like [`spawn_blocking`](crate::spawn_blocking), on this runtime's helpers. Never parks.
    #[track_caller]
    pub fn spawn_blocking<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        thread::submit_to_helper(self, f)
    }

    /// Like [`scope`](crate::scope), with the scoped threads on this runtime. `f` itself runs on
    /// the caller. Parks.
    ///
    /// # Panics
    /// As [`scope`](crate::scope) does.
    #[track_caller]
    pub fn scope<'env, F, T>(&self, f: F) -> T
    where
        F: for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T,
    {
        Scope::run(Some(self.clone()), f)
    }
}

/// Handles are equal if they refer to the same runtime.
impl PartialEq for Handle {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Handle {}

impl panic::UnwindSafe for Handle {}
impl panic::RefUnwindSafe for Handle {}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("cores", &self.cores())
            .finish_non_exhaustive()
    }
}
