//! From a closure and its settings to a task in a queue.
#![allow(unsafe_code)]

use std::panic::Location;

use super::{Builder, JoinHandle, ScopeState, check_stack_size};
use crate::pool::Held;
use crate::runtime::Shared;
use crate::task::{Join, Task, Terms};
use crate::{CancelToken, Class, Error, Handle, TrySpawnError, context};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Start {
    /// The task waits for its permits.
    Whenever,
    /// The task gets its permits now, or is refused.
    OnlyWithRoom,
}

impl Builder {
    /// Submits `closure` to the builder's runtime, or else to `fallback`, its class's or the
    /// caller's.
    ///
    /// # Safety
    /// As for [`Task::new`]. A task that is pinned to the caller's reactor stays on its OS thread.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub(super) unsafe fn submit<F: FnOnce() -> T, T>(
        mut self,
        fallback: Option<&Handle>,
        scope: Option<&ScopeState>,
        start: Start,
        closure: F,
    ) -> Result<Join<T>, TrySpawnError<F>> {
        let at = self.spawned_at.unwrap_or(Location::caller());
        let own = self.runtime.take();
        let chosen = own.as_ref().or(fallback);
        context::with_reactor(|reactor| {
            let wanted = chosen.or(self.class.as_ref().map(Class::runtime));
            let inside = reactor.filter(|reactor| wanted.is_none_or(|w| *w == reactor.handle));
            let admitted = match inside {
                Some(reactor) => self
                    .admit(&reactor.handle, start, reactor.index)
                    .map(|held| (held, None)),
                None => self.admit_outside(wanted, start),
            };
            let (held, outside) = match admitted {
                Ok(admitted) => admitted,
                Err(error) => return Err(TrySpawnError { closure, error }),
            };
            let terms = Terms {
                is_plain: self.class.is_none()
                    && self.token.is_none()
                    && self.name.is_none()
                    && self.reactor.is_none()
                    && self.stack_size == 0
                    && start == Start::Whenever,
                has_moved: false,
                class: self.class,
                token: self.token,
                stack_size: self.stack_size,
                is_pinned: self.reactor.is_some(),
                held,
            };
            // SAFETY: passed on from the caller.
            let (task, join) = unsafe { Task::new(closure, terms, self.name, at, scope) };
            match (inside, outside) {
                (Some(reactor), _) => match self.reactor {
                    Some(to) => reactor.submit_to(to, task),
                    None => reactor.submit(task),
                },
                (None, Some(runtime)) => runtime.shared().send(task, self.reactor),
                (None, None) => unreachable!("admission from outside finds a runtime"),
            }
            Ok(join)
        })
    }

    /// Checks the settings, and takes the permits if `start` says so.
    #[inline(always)]
    fn admit(&self, runtime: &Handle, start: Start, shard: usize) -> Result<Held, Error> {
        let (shared, class) = (runtime.shared(), self.class.as_ref());
        check_stack_size(self.stack_size)?;
        let reactors = runtime.reactors();
        if let Some(index) = self.reactor.filter(|&index| index >= reactors) {
            return Err(Error::NoSuchReactor { index, reactors });
        }
        if let Some(class) = class.filter(|class| class.runtime() != runtime) {
            let class = class.name().to_owned();
            return Err(Error::ForeignClass { class });
        }
        let mut held = Held::default();
        if start == Start::OnlyWithRoom
            && let Err(limit) = held.acquire(shared, class, |permits| permits.try_take(shard))
        {
            held.release(shared, class, shard);
            return Err(limit.error(shared, class));
        }
        Ok(held)
    }

    #[inline(never)]
    fn admit_outside(
        &self,
        wanted: Option<&Handle>,
        start: Start,
    ) -> Result<(Held, Option<Handle>), Error> {
        let current = Handle::try_current();
        let runtime = wanted.or(current.as_ref()).ok_or(Error::NotInRuntime)?;
        let shared = runtime.shared();
        if !shared.life.admit_outside(current.as_ref() == Some(runtime)) {
            return Err(Error::ShutDown);
        }
        let held = self.admit(runtime, start, 0);
        let held = held.inspect_err(|_| shared.finish_outside())?;
        Ok((held, Some(runtime.clone())))
    }
}

/// What a builder with no settings would do, for which a reactor has nothing to check.
#[inline(always)]
#[track_caller]
pub(super) fn submit_plain<F, T>(closure: F) -> Join<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    #[cold]
    #[inline(never)]
    fn from_elsewhere<F, T>(closure: F, at: &'static Location<'static>) -> Join<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let mut builder = Builder::new();
        builder.spawned_at = Some(at);
        builder.spawn_or_panic(None, closure).0
    }
    let at = Location::caller();
    context::with_reactor(|reactor| {
        let Some(reactor) = reactor else {
            return from_elsewhere(closure, at);
        };
        let terms = Terms {
            is_plain: true,
            ..Terms::default()
        };
        // SAFETY: `F` and `T` are `Send` and `'static`.
        let (task, join) = unsafe { Task::new(closure, terms, None, at, None) };
        reactor.submit(task);
        join
    })
}

impl Shared {
    /// Queues a task from outside, which has been counted.
    fn send(&self, task: Task, to: Option<usize>) {
        let age = || self.age(crate::clock::now());
        let door = &self.doors[to.unwrap_or_else(|| self.board.place_from_outside(age))];
        door.tasks.push(task);
        door.mailbox.nudge_if_away();
    }
}

impl<F: FnOnce() -> T, T> TrySpawnError<F> {
    /// Turns a refusal because of a shutdown into a task that has failed. Panics for any other.
    ///
    /// # Safety
    /// As for [`Task::new`], where the task stays on this OS thread.
    #[cold]
    #[track_caller]
    pub(super) unsafe fn into_failed_task(self, scope: Option<&ScopeState>) -> Join<T> {
        assert!(matches!(self.error, Error::ShutDown), "{}", self.error);
        let at = Location::caller();
        // SAFETY: passed on from the caller.
        let (task, join) = unsafe { Task::new(self.closure, Terms::default(), None, at, scope) };
        task.fail(self.error);
        join
    }
}

#[track_caller]
pub(crate) fn submit_to_helper<F, T>(runtime: &Handle, closure: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    // SAFETY: `F` and `T` are `'static`.
    JoinHandle(unsafe { lend_to_helper(runtime, CancelToken::current(), None, closure) })
}

/// # Safety
/// `F` and `T` outlive `scope`, or are `'static` if there is none.
#[track_caller]
pub(super) unsafe fn lend_to_helper<F, T>(
    runtime: &Handle,
    token: CancelToken,
    scope: Option<&ScopeState>,
    closure: F,
) -> Join<T>
where
    F: FnOnce() -> T + Send,
    T: Send,
{
    let is_inside = Handle::current_id() == Some(runtime.shared().id);
    let terms = Terms {
        token: Some(token.lend(!is_inside)),
        ..Terms::default()
    };
    // SAFETY: `F` and `T` are `Send`, and the caller vouches for their lifetimes.
    let (task, join) = unsafe { Task::new(closure, terms, None, Location::caller(), scope) };
    let shared = runtime.shared();
    match shared.life.admit_outside(is_inside) {
        true if shared.is_simulated => shared.send(task, None),
        true => shared.helpers.submit(runtime, task),
        false => task.fail(Error::ShutDown),
    }
    join
}
