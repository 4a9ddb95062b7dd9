//! A counter that admits requests first come, first served: the core of `RwLock` and `Semaphore`.
//!
//! While anybody is in line, `QUEUED` sends newcomers there too. The count can then only become
//! more permissive, except under the line's lock, which is where waiters are admitted.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rmi_runtime::const_fn;
use rmi_runtime::raw::waiting::model::AtomicUsize;
use rmi_runtime::raw::waiting::{Guard, Monitor, Wait, assert_may_park, spend};

/// The lowest bit of the state. Counts and their changes are even.
const QUEUED: usize = 1;

/// A request is the wrapping amount that it adds to the count.
pub(crate) trait Rules {
    fn admits(count: usize, request: usize) -> bool;

    /// A kind of request that may go ahead of another kind which waits, and that other kind.
    const PASSES: Option<(usize, usize)> = None;
}

/// Where a request joins the line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum At {
    Back,
    /// For a holder, whom those in line may be waiting for.
    Front,
}

pub(crate) struct Gate<R> {
    state: AtomicUsize,
    line: Monitor<()>,
    rules: PhantomData<R>,
}

impl<R: Rules> Gate<R> {
    const_fn! {
        pub(crate) fn new(count: usize) -> Self {
            Self { state: AtomicUsize::new(count), line: Monitor::new(()), rules: PhantomData }
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.state.load(Relaxed) & !QUEUED
    }

    #[inline]
    fn admit(state: usize, request: usize) -> Option<usize> {
        R::admits(state & !QUEUED, request).then(|| state.wrapping_add(request))
    }

    #[inline]
    pub(crate) fn try_enter(&self, request: usize, at: At) -> bool {
        let admit = |state| Self::admit(state, request).filter(|_| state & QUEUED == 0);
        match self.state.fetch_update(Acquire, Relaxed, admit) {
            Ok(_) => true,
            Err(state) => R::admits(state & !QUEUED, request) && self.try_pass(request, at),
        }
    }

    /// For a request that only those in line could keep out.
    #[cold]
    fn try_pass(&self, request: usize, at: At) -> bool {
        let line = self.line.lock();
        let admit = |state| Self::admit(state, request);
        Self::is_first(&line, request, at)
            && self.state.fetch_update(Acquire, Relaxed, admit).is_ok()
    }

    fn is_first(line: &Guard<'_, ()>, request: usize, at: At) -> bool {
        at == At::Front
            || line
                .notes(0)
                .all(|waiting| R::PASSES == Some((request, waiting)))
    }

    /// Returns false if the deadline passed.
    #[inline]
    #[track_caller]
    pub(crate) fn enter(&self, request: usize, at: At, wait: Wait) -> bool {
        spend(1);
        self.try_enter(request, at) || self.queue(request, at, &wait)
    }

    #[cold]
    pub(crate) fn queue(&self, request: usize, at: At, wait: &Wait) -> bool {
        if wait.is_over() {
            return false;
        }
        assert_may_park(wait);
        let line = self.line.lock();
        let is_first = Self::is_first(&line, request, at);
        let mut is_admitted = false;
        let _ = self.state.fetch_update(Acquire, Relaxed, |state| {
            let admitted = Self::admit(state, request).filter(|_| is_first);
            is_admitted = admitted.is_some();
            admitted.or(Some(state | QUEUED))
        });
        if is_admitted {
            return true;
        }
        let reply = match at {
            At::Back => line.wait(0, request, wait),
            At::Front => line.wait_at_front(0, request, wait),
        };
        if reply.is_none() {
            // Those behind may have been waiting only for their turn.
            self.admit_waiters();
        }
        reply.is_some()
    }

    /// Adds `change`, which must make the count more permissive.
    #[inline]
    pub(crate) fn leave(&self, change: usize) {
        if self.state.fetch_add(change, AcqRel) & QUEUED != 0 {
            self.admit_waiters();
        }
    }

    #[cold]
    fn admit_waiters(&self) {
        let mut line = self.line.lock();
        let passed = Cell::new(None);
        line.wake_while(
            0,
            |request| {
                passed
                    .get()
                    .is_none_or(|waiting| R::PASSES == Some((request, waiting)))
                    && R::admits(self.state.load(Acquire) & !QUEUED, request)
            },
            |request| {
                passed.set(R::PASSES.map(|it| it.1).filter(|&it| it == request));
                passed.get().is_some()
            },
            |request| {
                self.state.fetch_add(request, AcqRel);
            },
        );
        if line.is_empty(0) {
            self.state.fetch_and(!QUEUED, AcqRel);
        }
    }
}
