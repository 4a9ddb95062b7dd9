//! Handles for joining threads.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::thread::Result as Outcome;
use std::time::Duration;
use std::{fmt, panic};

use super::{ScopeState, Thread};
use crate::clock;
use crate::park::{Awaiting, Enrolment, Mode, Wait};
use crate::task::Join;

/// An event that happens once, which `select` can wait for.
pub trait Latched {
    /// Whether it has happened.
    fn has_happened(&self) -> bool;

    /// Joins its line unless it has happened, and says whether it joined.
    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize) -> bool;
}

/// The right to join a thread, as in `std::thread::JoinHandle`. Dropping it detaches the thread.
///
/// It works from threads and OS threads alike, and is also a `Future`, for any executor. No method
/// parks unless it says so.
pub struct JoinHandle<T>(pub(super) Join<T>);

/// The right to join a thread of a [`Scope`](crate::Scope). No method parks unless it says so.
pub struct ScopedJoinHandle<'scope, T>(pub(super) Join<T>, pub(super) &'scope ScopeState);

impl<T> JoinHandle<T> {
    fn note_failure_taken(&self) {}
}

impl<T> ScopedJoinHandle<'_, T> {
    /// A failure that a joiner has taken no longer fails the scope.
    fn note_failure_taken(&self) {
        self.1.excuse_failure();
    }
}

macro_rules! handle_methods {
    ($handle:ty) => {
        impl<T> $handle {
            #[inline]
            #[track_caller]
            pub(super) fn wait(self, wait: &Wait) -> Outcome<T> {
                crate::park::spend(1);
                if !self.is_finished() {
                    let task = std::ptr::from_ref(self.0.header()).addr();
                    let _awaiting = Awaiting::new(task, Mode::End, wait);
                    self.0.latch().wait(wait);
                }
                let taken = self.try_join().ok();
                taken.expect("the result was already taken by awaiting the handle")
            }

            /// Parks until the thread has finished, and returns its result.
            ///
            /// # Errors
            /// The payload of its panic. That is an [`Error`](crate::Error) if it never started.
            #[inline]
            #[track_caller]
            pub fn join(self) -> Outcome<T> {
                self.wait(&Wait::new(&"join"))
            }

            /// Parks like [`join`](Self::join), for at most `timeout`.
            ///
            /// # Errors
            /// Hands the handle back if the thread is still running.
            #[track_caller]
            pub fn join_timeout(self, timeout: Duration) -> Result<Outcome<T>, Self> {
                let wait = Wait::new(&"join").until(clock::deadline_after(timeout));
                crate::park::spend(1);
                self.0.latch().wait(&wait);
                self.try_join()
            }

            /// Like [`join`](Self::join), but never parks.
            ///
            /// # Errors
            /// Hands the handle back if the thread is still running.
            #[inline]
            pub fn try_join(mut self) -> Result<Outcome<T>, Self> {
                match self.0.try_take() {
                    Some(outcome) => Ok(outcome.inspect_err(|_| self.note_failure_taken())),
                    None => Err(self),
                }
            }

            /// Whether the thread has finished, so that joining will not park.
            pub fn is_finished(&self) -> bool {
                self.0.latch().is_set()
            }

            /// The thread's name and id.
            pub fn thread(&self) -> &Thread {
                self.0.header().thread()
            }
        }

        impl<T> Latched for $handle {
            fn has_happened(&self) -> bool {
                self.is_finished()
            }

            fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize) -> bool {
                self.0.latch().enrol(enrolment, key)
            }
        }

        impl<T> panic::UnwindSafe for $handle {}
        impl<T> panic::RefUnwindSafe for $handle {}

        impl<T> fmt::Debug for $handle {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct("JoinHandle")
                    .field("name", &self.0.header().name())
                    .field("is_finished", &self.is_finished())
                    .finish()
            }
        }
    };
}

handle_methods!(JoinHandle<T>);
handle_methods!(ScopedJoinHandle<'_, T>);

impl<T> Future for JoinHandle<T> {
    type Output = Outcome<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<T>> {
        if !self.is_finished() && self.0.register(context.waker()) {
            return Poll::Pending;
        }
        Poll::Ready(self.0.try_take().expect("polled after it was ready"))
    }
}
