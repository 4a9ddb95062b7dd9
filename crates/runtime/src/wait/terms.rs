//! What a wait is for, where it was begun, and when it ends.

use std::panic::Location;
use std::time::Instant;

use crate::switch::Reason;
use crate::sys::clock;

/// The terms of one wait.
#[derive(Clone, Copy)]
pub struct Wait {
    pub(crate) reason: Reason,
    pub(crate) at: &'static Location<'static>,
    pub(crate) deadline: Option<Instant>,
}

impl Wait {
    /// A wait without a deadline, at the caller's location.
    #[inline(always)]
    #[track_caller]
    pub fn new(reason: Reason) -> Self {
        Self {
            reason,
            at: Location::caller(),
            deadline: None,
        }
    }

    /// Sets the deadline.
    #[inline(always)]
    pub fn until(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    /// The deadline.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether the deadline has passed.
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| deadline <= clock::now())
    }

    /// Passes the fields on by value, so that callers can keep a `Wait` in registers.
    #[inline(always)]
    pub(crate) fn refuse(&self) -> ! {
        #[cold]
        fn refuse(reason: Reason, at: &Location<'_>) -> ! {
            panic!(
                "{reason} at {at} would park in scheduler context (a poller, a pending function \
                 or a panic hook), which must not block; use a try_ form, or spawn a task"
            )
        }
        refuse(self.reason, self.at)
    }
}
