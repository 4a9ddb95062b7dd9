//! How a thread waits for its send, read or write.

use std::cell::Cell;
use std::rc::Rc;

use rmi_runtime::raw::waiting::{Completion, Wait, abort_on_unwind, in_scheduler_context};

use crate::types::{Error, Result};

/// The tickets of one operation.
#[derive(Default)]
pub(super) struct Tickets {
    tickets: Cell<usize>,
    /// Tickets that the wire has now, and whether it has ever had one.
    in_flight: Cell<usize>,
    was_posted: Cell<bool>,
    /// What has not been posted yet never will be.
    is_withdrawn: Cell<bool>,
    failure: Cell<Option<Error>>,
    /// It is complete when the last ticket goes.
    completion: Completion,
}

/// One part of an operation. Dropping it ends that part, as a failure unless it was finished.
pub(super) struct Ticket {
    operation: Rc<Tickets>,
    is_posted: bool,
    is_finished: bool,
}

impl Tickets {
    #[inline]
    pub(super) fn ticket(self: &Rc<Self>) -> Ticket {
        self.tickets.set(self.tickets.get() + 1);
        Ticket {
            operation: Rc::clone(self),
            is_posted: false,
            is_finished: false,
        }
    }

    /// Calls `post` as the pending function, and parks until its tickets are gone.
    ///
    /// At the deadline, the tickets that have not been posted are withdrawn. If some are in flight
    /// it calls `abort`, and if that returns true it waits for them all the same (invariant 6).
    /// Like `post`, it runs in scheduler context, so that nothing that it drops parks in the engine.
    #[inline(always)]
    pub(super) fn run(
        self: &Rc<Self>,
        wait: &Wait,
        post: impl FnOnce(&Rc<Self>) -> Result<()>,
        abort: impl FnOnce() -> bool,
    ) -> Result<()> {
        let pending = || abort_on_unwind(|| self.ticket().finish(post(self)));
        if wait.deadline().is_none() {
            self.completion.start_and_wait(wait, pending);
            return self.result(false);
        }
        in_scheduler_context(pending);
        self.wait(wait, abort)
    }

    /// The same, for tickets that have been handed out already.
    #[inline(always)]
    pub(super) fn wait(&self, wait: &Wait, abort: impl FnOnce() -> bool) -> Result<()> {
        let give_up = || {
            self.is_withdrawn.set(true);
            let is_lent = self.in_flight.get() > 0 && in_scheduler_context(abort);
            if !is_lent {
                self.failure.set(Some(Error::timed_out()));
            }
            is_lent
        };
        let is_late = !self.completion.wait_or_abort(wait, None, give_up);
        self.result(is_late)
    }

    #[inline]
    fn result(&self, is_late: bool) -> Result<()> {
        let failure = self
            .failure
            .take()
            .map(|error| if is_late { Error::timed_out() } else { error });
        failure.map_or(Ok(()), |error| Err(error.sent_if(self.was_posted.get())))
    }
}

impl Ticket {
    pub(super) fn is_withdrawn(&self) -> bool {
        self.operation.is_withdrawn.get()
    }

    #[inline]
    pub(super) fn mark_posted(&mut self) {
        let operation = &self.operation;
        self.is_posted = true;
        operation.was_posted.set(true);
        operation.in_flight.set(operation.in_flight.get() + 1);
    }

    /// The operation's first failure is the one reported, and withdraws the rest of it.
    #[inline]
    pub(super) fn finish(mut self, result: Result<()>) {
        self.is_finished = true;
        if let Err(error) = result {
            self.fail(error);
        }
    }

    fn fail(&self, error: Error) {
        let operation = &self.operation;
        operation
            .failure
            .set(operation.failure.take().or(Some(error)));
        operation.is_withdrawn.set(true);
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        if !self.is_finished {
            self.fail(Error::closed());
        }
        let operation = &self.operation;
        operation
            .in_flight
            .set(operation.in_flight.get() - usize::from(self.is_posted));
        operation.tickets.set(operation.tickets.get() - 1);
        if operation.tickets.get() == 0 {
            operation.completion.complete();
        }
    }
}

#[cfg(test)]
mod tests {
    use rmi_runtime::raw::waiting::{may_park, now};

    use super::*;

    #[test]
    fn an_abort_may_not_park() {
        let _limit = rmi_testkit::time_limit();
        rmi_runtime::Runtime::new().unwrap().block_on(|| {
            let (posted, parks) = (Cell::new(None), Cell::new(true));
            let post = |operation: &Rc<Tickets>| {
                let mut ticket = operation.ticket();
                ticket.mark_posted();
                posted.set(Some(ticket));
                Ok(())
            };
            let abort = || {
                parks.set(may_park());
                posted.take().is_some()
            };
            let wait = Wait::new(&"a test").until(Some(now()));
            let result = Rc::<Tickets>::default().run(&wait, post, abort);
            assert_eq!(
                result.unwrap_err().kind(),
                crate::types::ErrorKind::TimedOut
            );
            assert!(!parks.get());
        });
    }
}
