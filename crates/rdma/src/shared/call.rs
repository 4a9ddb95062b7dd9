//! The state of a call, which its caller and its engine share.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rmi_runtime::raw::waiting::{Latch, now};

use super::{CountedCall, Message};
use crate::types::{Error, Result};

// A request leaves QUEUED once, by the engine or by its caller. That decides what a failure says.
const QUEUED: u8 = 0;
const SENT: u8 = 1;
const WITHDRAWN: u8 = 2;

pub(crate) struct CallState {
    stage: AtomicU8,
    pub(crate) deadline: Option<Instant>,
    pub(crate) reply: Latch<Option<Result<Message>>>,
    /// `None` for a call that failed before it was queued.
    pub(crate) counted: Option<CountedCall>,
}

impl CallState {
    pub(crate) fn new(deadline: Option<Instant>, counted: Option<CountedCall>) -> Arc<Self> {
        Arc::new(Self {
            stage: AtomicU8::new(QUEUED),
            deadline,
            counted,
            reply: Latch::new(None),
        })
    }

    pub(crate) fn is_overdue(&self) -> bool {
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
            // First, so that whoever sees the result finds it counted.
            let reply_bytes = result.as_ref().ok().map(|reply| reply.len());
            self.counted.iter().for_each(|it| it.end(reply_bytes));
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

impl Drop for CallState {
    fn drop(&mut self) {
        if !self.reply.is_set() {
            self.counted.iter().for_each(|it| it.end(None));
        }
    }
}
