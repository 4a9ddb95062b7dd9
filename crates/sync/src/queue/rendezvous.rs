//! A queue of capacity 0.
//!
//! Whoever comes second claims a waiter of the other side, and the two share a *packet*. A plain
//! sender leaves its message in a packet before it parks. A sender in `select` has no message yet,
//! so its packet is a promise, which the receiver waits for.

use std::collections::VecDeque;

use rmi_runtime::raw::waiting::{Enrolment, Guard, Monitor, Wait, is_os_thread, may_park};
use slab::Slab;

use super::operation::Ticket;
use super::{RECEIVERS, RecvTimeoutError, SENDERS, SendTimeoutError, TryRecvError, TrySendError};

/// Notes and replies are one more than a packet's key, or this.
const NO_PACKET: usize = 0;

enum Packet<T> {
    Full(T),
    Promised,
    /// One side of a promise has backed out. The other removes the packet.
    Broken,
}

struct State<T> {
    packets: Slab<Packet<T>>,
    /// Full packets whose receivers backed out, which the next receivers get.
    orphans: VecDeque<usize>,
    /// For each side, the waiters that it has ever had, wrapping.
    arrivals: [usize; 2],
    /// The number of ends on each side.
    ends: [usize; 2],
}

type Locked<'a, T> = Guard<'a, State<T>, 2>;

pub(super) struct Rendezvous<T>(Monitor<State<T>, 2>);

/// Claims a waiting receiver, and gives it a promise.
fn pair_with_receiver<T>(state: &mut Locked<'_, T>) -> Option<usize> {
    let key = state.packets.vacant_key();
    state.wake_one(RECEIVERS, key + 1)?;
    Some(state.packets.insert(Packet::Promised))
}

/// Claims a waiting sender, and returns its packet, which is a promise if it is in a `select`.
fn pair_with_sender<T>(state: &mut Locked<'_, T>, takes_promise: bool) -> Option<usize> {
    state.orphans.pop_front().or_else(|| {
        let key = state.packets.vacant_key();
        let accept = |note| takes_promise || note != NO_PACKET;
        Some(match state.wake_first(SENDERS, key + 1, accept)? {
            NO_PACKET => state.packets.insert(Packet::Promised),
            note => note - 1,
        })
    })
}

fn is_ready<T>(state: &Locked<'_, T>, side: usize) -> bool {
    let has_orphan = side == RECEIVERS && !state.orphans.is_empty();
    has_orphan || state.has_waiter(1 - side) || state.ends[1 - side] == 0
}

impl<T> State<T> {
    fn count_arrival(&mut self, side: usize) {
        self.arrivals[side] = self.arrivals[side].wrapping_add(1);
    }
}

impl<T> Packet<T> {
    fn into_message(self) -> Option<T> {
        match self {
            Self::Full(message) => Some(message),
            _ => None,
        }
    }
}

impl<T> Rendezvous<T> {
    pub(super) fn new() -> Self {
        Self(Monitor::new(State {
            packets: Slab::new(),
            orphans: VecDeque::new(),
            arrivals: [0, 0],
            ends: [1, 1],
        }))
    }

    /// Hands the message back, with the lock held, if no receiver is waiting.
    fn offer(&self, message: T) -> Result<(), (T, Locked<'_, T>)> {
        let mut state = self.0.lock();
        match pair_with_receiver(&mut state) {
            Some(key) => state.packets[key] = Packet::Full(message),
            None => return Err((message, state)),
        }
        Ok(())
    }

    pub(super) fn try_send(&self, message: T) -> Result<(), TrySendError<T>> {
        self.offer(message)
            .map_err(|(message, state)| match state.ends[RECEIVERS] {
                0 => TrySendError::Disconnected(message),
                _ => TrySendError::Full(message),
            })
    }

    pub(super) fn send(&self, message: T, wait: &Wait) -> Result<(), SendTimeoutError<T>> {
        let Err((message, mut state)) = self.offer(message) else {
            return Ok(());
        };
        if state.ends[RECEIVERS] == 0 {
            return Err(SendTimeoutError::Disconnected(message));
        }
        let key = state.packets.insert(Packet::Full(message));
        state.count_arrival(SENDERS);
        state.hand_over(RECEIVERS);
        let reply = state.wait(SENDERS, key + 1, wait);
        if reply.is_some_and(|reply| reply != NO_PACKET) {
            return Ok(());
        }
        let packet = self.0.lock().packets.remove(key);
        let message = packet.into_message().expect("no receiver has this packet");
        Err(match reply {
            None => SendTimeoutError::Timeout(message),
            Some(_) => SendTimeoutError::Disconnected(message),
        })
    }

