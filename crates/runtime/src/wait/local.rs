//! An event that only its own reactor can set or wait for, and that so needs no lock.

use std::cell::Cell;
use std::marker::PhantomData;

use super::caller::assert_may_park;
use super::line::Claimed;
use super::terms::Wait;
use crate::switch::{Parker, Running};

/// An event that happens once, on one reactor. It uses no atomic read-modify-write (invariant 2).
#[derive(Default)]
pub struct LocalEvent {
    is_set: Cell<bool>,
    /// Nothing else can end these waits, so they count as claimed as soon as they join.
    waiters: Cell<Claimed>,
    not_send: PhantomData<*const ()>,
}

impl LocalEvent {
    #[inline]
    pub(super) fn is_set(&self) -> bool {
        self.is_set.get()
    }

    /// Sets the event and wakes its waiters.
    #[inline]
    pub fn set(&self) {
        self.is_set.set(true);
        self.waiters.take().deliver_here();
    }

    /// Parks until the event is set. The wait's deadline is ignored.
    ///
    /// # Panics
    /// If the event is not set and the caller is not a thread.
    #[inline(always)]
    pub fn wait(&self, wait: &Wait) {
        if !self.is_set.get() {
            let thread = thread_for(wait);
            thread.begin(wait);
            self.add(thread.parker());
            thread.suspend();
            thread.parker().end();
        }
    }

    /// Like [`wait`](Self::wait), and calls `pending` in scheduler context once the thread has
    /// stopped, unless the event is set.
    ///
    /// # Panics
    /// With `pending`'s panic too.
    #[inline(always)]
    pub fn wait_after(&self, wait: &Wait, pending: impl FnOnce()) {
        if !self.is_set.get() {
            let thread = thread_for(wait);
            let stays_parked = move || {
                pending();
                !self.is_set.get() && {
                    self.add(thread.parker());
                    true
                }
            };
            thread.begin(wait);
            thread.suspend_after(stays_parked);
        }
    }

    #[inline(always)]
    fn add(&self, parker: &'static Parker) {
        let mut waiters = self.waiters.take();
        waiters.push(parker);
        // What it replaces is the empty list that `take` left.
        std::mem::forget(self.waiters.replace(waiters));
    }
}

#[inline(always)]
fn thread_for(wait: &Wait) -> Running {
    #[cold]
    fn refuse(wait: Wait) -> ! {
        assert_may_park(&wait);
        let reason = wait.reason;
        panic!("{reason} needs an rmi thread; use IVar on an OS thread");
    }
    Running::thread().unwrap_or_else(|| refuse(*wait))
}
