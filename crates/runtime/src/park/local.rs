//! An event that only its own reactor can set or wait for, and that so needs no lock.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;

use super::line::Claimed;
use super::{Parker, Wait};
use crate::sched::Running;

/// An event that happens once, on one reactor. It uses no atomic read-modify-write (invariant 2).
#[derive(Default)]
pub struct LocalEvent {
    is_set: Cell<bool>,
    /// Nothing else can end these waits, so they count as claimed as soon as they join.
    waiters: Cell<Claimed>,
    not_send: PhantomData<*const ()>,
}

impl LocalEvent {
    /// Sets the event and wakes its waiters.
    #[inline]
    pub fn set(&self) {
        self.is_set.set(true);
        drop(self.waiters.take());
    }

    /// Unless the event is set, calls `pending` in scheduler context and parks until it is.
    /// The wait's deadline is ignored.
    ///
    /// # Panics
    /// If the caller is not a thread, or if `pending` panics.
    #[inline(always)]
    pub fn wait(&self, wait: &Wait, pending: impl FnOnce()) {
        if self.is_set.get() {
            return;
        }
        let Some(thread) = Running::thread() else {
            super::assert_may_park(wait);
            panic!(
                "{} needs an rmi thread; use IVar on an OS thread",
                wait.reason
            );
        };
        thread.in_scheduler_context(pending);
        // Nothing has run on this reactor since `pending`, so no wake can have been missed.
        if !self.is_set.get() {
            let parker = Parker::begin(wait).unwrap_or_else(|| wait.refuse());
            let mut waiters = self.waiters.take();
            waiters.push(parker);
            self.waiters.set(waiters);
            // SAFETY: the wait was begun above on the caller's parker.
            unsafe { parker.park(None) };
        }
    }
}
