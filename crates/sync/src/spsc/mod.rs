//! The fastest queue: bounded, with one sender and one receiver.
//!
//! It has the methods and the errors of [`queue`], on `&mut self`. Its ends can move between
//! threads, but cannot be cloned or selected on. Nothing here parks unless it says so.
//!
//! ```
//! let (mut sender, receiver) = rmi_sync::spsc::bounded(64);
//! std::thread::spawn(move || (1..=100).try_for_each(|n| sender.send(n)));
//! assert_eq!(receiver.into_iter().sum::<u32>(), 5050);
//! ```

mod ring;

use std::fmt;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Wait, deadline_after, note_failed_try};

use crate::queue::{self, RECEIVERS, SENDERS};
pub use crate::queue::{
    RecvError, RecvTimeoutError, SendError, SendTimeoutError, TryRecvError, TrySendError,
};
use ring::{End, Turn};

/// Makes a queue that holds up to `capacity` messages, and allocates room for them.
///
/// A receiver that is parked in [`recv`](Receiver::recv) may count as having taken the next message,
/// so up to `capacity + 1` sends can succeed before it runs.
///
/// With capacity 0, a send and a receive wait for each other, and are no faster than in
/// [`queue::bounded`].
pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let (writer, reader) = ring::new(capacity);
    let (sender, receiver) = (capacity == 0).then(|| queue::bounded(0)).unzip();
    let sender = Sender {
        ring: writer,
        rendezvous: sender,
    };
    let receiver = Receiver {
        ring: reader,
        rendezvous: receiver,
    };
    (sender, receiver)
}

/// The sending end of an [`spsc`](self) queue.
pub struct Sender<T> {
    ring: End<T, SENDERS>,
    /// Stands in at capacity 0, where the ring always takes its slow path.
    rendezvous: Option<queue::Sender<T>>,
}

/// The receiving end of an [`spsc`](self) queue.
pub struct Receiver<T> {
    ring: End<T, RECEIVERS>,
    rendezvous: Option<queue::Receiver<T>>,
}

crate::queue::iter::receiver_iterators!(&mut);

impl<T> Sender<T> {
    /// Parks until the queue has taken `message`.
    ///
    /// # Errors
    /// Hands the message back if the receiver has been dropped.
    #[inline(always)]
    #[track_caller]
    pub fn send(&mut self, message: T) -> Result<(), SendError<T>> {
        let sent = self.send_until(message, None);
        sent.map_err(|error| SendError(error.into_inner()))
    }

    /// Sends if that needs no wait. Never parks.
    ///
    /// # Errors
    /// Hands the message back if the queue is full or disconnected.
    #[inline]
    pub fn try_send(&mut self, message: T) -> Result<(), TrySendError<T>> {
        match (self.ring.try_turn(), &self.rendezvous) {
            (_, Some(rendezvous)) => return rendezvous.try_send(message),
            (Ok(turn), _) => turn.write(message),
            (Err(TryRecvError::Empty), _) => {
                note_failed_try(self);
                return Err(TrySendError::Full(message));
            }
            (Err(_), _) => return Err(TrySendError::Disconnected(message)),
        }
        Ok(())
    }

    /// Parks like [`send`](Self::send), for at most `timeout`.
    ///
    /// # Errors
    /// Hands the message back if the time is up or the queue is disconnected.
    #[track_caller]
    pub fn send_timeout(
        &mut self,
        message: T,
        timeout: Duration,
    ) -> Result<(), SendTimeoutError<T>> {
        self.send_until(message, deadline_after(timeout))
    }

