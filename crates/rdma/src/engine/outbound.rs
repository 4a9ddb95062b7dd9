//! What waits to leave on one channel.
//!
//! Each kind and tag is a *flow*, whose messages go one after the other. The flows take turns, a
//! packet each, so that none can starve another.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use rmi_runtime::raw::waiting::now;
use rustc_hash::FxHashMap;

use super::allowance::Spent;
use super::gate::{Charge, Gate};
use super::stream::Stream;
use super::ticket::Ticket;
use crate::shared::{CallState, OutgoingReply};
use crate::types::Error;
use crate::types::packet::{ABORTED, BODY_BYTES, CANCELLABLE, FIRST, Header, Kind};

/// Beyond this many, the flows of a channel are forgotten while they are idle.
pub(super) const KEPT_FLOWS: usize = 256;

/// What lets a message or a request go: room in its tag's window, and in the peer's budget.
pub(super) struct Permit {
    pub(super) window: Charge,
    pub(super) budget: Spent,
}

impl Permit {
    /// The receiver gives both back.
    fn hand_over(self) {
        self.window.hand_over();
        self.budget.hand_over();
    }
}

/// What an owner has in an `Option` is handed over with the first packet.
pub(super) enum Owner {
    Sender(Ticket, Option<Permit>),
    Caller(Arc<CallState>, Option<Spent>),
    Replier(OutgoingReply),
}

struct Parcel {
    header: Header,
    bytes: Vec<u8>,
    sent: usize,
    owner: Owner,
}

impl Parcel {
    /// Tells the receiver to drop what it has of it.
    fn abort(&self, stream: &mut Stream) {
        if self.sent > 0 {
            stream.push(
                Header {
                    flags: ABORTED,
                    ..self.header
                },
                &[],
                None,
            );
        }
    }
}

pub(super) struct Flow {
    parcels: VecDeque<Parcel>,
    pub(super) gate: Rc<Gate>,
}

/// Whatever a call's handler may use until it has answered.
pub(crate) type Kept = Box<dyn Send>;

/// A call from when it is queued until its reply, even if its caller has left.
pub(super) struct Awaited {
    pub(super) state: Arc<CallState>,
    pub(super) tag: u16,
    pub(super) _held: (Charge, Option<Kept>),
}

impl Drop for Awaited {
    fn drop(&mut self) {
        self.state.fail(Error::closed);
    }
}

pub(super) struct Outbound {
    window: usize,
    pub(super) flows: FxHashMap<(Kind, u16), Flow>,
    /// The flows that have parcels.
    turns: VecDeque<(Kind, u16)>,
    pub(super) calls: FxHashMap<u32, Awaited>,
    last_call: u32,
}

impl Outbound {
    pub(super) fn new(window: usize) -> Self {
        Self {
            window,
            flows: FxHashMap::default(),
            turns: VecDeque::new(),
            calls: FxHashMap::default(),
            last_call: 0,
        }
    }

