//! The pollers of one reactor.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Reactor;
use super::plan::Plan;
use super::poller::{Activity, Poller};
use crate::error::{Error, printable};
use crate::sys::{clock, contain};

pub(crate) struct Registration {
    pub(crate) name: Arc<str>,
    pub(crate) poller: Box<dyn Poller>,
    pub(crate) schedule: Schedule,
    /// Shared with the poller's handle.
    pub(crate) is_active: Rc<Cell<bool>>,
}

pub(crate) enum Schedule {
    EveryTurn,
    /// `due` is `None` if it is too far away to represent.
    Timed {
        period: Duration,
        due: Option<Instant>,
    },
}

#[derive(Default)]
pub(crate) struct Pollers {
    running: RefCell<Vec<Registration>>,
    /// Kept apart, since a poller may add another.
    added: RefCell<Vec<Registration>>,
    count: Cell<usize>,
    is_paused: Cell<bool>,
    is_closed: Cell<bool>,
}

impl Pollers {
    pub(crate) fn add(&self, registration: Registration) {
        self.added.borrow_mut().push(registration);
        self.count.set(self.count.get() + 1);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count.get() == 0
    }

    /// Calls each poller that is due, and says whether any did work.
    #[inline(always)]
    pub(super) fn poll(&self, reactor: &Reactor) -> bool {
        self.count.get() > 0 && !self.is_paused.get() && self.poll_each(reactor)
    }

    #[inline(never)]
    fn poll_each(&self, reactor: &Reactor) -> bool {
        reactor.core.mailbox().beat();
        let mut running = self.running.borrow_mut();
        running.append(&mut self.added.borrow_mut());
        let (mut now, mut has_worked, mut has_ended) = (None, false, false);
        for entry in running.iter_mut() {
            if entry.is_active.get() && entry.schedule.is_due(&mut now) {
                match reactor
                    .polling
                    .during(&entry.name, || contain(|| entry.poller.poll()))
                {
                    Some(Activity::Busy) => has_worked = true,
                    Some(Activity::Idle) => {}
                    Some(Activity::Done) => entry.is_active.set(false),
                    None => entry.fail(reactor),
                }
            }
            has_ended |= !entry.is_active.get();
        }
        if has_ended {
            let ended = running.extract_if(.., |entry| !entry.is_active.get());
            ended.for_each(|entry| self.dispose(entry));
        }
        has_worked || has_ended
    }

    /// Narrows a coming sleep to what the pollers allow, or returns false if they allow none.
    pub(super) fn plan_rest(&self, reactor: &Reactor, plan: &mut Plan) -> bool {
        // `rest` could spawn a task too.
        if self.is_paused() {
            return true;
        }
        for entry in self.running.borrow_mut().iter_mut() {
            if !entry.is_active.get() {
                return false;
            }
            if let Schedule::Timed { due, .. } = entry.schedule {
                plan.wake_by(due);
                continue;
            }
            let may_sleep = contain(|| plan.allow(entry.poller.rest()));
            if may_sleep.is_none() {
                entry.fail(reactor);
            }
            if may_sleep != Some(true) {
                return false;
            }
        }
        self.added.borrow().is_empty()
    }

    #[inline(always)]
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused.get()
    }

    /// Says whether that is a change.
    pub(super) fn set_paused(&self, is_paused: bool) -> bool {
        self.is_paused.replace(is_paused) != is_paused
    }

    /// Drops the pollers for a shutdown, and returns true, the first time. Those that come later
    /// belong to clean-up tasks, and last until the reactor exits.
    pub(super) fn close(&self) -> bool {
        let is_first = !self.is_closed.replace(true);
        if is_first {
            self.clear();
        }
        is_first
    }

    pub(super) fn clear(&self) {
        let entries = self.running.take().into_iter().chain(self.added.take());
        entries.for_each(|entry| self.dispose(entry));
    }

    fn dispose(&self, entry: Registration) {
        self.count.set(self.count.get() - 1);
        entry.is_active.set(false);
        contain(|| drop(entry));
    }
}

impl Registration {
    #[cold]
    fn fail(&self, reactor: &Reactor) {
        self.is_active.set(false);
        reactor.shared().report(&Error::PollerPanicked {
            poller: printable(&self.name),
            reactor: reactor.index,
        });
    }
}

impl Schedule {
    pub(crate) fn every(period: Duration) -> Self {
        let due = clock::deadline_after(period);
        Self::Timed { period, due }
    }

    pub(crate) fn due(&self) -> Option<Instant> {
        match self {
            Self::EveryTurn => None,
            Self::Timed { due, .. } => *due,
        }
    }

    /// Reads the clock into `now` at most once. Periods that have been missed are skipped.
    #[inline]
    pub(crate) fn is_due(&mut self, now: &mut Option<Instant>) -> bool {
        let Self::Timed { period, due } = self else {
            return true;
        };
        let now = *now.get_or_insert_with(clock::now);
        let Some(was_due) = due.filter(|&due| due <= now) else {
            return false;
        };
        let on_time = was_due.checked_add(*period).filter(|&next| next > now);
        *due = on_time.or_else(|| now.checked_add(*period));
        true
    }
}
