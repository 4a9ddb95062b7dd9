//! The condition variable.
#![cfg(not(loom))]

use std::time::{Duration, Instant};
use std::{fmt, ptr};

use rmi_runtime::raw::waiting::{Monitor, Wait, assert_may_park, deadline_after};

use crate::MutexGuard;

/// Whether a timed wait on a [`Condvar`] ran out of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    /// Whether the wait ended because its time was up.
    pub fn timed_out(self) -> bool {
        self.0
    }
}

/// A condition variable with `parking_lot`'s API. It has no spurious wakes.
///
/// ```
/// use rmi_sync::{Condvar, Mutex};
///
/// let (is_ready, changed) = (Mutex::new(false), Condvar::new());
/// std::thread::scope(|s| {
///     s.spawn(|| {
///         *is_ready.lock() = true;
///         changed.notify_one();
///     });
///     changed.wait_while(&mut is_ready.lock(), |is_ready| !*is_ready);
/// });
/// ```
pub struct Condvar(
    /// With the address of the waiters' mutex.
    Monitor<usize>,
);

impl Condvar {
    /// A condition variable with no waiters.
    pub const fn new() -> Self {
        Self(Monitor::new(0))
    }

    /// Wakes the longest waiter, and says whether there was one. Never parks.
    pub fn notify_one(&self) -> bool {
        self.0.lock().wake_one(0, 0).is_some()
    }

    /// Wakes every waiter, and returns their number. Never parks.
    pub fn notify_all(&self) -> usize {
        self.0.lock().wake_all(0)
    }

    /// Unlocks the mutex, parks until notified, and locks it again.
    ///
    /// # Panics
    /// If another thread is waiting here with a different mutex.
    #[track_caller]
    pub fn wait<T: ?Sized>(&self, guard: &mut MutexGuard<'_, T>) {
        self.park(guard, None);
    }

    /// Parks like [`wait`](Self::wait), for at most `timeout`.
    #[track_caller]
    pub fn wait_for<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        timeout: Duration,
    ) -> WaitTimeoutResult {
        self.park(guard, deadline_after(timeout))
    }

    /// Parks like [`wait`](Self::wait), until `deadline`.
    #[track_caller]
    pub fn wait_until<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        deadline: Instant,
    ) -> WaitTimeoutResult {
        self.park(guard, Some(deadline))
    }

    /// Parks in [`wait`](Self::wait) for as long as `condition` holds.
    #[track_caller]
    pub fn wait_while<T: ?Sized, F: FnMut(&mut T) -> bool>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        condition: F,
    ) {
        self.park_while(guard, condition, None);
    }

    /// Parks like [`wait_while`](Self::wait_while), for at most `timeout`.
    #[track_caller]
    pub fn wait_while_for<T: ?Sized, F: FnMut(&mut T) -> bool>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        condition: F,
        timeout: Duration,
    ) -> WaitTimeoutResult {
        self.park_while(guard, condition, deadline_after(timeout))
    }

    /// Parks like [`wait_while`](Self::wait_while), until `deadline`.
    #[track_caller]
    pub fn wait_while_until<T: ?Sized, F: FnMut(&mut T) -> bool>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        condition: F,
        deadline: Instant,
    ) -> WaitTimeoutResult {
        self.park_while(guard, condition, Some(deadline))
    }

    #[track_caller]
    fn park_while<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut condition: impl FnMut(&mut T) -> bool,
        deadline: Option<Instant>,
    ) -> WaitTimeoutResult {
        let mut result = WaitTimeoutResult(false);
        while !result.timed_out() && condition(guard) {
            result = self.park(guard, deadline);
        }
        result
    }

    #[track_caller]
    fn park<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        deadline: Option<Instant>,
    ) -> WaitTimeoutResult {
        let wait = Wait::new(&"Condvar::wait").until(deadline);
        assert_may_park(&wait);
        // The line is locked before the mutex is released, so no notification falls in between.
        let mut line = self.0.lock();
        let mutex = ptr::from_ref(MutexGuard::mutex(guard)).addr();
        if *line != mutex && line.has_waiter(0) {
            drop(line);
            panic!("a Condvar was used with two mutexes at once");
        }
        *line = mutex;
        WaitTimeoutResult(MutexGuard::unlocked(guard, || line.wait(0, 0, &wait)).is_none())
    }
}

impl Default for Condvar {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Condvar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("Condvar { .. }")
    }
}