    /// Parks like [`send`](Self::send), until `deadline`.
    ///
    /// # Errors
    /// As for [`send_timeout`](Self::send_timeout).
    #[track_caller]
    pub fn send_deadline(
        &mut self,
        message: T,
        deadline: Instant,
    ) -> Result<(), SendTimeoutError<T>> {
        self.send_until(message, Some(deadline))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    fn send_until(
        &mut self,
        mut message: T,
        deadline: Option<Instant>,
    ) -> Result<(), SendTimeoutError<T>> {
        loop {
            if let Some(turn) = self.ring.turn() {
                turn.write(message);
                return Ok(());
            }
            std::hint::cold_path();
            if let Some(rendezvous) = &self.rendezvous {
                return send_directly(rendezvous, message, deadline);
            }
            let wait = Wait::new(&"spsc send").until(deadline);
            match self.ring.send_ahead(message, &wait) {
                Ok(()) => return Ok(()),
                Err(unsent) => message = unsent,
            }
            match self.ring.wait(&wait) {
                Ok(()) => {}
                Err(RecvTimeoutError::Timeout) => return Err(SendTimeoutError::Timeout(message)),
                Err(_) => return Err(SendTimeoutError::Disconnected(message)),
            }
        }
    }
}

#[inline(never)]
#[track_caller]
fn send_directly<T>(
    sender: &queue::Sender<T>,
    message: T,
    deadline: Option<Instant>,
) -> Result<(), SendTimeoutError<T>> {
    sender.send_until(message, deadline)
}

#[inline(never)]
#[track_caller]
fn recv_directly<T>(
    receiver: &queue::Receiver<T>,
    deadline: Option<Instant>,
) -> Result<T, RecvTimeoutError> {
    receiver.recv_until(deadline)
}

impl<T> Receiver<T> {
    /// Parks until it has a message.
    ///
    /// # Errors
    /// If the queue is empty and the sender has been dropped.
    #[inline(always)]
    #[track_caller]
    pub fn recv(&mut self) -> Result<T, RecvError> {
        self.recv_until(None).map_err(|_| RecvError)
    }

    /// Receives if that needs no wait. Never parks.
    ///
    /// # Errors
    /// If the queue is empty, and whether it is also disconnected.
    #[inline]
    pub fn try_recv(&mut self) -> Result<T, TryRecvError> {
        match &self.rendezvous {
            Some(rendezvous) => rendezvous.try_recv(),
            None => {
                let received = self.ring.try_turn().map(Turn::read);
                if let Err(TryRecvError::Empty) = received {
                    note_failed_try(self);
                }
                received
            }
        }
    }

    /// Parks like [`recv`](Self::recv), for at most `timeout`.
    ///
    /// # Errors
    /// If the time is up, or the queue is empty and disconnected.
    #[track_caller]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        self.recv_until(deadline_after(timeout))
    }

    /// Parks like [`recv`](Self::recv), until `deadline`.
    ///
    /// # Errors
    /// As for [`recv_timeout`](Self::recv_timeout).
    #[track_caller]
    pub fn recv_deadline(&mut self, deadline: Instant) -> Result<T, RecvTimeoutError> {
        self.recv_until(Some(deadline))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    fn recv_until(&mut self, deadline: Option<Instant>) -> Result<T, RecvTimeoutError> {
        loop {
            if let Some(turn) = self.ring.turn() {
                return Ok(turn.read());
            }
            match self.ring.wait(&Wait::new(&"spsc recv").until(deadline)) {
                Ok(Some(message)) => return Ok(message),
                Ok(None) => std::hint::cold_path(),
                Err(error) => {
                    std::hint::cold_path();
                    let rendezvous = self.rendezvous.as_ref().ok_or(error)?;
                    return recv_directly(rendezvous, deadline);
                }
            }
        }
    }
}

macro_rules! size_methods {
    ($($end:ident)*) => {$(
        impl<T> $end<T> {
            /// The number of messages in the queue.
            pub fn len(&self) -> usize {
                self.ring.len()
            }

            /// Whether the queue holds no message.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Whether the queue is at its capacity.
            pub fn is_full(&self) -> bool {
                self.capacity() == Some(self.len())
            }

            /// The queue's capacity, which is never `None`.
            pub fn capacity(&self) -> Option<usize> {
                Some(self.ring.capacity())
            }
        }
    )*};
}

size_methods!(Sender Receiver);

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("Sender { .. }")
    }
}
