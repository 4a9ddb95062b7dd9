//! The requests that have arrived on one channel, until their replies have left.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::waiting::now;
use rustc_hash::FxHashMap;

use super::outbound::KEPT_FLOWS;
use crate::shared::{Job, ReplyPath, Urgency};
use crate::types::packet::{CANCELLABLE, Header};

/// On each tick this many of a tag's requests become more urgent.
const OVERDUE_PER_TICK: usize = 16;

/// A tag's requests are stuck if they have waited this long, and none was answered meanwhile.
const STUCK_AFTER: Duration = Duration::from_secs(1);

struct Flow {
    path: Arc<ReplyPath>,
    /// Those that wait for replies to leave.
    deferred: VecDeque<Job>,
    /// The first tick that found them since the last answer.
    waiting_since: Option<Instant>,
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
            waiting_since: None,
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
            self.change(tag, |flow| {
                flow.waiting_since = None;
                flow.resume(2);
            });
        }
    }

    pub(super) fn defer(&mut self, job: Job) {
        self.change(job.request.tag, |flow| {
            flow.waiting_since
                .take_if(|_| flow.deferred.is_empty() && job.urgency == Urgency::New);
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
            let urgency = match now - *flow.waiting_since.get_or_insert(now) < STUCK_AFTER {
                true => Urgency::Overdue,
                false => Urgency::Stuck,
            };
            let first = flow.deferred.iter_mut().take(OVERDUE_PER_TICK);
            first.for_each(|job| job.urgency = urgency.max(job.urgency));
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
