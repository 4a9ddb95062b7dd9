//! A queue with room for at least one message.
//!
//! Each message or free slot wakes one waiter, which then tries again and may find that another
//! thread was quicker. `select` reserves "a message" or "a slot" by counting, and takes the front
//! or the back when it completes.

use std::collections::VecDeque;
use std::mem;

use rmi_runtime::raw::{Enrolment, Guard, Monitor, Wait};

use super::operation::Ticket;
use super::{RECEIVERS, RecvTimeoutError, SENDERS, SendTimeoutError, TryRecvError, TrySendError};

/// A buffer grows by itself past this many messages, and an unbounded one shrinks back.
const PLANNED_MESSAGES: usize = 4096;

pub(super) struct Buffered<T> {
    state: Monitor<State<T>, 2>,
    pub(super) capacity: Option<usize>,
}

struct State<T> {
    messages: VecDeque<T>,
    /// The capacity less the reserved slots, or 0 once the receivers have gone.
    room: usize,
    /// Messages that a `select` has reserved.
    reserved: usize,
    /// Messages ever sent, wrapping.
    sent: usize,
    /// The number of ends on each side.
    ends: [usize; 2],
}

type Locked<'a, T> = Guard<'a, State<T>, 2>;

impl<T> State<T> {
    #[inline(always)]
    fn can_go_ahead(&self, side: usize) -> bool {
        match side {
            SENDERS => self.messages.len() < self.room,
            _ => self.messages.len() > self.reserved,
        }
    }

    /// A reserved message may yet be given up, so the receivers wait for that to be settled.
    #[inline(always)]
    fn is_disconnected(&self, side: usize) -> bool {
        self.ends[1 - side] == 0 && (side == SENDERS || self.reserved == 0)
    }
}

#[inline(always)]
fn push<T>(state: &mut Locked<'_, T>, message: T) {
    state.messages.push_back(message);
    state.sent = state.sent.wrapping_add(1);
    state.wake_one(RECEIVERS, 0);
}

#[inline(always)]
fn pop<T>(state: &mut Locked<'_, T>) -> Option<T> {
    let message = state.messages.pop_front();
    state.wake_one(SENDERS, 0);
    message
}

