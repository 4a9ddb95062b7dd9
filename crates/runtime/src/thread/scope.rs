//! Threads that borrow from their spawner.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};

use super::builder::Builder;
use super::closure::Closure;
use super::join::ScopedJoinHandle;
use super::submit::{Start, lend_to_helper};
use crate::error::{Error, TrySpawnError};
use crate::reactor::{Class, Handle};
use crate::task::ScopeState;
use crate::wait::{CancelToken, Wait, assert_may_park};

/// Runs `f` with a [`Scope`], and parks until every thread spawned in it has finished.
///
/// Scoped threads may borrow from the caller, and share its [`CancelToken`].
///
/// ```
/// # use rmi_runtime as rmi;
/// rmi::Runtime::new()?.block_on(|| {
///     let mut blocks = [[1u8; 512]; 8];
///     rmi::scope(|s| {
///         for block in &mut blocks {
///             s.spawn(|| block.fill(0));
///         }
///     });
///     assert_eq!(blocks, [[0; 512]; 8]);
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
///
/// They cannot borrow from `f` itself:
///
/// ```compile_fail,E0373
/// # use rmi_runtime as rmi;
/// rmi::scope(|s| {
///     let gone = 1;
///     s.spawn(|| println!("{gone}"));
/// });
/// ```
///
/// # Panics
/// After all threads have finished, if `f` panicked or a thread that nobody joined did. In
/// scheduler context, at once.
#[track_caller]
pub fn scope<'env, F, T>(f: F) -> T
where
    F: for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T,
{
    Scope::run(None, f)
}

/// Spawns threads that may borrow for `'scope`, as in `std::thread::Scope`. See [`scope`].
pub struct Scope<'scope, 'env: 'scope> {
    /// Only [`run`](Self::run) makes one, and that closes it.
    pub(super) state: ScopeState,
    runtime: Option<Handle>,
    token: CancelToken,
    /// The id of the runtime that the token belongs to.
    home: Option<u64>,
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Scope<'_, 'env> {
    #[track_caller]
    pub(crate) fn run<F, T>(runtime: Option<Handle>, f: F) -> T
    where
        F: for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T,
    {
        let wait = Wait::new(&"scope");
        assert_may_park(&wait);
        let scope = Scope {
            state: ScopeState::new(),
            token: CancelToken::current(),
            home: Handle::current_id(),
            runtime,
            scope: PhantomData,
            env: PhantomData,
        };
        let result = panic::catch_unwind(AssertUnwindSafe(|| f(&scope)));
        let has_succeeded = scope.state.close(&wait);
        let value = result.unwrap_or_else(|payload| panic::resume_unwind(payload));
        assert!(has_succeeded, "a scoped thread panicked");
        value
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Like [`spawn`](crate::spawn), for a closure that borrows. Never parks.
    ///
    /// # Panics
    /// If neither the scope nor the caller has a runtime.
    #[track_caller]
    pub fn spawn<F, T>(&'scope self, f: F) -> ScopedJoinHandle<'scope, T>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        self.spawn_or_panic(Builder::new(), f)
    }

    /// Like [`spawn_on`](crate::spawn_on), for a closure that borrows. Never parks.
    ///
    /// # Panics
    /// If there is no such reactor.
    #[track_caller]
    pub fn spawn_on<F, T>(&'scope self, reactor: usize, f: F) -> ScopedJoinHandle<'scope, T>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        self.spawn_or_panic(Builder::new().reactor(reactor), f)
    }

    /// Like [`spawn_local`](crate::spawn_local), for a closure that borrows. Never parks.
    ///
    /// # Panics
    /// If the caller is not on a reactor.
    #[track_caller]
    pub fn spawn_local<F, T>(&'scope self, f: F) -> ScopedJoinHandle<'scope, T>
    where
        F: FnOnce() -> T + 'scope,
        T: 'scope,
    {
        let mut builder = Builder::new();
        builder.token = Some(self.token.lend(self.home != Handle::current_id()));
        match builder.submit(None, Start::Whenever, Closure::scoped_local(self, f)) {
            Ok(join) => ScopedJoinHandle(join, &self.state),
            Err(error) => panic!("{error}"),
        }
    }

    /// Like [`spawn_blocking`](crate::spawn_blocking), for a closure that borrows. Never parks.
    ///
    /// # Panics
    /// If neither the scope nor the caller has a runtime.
    #[track_caller]
    pub fn spawn_blocking<F, T>(&'scope self, f: F) -> ScopedJoinHandle<'scope, T>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let runtime = match &self.runtime {
            Some(runtime) => runtime.clone(),
            None => Handle::current(),
        };
        let token = self.token.lend(self.home != Some(runtime.shared().id));
        let join = lend_to_helper(&runtime, token, Closure::scoped(self, f));
        ScopedJoinHandle(join, &self.state)
    }

    #[inline]
    #[track_caller]
    pub(super) fn submit<F, T>(
        &'scope self,
        mut builder: Builder,
        f: F,
    ) -> Result<ScopedJoinHandle<'scope, T>, TrySpawnError<F>>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let (runtime, state) = (self.runtime.as_ref(), &self.state);
        if builder.token.is_none() {
            let of_class = builder.class.as_ref().map(Class::runtime);
            let target = builder.runtime.as_ref().or(runtime).or(of_class);
            let target = target.map(|to| to.shared().id).or_else(Handle::current_id);
            builder.token = Some(self.token.lend(target != self.home));
        }
        let join = builder.submit(runtime, Start::Whenever, Closure::scoped(self, f))?;
        Ok(ScopedJoinHandle(join, state))
    }

    #[inline]
    #[track_caller]
    fn spawn_or_panic<F, T>(&'scope self, builder: Builder, f: F) -> ScopedJoinHandle<'scope, T>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        match self.submit(builder, f) {
            Ok(handle) => handle,
            Err(TrySpawnError { closure, error }) => {
                ScopedJoinHandle(Closure::scoped(self, closure).fail(error), &self.state)
            }
        }
    }
}

/// Runs a borrowing closure on a thread of `runtime`, and parks until it has finished.
/// Passes on its panic.
#[track_caller]
pub(crate) fn run_borrowing<F, T>(runtime: &Handle, reactor: Option<usize>, f: F) -> T
where
    F: FnOnce() -> T + Send,
    T: Send,
{
    let wait = Wait::new(&"block_on");
    assert_may_park(&wait);
    let builder = Builder {
        reactor,
        spawned_at: Some(wait.at),
        ..Builder::new()
    };
    let outcome = Scope::run(Some(runtime.clone()), |scope| {
        scope.spawn_or_panic(builder, f).wait(&wait)
    });
    match outcome.map_err(|payload| payload.downcast::<Error>()) {
        Ok(value) => value,
        Err(Ok(error)) => panic!("the closure could not be run: {error}"),
        Err(Err(payload)) => panic::resume_unwind(payload),
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
