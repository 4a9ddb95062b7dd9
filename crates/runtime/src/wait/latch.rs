//! An event that happens once.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::any::Enrolment;
use super::monitor::{Guard, Monitor};
use super::terms::Wait;
use crate::const_fn;
use crate::sys::model::AtomicBool;

/// An event that happens once, with a value under the same lock.
pub struct Latch<T = ()> {
    is_set: AtomicBool,
    monitor: Monitor<T>,
}

impl<T> Latch<T> {
    const_fn! {
        /// A latch that is not set.
        pub fn new(value: T) -> Self {
            Self { is_set: AtomicBool::new(false), monitor: Monitor::new(value) }
        }
    }

    /// Whether the event has happened. If so, the caller sees what was written before it.
    #[inline]
    pub fn is_set(&self) -> bool {
        self.is_set.load(Acquire)
    }

    /// Locks the value. The latch cannot become set meanwhile.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        self.monitor.lock()
    }

    /// Sets the latch and wakes its waiters.
    #[inline]
    pub fn set(&self) {
        self.set_with(&mut self.lock());
    }

    /// Like [`set`](Self::set), for the holder of this latch's lock.
    #[inline]
    pub fn set_with(&self, guard: &mut Guard<'_, T>) {
        self.is_set.store(true, Release);
        guard.wake_all(0);
    }

    /// Parks until the latch is set or the deadline passes, and says whether it is set.
    #[inline]
    pub fn wait(&self, wait: &Wait) -> bool {
        self.is_set() || self.wait_slow(wait)
    }

    fn wait_slow(&self, wait: &Wait) -> bool {
        let guard = self.lock();
        if !self.is_set() {
            guard.wait(0, 0, wait);
        }
        self.is_set()
    }

    /// Joins the latch's line unless it is set, and says whether it joined.
    pub fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize) -> bool {
        let mut guard = self.lock();
        let joins = !self.is_set();
        if joins {
            enrolment.join(&mut guard, 0, None, key);
        }
        joins
    }

    /// Waits until the setter, whose write the caller has seen, no longer touches the latch.
    #[inline]
    pub(crate) fn wait_until_released(&self) {
        self.monitor.wait_until_released();
    }
}

/// An event that happens once, which `select` can wait for.
pub trait Latched {
    /// Whether it has happened.
    fn has_happened(&self) -> bool;

    /// Joins its line unless it has happened, and says whether it joined.
    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize) -> bool;
}
