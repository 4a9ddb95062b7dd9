//! A closure whose bounds allow it to become a task. This is the one place where they are trusted.
#![allow(unsafe_code)]

use std::panic::Location;

use super::scope::Scope;
use crate::error::{Error, TrySpawnError};
use crate::reactor::{Terms, with_reactor};
use crate::task::{Join, ScopeState, Task};

/// It has been made by one of four constructors, whose bounds are those of the public spawns.
pub(super) struct Closure<'scope, F> {
    f: F,
    /// It waits for the task, which may borrow for as long.
    scope: Option<&'scope ScopeState>,
    /// The closure or its result may not be `Send`.
    is_local: bool,
}

impl<'scope, F: FnOnce() -> T + 'scope, T: 'scope> Closure<'scope, F> {
    #[inline(always)]
    pub(super) fn new(f: F) -> Self
    where
        F: Send + 'static,
        T: Send + 'static,
    {
        Self {
            f,
            scope: None,
            is_local: false,
        }
    }

    #[inline(always)]
    pub(super) fn local(f: F) -> Self
    where
        F: 'static,
        T: 'static,
    {
        Self {
            f,
            scope: None,
            is_local: true,
        }
    }

    #[inline(always)]
    pub(super) fn scoped(scope: &'scope Scope<'scope, '_>, f: F) -> Self
    where
        F: Send,
        T: Send,
    {
        Self {
            is_local: false,
            ..Self::scoped_local(scope, f)
        }
    }

    #[inline(always)]
    pub(super) fn scoped_local(scope: &'scope Scope<'scope, '_>, f: F) -> Self {
        Self {
            f,
            scope: Some(&scope.state),
            is_local: true,
        }
    }
}

impl<F: FnOnce() -> T, T> Closure<'_, F> {
    #[inline(always)]
    pub(super) fn is_local(&self) -> bool {
        self.is_local
    }

    #[inline(always)]
    pub(super) fn refuse(self, error: Error) -> TrySpawnError<F> {
        TrySpawnError {
            closure: self.f,
            error,
        }
    }

    /// Makes the task, and gives it to `send`. A local one goes straight to the caller's reactor instead.
    ///
    /// # Panics
    /// If it is local, and is not pinned or the caller is on no reactor.
    #[inline(always)]
    pub(super) fn submit(
        self,
        terms: Terms,
        name: Option<String>,
        at: &'static Location<'static>,
        send: impl FnOnce(Task),
    ) -> Join<T> {
        with_reactor(|reactor| {
            let home = self.is_local.then(|| {
                reactor
                    .filter(|_| terms.is_pinned)
                    .expect("it has been pinned here")
            });
            // SAFETY: by the constructors' bounds, `F` and `T` are `'static` or outlive the scope, which
            // waits for the task (invariant 5). They are `Send`, or else the task is pinned to the
            // caller's reactor, which it then never leaves (invariant 1).
            let (task, join) = unsafe { Task::new(self.f, terms, name, at, self.scope) };
            match home {
                Some(reactor) => reactor.submit_to(reactor.index, task),
                None => send(task),
            }
            join
        })
    }

    /// Turns a refusal because of a shutdown into a task that has failed. Panics for any other.
    #[cold]
    #[track_caller]
    pub(super) fn fail(self, error: Error) -> Join<T> {
        assert!(matches!(error, Error::ShutDown), "{error}");
        self.submit(Terms::default(), None, Location::caller(), |task| {
            task.fail(error)
        })
    }
}
