//! What waits to leave on one link.
//!
//! Each kind and tag is a *flow*, whose messages go one after the other. The flows take turns, a
//! packet each, so that none can starve another.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::gate::{Charge, Gate};
use super::packet::{BODY_BYTES, Header, Kind};
use super::ticket::Ticket;
use crate::Error;
use crate::call::CallState;

pub(super) enum Owner {
    Sender(Ticket, Charge),
    Caller(Arc<CallState>),
    /// With what the request took from the peer's window.
    Replier(usize),
}

struct Parcel {
    header: Header,
    bytes: Vec<u8>,
    sent: usize,
    owner: Owner,
}

struct Flow {
    parcels: VecDeque<Parcel>,
    gate: Rc<Gate>,
}

/// A call from when it is queued until its reply, even if its caller has left.
pub(super) struct Awaited {
    pub(super) state: Arc<CallState>,
    _charge: Charge,
}

impl Drop for Awaited {
    fn drop(&mut self) {
        self.state.fail(Error::closed);
    }
}

pub(super) struct Outbound {
    window: usize,
    flows: FxHashMap<(Kind, u16), Flow>,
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

    fn flow(&mut self, key: (Kind, u16)) -> &mut Flow {
        self.flows.entry(key).or_insert_with(|| Flow {
            parcels: VecDeque::new(),
            gate: Gate::new(self.window),
        })
    }

    pub(super) fn gate(&mut self, kind: Kind, tag: u16) -> Rc<Gate> {
        Rc::clone(&self.flow((kind, tag)).gate)
    }

    pub(super) fn message_gate(&self, tag: u16) -> Option<&Gate> {
        Some(&self.flows.get(&(Kind::Message, tag))?.gate)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub(super) fn push(&mut self, header: Header, bytes: Vec<u8>, owner: Owner) {
        let (key, len) = ((header.kind, header.tag), bytes.len() as u32);
        let parcels = &mut self.flow(key).parcels;
        parcels.push_back(Parcel {
            header: Header { len, ..header },
            bytes,
            sent: 0,
            owner,
        });
        if parcels.len() == 1 {
            self.turns.push_back(key);
        }
    }

    pub(super) fn push_call(
        &mut self,
        header: Header,
        bytes: Vec<u8>,
        state: &Arc<CallState>,
        charge: Charge,
    ) {
        self.last_call = self.last_call.wrapping_add(1);
        while self.calls.contains_key(&self.last_call) {
            self.last_call = self.last_call.wrapping_add(1);
        }
        let call = self.last_call;
        self.calls.insert(
            call,
            Awaited {
                state: Arc::clone(state),
                _charge: charge,
            },
        );
        self.push(
            Header { call, ..header },
            bytes,
            Owner::Caller(Arc::clone(state)),
        );
    }

    /// Gives `post` the next packet, with its parcel's owner if it is the last. A parcel that has
    /// been withdrawn is dropped instead, and the receiver drops its start at the next first packet.
    pub(super) fn pop(&mut self, post: impl FnOnce(Header, &[u8], Option<Owner>)) {
        let Some(key) = self.turns.pop_front() else {
            return;
        };
        let parcels = &mut self.flows.get_mut(&key).expect("flows stay").parcels;
        let mut parcel = parcels
            .pop_front()
            .expect("a flow with a turn has a parcel");
        let (start, end) = (
            parcel.sent,
            parcel.bytes.len().min(parcel.sent + BODY_BYTES),
        );
        let (header, is_last) = (
            Header {
                is_first: start == 0,
                ..parcel.header
            },
            end == parcel.bytes.len(),
        );
        match &parcel.owner {
            Owner::Sender(ticket, _) if ticket.is_withdrawn() => {}
            Owner::Caller(call) if !call.is_wanted() || is_last && !call.commit() => {
                call.fail(Error::timed_out);
                self.calls.remove(&header.call);
            }
            _ if is_last => post(header, &parcel.bytes[start..], Some(parcel.owner)),
            _ => {
                post(header, &parcel.bytes[start..end], None);
                parcel.sent = end;
                parcels.push_front(parcel);
            }
        }
        if !parcels.is_empty() {
            self.turns.push_back(key);
        }
    }

    pub(super) fn fail(&mut self, why: &Error) {
        self.calls
            .values()
            .for_each(|call| call.state.fail(|| why.clone()));
        for parcel in self
            .flows
            .values_mut()
            .flat_map(|flow| flow.parcels.drain(..))
        {
            if let Owner::Sender(ticket, _) = parcel.owner {
                ticket.finish(Err(why.clone()));
            }
        }
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        self.flows.values().for_each(|flow| flow.gate.remove());
    }
}
