//! What `select` needs from the things that it waits for.

use std::time::Instant;

use rmi_runtime::raw::waiting::{Enrolment, Latched};
use rmi_runtime::{CancelToken, JoinHandle, ScopedJoinHandle};

/// An operation that has been chosen, and can no longer be taken by another thread.
#[derive(Clone, Copy)]
pub enum Ticket {
    /// A message or a slot is reserved, or an event has happened.
    Reserved,
    /// The other side has gone.
    Disconnected,
    /// The key of a rendezvous's packet.
    Packet(usize),
    /// A timer's message.
    Due(Instant),
}

/// The defaults suit an event that happens once.
pub trait Operation {
    /// Whether [`reserve`](Self::reserve) would succeed.
    fn is_ready(&self) -> bool;

    /// Joins the operation's line unless it is ready, and says whether it joined. A caller that
    /// `only_watches` will not reserve.
    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, only_watches: bool) -> bool;

    /// Chooses the operation if it is ready.
    fn reserve(&self) -> Option<Ticket> {
        self.is_ready().then_some(Ticket::Reserved)
    }

    /// Like [`reserve`](Self::reserve), after this operation's line has woken the caller.
    fn resume(&self, _reply: usize) -> Option<Ticket> {
        self.reserve()
    }

    /// Gives up a ticket.
    fn abandon(&self, _ticket: Ticket) {}

    /// A count that changes whenever the operation may have become ready, if it can also stop being
    /// ready.
    fn arrivals(&self) -> usize {
        0
    }

    /// The address and the size of the operation behind any pointers. Two operations share an address
    /// only if one is inside the other, as a queue can be in an `IVar`, which is then larger.
    fn extent(&self) -> (usize, usize) {
        (std::ptr::from_ref(self).addr(), size_of_val(self))
    }

    /// When the operation becomes ready by itself.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}

/// Something that `recv` in [`select!`](super::select) and [`Select`](super::Select) can wait for.
///
/// | Type | Ready when | Gives |
/// | --- | --- | --- |
/// | [`Receiver<T>`](super::Receiver) | it has a message or is disconnected | `Result<T, RecvError>` |
/// | [`oneshot::Reader<T>`](crate::oneshot::Reader) | the same | `Result<T, RecvError>` |
/// | [`IVar<T>`](crate::IVar) | it is written | `&T` |
/// | [`JoinHandle`], [`ScopedJoinHandle`] | the thread has finished | `()`; then call `join` |
/// | [`CancelToken`] | it is cancelled | `()` |
///
/// `rmi::rdma`'s `Call` and `Inbox` are selectable too, as are references and smart pointers to any
/// of these. Only `rmi` implements this trait.
pub trait Selectable: Operation {
    /// What receiving gives.
    type Output<'a>
    where
        Self: 'a;

    #[doc(hidden)]
    fn complete(&self, ticket: Ticket) -> Self::Output<'_>;

    /// Lets `select!` see through references and smart pointers.
    #[doc(hidden)]
    fn __as_selectable(&self) -> &Self {
        self
    }
}

macro_rules! select_on_event {
    ($($event:ty $(where $parameter:ident)?;)*) => {$(
        impl<$($parameter)?> Operation for $event {
            fn is_ready(&self) -> bool {
                self.has_happened()
            }

            fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, _: bool) -> bool {
                Latched::enrol(self, enrolment, key)
            }
        }

        impl<$($parameter)?> Selectable for $event {
            type Output<'a> = () where Self: 'a;

            fn complete(&self, _: Ticket) {}
        }
    )*};
}

select_on_event! {
    JoinHandle<T> where T;
    ScopedJoinHandle<'_, T> where T;
    CancelToken;
}

macro_rules! select_through {
    ($($pointer:ty),*) => {$(
        impl<S: Selectable> Operation for $pointer {
            fn is_ready(&self) -> bool {
                S::is_ready(self)
            }

            fn enrol<'a>(&'a self, into: &mut Enrolment<'a>, key: usize, watches: bool) -> bool {
                S::enrol(self, into, key, watches)
            }

            fn reserve(&self) -> Option<Ticket> {
                S::reserve(self)
            }

            fn resume(&self, reply: usize) -> Option<Ticket> {
                S::resume(self, reply)
            }

            fn abandon(&self, ticket: Ticket) {
                S::abandon(self, ticket);
            }

            fn arrivals(&self) -> usize {
                S::arrivals(self)
            }

            fn extent(&self) -> (usize, usize) {
                S::extent(self)
            }

            fn deadline(&self) -> Option<Instant> {
                S::deadline(self)
            }
        }

        impl<S: Selectable> Selectable for $pointer {
            type Output<'a> = S::Output<'a> where Self: 'a;

            #[track_caller]
            fn complete(&self, ticket: Ticket) -> S::Output<'_> {
                S::complete(self, ticket)
            }
        }
    )*};
}

select_through!(&S, &mut S, Box<S>, std::rc::Rc<S>, std::sync::Arc<S>);
