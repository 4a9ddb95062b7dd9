//! The requests that have arrived on one channel, until their replies have left.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::waiting::now;
use rustc_hash::FxHashMap;

use super::outbound::KEPT_FLOWS;
use crate::shared::{Job, ReplyPath};
use crate::types::packet::{CANCELLABLE, Header};

/// On each tick this many of a tag's requests begin even if the handlers that run would hold them back.
const OVERDUE_PER_TICK: usize = 16;

struct Flow {
    path: Arc<ReplyPath>,
    /// Those that wait for replies to leave.
    deferred: VecDeque<Job>,
}

impl Flow {
    fn resume(&mut self, most: usize) {
        for _ in 0..most {
            match self.deferred.pop_front_if(|job| !job.must_wait()) {
                Some(job) => job.submit(),
                None => break,
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Requests {
    /// By tag.
    flows: FxHashMap<u16, Flow>,
    deferred: usize,
    /// Those whose handlers follow their callers, by id.
    watched: FxHashMap<u32, (CancelToken, Option<Instant>)>,
}

impl Requests {
    pub(super) fn path(
        &mut self,
        tag: u16,
        new: impl FnOnce() -> Arc<ReplyPath>,
    ) -> &Arc<ReplyPath> {
        let new = || Flow {
            path: new(),
            deferred: VecDeque::new(),
        };
        &self.flows.entry(tag).or_insert_with(new).path
    }

    /// The handler's token and deadline, if the request asks for them.
    pub(super) fn watch(&mut self, request: Header) -> (Option<CancelToken>, Option<Instant>) {
        if !request.has(CANCELLABLE) {
            return (None, None);
        }
        let left = Duration::from_millis(request.time_ms.into());
        let (token, deadline) = (CancelToken::new(), (!left.is_zero()).then(|| now() + left));
        self.watched.insert(request.call, (token.clone(), deadline));
        (Some(token), deadline)
    }

    pub(super) fn cancel(&mut self, call: u32) {
        self.watched
            .remove(&call)
            .inspect(|(token, _)| token.cancel());
    }

    /// The handler has returned. Threads that it has left behind keep its token, uncancelled.
    pub(super) fn note_handled(&mut self, call: u32) {
        self.watched.remove(&call);
    }

    pub(super) fn note_answered(&mut self, tag: u16) {
        if self.deferred > 0 {
            // Two for one, so that the pace picks up, and not all, which would only be deferred again.
            self.change(tag, |flow| flow.resume(2));
        }
    }

    pub(super) fn defer(&mut self, job: Job) {
        self.change(job.request.tag, |flow| {
            flow.deferred.push_back(job);
            flow.resume(1);
        });
    }

    fn change(&mut self, tag: u16, f: impl FnOnce(&mut Flow)) {
        if let Some(flow) = self.flows.get_mut(&tag) {
            self.deferred -= flow.deferred.len();
            f(flow);
            self.deferred += flow.deferred.len();
        }
    }

    pub(super) fn tick(&mut self) {
        let now = now();
        self.watched.retain(|_, (token, deadline)| {
            let is_late = deadline.is_some_and(|deadline| deadline <= now);
            is_late.then(|| token.cancel()).is_none()
        });
        for flow in self.flows.values_mut().filter(|it| !it.deferred.is_empty()) {
            let before = flow.deferred.len();
            let first = flow.deferred.iter_mut().take(OVERDUE_PER_TICK);
            first.for_each(|job| job.is_overdue = true);
            flow.resume(before);
            self.deferred -= before - flow.deferred.len();
        }
        if self.flows.len() > KEPT_FLOWS {
            self.flows
                .retain(|_, flow| Arc::strong_count(&flow.path) > 1);
        }
    }
}

/// The conversation is over, so no caller waits any more.
impl Drop for Requests {
    fn drop(&mut self) {
        self.watched.values().for_each(|(token, _)| token.cancel());
    }
}
