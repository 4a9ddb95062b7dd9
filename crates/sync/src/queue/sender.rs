//! The sending end of a queue.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Enrolment, Wait, deadline_after, note_failed_try, spend};

use super::operation::{Operation, Ticket};
use super::{Buffered, Rendezvous, SENDERS, SendError, SendTimeoutError, TrySendError};

/// The sending end of a queue. It can be cloned and shared.
pub struct Sender<T>(pub(super) Sink<T>);

pub(super) enum Sink<T> {
    Buffered(Arc<Buffered<T>>),
    Rendezvous(Arc<Rendezvous<T>>),
}

/// Calls the same method on either kind of queue.
macro_rules! on_queue {
    ($sender:expr, $queue:ident => $call:expr) => {
        match &$sender.0 {
            Sink::Buffered($queue) => $call,
            Sink::Rendezvous($queue) => $call,
        }
    };
}

impl<T> Sender<T> {
    /// Parks until the queue has taken `message`.
    ///
    /// # Errors
    /// Hands the message back if every receiver has been dropped.
    #[inline(always)]
    #[track_caller]
    pub fn send(&self, message: T) -> Result<(), SendError<T>> {
        let sent = self.send_until(message, None);
        sent.map_err(|error| SendError(error.into_inner()))
    }

    /// Sends if that needs no wait. Never parks.
    ///
    /// # Errors
    /// Hands the message back if the queue is full or disconnected.
    #[inline]
    pub fn try_send(&self, message: T) -> Result<(), TrySendError<T>> {
        let sent = on_queue!(self, queue => queue.try_send(message));
        if let Err(TrySendError::Full(_)) = sent {
            note_failed_try(self);
        }
        sent
    }

    /// Parks like [`send`](Self::send), for at most `timeout`.
    ///
    /// # Errors
    /// Hands the message back if the time is up or the queue is disconnected.
    #[track_caller]
    pub fn send_timeout(&self, message: T, timeout: Duration) -> Result<(), SendTimeoutError<T>> {
        self.send_until(message, deadline_after(timeout))
    }

    /// Parks like [`send`](Self::send), until `deadline`.
    ///
    /// # Errors
    /// As for [`send_timeout`](Self::send_timeout).
    #[track_caller]
    pub fn send_deadline(&self, message: T, deadline: Instant) -> Result<(), SendTimeoutError<T>> {
        self.send_until(message, Some(deadline))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub(crate) fn send_until(
        &self,
        message: T,
        deadline: Option<Instant>,
    ) -> Result<(), SendTimeoutError<T>> {
        spend(1);
        on_queue!(self, queue => queue.send(message, &Wait::new(&"queue send").until(deadline)))
    }

    /// The number of messages in the queue.
    pub fn len(&self) -> usize {
        match &self.0 {
            Sink::Buffered(queue) => queue.len(),
            Sink::Rendezvous(_) => 0,
        }
    }

    /// Whether the queue holds no message.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the queue is at its capacity.
    pub fn is_full(&self) -> bool {
        self.capacity() == Some(self.len())
    }

    /// The queue's capacity, or `None` if it is unbounded.
    pub fn capacity(&self) -> Option<usize> {
        match &self.0 {
            Sink::Buffered(queue) => queue.capacity,
            Sink::Rendezvous(_) => Some(0),
        }
    }

    /// Whether both send to the same queue.
    pub fn same_channel(&self, other: &Self) -> bool {
        let address = |end: &Self| on_queue!(end, queue => Arc::as_ptr(queue).addr());
        address(self) == address(other)
    }

    /// Lets `select!` see through references and smart pointers.
    #[doc(hidden)]
    pub fn __as_sender(&self) -> &Self {
        self
    }

    /// Completes a selected send.
    #[track_caller]
    pub(super) fn complete(&self, ticket: Ticket, message: T) -> Result<(), SendError<T>> {
        match (&self.0, ticket) {
            (Sink::Buffered(queue), Ticket::Reserved) => {
                queue.send_reserved(message).map_err(SendError)
            }
            (Sink::Rendezvous(queue), Ticket::Packet(key)) => {
                match queue.send_reserved(key, message) {
                    Ok(()) => Ok(()),
                    Err(message) => self.send(message),
                }
            }
            _ => Err(SendError(message)),
        }
    }
}

impl<T> Operation for Sender<T> {
    fn is_ready(&self) -> bool {
        on_queue!(self, queue => queue.is_ready(SENDERS))
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, only_watches: bool) -> bool {
        on_queue!(self, queue => queue.enrol(SENDERS, enrolment, key, only_watches))
    }

    fn reserve(&self) -> Option<Ticket> {
        on_queue!(self, queue => queue.reserve(SENDERS))
    }

    fn arrivals(&self) -> usize {
        on_queue!(self, queue => queue.arrivals(SENDERS))
    }

    fn resume(&self, reply: usize) -> Option<Ticket> {
        match &self.0 {
            Sink::Buffered(_) => self.reserve(),
            Sink::Rendezvous(queue) => queue.resume(SENDERS, reply),
        }
    }

    fn abandon(&self, ticket: Ticket) {
        match (&self.0, ticket) {
            (Sink::Buffered(queue), Ticket::Reserved) => queue.abandon(SENDERS),
            (Sink::Rendezvous(queue), Ticket::Packet(key)) => queue.abandon(key),
            _ => {}
        }
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        on_queue!(self, queue => queue.add_end(SENDERS));
        Self(match &self.0 {
            Sink::Buffered(queue) => Sink::Buffered(Arc::clone(queue)),
            Sink::Rendezvous(queue) => Sink::Rendezvous(Arc::clone(queue)),
        })
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        on_queue!(self, queue => queue.remove_end(SENDERS));
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("Sender { .. }")
    }
}
