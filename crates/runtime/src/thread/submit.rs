//! From a closure and its settings to a task in a queue.

use std::panic::Location;

use super::builder::Builder;
use super::closure::Closure;
use crate::error::{Error, TrySpawnError};
use crate::reactor::{
    Class, Handle, HeldPermits, Reactor, Shared, Terms, check_stack_size, with_reactor,
};
use crate::sys::clock;
use crate::task::{Join, Task};
use crate::wait::CancelToken;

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
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub(super) fn submit<F: FnOnce() -> T, T>(
        mut self,
        fallback: Option<&Handle>,
        start: Start,
        closure: Closure<'_, F>,
    ) -> Result<Join<T>, TrySpawnError<F>> {
        let at = self.spawned_at.unwrap_or(Location::caller());
        let own = self.runtime.take();
        let chosen = own.as_ref().or(fallback);
        with_reactor(|reactor| {
            let wanted = chosen.or(self.class.as_ref().map(Class::runtime));
            let inside = reactor.filter(|reactor| wanted.is_none_or(|w| *w == reactor.handle));
            if closure.is_local() {
                let is_here = |it: &&Reactor| {
                    self.reactor.is_none_or(|index| index == it.index)
                        && self
                            .class
                            .as_ref()
                            .is_none_or(|class| *class.runtime() == it.handle)
                };
                let Some(here) = inside.filter(is_here) else {
                    return Err(closure.refuse(Error::NotOnReactor));
                };
                self.reactor = Some(here.index);
            }
            let admitted = match inside {
                Some(reactor) => self
                    .admit(&reactor.handle, start, reactor.index)
                    .map(|held| (held, None)),
                None => self.admit_outside(wanted, start),
            };
            let (held, outside) = match admitted {
                Ok(admitted) => admitted,
                Err(error) => return Err(closure.refuse(error)),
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
            Ok(
                closure.submit(terms, self.name, at, |task| match (inside, outside) {
                    (Some(reactor), _) => match self.reactor {
                        Some(to) => reactor.submit_to(to, task),
                        None => reactor.submit(task),
                    },
                    (None, Some(runtime)) => runtime.shared().send(task, self.reactor),
                    (None, None) => unreachable!("admission from outside finds a runtime"),
                }),
            )
        })
    }

    /// Checks the settings, and takes the permits if `start` says so.
    #[inline(always)]
    fn admit(&self, runtime: &Handle, start: Start, shard: usize) -> Result<HeldPermits, Error> {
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
        let mut held = HeldPermits::default();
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
    ) -> Result<(HeldPermits, Option<Handle>), Error> {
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
    with_reactor(|reactor| {
        let Some(reactor) = reactor else {
            return from_elsewhere(closure, at);
        };
        let terms = Terms {
            is_plain: true,
            ..Terms::default()
        };
        Closure::new(closure).submit(terms, None, at, |task| reactor.submit(task))
    })
}

impl Shared {
    /// Queues a task from outside, which has been counted.
    fn send(&self, task: Task, to: Option<usize>) {
        let age = || self.age(clock::now());
        let door = &self.doors[to.unwrap_or_else(|| self.board.place_from_outside(age))];
        door.tasks.push(task);
        door.mailbox.nudge_if_away();
    }
}

#[track_caller]
pub(super) fn lend_to_helper<F: FnOnce() -> T, T>(
    runtime: &Handle,
    token: CancelToken,
    closure: Closure<'_, F>,
) -> Join<T> {
    let is_inside = Handle::current_id() == Some(runtime.shared().id);
    let terms = Terms {
        token: Some(token.lend(!is_inside)),
        ..Terms::default()
    };
    let shared = runtime.shared();
    closure.submit(terms, None, Location::caller(), |task| {
        match shared.life.admit_outside(is_inside) {
            true if shared.is_simulated => shared.send(task, None),
            true => shared.helpers.submit(runtime, task),
            false => task.fail(Error::ShutDown),
        }
    })
}
