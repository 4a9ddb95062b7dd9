//! The settings of one thread.

use std::io;
use std::panic::Location;

use super::closure::Closure;
use super::join::{JoinHandle, ScopedJoinHandle};
use super::scope::Scope;
use super::submit::Start;
use crate::error::{Error, TrySpawnError};
use crate::reactor::{Class, Handle};
use crate::wait::CancelToken;

/// The settings of one thread, as in `std::thread::Builder`. None of its calls parks.
///
/// Its `io::Error`s carry an [`Error`].
///
/// ```
/// # use rmi_runtime as rmi;
/// rmi::Runtime::new()?.block_on(|| {
///     let builder = rmi::Builder::new().name("scrub".into()).stack_size(4 << 20);
///     let name = builder.spawn(|| rmi::current().name().map(str::to_owned));
///     assert_eq!(name.unwrap().join().unwrap().unwrap(), "scrub");
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    pub(super) name: Option<String>,
    pub(super) stack_size: usize,
    pub(super) class: Option<Class>,
    pub(super) token: Option<CancelToken>,
    pub(super) reactor: Option<usize>,
    pub(super) runtime: Option<Handle>,
    /// For calls that spawn from a closure, which cannot track its caller.
    pub(super) spawned_at: Option<&'static Location<'static>>,
}

impl Builder {
    /// The default settings.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the thread, for panics and reports.
    pub fn name(mut self, name: String) -> Self {
        self.name = Some(name);
        self
    }

    /// Asks for a stack of at least `bytes`. One larger than the pool's is mapped for this thread
    /// alone, which makes it slower to start.
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.stack_size = bytes;
        self
    }

    /// Puts the thread in `class`, and so on that class's runtime.
    #[inline]
    pub fn class(mut self, class: &Class) -> Self {
        self.class = Some(class.clone());
        self
    }

    /// Makes `token` the thread's [`CancelToken::current`].
    #[inline]
    pub fn cancel_token(mut self, token: &CancelToken) -> Self {
        self.token = Some(token.clone());
        self
    }

    /// Starts the thread on the reactor with this index.
    #[inline]
    pub fn reactor(mut self, index: usize) -> Self {
        self.reactor = Some(index);
        self
    }

    /// Starts the thread on `runtime`, and not on the caller's.
    pub fn runtime(mut self, runtime: &Handle) -> Self {
        self.runtime = Some(runtime.clone());
        self
    }

    /// Like [`spawn`](crate::spawn).
    ///
    /// # Errors
    /// If there is no such runtime or reactor, or the runtime is shutting down.
    #[track_caller]
    pub fn spawn<F, T>(self, f: F) -> io::Result<JoinHandle<T>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let join = self.submit(None, Start::Whenever, Closure::new(f));
        Ok(JoinHandle(join.map_err(Error::from)?))
    }

    /// Like [`try_spawn`](crate::try_spawn).
    ///
    /// # Errors
    /// Hands `f` back if the pool or the class is full, and where [`spawn`](Self::spawn) fails.
    #[track_caller]
    pub fn try_spawn<F, T>(self, f: F) -> Result<JoinHandle<T>, TrySpawnError<F>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.submit(None, Start::OnlyWithRoom, Closure::new(f))
            .map(JoinHandle)
    }

    /// Like [`spawn_local`](crate::spawn_local).
    ///
    /// # Errors
    /// If the caller is not on a reactor, or the settings name another reactor or runtime.
    #[inline]
    #[track_caller]
    pub fn spawn_local<F, T>(self, f: F) -> io::Result<JoinHandle<T>>
    where
        F: FnOnce() -> T + 'static,
        T: 'static,
    {
        let join = self.submit(None, Start::Whenever, Closure::local(f));
        Ok(JoinHandle(join.map_err(Error::from)?))
    }

    /// Like [`Scope::spawn`].
    ///
    /// # Errors
    /// As for [`spawn`](Self::spawn).
    #[track_caller]
    pub fn spawn_scoped<'scope, F, T>(
        self,
        scope: &'scope Scope<'scope, '_>,
        f: F,
    ) -> io::Result<ScopedJoinHandle<'scope, T>>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        Ok(scope.submit(self, f).map_err(Error::from)?)
    }

    /// Panics for a mistake of the caller's. A shutdown is none, and fails the join instead.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn spawn_or_panic<F, T>(self, runtime: Option<&Handle>, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        JoinHandle(
            match self.submit(runtime, Start::Whenever, Closure::new(f)) {
                Ok(join) => join,
                Err(TrySpawnError { closure, error }) => Closure::new(closure).fail(error),
            },
        )
    }
}
