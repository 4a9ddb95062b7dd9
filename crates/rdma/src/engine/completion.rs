//! How a thread waits for its send, read or write.

use std::cell::Cell;
use std::rc::Rc;

use rmi_runtime::raw::{LocalEvent, Monitor, Wait, abort_on_unwind, in_scheduler_context};

use crate::{Error, Result};

pub(super) struct Completion {
    tickets: Cell<usize>,
    /// Tickets that the wire has now, and whether it has ever had one.
    in_flight: Cell<usize>,
    was_posted: Cell<bool>,
    /// What has not been posted yet never will be.
    is_withdrawn: Cell<bool>,
    failure: Cell<Option<Error>>,
    /// The lockless i-structure, which is set when the last ticket goes.
    done: LocalEvent,
    /// That has no timed wait, so a thread with a deadline waits here first.
    timed: Monitor<()>,
    is_timed: Cell<bool>,
}

/// One part of an operation. Dropping it ends that part, as a failure unless it was finished.
pub(super) struct Ticket {
    completion: Rc<Completion>,
    is_posted: bool,
    is_finished: bool,
}

impl Default for Completion {
    fn default() -> Self {
        Self {
            tickets: Cell::new(0),
            in_flight: Cell::new(0),
            was_posted: Cell::new(false),
            is_withdrawn: Cell::new(false),
            failure: Cell::new(None),
            done: LocalEvent::default(),
            timed: Monitor::new(()),
            is_timed: Cell::new(false),
        }
    }
}

impl Completion {
    pub(super) fn ticket(self: &Rc<Self>) -> Ticket {
        self.tickets.set(self.tickets.get() + 1);
        Ticket {
            completion: Rc::clone(self),
            is_posted: false,
            is_finished: false,
        }
    }

    /// Calls `post` as the pending function, and parks until its tickets are gone.
    ///
    /// At the deadline, the tickets that have not been posted are withdrawn. If some are in flight
    /// it calls `abort`, and if that returns true it waits for them all the same (invariant 6).
    /// Like `post`, it runs in scheduler context, so that nothing that it drops parks in the engine.
    #[inline]
    pub(super) fn run(
        self: &Rc<Self>,
        wait: &Wait,
        post: impl FnOnce(&Rc<Self>) -> Result<()>,
        abort: impl FnOnce() -> bool,
    ) -> Result<()> {
        let pending = || abort_on_unwind(|| self.ticket().finish(post(self)));
        let mut is_late = false;
        if wait.deadline().is_none() {
            self.done.wait_after(wait, pending);
        } else {
            self.is_timed.set(true);
            in_scheduler_context(pending);
            while self.tickets.get() > 0 && !wait.is_over() {
                self.timed.lock().wait(0, 0, wait);
            }
            is_late = self.tickets.get() > 0;
            if is_late {
                self.is_withdrawn.set(true);
                if self.in_flight.get() > 0 && abort_on_unwind(|| in_scheduler_context(abort)) {
                    self.done.wait(wait);
                } else {
                    self.failure.set(Some(Error::timed_out()));
                }
            }
        }
        let failure = self
            .failure
            .take()
            .map(|error| if is_late { Error::timed_out() } else { error });
        failure.map_or(Ok(()), |error| Err(error.sent_if(self.was_posted.get())))
    }
}

impl Ticket {
    pub(super) fn is_withdrawn(&self) -> bool {
        self.completion.is_withdrawn.get()
    }

    pub(super) fn mark_posted(&mut self) {
        let completion = &self.completion;
        self.is_posted = true;
        completion.was_posted.set(true);
        completion.in_flight.set(completion.in_flight.get() + 1);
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
        let completion = &self.completion;
        completion
            .failure
            .set(completion.failure.take().or(Some(error)));
        completion.is_withdrawn.set(true);
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        if !self.is_finished {
            self.fail(Error::closed());
        }
        let completion = &self.completion;
        completion
            .in_flight
            .set(completion.in_flight.get() - usize::from(self.is_posted));
        completion.tickets.set(completion.tickets.get() - 1);
        if completion.tickets.get() == 0 {
            completion.done.set();
            if completion.is_timed.get() {
                completion.timed.lock().wake_all(0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rmi_runtime::raw::{may_park, now};

    use super::*;

    #[test]
    fn an_abort_may_not_park() {
        let _limit = rmi_testkit::time_limit();
        rmi_runtime::Runtime::new().unwrap().block_on(|| {
            let (posted, parks) = (Cell::new(None), Cell::new(true));
            let post = |completion: &Rc<Completion>| {
                let mut ticket = completion.ticket();
                ticket.mark_posted();
                posted.set(Some(ticket));
                Ok(())
            };
            let abort = || {
                parks.set(may_park());
                posted.take().is_some()
            };
            let wait = Wait::new(&"a test").until(Some(now()));
            let result = Rc::<Completion>::default().run(&wait, post, abort);
            assert_eq!(result.unwrap_err().kind(), crate::ErrorKind::TimedOut);
            assert!(!parks.get());
        });
    }
}
