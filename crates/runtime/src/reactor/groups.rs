//! The poll groups that one reactor has at present.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Reactor;
use super::gauge::add;
use super::group_record::Record;
use super::plan::Plan;
use super::poller::{Activity, Rest};
use crate::error::{Error, printable};
use crate::sys::{clock, contain};

/// Messages that a group takes in one turn (invariant 8).
const MESSAGES_PER_TURN: usize = 64;

/// A group that has been idle for this long may be skipped.
const SKIP_AFTER: Duration = Duration::from_millis(1);

/// A group's pollers and messages, without their types.
pub(crate) trait Members: Send {
    /// Runs the next message, if it is there yet. The error is its panic.
    fn deliver(&mut self) -> Option<Result<(), ()>>;
    fn poll(&mut self, now: Option<Instant>) -> Activity;
    /// Returns false if a poller allows no sleep.
    fn plan_rest(&mut self, plan: &mut Plan) -> bool;
}

pub(crate) struct Group {
    record: Arc<Record>,
    members: Box<dyn Members>,
    may_be_skipped: bool,
    idle_since: Option<Instant>,
    skip_until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Groups {
    /// Only the loop borrows this: new groups come through the door.
    here: RefCell<Vec<Group>>,
    count: Cell<usize>,
    /// The last turn left some group out.
    has_skipped: Cell<bool>,
}

/// What a turn did with a group.
#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Skipped,
    Idle,
    Busy,
    Ended,
}

impl Group {
    pub(crate) fn new(
        record: Arc<Record>,
        members: Box<dyn Members>,
        may_be_skipped: bool,
    ) -> Self {
        Self {
            record,
            members,
            may_be_skipped,
            idle_since: None,
            skip_until: None,
        }
    }

    #[inline]
    fn visit(&mut self, reactor: &Reactor, now: Option<Instant>) -> Visit {
        let (has_mail, is_closed) = self.record.mail();
        if has_mail {
            self.read_mail(reactor);
        }
        // A message that panics closes it too.
        if is_closed || has_mail && self.record.mail().1 {
            return if has_mail { Visit::Busy } else { Visit::Ended };
        }
        let is_woken = self.record.take_wake();
        if !has_mail
            && !is_woken
            && now
                .zip(self.skip_until)
                .is_some_and(|(now, until)| now < until)
        {
            return Visit::Skipped;
        }
        match reactor
            .polling
            .during(&self.record.name, || contain(|| self.members.poll(now)))
        {
            Some(Activity::Idle) if !has_mail => return Visit::Idle,
            Some(Activity::Done) => self.record.close(),
            Some(_) => {}
            None => self.fail(reactor),
        }
        Visit::Busy
    }

    #[inline(never)]
    fn read_mail(&mut self, reactor: &Reactor) {
        for _ in 0..MESSAGES_PER_TURN {
            let Some(outcome) = reactor
                .polling
                .during(&self.record.name, || self.members.deliver())
            else {
                return;
            };
            self.record.count_delivered();
            if outcome.is_err() {
                self.fail(reactor);
            }
        }
    }

    #[inline]
    fn count_poll(&self, is_busy: bool) {
        add(&self.record.counts.polls, 1);
        add(&self.record.counts.busy_polls, is_busy.into());
    }

    #[inline]
    fn time_poll(&mut self, reactor: &Reactor, is_busy: bool, took: Duration, now: Instant) {
        let (counts, nanos) = (&self.record.counts, took.as_nanos() as u64);
        self.skip_until = None;
        if is_busy {
            add(&counts.busy_nanos, nanos);
            add(&reactor.gauge().group_nanos, nanos);
            self.idle_since = None;
            return;
        }
        add(&counts.idle_nanos, nanos);
        if self.may_be_skipped
            && let Some(latency) = reactor.idle.latency()
        {
            let idle_for = now - *self.idle_since.get_or_insert(now);
            if idle_for >= SKIP_AFTER {
                self.back_off(reactor, Plan::new(now, idle_for, Some(latency)));
            }
        }
    }

