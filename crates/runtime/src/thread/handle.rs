//! Spawning through a runtime's handle.

use super::builder::Builder;
use super::closure::Closure;
use super::join::JoinHandle;
use super::scope::{Scope, run_borrowing};
use super::submit::lend_to_helper;
use crate::error::TrySpawnError;
use crate::reactor::Handle;
use crate::wait::CancelToken;

impl Handle {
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
        run_borrowing(self, None, f)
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
        JoinHandle(lend_to_helper(
            self,
            CancelToken::current(),
            Closure::new(f),
        ))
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
