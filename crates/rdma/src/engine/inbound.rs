//! What arrives on one link: packets are joined into messages, and counted against their windows.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Address;
use super::doorbell::{Command, Doorbell};
use super::packet::{Header, Kind, Status, cost};
use crate::inbox::Mailbox;
use crate::service::Job;

/// The longest reason that a failed handler's caller is given.
pub(super) const LONGEST_REASON: usize = 1024;

/// Counts the messages of one link and tag that have been received, on any thread.
pub(crate) struct Meter {
    taken: AtomicUsize,
    /// The engine hears when this much is waiting to be refunded, and finds less on its ticks.
    threshold: usize,
    doorbell: Arc<Doorbell>,
    link: Address,
    tag: u16,
}

impl Meter {
    pub(super) fn new(
        doorbell: &Arc<Doorbell>,
        link: Address,
        tag: u16,
        window: usize,
    ) -> Arc<Self> {
        Arc::new(Self {
            taken: AtomicUsize::new(0),
            threshold: window.div_ceil(4),
            doorbell: Arc::clone(doorbell),
            link,
            tag,
        })
    }

    pub(crate) fn note_taken(&self, len: usize) {
        let before = self.taken.fetch_add(cost(len), Relaxed);
        if before < self.threshold && self.threshold <= before + cost(len) {
            self.doorbell.ring(Command::Refund(self.link, self.tag));
        }
    }
}

/// Carries one reply back to its request's link. Dropping it says that the handler never ran.
pub(crate) struct Responder {
    pub(super) doorbell: Option<Arc<Doorbell>>,
    pub(super) link: Address,
    pub(super) request: Header,
    pub(super) max_message: usize,
    pub(super) window: usize,
    pub(super) unsent: Arc<AtomicUsize>,
}

impl Responder {
    /// The link's doorbell, if a window's worth of this tag's replies is waiting to leave.
    pub(crate) fn backed_up_at(&self) -> Option<Arc<Doorbell>> {
        self.doorbell
            .as_ref()
            .filter(|_| self.unsent.load(Relaxed) >= self.window)
            .cloned()
    }

    pub(crate) fn answer(mut self, status: Status, reply: Vec<u8>) {
        match (reply.len(), self.max_message) {
            (len, most) if len > most => self.fail(&format!(
                "its reply has {len} bytes, and max_message is {most}"
            )),
            _ => self.post(status, reply),
        }
    }

    pub(crate) fn fail(mut self, reason: &str) {
        self.post(
            Status::Failed,
            reason[..reason.floor_char_boundary(LONGEST_REASON)].into(),
        );
    }

    fn post(&mut self, status: Status, reply: Vec<u8>) {
        if let Some(doorbell) = self.doorbell.take() {
            self.unsent.fetch_add(reply.len(), Relaxed);
            let header = Header {
                kind: Kind::Reply,
                detail: status as u16,
                ..self.request
            };
            doorbell.ring(Command::Reply(
                self.link,
                header,
                reply,
                cost(self.request.len as usize),
            ));
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.post(Status::ShuttingDown, Vec::new());
    }
}

#[derive(Default)]
pub(crate) struct Arrivals {
    /// The start of a message, and its whole length.
    partial: Option<(Vec<u8>, u32)>,
    /// What has arrived and has not been refunded or answered.
    held: usize,
    pub(super) outlet: Option<(Arc<Mailbox>, Arc<Meter>)>,
    /// For requests: the bytes of the replies that have not left, and who waits for them to.
    pub(super) unsent: Arc<AtomicUsize>,
    deferred: VecDeque<Job>,
}

impl Arrivals {
    /// The refund of the messages that have been received, if there are any.
    fn take_refund(&mut self, tag: u16) -> Option<Header> {
        let taken = &self.outlet.as_ref()?.1.taken;
        let taken = (taken.load(Relaxed) > 0).then(|| taken.swap(0, Relaxed))?;
        self.held -= taken;
        Some(Header {
            tag,
            len: taken as u32,
            ..Header::of(Kind::Refund)
        })
    }

    fn resume(&mut self, most: usize, window: usize) {
        if !self.deferred.is_empty() && self.unsent.load(Relaxed) < window {
            self.deferred
                .drain(..most.min(self.deferred.len()))
                .for_each(Job::submit);
        }
    }
}

pub(crate) struct Inbound {
    window: usize,
    max_message: usize,
    flows: FxHashMap<(Kind, u16), Arrivals>,
}

/// A whole message, and the flow that it came in.
type Joined<'a> = (Vec<u8>, &'a mut Arrivals);

impl Inbound {
    pub(crate) fn new(window: usize, max_message: usize) -> Self {
        Self {
            window,
            max_message,
            flows: FxHashMap::default(),
        }
    }

    /// Takes a packet of a message, a request or a reply. An error is a breach of the protocol.
    pub(crate) fn join(
        &mut self,
        header: Header,
        body: &[u8],
    ) -> Result<Option<Joined<'_>>, &'static str> {
        let (flow, len) = (
            self.flows.entry((header.kind, header.tag)).or_default(),
            header.len as usize,
        );
        let is_reply = header.kind == Kind::Reply;
        let mut bytes = match flow.partial.take() {
            _ if len
                > self
                    .max_message
                    .max(if is_reply { LONGEST_REASON } else { 0 }) =>
            {
                return Err("too long a message");
            }
            _ if header.is_first => Vec::with_capacity(len),
            Some((bytes, whole)) if whole == header.len => bytes,
            _ => return Err("a part of no message"),
        };
        if bytes.len() + body.len() > len {
            return Err("a message that runs past its length");
        }
        bytes.extend_from_slice(body);
        if bytes.len() < len {
            flow.partial = Some((bytes, header.len));
            return Ok(None);
        }
        if !is_reply {
            if flow.held >= self.window {
                return Err("a message beyond the window");
            }
            flow.held += cost(len);
        }
        Ok(Some((bytes, flow)))
    }

    /// For a reply that has left, whose request took `cost` from the window.
    pub(super) fn note_answered(&mut self, reply: Header, cost: usize) {
        let flow = self.flows.entry((Kind::Request, reply.tag)).or_default();
        flow.held -= cost;
        flow.unsent.fetch_sub(reply.len as usize, Relaxed);
        // Two for one, so that the pace picks up, and not all, which would only be deferred again.
        flow.resume(2, self.window);
    }

    pub(super) fn defer(&mut self, job: Job) {
        let flow = self
            .flows
            .entry((Kind::Request, job.request.tag()))
            .or_default();
        flow.deferred.push_back(job);
        flow.resume(1, self.window);
    }

    /// In case the handlers that were resumed wait for those that were not.
    pub(super) fn resume_all(&mut self) {
        self.flows
            .values_mut()
            .for_each(|flow| flow.resume(usize::MAX, self.window));
    }

    pub(super) fn take_refund(&mut self, tag: u16) -> Option<Header> {
        self.flows.get_mut(&(Kind::Message, tag))?.take_refund(tag)
    }

    pub(super) fn take_all_refunds(&mut self) -> impl Iterator<Item = Header> {
        self.flows
            .iter_mut()
            .filter_map(|(&(_, tag), flow)| flow.take_refund(tag))
    }
}
