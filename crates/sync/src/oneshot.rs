//! The i-structure in two halves, made by [`oneshot()`]. Nothing here parks unless it says so.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Enrolment, Latch, Wait, deadline_after, note_failed_try, spend};

use crate::queue::operation::{Operation, Selectable, Ticket};
pub use crate::queue::{RecvError, RecvTimeoutError, TryRecvError};

/// Makes a write-once cell in two halves. The reader takes the value, or gets an error if the
/// writer is dropped without writing.
///
/// ```
/// let (writer, reader) = rmi_sync::oneshot();
/// std::thread::spawn(move || writer.write("done"));
/// assert_eq!(reader.read(), Ok("done"));
/// ```
pub fn oneshot<T>() -> (Writer<T>, Reader<T>) {
    let cell = Arc::new(Latch::new(None));
    (Writer(Arc::clone(&cell)), Reader(cell))
}

/// The latch is set by the write, or by the drop of either half.
type Shared<T> = Arc<Latch<Option<T>>>;

/// The writing half of a [`oneshot()`].
pub struct Writer<T>(Shared<T>);

/// The reading half of a [`oneshot()`]. It can be selected on.
pub struct Reader<T>(Shared<T>);

impl<T> Writer<T> {
    /// Writes the value and wakes the reader. Never parks.
    ///
    /// # Errors
    /// Hands `value` back if the reader has been dropped.
    pub fn write(self, value: T) -> Result<(), T> {
        let mut slot = self.0.lock();
        if self.0.is_set() {
            return Err(value);
        }
        *slot = Some(value);
        self.0.set_with(&mut slot);
        Ok(())
    }

    /// Whether the reader has been dropped. Never parks.
    pub fn is_disconnected(&self) -> bool {
        self.0.is_set()
    }
}

impl<T> Reader<T> {
    /// Parks until the value is written.
    ///
    /// # Errors
    /// If the writer was dropped, or the value has already been taken.
    #[track_caller]
    pub fn read(self) -> Result<T, RecvError> {
        self.read_until(None).map_err(|_| RecvError)
    }

    /// Takes the value if it has been written. Never parks.
    ///
    /// # Errors
    /// `Empty`, or `Disconnected` where [`read`](Self::read) fails.
    pub fn try_read(&self) -> Result<T, TryRecvError> {
        if !self.0.is_set() {
            note_failed_try(&*self.0);
            return Err(TryRecvError::Empty);
        }
        self.0.lock().take().ok_or(TryRecvError::Disconnected)
    }

    /// Parks until the value is written, for at most `timeout`.
    ///
    /// # Errors
    /// `Timeout`, or `Disconnected` where [`read`](Self::read) fails.
    #[track_caller]
    pub fn read_timeout(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        self.read_until(deadline_after(timeout))
    }

    /// Parks until the value is written, or until `deadline`.
    ///
    /// # Errors
    /// As for [`read_timeout`](Self::read_timeout).
    #[track_caller]
    pub fn read_deadline(&self, deadline: Instant) -> Result<T, RecvTimeoutError> {
        self.read_until(Some(deadline))
    }

    #[track_caller]
    fn read_until(&self, deadline: Option<Instant>) -> Result<T, RecvTimeoutError> {
        spend(1);
        self.0.wait(&Wait::new(&"oneshot read").until(deadline));
        self.try_read().map_err(|error| match error {
            TryRecvError::Empty => RecvTimeoutError::Timeout,
            TryRecvError::Disconnected => RecvTimeoutError::Disconnected,
        })
    }
}

fn close<T>(cell: &Shared<T>) {
    if !cell.is_set() {
        cell.set();
    }
}

impl<T> Drop for Writer<T> {
    fn drop(&mut self) {
        close(&self.0);
    }
}

impl<T> Drop for Reader<T> {
    fn drop(&mut self) {
        close(&self.0);
    }
}

impl<T> fmt::Debug for Writer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("Writer { .. }")
    }
}

impl<T> fmt::Debug for Reader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("Reader { .. }")
    }
}

impl<T> Operation for Reader<T> {
    fn is_ready(&self) -> bool {
        self.0.is_set()
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, _: bool) -> bool {
        self.0.enrol(enrolment, key)
    }
}

impl<T> Selectable for Reader<T> {
    type Output<'a>
        = Result<T, RecvError>
    where
        T: 'a;

    fn complete(&self, _: Ticket) -> Result<T, RecvError> {
        self.try_read().map_err(|_| RecvError)
    }
}
