//! A queue with room for at least one message.
//!
//! Each message or free slot wakes one waiter, which then tries again and may find that another
//! thread was quicker. `select` reserves "a message" or "a slot" by counting, and takes the front
//! or the back when it completes.

use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::time::Duration;

use rmi_runtime::raw::hosting::{has_other_work, reactor_key};
use rmi_runtime::raw::simulation::is_simulated;
use rmi_runtime::raw::waiting::{Enrolment, Guard, Monitor, Wait, is_os_thread, may_park, now};

use super::operation::Ticket;
use super::{RECEIVERS, RecvTimeoutError, SENDERS, SendTimeoutError, TryRecvError, TrySendError};

/// A buffer grows by itself past this many messages, and an unbounded one shrinks back.
const PLANNED_MESSAGES: usize = 4096;

/// How long a sender [pauses](Buffered::pause), and the least capacity at which it does.
const PAUSE: Duration = Duration::from_micros(4);
const LEAST_TO_PAUSE: usize = 16;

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
    /// With fewer messages than this, the buffer is halved.
    shrinks_below: usize,
    /// The last sender that parked was woken from another core, and no pause has been in vain
    /// since.
    is_drained_elsewhere: bool,
    /// Messages ever sent, wrapping.
    sent: usize,
    /// The number of ends on each side.
    ends: [usize; 2],
}

type Locked<'a, T> = Guard<'a, State<T>, 2>;

impl<T> State<T> {
    #[cold]
    fn grow(&mut self) {
        self.messages.reserve(1);
        self.plan_to_shrink();
    }

    #[cold]
    fn shrink(&mut self) {
        self.messages.shrink_to(self.messages.capacity() / 2);
        self.plan_to_shrink();
    }

    fn plan_to_shrink(&mut self) {
        let allocated = self.messages.capacity();
        let is_unbounded = self.room > usize::MAX / 2;
        self.shrinks_below =
            usize::from(is_unbounded && allocated > PLANNED_MESSAGES) * (allocated / 4);
    }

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
    if state.messages.len() == state.messages.capacity() {
        state.grow();
    }
    state.messages.push_back(message);
    state.sent = state.sent.wrapping_add(1);
    state.wake_one(RECEIVERS, 0);
}

#[inline(always)]
fn pop<T>(state: &mut Locked<'_, T>) -> Option<T> {
    let message = state.messages.pop_front();
    if state.messages.len() < state.shrinks_below {
        state.shrink();
    }
    if !state.is_empty(SENDERS) {
        state.wake_one(SENDERS, reactor_key());
    }
    message
}

impl<T> Buffered<T> {
    pub(super) fn new(capacity: Option<usize>) -> Self {
        let state = State {
            messages: VecDeque::with_capacity(capacity.unwrap_or(0).min(PLANNED_MESSAGES)),
            room: capacity.unwrap_or(usize::MAX),
            reserved: 0,
            shrinks_below: 0,
            is_drained_elsewhere: false,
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
            Err(TryRecvError::Empty)
        }
    }

    #[inline(always)]
    pub(super) fn send(&self, message: T, wait: &Wait) -> Result<(), SendTimeoutError<T>> {
        let mut state = self.state.lock();
        let mut has_timed_out = false;
        while !state.can_go_ahead(SENDERS) {
            std::hint::cold_path();
            if state.is_drained_elsewhere {
                drop(state);
                self.pause(wait);
                state = self.state.lock();
                continue;
            }
            let waker = match Self::park(state, SENDERS, wait, &mut has_timed_out) {
                Ok(waker) => waker,
                Err(RecvTimeoutError::Timeout) => return Err(SendTimeoutError::Timeout(message)),
                Err(_) => return Err(SendTimeoutError::Disconnected(message)),
            };
            state = self.state.lock();
            state.is_drained_elsewhere =
                waker != 0 && waker != reactor_key() && state.room >= LEAST_TO_PAUSE;
        }
        push(&mut state, message);
        Ok(())
    }

    /// A sender that parks on a full queue is woken for every slot, and across cores that costs the
    /// receiver far more than the message. So while its reactor has nothing else to do, it first stays
    /// away for a moment. The receiver has a whole queue's worth of work meanwhile.
    #[inline(never)]
    fn pause(&self, wait: &Wait) {
        let may_pause = may_park()
            && !is_os_thread()
            && !is_simulated()
            && !wait.is_over()
            && !has_other_work();
        let until = now() + PAUSE;
        while may_pause && now() < until {
            rmi_runtime::yield_now();
        }
        let mut state = self.state.lock();
        state.is_drained_elsewhere = may_pause && state.can_go_ahead(SENDERS);
    }

    #[inline(always)]
    pub(super) fn recv(&self, wait: &Wait) -> Result<T, RecvTimeoutError> {
        let mut has_timed_out = false;
        loop {
            let mut state = self.state.lock();
            if state.can_go_ahead(RECEIVERS) {
                return pop(&mut state).ok_or(RecvTimeoutError::Disconnected);
            }
            Self::park(state, RECEIVERS, wait, &mut has_timed_out)?;
        }
    }

    /// Parks until it is worth another try. A timeout gets one last try. Returns the waker's reply.
    #[inline(always)]
    fn park(
        state: Locked<'_, T>,
        side: usize,
        wait: &Wait,
        has_timed_out: &mut bool,
    ) -> Result<usize, RecvTimeoutError> {
        std::hint::cold_path();
        if state.is_disconnected(side) {
            return Err(RecvTimeoutError::Disconnected);
        } else if *has_timed_out {
            return Err(RecvTimeoutError::Timeout);
        }
        state.hand_over(1 - side);
        let reply = state.wait(side, 0, wait);
        *has_timed_out = reply.is_none();
        Ok(reply.unwrap_or(0))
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
                let mut unread = ManuallyDrop::new(mem::take(&mut state.messages));
                drop(state);
                // After a destructor has panicked, the rest are leaked: a second panic would abort.
                while unread.pop_front().is_some() {}
                drop(ManuallyDrop::into_inner(unread));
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
