//! Where tasks start. A thread never moves (invariant 1), so this is all the balancing there is.
//!
//! A task stays with its spawner, whose data is in that core's cache, unless:
//!
//! 1. an idle reactor is asking when it is spawned ([`Reactor::place`]);
//! 2. an idle reactor is asking while it waits behind others;
//! 3. its reactor has a much higher load than another;
//! 4. an idle reactor [takes it](super::rescue), because one thread holds its reactor.
//!
//! Rule 3 goes by the threads that have run lately, and counts parked ones only up to a point.
//!
//! A reactor that the scheduler has put to sleep gets tasks by rules 1 and 2 only while every awake
//! one has been busy for a while, and by rule 3 only if no awake one will do.
//!
//! Plain round-robin, or levelling by run-queue length, cuts a pipeline at every stage, and makes
//! the prime sieve three to four times slower.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Reactor;
use super::class_queue::ClassQueue;
use super::gauge::add;
use super::pool::class::Class;
use crate::switch::{Priority, Running};
use crate::sys::clock;
use crate::task::Task;

/// The lead in load that rule 3 tolerates: this many, or one part in `LEAD_DIVISOR`.
const LEAD: usize = 32;
const LEAD_DIVISOR: usize = 32;

/// Rule 3 reads every reactor's load, so it runs once for this many new threads, until it applies.
const LEVEL_EVERY: usize = 8;

impl Reactor {
    #[inline(always)]
    pub(super) fn publish_load(&self) {
        let (board, threads) = (&self.shared().board, self.threads.get());
        let load = threads + self.backlog.len();
        board.publish(self.index, load, threads, self.core.active_threads());
    }

    /// Lets the threads that have not run lately cease to count.
    pub(super) fn note_time(&self, now: Instant) {
        self.core.note_age(self.shared().age(now));
        self.publish_load();
    }

    /// Queues a new task where it is best placed. Never parks.
    #[inline(never)]
    pub(crate) fn submit(&self, task: Task) {
        self.shared().life.count_submitted(self.index);
        let is_first_child = Running::thread().is_some_and(Running::note_spawn);
        match self.shared().board.has_askers() {
            true => self.place(task, is_first_child),
            false => self.keep(task),
        }
    }

    /// Queues a new task on reactor `to`. Never parks.
    pub(crate) fn submit_to(&self, to: usize, task: Task) {
        self.shared().life.count_submitted(self.index);
        Running::thread().map(Running::note_spawn);
        match to == self.index {
            true => self.keep(task),
            false => self.send(to, task),
        }
    }

    #[inline(always)]
    fn keep(&self, task: Task) {
        let terms = task.terms();
        if !terms.is_plain && terms.class.as_ref().map(Class::priority) == Some(Priority::High) {
            self.core.hurry();
        }
        self.core.add_duty();
        self.backlog.push(task);
    }

    fn send(&self, to: usize, task: Task) {
        self.push_to(to, task);
        self.shared().doors[to].mailbox.nudge_if_away();
    }

    /// Rule 1. A thread's first child usually carries on its work, as the next stage of a
    /// pipeline does, so it leaves only for an empty reactor. Later ones are a fan-out, and level
    /// the load. A task that would have to wait goes to any reactor that asks.
    #[inline(never)]
    fn place(&self, task: Task, is_first_child: bool) {
        let below = match (self.backlog.len(), is_first_child) {
            (0, true) => 1,
            (0, false) => self.threads.get(),
            _ => usize::MAX,
        };
        if let Some(asker) = self.answer(below) {
            add(&self.gauge().tasks_moved, 1);
            return self.send(asker, self.exchange_for_oldest(task));
        }
        self.keep(task);
        if !self.shared().board.has_watcher() {
            self.call_watcher();
        }
    }

    /// New tasks must not use up every request while older ones wait.
    fn exchange_for_oldest(&self, task: Task) -> Task {
        if task.terms().class.is_some() || self.backlog.len() == 0 {
            return task;
        }
        let pop_movable = |queue: &mut ClassQueue| {
            let may_move = queue.blocked.is_none() && !queue.first()?.is_pinned;
            may_move.then(|| queue.pop())?
        };
        let Some(oldest) = self.backlog.with(0, pop_movable) else {
            return task;
        };
        self.keep(task);
        oldest
    }

    #[inline]
    fn answer(&self, below: usize) -> Option<usize> {
        let age = || self.shared().age(clock::now());
        self.shared().board.answer(Some(self.index), below, age)
    }

    /// Whether [`balance`](Self::balance) could move a task.
    #[inline(always)]
    pub(super) fn is_balancing_due(&self) -> bool {
        self.shared().board.has_askers() || self.threads.get() >= self.level_at.get()
    }

    /// Rules 2 and 3, before a task of `queue` starts.
    #[inline(always)]
    pub(super) fn balance(&self, queue: &mut ClassQueue) {
        self.balance_among(queue.len(), queue);
    }

    /// The same, where `waiting` may count a task that has just left `queue`.
    #[inline(always)]
    pub(super) fn balance_among(&self, waiting: usize, queue: &mut ClassQueue) {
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
    fn answer_asker(&self, queue: &mut ClassQueue, count: usize) {
        if let Some(asker) = self.answer(usize::MAX) {
            self.give(queue, count, asker);
        }
    }

    #[inline(never)]
    fn level(&self, queue: &mut ClassQueue) {
        let threads = self.threads.get();
        self.level_at.set(threads + LEVEL_EVERY);
        if threads < LEAD {
            return;
        }
        let age = self.shared().age(clock::now());
        self.core.note_age(age);
        let active = self.core.active_threads().at(age).min(threads);
        let (own, least) = ((active, threads - active), LEAD.max(active / LEAD_DIVISOR));
        if let Some((other, lead)) = self.shared().board.most_led_by(self.index, own, least, age) {
            if !queue
                .first()
                .is_some_and(|it| it.has_moved && self.may_keep_moved_task(age))
            {
                self.give(queue, (lead + queue.len()) / 2, other);
                self.shared().doors[other].was_given.store(true, Relaxed);
            }
            // Tasks that started unchecked would add to the lead.
            self.level_at.set(threads);
        }
    }

    /// A reactor that is idle gets tasks by asking, even if its threads have only just parked. It keeps
    /// those tasks as long as they end, and do not add to its lead.
    fn may_keep_moved_task(&self, age: Duration) -> bool {
        const MOST_ADDED: usize = 4;
        const RENEWED_AFTER: Duration = Duration::from_millis(100);
        let threads = self.threads.get();
        if age >= self.keeps_moved_tasks.get().1 {
            self.keeps_moved_tasks
                .set((threads + MOST_ADDED, age + RENEWED_AFTER));
        }
        threads < self.keeps_moved_tasks.get().0
    }

    #[inline(always)]
    pub(super) fn note_fewer_threads(&self) {
        let soonest = self.threads.get() + LEVEL_EVERY;
        self.level_at.set(self.level_at.get().min(soonest));
    }

    fn give(&self, queue: &mut ClassQueue, count: usize, to: usize) {
        let count = count.min(queue.movable());
        if count > 0 {
            add(&self.gauge().tasks_moved, count as u64);
            queue.give_away(count, |task| self.push_to(to, task));
            self.shared().doors[to].mailbox.nudge_if_away();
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
