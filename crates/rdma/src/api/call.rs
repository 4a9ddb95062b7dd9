//! A call that is under way.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use rmi_runtime::raw::waiting::{Enrolment, Wait, doing, note_failed_try, wait_any, watched_token};
use rmi_sync::queue::Selectable;
use rmi_sync::raw::{Operation, Ticket};

use crate::engine::Canceller;
use crate::shared::{CallState, Message};
use crate::types::{Error, Result, check_may_wait};

/// A call that is under way, from [`Peer::start_call`](crate::Peer::start_call).
///
/// In `select!` and `Select` it gives what [`wait`](Self::wait) does, once. Dropping it discards
/// the reply, and the request still goes.
#[must_use = "dropping a call discards its reply, and any error"]
pub struct Call {
    pub(super) state: Arc<CallState>,
    /// If the handler is to hear that the caller has stopped waiting.
    pub(super) canceller: Option<Canceller>,
}

impl Call {
    pub(crate) fn failed(error: Error) -> Self {
        let state = CallState::new(None, None);
        state.finish(Err(error));
        Self {
            state,
            canceller: None,
        }
    }

    /// Fails the call, unless it has its result.
    pub(super) fn give_up(&self, why: impl FnOnce() -> Error) {
        if !self.state.reply.is_set() {
            self.state.fail(why);
            self.canceller.iter().for_each(Canceller::cancel);
        }
    }

    /// Whether [`wait`](Self::wait) would return at once. Never parks.
    pub fn is_finished(&self) -> bool {
        if !self.is_ready() {
            note_failed_try(&*self.state);
        }
        self.is_ready()
    }

    /// Parks until the reply.
    ///
    /// # Errors
    /// As for [`Peer::call`](crate::Peer::call).
    #[track_caller]
    pub fn wait(self) -> Result<Message> {
        self.wait_in_place()
    }

    #[track_caller]
    pub(super) fn wait_in_place(&self) -> Result<Message> {
        let wait = Wait::new(&"an rdma reply").until(self.state.deadline);
        while !self.state.reply.is_set() {
            if let Err(error) = check_may_wait(&wait) {
                self.give_up(|| error);
                break;
            }
            let token = watched_token();
            let describe = |f: &mut fmt::Formatter<'_>| self.describe(f);
            doing(describe, || {
                wait_any(2, &wait, |enrolment| {
                    self.state.reply.enrol(enrolment, 0)
                        && token
                            .as_ref()
                            .is_none_or(|token| token.enrol(enrolment, 1, false))
                })
            });
        }
        self.take()
    }

    /// For a dump.
    pub(crate) fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state
            .counted
            .iter()
            .try_for_each(|it| write!(f, "{it}"))
    }

    fn take(&self) -> Result<Message> {
        let result = self.state.reply.lock().take();
        result.unwrap_or_else(|| {
            Err(Error::invalid("the call's result has been taken already").sent_if(true))
        })
    }
}

impl Operation for Call {
    fn is_ready(&self) -> bool {
        self.state.reply.is_set() || self.state.is_overdue()
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, _: bool) -> bool {
        self.state.reply.enrol(enrolment, key)
    }

    fn deadline(&self) -> Option<Instant> {
        self.state.deadline
    }
}

impl Selectable for Call {
    type Output<'a> = Result<Message>;

    fn complete(&self, _: Ticket) -> Result<Message> {
        self.give_up(Error::timed_out);
        self.take()
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("is_finished", &self.is_ready())
            .finish()
    }
}