    pub(super) fn try_recv(&self) -> Result<T, TryRecvError> {
        loop {
            let mut state = self.0.lock();
            // Waiting for a promise would be a switch on a reactor (invariant 7).
            let Some(key) = pair_with_sender(&mut state, is_os_thread()) else {
                return Err(match state.ends[SENDERS] {
                    0 => TryRecvError::Disconnected,
                    _ => TryRecvError::Empty,
                });
            };
            if let Some(message) = self.collect(state, key, &Wait::new(&"queue recv")) {
                return Ok(message);
            }
        }
    }

    pub(super) fn recv(&self, wait: &Wait) -> Result<T, RecvTimeoutError> {
        loop {
            let mut state = self.0.lock();
            let key = match pair_with_sender(&mut state, may_park()) {
                Some(key) => key,
                None if state.ends[SENDERS] == 0 => return Err(RecvTimeoutError::Disconnected),
                None => {
                    state.count_arrival(RECEIVERS);
                    state.hand_over(SENDERS);
                    let reply = state.wait(RECEIVERS, NO_PACKET, wait);
                    let Some(key) = reply.ok_or(RecvTimeoutError::Timeout)?.checked_sub(1) else {
                        continue;
                    };
                    state = self.0.lock();
                    key
                }
            };
            if let Some(message) = self.collect(state, key, wait) {
                return Ok(message);
            }
        }
    }

    /// Takes a packet's message, once its sender has kept its promise. `None` if it backed out.
    fn collect<'a>(&'a self, mut state: Locked<'a, T>, key: usize, wait: &Wait) -> Option<T> {
        while matches!(state.packets[key], Packet::Promised) {
            state.watch(RECEIVERS, &wait.until(None));
            state = self.0.lock();
        }
        state.packets.remove(key).into_message()
    }

    pub(super) fn add_end(&self, side: usize) {
        self.0.lock().ends[side] += 1;
    }

    pub(super) fn remove_end(&self, side: usize) {
        let mut state = self.0.lock();
        state.ends[side] -= 1;
        if state.ends[side] == 0 {
            state.wake_all(1 - side);
        }
    }

    /// Counts the waiters that `side` could ever have paired with.
    pub(super) fn arrivals(&self, side: usize) -> usize {
        self.0.lock().arrivals[1 - side]
    }

    pub(super) fn is_ready(&self, side: usize) -> bool {
        is_ready(&self.0.lock(), side)
    }

    pub(super) fn enrol<'a>(
        &'a self,
        side: usize,
        enrolment: &mut Enrolment<'a>,
        key: usize,
        only_watches: bool,
    ) -> bool {
        let mut state = self.0.lock();
        if is_ready(&state, side) {
            return false;
        }
        if !only_watches {
            // A new waiter makes the other side ready.
            state.count_arrival(side);
            state.wake_watchers(1 - side);
        }
        enrolment.join(&mut state, side, (!only_watches).then_some(NO_PACKET), key);
        true
    }

    pub(super) fn reserve(&self, side: usize) -> Option<Ticket> {
        let mut state = self.0.lock();
        let key = match side {
            SENDERS => pair_with_receiver(&mut state),
            _ => pair_with_sender(&mut state, may_park()),
        };
        let disconnected = || (state.ends[1 - side] == 0).then_some(Ticket::Disconnected);
        key.map(Ticket::Packet).or_else(disconnected)
    }

    pub(super) fn resume(&self, side: usize, reply: usize) -> Option<Ticket> {
        let paired = reply.checked_sub(1).map(Ticket::Packet);
        paired.or_else(|| self.reserve(side))
    }

    pub(super) fn abandon(&self, key: usize) {
        let mut state = self.0.lock();
        match state.packets[key] {
            Packet::Promised => {
                state.packets[key] = Packet::Broken;
                state.wake_watchers(RECEIVERS);
            }
            Packet::Broken => drop(state.packets.remove(key)),
            Packet::Full(_) => {
                if state.wake_one(RECEIVERS, key + 1).is_none() {
                    state.orphans.push_back(key);
                }
            }
        }
    }

    /// Keeps a promise. Hands the message back if its receiver has backed out.
    pub(super) fn send_reserved(&self, key: usize, message: T) -> Result<(), T> {
        let mut state = self.0.lock();
        if matches!(state.packets[key], Packet::Broken) {
            state.packets.remove(key);
            return Err(message);
        }
        state.packets[key] = Packet::Full(message);
        state.wake_watchers(RECEIVERS);
        Ok(())
    }

    pub(super) fn recv_reserved(&self, key: usize, wait: &Wait) -> Option<T> {
        self.collect(self.0.lock(), key, wait)
    }
}
