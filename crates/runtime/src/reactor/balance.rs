//! Where tasks start. A thread never moves (invariant 1), so this is all the balancing there is.
//!
//! A task stays with its spawner, whose data is in that core's cache, unless:
//!
//! 1. an idle reactor is asking when it is spawned ([`Reactor::place`]);
//! 2. an idle reactor is asking while it waits behind others;
//! 3. its reactor has many more threads than another.
//!
//! A reactor that the scheduler has put to sleep gets tasks by rules 1 and 2 only while every awake
//! one has been busy for a while, and by rule 3 only if no awake one will do.
//!
//! Plain round-robin, or levelling by run-queue length, cuts a pipeline at every stage, and makes
//! the prime sieve three to four times slower.

use super::Reactor;
use super::backlog::Queue;
use crate::poller::record::add;
use crate::sched::Running;
use crate::task::Task;
use crate::{Class, Priority, clock};

/// The lead in threads that rule 3 tolerates: this many, or one part in `LEAD_DIVISOR`.
const LEAD: usize = 32;
const LEAD_DIVISOR: usize = 32;

/// Rule 3 reads every reactor's load, so it runs once for this many new threads, until it applies.
const LEVEL_EVERY: usize = 8;

impl Reactor {
    /// Threads and waiting tasks.
    #[inline(always)]
    pub(super) fn load(&self) -> usize {
        self.threads.get() + self.backlog.len()
    }

    #[inline(always)]
    pub(super) fn publish_load(&self) {
        self.shared()
            .board
            .publish(self.index, self.load(), self.threads.get());
    }

    /// Queues a new task on reactor `to`, or where it is best placed. Never parks.
    #[inline]
    pub(crate) fn submit(&self, task: Task, to: Option<usize>) {
        self.shared().life.count_submitted(self.index);
        let is_first_child = Running::thread().is_some_and(Running::note_spawn);
        let place = || {
            self.place(is_first_child)
                .inspect(|_| add(&self.gauge().tasks_moved, 1))
        };
        match to.or_else(place) {
            Some(to) if to != self.index => {
                self.push_to(to, task);
                self.shared().doors[to].mailbox.nudge_if_asleep();
            }
            _ => {
                if task.terms().class.as_ref().map(Class::priority) == Some(Priority::High) {
                    self.core.hurry();
                }
                self.backlog.push(task);
            }
        }
    }

    /// Rule 1. A thread's first child usually carries on its work, as the next stage of a
    /// pipeline does, so it leaves only for an empty reactor. Later ones are a fan-out, and level
    /// the load. A task that would have to wait goes to any reactor that asks.
    #[inline]
    fn place(&self, is_first_child: bool) -> Option<usize> {
        if !self.shared().board.has_askers() {
            return None;
        }
        let below = match (self.backlog.len(), is_first_child) {
            (0, true) => 1,
            (0, false) => self.load(),
            _ => usize::MAX,
        };
        self.answer(below)
    }

    #[inline]
    fn answer(&self, below: usize) -> Option<usize> {
        let age = || self.shared().age(clock::now());
        self.shared().board.answer(Some(self.index), below, age)
    }

    /// Rules 2 and 3, before a task of `queue` starts.
    #[inline(always)]
    pub(super) fn balance(&self, queue: &mut Queue) {
        self.balance_among(queue.len(), queue);
    }

    /// The same, where `waiting` may count a task that has just left `queue`.
    #[inline(always)]
    pub(super) fn balance_among(&self, waiting: usize, queue: &mut Queue) {
        if queue.movable() > 0 {
            if waiting > 1 && self.shared().board.has_askers() {
                self.answer_asker(queue, waiting / 2);
            }
            if self.threads.get() >= self.level_at.get() {
                self.level(queue);
            }
        }
    }

    #[inline(never)]
    fn answer_asker(&self, queue: &mut Queue, count: usize) {
        if let Some(asker) = self.answer(usize::MAX) {
            self.give(queue, count, asker);
        }
    }

    #[inline(never)]
    fn level(&self, queue: &mut Queue) {
        let threads = self.threads.get();
        self.level_at.set(threads + LEVEL_EVERY);
        if let Some(most) = threads.checked_sub(LEAD.max(threads / LEAD_DIVISOR))
            && let Some((other, load)) = self.shared().board.lightest_besides(self.index, most)
        {
            self.give(queue, (threads + queue.len() - load) / 2, other);
            // Tasks that started unchecked would add to the lead.
            self.level_at.set(threads);
        }
    }

    #[inline(always)]
    pub(super) fn note_fewer_threads(&self) {
        let soonest = self.threads.get() + LEVEL_EVERY;
        self.level_at.set(self.level_at.get().min(soonest));
    }

    fn give(&self, queue: &mut Queue, count: usize, to: usize) {
        let count = count.min(queue.movable());
        if count > 0 {
            add(&self.gauge().tasks_moved, count as u64);
            queue.give_away(count, |task| self.push_to(to, task));
            self.shared().doors[to].mailbox.nudge_if_asleep();
        }
    }

    #[inline]
    fn push_to(&self, to: usize, task: Task) {
        let lane = &mut self.outbound.borrow_mut()[to];
        if !lane.as_mut().expect("another reactor").push(task) {
            add(&self.gauge().lane_overflows, 1);
        }
    }
}
