//! A call that is under way.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rmi_runtime::raw::waiting::{
    Enrolment, Latch, Wait, note_failed_try, now, wait_any, watched_token,
};
use rmi_sync::queue::Selectable;
use rmi_sync::raw::{Operation, Ticket};

use crate::waiting::check_may_wait;
use crate::{Error, Message, Result};

// A request leaves QUEUED once, by the engine or by its caller. That decides what a failure says.
const QUEUED: u8 = 0;
const SENT: u8 = 1;
const WITHDRAWN: u8 = 2;

pub(crate) struct CallState {
    stage: AtomicU8,
    deadline: Option<Instant>,
    reply: Latch<Option<Result<Message>>>,
}

impl CallState {
    pub(crate) fn new(deadline: Option<Instant>) -> Arc<Self> {
        Arc::new(Self {
            stage: AtomicU8::new(QUEUED),
            deadline,
            reply: Latch::new(None),
        })
    }

    fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now())
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.stage.load(Relaxed) == QUEUED && !self.is_overdue()
    }

    /// Says whether the request's last packet may go.
    pub(crate) fn commit(&self) -> bool {
        self.stage
            .compare_exchange(QUEUED, SENT, Relaxed, Relaxed)
            .is_ok()
    }

    /// Only the first result counts.
    pub(crate) fn finish(&self, result: Result<Message>) {
        let mut slot = self.reply.lock();
        if !self.reply.is_set() {
            *slot = Some(result);
            self.reply.set_with(&mut slot);
        }
    }

    pub(crate) fn fail(&self, why: impl FnOnce() -> Error) {
        if !self.reply.is_set() {
            let stage = self
                .stage
                .compare_exchange(QUEUED, WITHDRAWN, Relaxed, Relaxed);
            self.finish(Err(why().sent_if(stage == Err(SENT))));
        }
    }
}

/// A call that is under way, from [`Peer::start_call`](crate::Peer::start_call).
///
/// In `select!` and `Select` it gives what [`wait`](Self::wait) does, once. Dropping it discards
/// the reply, and the request still goes.
#[must_use = "dropping a call discards its reply, and any error"]
pub struct Call(pub(crate) Arc<CallState>);

impl Call {
    pub(crate) fn failed(error: Error) -> Self {
        let state = CallState::new(None);
        state.finish(Err(error));
        Self(state)
    }

    /// Whether [`wait`](Self::wait) would return at once. Never parks.
    pub fn is_finished(&self) -> bool {
        if !self.is_ready() {
            note_failed_try(&*self.0);
        }
        self.is_ready()
    }

    /// Parks until the reply.
    ///
    /// # Errors
    /// As for [`Peer::call`](crate::Peer::call).
    #[track_caller]
    pub fn wait(self) -> Result<Message> {
        let wait = Wait::new(&"an rdma reply").until(self.0.deadline);
        while !self.0.reply.is_set() {
            if let Err(error) = check_may_wait(&wait) {
                self.0.fail(|| error);
                break;
            }
            let token = watched_token();
            wait_any(2, &wait, |enrolment| {
                self.0.reply.enrol(enrolment, 0)
                    && token
                        .as_ref()
                        .is_none_or(|token| token.enrol(enrolment, 1, false))
            });
        }
        self.take()
    }

    fn take(&self) -> Result<Message> {
        let result = self.0.reply.lock().take();
        result.unwrap_or_else(|| {
            Err(Error::invalid("the call's result has been taken already").sent_if(true))
        })
    }
}

impl Operation for Call {
    fn is_ready(&self) -> bool {
        self.0.reply.is_set() || self.0.is_overdue()
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize, _: bool) -> bool {
        self.0.reply.enrol(enrolment, key)
    }

    fn deadline(&self) -> Option<Instant> {
        self.0.deadline
    }
}

impl Selectable for Call {
    type Output<'a> = Result<Message>;

    fn complete(&self, _: Ticket) -> Result<Message> {
        self.0.fail(Error::timed_out);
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
