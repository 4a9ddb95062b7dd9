//! The lockless i-structure.

use std::cell::OnceCell;
use std::fmt;

use rmi_runtime::raw::waiting::{LocalEvent, Wait, note_failed_try, spend};

/// An [`IVar`](crate::IVar) for one reactor, which needs no lock and no atomic instruction.
///
/// It is made for completions. The reader starts its request in a *pending function*, which runs
/// when the reader has already stopped, and a poller on the same reactor writes the result. It
/// has no timed read, since a request that borrows the reader's memory must be waited for.
///
/// ```
/// use rmi_sync::LocalIVar;
/// use std::rc::Rc;
/// # use rmi_runtime as rmi;
///
/// rmi::Runtime::new()?.block_on(|| {
///     let status = Rc::new(LocalIVar::new());
///     let completion = Rc::clone(&status);
///     let post = || drop(rmi::spawn_local(move || completion.write(0)));
///     assert_eq!(*status.read_with(post), 0);
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
///
/// It cannot leave its reactor:
///
/// ```compile_fail,E0277
/// let status = rmi_sync::LocalIVar::<i32>::new();
/// rmi_runtime::spawn(move || status.write(0));
/// ```
pub struct LocalIVar<T> {
    value: OnceCell<T>,
    written: LocalEvent,
}

impl<T> LocalIVar<T> {
    /// An empty cell.
    #[inline]
    pub fn new() -> Self {
        Self {
            value: OnceCell::new(),
            written: LocalEvent::default(),
        }
    }

    /// Writes the cell and wakes its readers. Never parks.
    ///
    /// # Errors
    /// Hands `value` back if the cell was already written.
    #[inline]
    pub fn write(&self, value: T) -> Result<(), T> {
        self.value.set(value)?;
        self.written.set();
        Ok(())
    }

    /// The value, if it has been written. Never parks.
    #[inline]
    pub fn try_read(&self) -> Option<&T> {
        self.value.get().or_else(|| {
            note_failed_try(self);
            None
        })
    }

    /// Parks until the cell is written.
    ///
    /// # Panics
    /// If the cell is empty and the caller is not a thread.
    #[inline]
    #[track_caller]
    pub fn read(&self) -> &T {
        spend(1);
        self.written.wait(&Wait::new(&"LocalIVar::read"));
        self.try_read().expect("the event follows the write")
    }

    /// Parks until the cell is written, and calls `pending` as soon as this thread has stopped.
    ///
    /// `pending` runs in scheduler context, on the reactor's own stack, so it must not park. It
    /// may write the cell at once, and then the thread goes on without waiting for a turn. It is
    /// not called if the cell has been written already.
    ///
    /// # Panics
    /// With `pending`'s panic, or if the cell is empty and the caller is not a thread.
    #[inline]
    #[track_caller]
    pub fn read_with(&self, pending: impl FnOnce()) -> &T {
        spend(1);
        self.written
            .wait_after(&Wait::new(&"LocalIVar::read"), pending);
        self.try_read().expect("the event follows the write")
    }

    /// The value, if it has been written.
    pub fn into_inner(self) -> Option<T> {
        self.value.into_inner()
    }
}

impl<T> Default for LocalIVar<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: fmt::Debug> fmt::Debug for LocalIVar<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalIVar").field(&self.value.get()).finish()
    }
}
