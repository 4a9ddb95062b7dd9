//! The receiving end of a queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Enrolment, Wait, deadline_after, note_failed_try, spend};

use super::operation::{Operation, Selectable, Ticket};
use super::{Buffered, RECEIVERS, Rendezvous, Select, Timer};
use super::{RecvError, RecvTimeoutError, TryRecvError};

/// The receiving end of a queue. It can be cloned and shared, and each message goes to one
/// receiver.
pub struct Receiver<T>(pub(super) Source<T>);

pub(super) enum Source<T> {
    Buffered(Arc<Buffered<T>>),
    Rendezvous(Arc<Rendezvous<T>>),
    /// `T` is `Instant`, and the function says so.
    Timer(Arc<Timer>, fn(Instant) -> T),
    Never,
}

super::iter::receiver_iterators!(&);

impl<T> Receiver<T> {
    /// Parks until it has a message.
    ///
    /// # Errors
    /// If the queue is empty and every sender has been dropped.
    #[inline(always)]
    #[track_caller]
    pub fn recv(&self) -> Result<T, RecvError> {
        self.recv_until(None).map_err(|_| RecvError)
    }

    /// Receives if that needs no wait. Never parks.
    ///
    /// # Errors
    /// If the queue is empty, and whether it is also disconnected.
    #[inline]
    pub fn try_recv(&self) -> Result<T, TryRecvError> {
        let received = match &self.0 {
            Source::Buffered(queue) => queue.try_recv(),
            Source::Rendezvous(queue) => queue.try_recv(),
            Source::Timer(timer, message) => timer.take().map(message).ok_or(TryRecvError::Empty),
            Source::Never => Err(TryRecvError::Empty),
        };
        if let Err(TryRecvError::Empty) = received {
            note_failed_try(self);
        }
        received
    }

    /// Parks like [`recv`](Self::recv), for at most `timeout`.
    ///
    /// # Errors
    /// If the time is up, or the queue is empty and disconnected.
    #[track_caller]
    pub fn recv_timeout(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        self.recv_until(deadline_after(timeout))
    }

