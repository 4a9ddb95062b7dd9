//! The i-structure.
#![allow(unsafe_code)]

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::{Duration, Instant};

use rmi_runtime::const_fn;
use rmi_runtime::raw::waiting::model::UnsafeCell;
use rmi_runtime::raw::waiting::{Enrolment, Latch, Wait, deadline_after, note_failed_try, spend};

use crate::queue::operation::{Operation, Selectable, Ticket};

/// A write-once cell whose readers park until it is written.
///
/// ```
/// use rmi_sync::IVar;
/// # use rmi_runtime as rmi;
///
/// let size = IVar::new();
/// rmi::Runtime::new()?.handle().scope(|s| {
///     s.spawn(|| assert_eq!(*size.read(), 4096));
///     size.write(4096).unwrap();
/// });
/// assert_eq!(size.write(512), Err(512));
/// # Ok::<(), rmi::Error>(())
/// ```
pub struct IVar<T> {
    written: Latch,
    /// Written once, under the latch's lock, and read only after the latch is set.
    value: UnsafeCell<Option<T>>,
}

// SAFETY: a shared `IVar` takes a `T` from one thread, and lends it to all.
unsafe impl<T: Send + Sync> Sync for IVar<T> {}

impl<T: RefUnwindSafe + UnwindSafe> RefUnwindSafe for IVar<T> {}

impl<T> IVar<T> {
    const_fn! {
        /// An empty cell.
        pub fn new() -> Self {
            Self { written: Latch::new(()), value: UnsafeCell::new(None) }
        }
    }

    /// Writes the cell and wakes its readers. Never parks.
    ///
    /// # Errors
    /// Hands `value` back if the cell was already written.
    pub fn write(&self, value: T) -> Result<(), T> {
        let mut guard = self.written.lock();
        if self.written.is_set() {
            return Err(value);
        }
        // SAFETY: the lock excludes other writers, and nobody reads before the latch is set.
        unsafe { self.value.for_write().write(Some(value)) };
        self.written.set_with(&mut guard);
        Ok(())
    }

    /// The value, if it has been written. Never parks.
    #[inline]
    pub fn try_read(&self) -> Option<&T> {
        self.get().or_else(|| {
            note_failed_try(self);
            None
        })
    }

    pub(crate) fn get_mut(&mut self) -> Option<&mut T> {
        // SAFETY: nothing else borrows the cell.
        unsafe { (*self.value.for_write()).as_mut() }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: once the latch is set, the value never changes while it is shared.
        let value = || unsafe { (*self.value.for_read()).as_ref() };
        self.written.is_set().then(value).flatten()
    }

    /// Parks until the cell is written.
    #[inline]
    #[track_caller]
    pub fn read(&self) -> &T {
        self.read_until(None).expect("the wait has no deadline")
    }

    /// Parks until the cell is written, for at most `timeout`.
    #[track_caller]
    pub fn read_timeout(&self, timeout: Duration) -> Option<&T> {
        self.read_until(deadline_after(timeout))
    }

    /// Parks until the cell is written, or until `deadline`.
    #[track_caller]
    pub fn read_deadline(&self, deadline: Instant) -> Option<&T> {
        self.read_until(Some(deadline))
    }

    #[inline]
    #[track_caller]
    fn read_until(&self, deadline: Option<Instant>) -> Option<&T> {
        spend(1);
        self.written.wait(&Wait::new(&"IVar::read").until(deadline));
        self.get()
    }

    /// The value, if it has been written.
    pub fn into_inner(self) -> Option<T> {
        self.value.into_inner()
    }
}

impl<T> Default for IVar<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: fmt::Debug> fmt::Debug for IVar<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IVar").field(&self.get()).finish()
    }
}

impl<T> Operation for IVar<T> {
    fn is_ready(&self) -> bool {
        self.written.is_set()
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, _: bool) -> bool {
        self.written.enrol(enrolment, key)
    }
}

impl<T> Selectable for IVar<T> {
    type Output<'a>
        = &'a T
    where
        T: 'a;

    fn complete(&self, _: Ticket) -> &T {
        self.try_read().expect("it was ready")
    }
}
