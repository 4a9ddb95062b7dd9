//! Threads that borrow from their spawner.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::submit::{Start, lend_to_helper};
use super::{Builder, ScopedJoinHandle};
use crate::park::{Awaiting, Latch, Mode, Wait, assert_may_park};
use crate::sys::abort_on_unwind;
use crate::{CancelToken, Class, Error, Handle, TrySpawnError};

/// Lives on the stack of the call that made the scope.
pub(crate) struct ScopeState {
    /// Tasks that have not finished, started or not, and one for the scope's own closure.
    members: AtomicUsize,
    /// Failures that no joiner has taken.
    failures: AtomicUsize,
    is_empty: Latch,
    /// A thread has parked until the scope is empty.
    is_awaited: AtomicBool,
}

impl ScopeState {
    pub(crate) fn enter(&self) -> *const Self {
        self.members.fetch_add(1, Relaxed);
        self
    }

    /// # Safety
    /// The caller has entered, and leaves once. The scope may be gone when this returns.
    pub(crate) unsafe fn leave(this: *const Self) {
        // SAFETY: the scope waits for the latch, which only the last member sets.
        unsafe {
            if (*this).members.fetch_sub(1, AcqRel) == 1 {
                (*this).is_empty.set();
            }
        }
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    pub(crate) fn count_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    pub(super) fn excuse_failure(&self) {
        self.failures.fetch_sub(1, Relaxed);
    }
}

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
    state: ScopeState,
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
            state: ScopeState {
                members: AtomicUsize::new(1),
                failures: AtomicUsize::new(0),
                is_empty: Latch::new(()),
                is_awaited: AtomicBool::new(false),
            },
            token: CancelToken::current(),
            home: Handle::current_id(),
            runtime,
            scope: PhantomData,
            env: PhantomData,
        };
        let result = panic::catch_unwind(AssertUnwindSafe(|| f(&scope)));
        let state = &scope.state;
        // Invariant 5: neither return nor unwind while a borrower lives.
        if state.members.fetch_sub(1, AcqRel) > 1 {
            let is_thread = crate::context::current().is_some();
            state.is_awaited.store(is_thread, Relaxed);
            let _awaiting = Awaiting::new(std::ptr::from_ref(state).addr(), Mode::End, &wait);
            abort_on_unwind(|| while !state.is_empty.wait(&wait) {});
            state.is_empty.wait_until_released();
        }
        let value = result.unwrap_or_else(|payload| panic::resume_unwind(payload));
        assert!(
            state.failures.load(Relaxed) == 0,
            "a scoped thread panicked"
        );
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
        let mut builder = match Builder::new().pinned_here() {
            Ok(builder) => builder,
            Err(error) => panic!("{error}"),
        };
        builder.token = Some(self.token.lend(self.home != Handle::current_id()));
        // SAFETY: the task is pinned to the caller's reactor, and `F` and `T` outlive the scope.
        match unsafe { builder.submit(None, Some(&self.state), Start::Whenever, f) } {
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
        // SAFETY: `F` and `T` outlive the scope.
        let join = unsafe { lend_to_helper(&runtime, token, Some(&self.state), f) };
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
        // SAFETY: `F` and `T` are `Send`, and outlive the scope.
        let join = unsafe { builder.submit(runtime, Some(state), Start::Whenever, f) }?;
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
            Err(refused) => {
                // SAFETY: `F` and `T` outlive the scope.
                let join = unsafe { refused.into_failed_task(Some(&self.state)) };
                ScopedJoinHandle(join, &self.state)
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
