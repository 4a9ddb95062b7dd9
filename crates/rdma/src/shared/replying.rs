//! The way of a reply from its handler's thread back to its request's channel.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Budget, ChannelId, Command, Doorbell, Receipt};
use crate::types::Terms;
use crate::types::packet::{LONGEST_REASON, OVERHEAD_BYTES, Status};

/// How far the handlers that are running may hold a request back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    New,
    /// Only as far as no reply has to be discarded.
    Overdue,
    /// Not at all, in case they wait for it.
    Stuck,
}

/// The replies of one channel and tag.
pub(crate) struct ReplyPath {
    pub(super) doorbell: Arc<Doorbell>,
    pub(crate) channel: ChannelId,
    pub(crate) tag: u16,
    terms: Terms,
    pub(super) budget: Arc<Budget>,
    /// The bytes of the long ones that have not left. A short one fits in its request's cost.
    unsent: AtomicUsize,
}

impl ReplyPath {
    pub(crate) fn new(
        (doorbell, channel): (&Arc<Doorbell>, ChannelId),
        tag: u16,
        terms: Terms,
        budget: &Arc<Budget>,
    ) -> Arc<Self> {
        Arc::new(Self {
            doorbell: Arc::clone(doorbell),
            channel,
            tag,
            terms,
            budget: Arc::clone(budget),
            unsent: AtomicUsize::new(0),
        })
    }

    /// Whether a window's worth of this tag's replies waits to leave.
    pub(super) fn is_full(&self) -> bool {
        self.unsent.load(Relaxed) >= self.terms.tag_window
    }

    /// Whether too many of the peer's replies wait to leave, or will when the running handlers have ended.
    pub(super) fn is_peer_behind(&self, urgency: Urgency) -> bool {
        let unsent = self.budget.unsent_replies.load(Relaxed);
        let foreseen = unsent + self.budget.expected_replies.load(Relaxed);
        unsent >= self.terms.account_bytes()
            || match urgency {
                Urgency::New => foreseen >= self.terms.account_bytes(),
                Urgency::Overdue => foreseen >= self.terms.reply_bytes(),
                Urgency::Stuck => false,
            }
    }

    fn count(&self, len: usize, change: fn(&AtomicUsize, usize) -> usize) {
        if len > OVERHEAD_BYTES {
            change(&self.unsent, len);
            change(&self.budget.unsent_replies, len);
        }
    }
}

/// A reply that counts as unsent, and holds its request's cost, until this is dropped.
pub(crate) struct OutgoingReply {
    pub(crate) path: Arc<ReplyPath>,
    pub(crate) call: u32,
    pub(crate) status: Status,
    len: usize,
    _receipt: Receipt,
}

impl Drop for OutgoingReply {
    fn drop(&mut self) {
        self.path
            .count(self.len, |count, len| count.fetch_sub(len, Relaxed));
    }
}

/// Carries one reply. Dropping it says that the handler never ran.
pub(crate) struct Responder {
    pub(crate) path: Arc<ReplyPath>,
    pub(crate) call: u32,
    /// Until the reply.
    receipt: Option<Receipt>,
}

impl Responder {
    pub(crate) fn new(path: &Arc<ReplyPath>, call: u32, receipt: Receipt) -> Self {
        let (path, receipt) = (Arc::clone(path), Some(receipt));
        Self {
            path,
            call,
            receipt,
        }
    }

    pub(crate) fn refuse(mut self, status: Status) {
        self.post(status, Vec::new());
    }

    pub(super) fn answer(mut self, mut reply: Vec<u8>) {
        let (len, ReplyPath { terms, budget, .. }) = (reply.len(), &*self.path);
        if len > terms.max_message {
            let most = terms.max_message;
            self.fail(&format!(
                "its reply has {len} bytes, and max_message is {most}"
            ));
        } else if len > OVERHEAD_BYTES && budget.unsent_replies.load(Relaxed) >= terms.reply_bytes()
        {
            self.refuse(Status::Discarded);
        } else {
            reply.shrink_to(len + OVERHEAD_BYTES);
            self.post(Status::Done, reply);
        }
    }

    pub(super) fn fail(mut self, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(LONGEST_REASON)];
        self.post(Status::Failed, reason.into());
    }

    fn post(&mut self, status: Status, bytes: Vec<u8>) {
        if let Some(_receipt) = self.receipt.take() {
            let (path, call, len) = (Arc::clone(&self.path), self.call, bytes.len());
            path.count(len, |count, len| count.fetch_add(len, Relaxed));
            let reply = OutgoingReply {
                path,
                call,
                status,
                len,
                _receipt,
            };
            self.path.doorbell.ring(Command::Reply(reply, bytes));
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.post(Status::ShuttingDown, Vec::new());
    }
}