    /// Skips the group for as long as it would let a reactor nap.
    #[inline(never)]
    fn back_off(&mut self, reactor: &Reactor, mut plan: Plan) {
        match plan.allow(Rest::Briefly) && self.plan_rest(reactor, &mut plan) {
            true => self.skip_until = plan.wake_at,
            false => self.idle_since = None,
        }
    }

    fn plan_rest(&mut self, reactor: &Reactor, plan: &mut Plan) -> bool {
        if self.record.mail() != (false, false) {
            return false;
        }
        let may_rest = contain(|| self.members.plan_rest(plan));
        if may_rest.is_none() {
            self.fail(reactor);
        }
        may_rest == Some(true)
    }

    #[cold]
    fn fail(&self, reactor: &Reactor) {
        self.record.close();
        reactor.shared().report(&Error::PollerPanicked {
            poller: printable(&self.record.name),
            reactor: reactor.index,
        });
    }

    #[cold]
    fn end(mut self, reactor: &Reactor) {
        self.record.close();
        // A sender may be between counting its message and queueing it.
        while self.record.mail().0 {
            self.read_mail(reactor);
            std::thread::yield_now();
        }
        contain(|| drop(self.members));
        self.record.leave();
        self.record.ended.set();
    }
}

impl Groups {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.count.get() == 0
    }

    pub(super) fn take_arrivals(&self, reactor: &Reactor) {
        let shared = reactor.shared();
        while let Some(mut group) = shared.doors[reactor.index].groups.pop() {
            group.record.arrive(reactor.index, shared.age(clock::now()));
            group.skip_until = None;
            self.here.borrow_mut().push(group);
            self.count.set(self.count.get() + 1);
        }
    }

    /// Polls the groups, sends on those that are wanted elsewhere, and says whether any did work.
    #[inline(never)]
    pub(super) fn poll(&self, reactor: &Reactor) -> bool {
        reactor.core.mailbox().beat();
        let mut here = self.here.borrow_mut();
        let mut now = reactor.gauge().is_watched().then(clock::now);
        let (mut position, mut has_worked, mut has_skipped) = (0, false, false);
        while let Some(group) = here.get_mut(position) {
            let visit = group.visit(reactor, now);
            if let Visit::Idle | Visit::Busy = visit {
                group.count_poll(visit == Visit::Busy);
                if let Some(now) = &mut now {
                    let began = std::mem::replace(now, clock::now());
                    group.time_poll(reactor, visit == Visit::Busy, *now - began, *now);
                }
            }
            has_skipped |= visit == Visit::Skipped;
            has_worked |= matches!(visit, Visit::Busy | Visit::Ended);
            let to = group.record.wanted();
            // During a shutdown, the other reactor may have dropped its pollers already.
            if visit == Visit::Ended || to != reactor.index && !reactor.shared().life.is_stopping()
            {
                self.count.set(self.count.get() - 1);
                let group = here.remove(position);
                if visit == Visit::Ended {
                    group.end(reactor);
                } else {
                    group.record.leave();
                    reactor.shared().doors[to].admit_group(group);
                }
            } else {
                position += 1;
            }
        }
        self.has_skipped.set(has_skipped);
        has_worked
    }

    /// Narrows a coming sleep to what the groups allow, or returns false if they allow none.
    pub(super) fn plan_rest(&self, reactor: &Reactor, plan: &mut Plan) -> bool {
        let mut here = self.here.borrow_mut();
        if !here.iter_mut().all(|group| group.plan_rest(reactor, plan)) {
            return false;
        }
        // Every group is polled just before a sleep and just after it, so the delays do not add up.
        here.iter_mut().for_each(|group| group.skip_until = None);
        !self.has_skipped.replace(false)
    }

    /// Ends every group, for a shutdown, and says whether there were any. None comes later, since
    /// every reactor has paused, and none is admitted.
    pub(super) fn clear(&self, reactor: &Reactor) -> bool {
        self.take_arrivals(reactor);
        for group in self.here.take() {
            group.end(reactor);
        }
        self.count.replace(0) > 0
    }
}