impl<T> Buffered<T> {
    pub(super) fn new(capacity: Option<usize>) -> Self {
        let state = State {
            messages: VecDeque::with_capacity(capacity.unwrap_or(0).min(PLANNED_MESSAGES)),
            room: capacity.unwrap_or(usize::MAX),
            reserved: 0,
            sent: 0,
            ends: [1, 1],
        };
        Self {
            state: Monitor::new(state),
            capacity,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.state.lock().messages.len()
    }

    #[inline]
    pub(super) fn try_send(&self, message: T) -> Result<(), TrySendError<T>> {
        let mut state = self.state.lock();
        if state.can_go_ahead(SENDERS) {
            push(&mut state, message);
            Ok(())
        } else if state.is_disconnected(SENDERS) {
            Err(TrySendError::Disconnected(message))
        } else {
            Err(TrySendError::Full(message))
        }
    }

    #[inline]
    pub(super) fn try_recv(&self) -> Result<T, TryRecvError> {
        let mut state = self.state.lock();
        if state.can_go_ahead(RECEIVERS) {
            pop(&mut state).ok_or(TryRecvError::Empty)
        } else if state.is_disconnected(RECEIVERS) {
            Err(TryRecvError::Disconnected)
        } else {
            self.shrink(&mut state);
            Err(TryRecvError::Empty)
        }
    }

    #[inline(always)]
    pub(super) fn send(&self, message: T, wait: &Wait) -> Result<(), SendTimeoutError<T>> {
        let mut has_timed_out = false;
        loop {
            let mut state = self.state.lock();
            if state.can_go_ahead(SENDERS) {
                push(&mut state, message);
                return Ok(());
            }
            match Self::park(state, SENDERS, wait, &mut has_timed_out) {
                Ok(()) => {}
                Err(RecvTimeoutError::Timeout) => return Err(SendTimeoutError::Timeout(message)),
                Err(_) => return Err(SendTimeoutError::Disconnected(message)),
            }
        }
    }

    #[inline(always)]
    pub(super) fn recv(&self, wait: &Wait) -> Result<T, RecvTimeoutError> {
        let mut has_timed_out = false;
        loop {
            let mut state = self.state.lock();
            if state.can_go_ahead(RECEIVERS) {
                return pop(&mut state).ok_or(RecvTimeoutError::Disconnected);
            }
            self.shrink(&mut state);
            Self::park(state, RECEIVERS, wait, &mut has_timed_out)?;
        }
    }

    /// Parks until it is worth another try. A timeout gets one last try.
    #[inline(always)]
    fn park(
        state: Locked<'_, T>,
        side: usize,
        wait: &Wait,
        has_timed_out: &mut bool,
    ) -> Result<(), RecvTimeoutError> {
        std::hint::cold_path();
        if state.is_disconnected(side) {
            return Err(RecvTimeoutError::Disconnected);
        } else if *has_timed_out {
            return Err(RecvTimeoutError::Timeout);
        }
        state.hand_over(1 - side);
        *has_timed_out = state.wait(side, 0, wait).is_none();
        Ok(())
    }

    /// Halves the buffer of an unbounded queue that is empty after a burst.
    #[inline(always)]
    fn shrink(&self, state: &mut State<T>) {
        let allocated = state.messages.capacity();
        if allocated > PLANNED_MESSAGES && self.capacity.is_none() && size_of::<T>() > 0 {
            state.messages.shrink_to(allocated / 2);
        }
    }

    pub(super) fn add_end(&self, side: usize) {
        self.state.lock().ends[side] += 1;
    }

    pub(super) fn remove_end(&self, side: usize) {
        let mut state = self.state.lock();
        state.ends[side] -= 1;
        if state.ends[side] == 0 {
            state.wake_all(1 - side);
            if side == RECEIVERS {
                state.room = 0;
                let unread = mem::take(&mut state.messages);
                drop(state);
                drop(unread);
            }
        }
    }

    /// Counts the messages ever sent or received, whichever lets `side` go ahead.
    pub(super) fn arrivals(&self, side: usize) -> usize {
        let state = self.state.lock();
        match side {
            SENDERS => state.sent.wrapping_sub(state.messages.len()),
            _ => state.sent,
        }
    }

    pub(super) fn is_ready(&self, side: usize) -> bool {
        let state = self.state.lock();
        state.can_go_ahead(side) || state.is_disconnected(side)
    }

    pub(super) fn enrol<'a>(
        &'a self,
        side: usize,
        enrolment: &mut Enrolment<'a>,
        key: usize,
        only_watches: bool,
    ) -> bool {
        let mut state = self.state.lock();
        let joins = !state.can_go_ahead(side) && !state.is_disconnected(side);
        if joins {
            enrolment.join(&mut state, side, (!only_watches).then_some(0), key);
        }
        joins
    }

    #[inline(always)]
    pub(super) fn reserve(&self, side: usize) -> Option<Ticket> {
        let mut state = self.state.lock();
        if !state.can_go_ahead(side) {
            return state.is_disconnected(side).then_some(Ticket::Disconnected);
        }
        match side {
            SENDERS => state.room -= 1,
            _ => state.reserved += 1,
        }
        Some(Ticket::Reserved)
    }

    /// Ends a reservation, and returns with the lock held, unless the receivers have gone.
    #[inline(always)]
    fn unreserve(&self, side: usize) -> Option<Locked<'_, T>> {
        let mut state = self.state.lock();
        match side {
            _ if state.is_disconnected(SENDERS) => return None,
            SENDERS => state.room += 1,
            _ => state.reserved -= 1,
        }
        if state.is_disconnected(RECEIVERS) {
            state.wake_all(RECEIVERS);
        }
        Some(state)
    }

    pub(super) fn abandon(&self, side: usize) {
        if let Some(mut state) = self.unreserve(side) {
            state.wake_one(side, 0);
        }
    }

    pub(super) fn send_reserved(&self, message: T) -> Result<(), T> {
        let Some(mut state) = self.unreserve(SENDERS) else {
            return Err(message);
        };
        push(&mut state, message);
        Ok(())
    }

    #[inline]
    pub(super) fn recv_reserved(&self) -> Option<T> {
        pop(&mut self.unreserve(RECEIVERS)?)
    }
}