    pub(super) fn flow(&mut self, key: (Kind, u16)) -> &mut Flow {
        self.flows.entry(key).or_insert_with(|| Flow {
            parcels: VecDeque::new(),
            gate: Gate::new(self.window),
        })
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub(super) fn push(&mut self, header: Header, bytes: Vec<u8>, owner: Owner) {
        let (key, len) = ((header.kind, header.tag), bytes.len() as u32);
        let parcels = &mut self.flow(key).parcels;
        let header = Header { len, ..header };
        parcels.push_back(Parcel {
            header,
            bytes,
            sent: 0,
            owner,
        });
        if parcels.len() == 1 {
            self.turns.push_back(key);
        }
    }

    /// Returns the call's id.
    pub(super) fn push_call(
        &mut self,
        header: Header,
        bytes: Vec<u8>,
        awaited: Awaited,
        spent: Spent,
    ) -> u32 {
        self.last_call = self.last_call.wrapping_add(1);
        while self.calls.contains_key(&self.last_call) {
            self.last_call = self.last_call.wrapping_add(1);
        }
        let (call, owner) = (
            self.last_call,
            Owner::Caller(Arc::clone(&awaited.state), Some(spent)),
        );
        self.calls.insert(call, awaited);
        self.push(Header { call, ..header }, bytes, owner);
        call
    }

    /// Moves the next packet to `stream`, or drops a parcel that has been withdrawn. Returns a reply whose
    /// last packet this was.
    pub(super) fn pop(&mut self, stream: &mut Stream) -> Option<OutgoingReply> {
        let key = self.turns.pop_front()?;
        let flow = self.flows.get_mut(&key).expect("a flow with a turn stays");
        let mut parcel = flow
            .parcels
            .pop_front()
            .expect("a flow with a turn has a parcel");
        let (start, end) = (
            parcel.sent,
            parcel.bytes.len().min(parcel.sent + BODY_BYTES),
        );
        let (mut header, is_last) = (parcel.header, end == parcel.bytes.len());
        header.flags |= if start == 0 { FIRST } else { 0 };
        let is_withdrawn = match &mut parcel.owner {
            Owner::Sender(ticket, _) if ticket.is_withdrawn() => true,
            Owner::Sender(_, permit) => {
                permit.take().into_iter().for_each(Permit::hand_over);

                false
            }
            Owner::Caller(call, _) if !call.is_wanted() || is_last && !call.commit() => {
                call.fail(Error::timed_out);
                self.calls.remove(&header.call);
                true
            }
            Owner::Caller(call, spent) => {
                spent.take().into_iter().for_each(Spent::hand_over);
                if let Some(deadline) = call.deadline.filter(|_| header.has(CANCELLABLE)) {
                    // Rounded up, so that the handler's comes after the caller's. 0 means none.
                    let left = deadline.saturating_duration_since(now()).as_millis() + 1;
                    header.time_ms = left.try_into().unwrap_or(0);
                }
                false
            }
            Owner::Replier(_) => false,
        };
        let (body, mut answered) = (&parcel.bytes[start..end], None);
        match parcel.owner {
            _ if is_withdrawn => parcel.abort(stream),
            _ if !is_last => {
                stream.push(header, body, None);
                parcel.sent = end;
                flow.parcels.push_front(parcel);
            }
            Owner::Sender(ticket, _) => stream.push(header, body, Some(ticket)),
            Owner::Caller(..) => stream.push(header, body, None),
            Owner::Replier(reply) => {
                stream.push(header, body, None);
                answered = Some(reply);
            }
        }
        if !flow.parcels.is_empty() {
            self.turns.push_back(key);
        }
        answered
    }

    /// Fails the sends whose last packet has not been numbered. Their messages never arrive.
    pub(super) fn return_sends(&mut self, stream: &mut Stream, why: &Error) {
        for key in std::mem::take(&mut self.turns) {
            if key.0 != Kind::Message {
                self.turns.push_back(key);
                continue;
            }
            for parcel in self.flow(key).parcels.drain(..) {
                parcel.abort(stream);
                if let Owner::Sender(ticket, _) = parcel.owner {
                    ticket.finish(Err(why.clone()));
                }
            }
        }
    }

    pub(super) fn forget_idle_flows(&mut self) {
        if self.flows.len() > KEPT_FLOWS {
            self.flows.retain(|_, flow| {
                let is_used = flow.gate.is_in_use() || Rc::strong_count(&flow.gate) > 1;
                is_used || !flow.parcels.is_empty()
            });
        }
    }

    /// For the end of the conversation: the tags that have messages not known to have been received.
    pub(super) fn gaps(&self) -> impl Iterator<Item = u16> {
        let charged = self.flows.iter().filter(|(_, flow)| flow.gate.is_charged());
        charged.filter_map(|(&(kind, tag), _)| (kind == Kind::Message).then_some(tag))
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        self.flows.values().for_each(|flow| flow.gate.remove());
    }
}
