//! The tasks of one class that wait on one reactor, oldest first.

use std::collections::VecDeque;
use std::time::Instant;

use super::pool::Limit;
use super::terms::Terms;
use crate::switch::Priority;
use crate::task::Task;

/// How far from the back [`ClassQueue::pop_near_an_end`] looks.
const NEWEST: usize = 32;

#[derive(Default)]
pub(super) struct ClassQueue {
    /// The id of the class, or 0.
    pub(super) class: u64,
    pub(super) priority: Priority,
    tasks: VecDeque<Task>,
    /// Tasks that are not plain. Only those can be pinned or admitted.
    unusual: usize,
    pinned: usize,
    /// Tasks that already hold all of their permits.
    admitted: usize,
    /// Set while the first task cannot start.
    pub(super) blocked: Option<Blocked>,
    /// Tasks that a thread waits for may start beyond the pool's limit.
    pub(super) may_overdraw: bool,
    /// None has done so since the queue last stood still for a while.
    pub(super) has_stalled: bool,
}

pub(super) struct Blocked {
    pub(super) limit: Limit,
    pub(super) since: Instant,
    /// When to see whether this has become a deadlock.
    pub(super) check_at: Instant,
    pub(super) is_reported: bool,
    /// The number of tasks, and when that last changed.
    pub(super) changed: (usize, Instant),
    /// When to see whether a thread has come to wait for one of them.
    pub(super) look_at: Instant,
}

#[derive(Clone, Copy)]
pub(super) struct Tally {
    pub(super) tasks: usize,
    pub(super) unusual: usize,
    pub(super) pinned: usize,
}

impl ClassQueue {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.tasks.len()
    }

    #[inline(always)]
    pub(super) fn tally(&self) -> Tally {
        Tally {
            tasks: self.len(),
            unusual: self.unusual,
            pinned: self.pinned,
        }
    }

    /// Tasks that balancing may move.
    #[inline(always)]
    pub(super) fn movable(&self) -> usize {
        self.len() - self.pinned
    }

    #[inline(always)]
    pub(super) fn first(&self) -> Option<&Terms> {
        self.tasks.front().map(Task::terms)
    }

    #[inline(always)]
    pub(super) fn push_plain(&mut self, task: Task) {
        debug_assert!(task.terms().is_plain);
        self.tasks.push_back(task);
    }

    #[inline(always)]
    pub(super) fn push(&mut self, task: Task) {
        self.count(&task);
        self.tasks.push_back(task);
    }

    /// Undoes a [`pop`](Self::pop).
    pub(super) fn put_back(&mut self, task: Task) {
        self.count(&task);
        self.tasks.push_front(task);
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Task> {
        let task = self.tasks.pop_front()?;
        Some(self.uncount(task))
    }

    /// Takes the first task if it is plain, and nothing has had to wait for the pool.
    #[inline(always)]
    pub(super) fn pop_plain(&mut self) -> Option<Task> {
        let is_simple = self.unusual == 0 && self.blocked.is_none() && !self.may_overdraw;
        is_simple.then(|| self.tasks.pop_front())?
    }

    /// Takes the first task that holds its permits, which must not wait behind one that does not.
    pub(super) fn pop_admitted(&mut self) -> Option<Task> {
        let mut tasks = self.tasks.iter().take_while(|_| self.admitted > 0);
        let position = tasks.position(|task| task.terms().held.is_complete())?;
        self.remove(position)
    }

    /// Takes the newest task near the back that `accept` takes, or else the first, if it takes that.
    pub(super) fn pop_near_an_end(&mut self, accept: impl Fn(&Task) -> bool) -> Option<Task> {
        let tasks = self.tasks.iter().enumerate();
        let mut candidates = tasks.clone().rev().take(NEWEST).chain(tasks.take(1));
        let (position, _) = candidates.find(|(_, task)| accept(task))?;
        self.remove(position)
    }

    pub(super) fn pop_at(&mut self, address: usize) -> Option<Task> {
        self.remove(self.tasks.iter().rposition(|it| it.address() == address)?)
    }

    fn remove(&mut self, position: usize) -> Option<Task> {
        let task = self.tasks.remove(position)?;
        Some(self.uncount(task))
    }

    pub(super) fn has_awaited(&self) -> bool {
        self.tasks.iter().rev().any(Task::is_awaited)
    }

    /// Moves the tasks that threads wait for to the back, in order.
    pub(super) fn gather_awaited(&mut self) {
        let (mut awaited, others) = self.tasks.drain(..).partition(Task::is_awaited);
        self.tasks = others;
        self.tasks.append(&mut awaited);
    }

    /// Passes the last `count` movable tasks to `give`, in order.
    pub(super) fn give_away(&mut self, count: usize, mut give: impl FnMut(Task)) {
        let mut left = count;
        let cut = self.tasks.iter().rposition(|task| {
            left -= usize::from(!task.terms().is_pinned);
            left == 0
        });
        for mut task in self.tasks.split_off(cut.unwrap_or(0)) {
            if task.terms().is_pinned {
                self.tasks.push_back(task);
            } else {
                task.terms_mut().has_moved = true;
                give(self.uncount(task));
            }
        }
        self.forget_waits_if_empty();
    }

    /// Follows a task's leaving.
    #[inline(always)]
    pub(super) fn forget_waits_if_empty(&mut self) {
        if self.tasks.is_empty() {
            self.blocked = None;
        }
    }

    /// Follows the start of a task within the pool's limit.
    #[inline(always)]
    pub(super) fn end_shortage_if_empty(&mut self) {
        if self.tasks.is_empty() {
            (self.blocked, self.may_overdraw) = (None, false);
        }
    }

    #[inline(always)]
    fn count(&mut self, task: &Task) {
        let terms = task.terms();
        if !terms.is_plain {
            self.unusual += 1;
            self.pinned += usize::from(terms.is_pinned);
            self.admitted += usize::from(terms.held.is_complete());
        }
    }

    #[inline(always)]
    fn uncount(&mut self, task: Task) -> Task {
        let terms = task.terms();
        if !terms.is_plain {
            self.unusual -= 1;
            self.pinned -= usize::from(terms.is_pinned);
            self.admitted -= usize::from(terms.held.is_complete());
        }
        task
    }
}
