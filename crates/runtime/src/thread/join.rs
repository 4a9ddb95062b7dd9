//! Handles for joining threads.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::thread::Result as Outcome;
use std::time::Duration;
use std::{fmt, panic};

use crate::sys::clock;
use crate::task::{Done, Header, Join, ScopeState};
use crate::wait::{Awaiting, Enrolment, Latched, Mode, Thread, Wait, note_failed_try, spend};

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

#[inline(never)]
fn await_end(task: &Header, done: &Done, wait: Wait) {
    let _awaiting = Awaiting::new(std::ptr::from_ref(task).addr(), Mode::End, &wait);
    done.wait(&wait);
}

macro_rules! handle_methods {
    ($handle:ty) => {
        impl<T> $handle {
            #[inline]
            #[track_caller]
            pub(super) fn wait(self, wait: &Wait) -> Outcome<T> {
                spend(1);
                if !self.0.done().has_ended() {
                    await_end(self.0.header(), self.0.done(), *wait);
                }
                let taken = self.take().ok();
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
                spend(1);
                self.0.done().wait(&wait);
                self.take()
            }

            /// Like [`join`](Self::join), but never parks.
            ///
            /// # Errors
            /// Hands the handle back if the thread is still running.
            #[inline]
            pub fn try_join(self) -> Result<Outcome<T>, Self> {
                self.take().inspect_err(|it| note_failed_try(it.0.header()))
            }

            #[inline]
            fn take(mut self) -> Result<Outcome<T>, Self> {
                match self.0.try_take() {
                    Some(outcome) => Ok(outcome.inspect_err(|_| self.note_failure_taken())),
                    None => Err(self),
                }
            }

            /// Whether the thread has finished, so that joining will not park.
            pub fn is_finished(&self) -> bool {
                if !self.has_happened() {
                    note_failed_try(self.0.header());
                }
                self.has_happened()
            }

            /// The thread's name and id.
            pub fn thread(&self) -> &Thread {
                self.0.header().thread()
            }
        }

        impl<T> Latched for $handle {
            fn has_happened(&self) -> bool {
                self.0.done().has_ended()
            }

            fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize) -> bool {
                self.0.done().enrol(enrolment, key)
            }
        }

        impl<T> panic::UnwindSafe for $handle {}
        impl<T> panic::RefUnwindSafe for $handle {}

        impl<T> fmt::Debug for $handle {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct("JoinHandle")
                    .field("name", &self.0.header().name())
                    .field("is_finished", &self.has_happened())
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
        if !self.0.done().has_ended() && self.0.done().register(context.waker()) {
            return Poll::Pending;
        }
        Poll::Ready(self.0.try_take().expect("polled after it was ready"))
    }
}