    /// Parks like [`recv`](Self::recv), until `deadline`.
    ///
    /// # Errors
    /// As for [`recv_timeout`](Self::recv_timeout).
    #[track_caller]
    pub fn recv_deadline(&self, deadline: Instant) -> Result<T, RecvTimeoutError> {
        self.recv_until(Some(deadline))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub(crate) fn recv_until(&self, deadline: Option<Instant>) -> Result<T, RecvTimeoutError> {
        spend(1);
        match &self.0 {
            Source::Buffered(queue) => queue.recv(&Wait::new(&"queue recv").until(deadline)),
            _ => self.recv_unbuffered(&Wait::new(&"queue recv").until(deadline)),
        }
    }

    #[inline(never)]
    fn recv_unbuffered(&self, wait: &Wait) -> Result<T, RecvTimeoutError> {
        if let Source::Rendezvous(queue) = &self.0 {
            return queue.recv(wait);
        }
        let mut select = Select::new();
        select.recv(self);
        let selected = select.select_until(wait).ok_or(RecvTimeoutError::Timeout)?;
        Ok(selected.recv(self)?)
    }

    /// The number of messages in the queue.
    pub fn len(&self) -> usize {
        match &self.0 {
            Source::Buffered(queue) => queue.len(),
            Source::Timer(timer, _) => usize::from(timer.is_due()),
            Source::Rendezvous(_) | Source::Never => 0,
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
            Source::Buffered(queue) => queue.capacity,
            Source::Timer(..) => Some(1),
            Source::Rendezvous(_) | Source::Never => Some(0),
        }
    }

    /// Whether both receive from the same queue.
    pub fn same_channel(&self, other: &Self) -> bool {
        let address = |end: &Self| match &end.0 {
            Source::Buffered(queue) => Arc::as_ptr(queue).addr(),
            Source::Rendezvous(queue) => Arc::as_ptr(queue).addr(),
            Source::Timer(timer, _) => Arc::as_ptr(timer).addr(),
            Source::Never => 0,
        };
        address(self) == address(other)
    }
}

impl<T> Operation for Receiver<T> {
    fn is_ready(&self) -> bool {
        match &self.0 {
            Source::Buffered(queue) => queue.is_ready(RECEIVERS),
            Source::Rendezvous(queue) => queue.is_ready(RECEIVERS),
            Source::Timer(timer, _) => timer.is_due(),
            Source::Never => false,
        }
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, only_watches: bool) -> bool {
        match &self.0 {
            Source::Buffered(queue) => queue.enrol(RECEIVERS, enrolment, key, only_watches),
            Source::Rendezvous(queue) => queue.enrol(RECEIVERS, enrolment, key, only_watches),
            Source::Timer(..) | Source::Never => true,
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn reserve(&self) -> Option<Ticket> {
        match &self.0 {
            Source::Buffered(queue) => queue.reserve(RECEIVERS),
            _ => self.reserve_unbuffered(),
        }
    }

    fn resume(&self, reply: usize) -> Option<Ticket> {
        match &self.0 {
            Source::Rendezvous(queue) => queue.resume(RECEIVERS, reply),
            _ => self.reserve(),
        }
    }

    fn abandon(&self, ticket: Ticket) {
        match (&self.0, ticket) {
            (Source::Buffered(queue), Ticket::Reserved) => queue.abandon(RECEIVERS),
            (Source::Rendezvous(queue), Ticket::Packet(key)) => queue.abandon(key),
            (Source::Timer(timer, _), Ticket::Due(due)) => timer.put_back(due),
            _ => {}
        }
    }

    fn arrivals(&self) -> usize {
        match &self.0 {
            Source::Buffered(queue) => queue.arrivals(RECEIVERS),
            Source::Rendezvous(queue) => queue.arrivals(RECEIVERS),
            Source::Timer(..) | Source::Never => 0,
        }
    }

    fn deadline(&self) -> Option<Instant> {
        match &self.0 {
            Source::Timer(timer, _) => timer.due(),
            _ => None,
        }
    }
}

impl<T> Selectable for Receiver<T> {
    type Output<'a>
        = Result<T, RecvError>
    where
        T: 'a;

    #[inline]
    #[track_caller]
    fn complete(&self, ticket: Ticket) -> Result<T, RecvError> {
        match (&self.0, ticket) {
            (Source::Buffered(queue), Ticket::Reserved) => queue.recv_reserved().ok_or(RecvError),
            _ => self.complete_unbuffered(ticket),
        }
    }
}

impl<T> Receiver<T> {
    #[inline(never)]
    fn reserve_unbuffered(&self) -> Option<Ticket> {
        match &self.0 {
            Source::Rendezvous(queue) => queue.reserve(RECEIVERS),
            Source::Timer(timer, _) => timer.take().map(Ticket::Due),
            Source::Buffered(_) | Source::Never => None,
        }
    }

    #[inline(never)]
    #[track_caller]
    fn complete_unbuffered(&self, ticket: Ticket) -> Result<T, RecvError> {
        match (&self.0, ticket) {
            (Source::Rendezvous(queue), Ticket::Packet(key)) => {
                let wait = Wait::new(&"queue recv");
                let promised = queue.recv_reserved(key, &wait);
                promised.map_or_else(|| queue.recv(&wait).map_err(|_| RecvError), Ok)
            }
            (Source::Timer(_, message), Ticket::Due(due)) => Ok(message(due)),
            _ => Err(RecvError),
        }
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        Self(match &self.0 {
            Source::Buffered(queue) => {
                queue.add_end(RECEIVERS);
                Source::Buffered(Arc::clone(queue))
            }
            Source::Rendezvous(queue) => {
                queue.add_end(RECEIVERS);
                Source::Rendezvous(Arc::clone(queue))
            }
            Source::Timer(timer, message) => Source::Timer(Arc::clone(timer), *message),
            Source::Never => Source::Never,
        })
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        match &self.0 {
            Source::Buffered(queue) => queue.remove_end(RECEIVERS),
            Source::Rendezvous(queue) => queue.remove_end(RECEIVERS),
            Source::Timer(..) | Source::Never => {}
        }
    }
}
