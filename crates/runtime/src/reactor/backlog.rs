//! The tasks that wait on one reactor, in one queue for each class.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Instant;

use crate::pool::Limit;
use crate::task::{Task, Terms};
use crate::{Class, Priority};

pub(super) struct Backlog {
    /// The first is for tasks without a class. A class's queue keeps its position while it has
    /// tasks, and is then free for another class.
    queues: RefCell<Vec<Queue>>,
    tasks: Cell<usize>,
    /// How many of the tasks have a class.
    classed: Cell<usize>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// The id of the class, or 0.
    pub(super) class: u64,
    pub(super) priority: Priority,
    tasks: VecDeque<Task>,
    /// Tasks that balancing may move.
    movable: usize,
    /// Tasks that already hold all of their permits.
    admitted: usize,
    /// Set while the first task cannot start.
    pub(super) blocked: Option<Blocked>,
}

pub(super) struct Blocked {
    pub(super) limit: Limit,
    pub(super) since: Instant,
    /// When to see whether this has become a deadlock, or `None` once that has been reported.
    pub(super) check_at: Option<Instant>,
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self {
            queues: RefCell::new(vec![Queue::default()]),
            tasks: Cell::new(0),
            classed: Cell::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.tasks.get()
    }

    #[inline(always)]
    pub(super) fn has_classes(&self) -> bool {
        self.classed.get() > 0
    }

    /// The number of positions that may have tasks.
    #[inline]
    pub(super) fn positions(&self) -> usize {
        match self.has_classes() {
            true => self.queues.borrow().len(),
            false => 1,
        }
    }

    #[inline]
    pub(super) fn push(&self, task: Task) {
        let position = match &task.terms().class {
            Some(class) => self.position_of(class),
            None => 0,
        };
        self.with(position, |queue| queue.push(task));
    }

    fn position_of(&self, class: &Class) -> usize {
        let mut queues = self.queues.borrow_mut();
        if let Some(position) = queues.iter().position(|queue| queue.class == class.id()) {
            return position;
        }
        let vacant = (1..queues.len()).find(|&position| queues[position].tasks.is_empty());
        let position = vacant.unwrap_or_else(|| {
            queues.push(Queue::default());
            queues.len() - 1
        });
        queues[position].class = class.id();
        queues[position].priority = class.priority();
        position
    }

    /// Lends out one queue. `f` must not drop or submit a task.
    #[inline(always)]
    pub(super) fn with<R>(&self, position: usize, f: impl FnOnce(&mut Queue) -> R) -> R {
        let queue = &mut self.queues.borrow_mut()[position];
        let before = queue.len();
        let result = f(queue);
        if queue.tasks.is_empty() {
            queue.blocked = None;
        }
        self.tasks.set(self.tasks.get() + queue.len() - before);
        if position > 0 {
            self.classed.set(self.classed.get() + queue.len() - before);
        }
        result
    }
}

impl Queue {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.tasks.len()
    }

    #[inline(always)]
    pub(super) fn movable(&self) -> usize {
        self.movable
    }

    #[inline(always)]
    pub(super) fn first(&self) -> Option<&Terms> {
        self.tasks.front().map(Task::terms)
    }

    #[inline(always)]
    fn push(&mut self, task: Task) {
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

    /// Takes the first task that holds its permits, which must not wait behind one that does not.
    pub(super) fn pop_admitted(&mut self) -> Option<Task> {
        let mut tasks = self.tasks.iter().take_while(|_| self.admitted > 0);
        let position = tasks.position(|task| task.terms().held.is_complete())?;
        let task = self.tasks.remove(position)?;
        Some(self.uncount(task))
    }

    /// Passes the last `count` movable tasks to `give`, in order.
    pub(super) fn give_away(&mut self, count: usize, mut give: impl FnMut(Task)) {
        let mut left = count;
        let cut = self.tasks.iter().rposition(|task| {
            left -= usize::from(!task.terms().is_pinned);
            left == 0
        });
        for task in self.tasks.split_off(cut.unwrap_or(0)) {
            match task.terms().is_pinned {
                true => self.tasks.push_back(task),
                false => give(self.uncount(task)),
            }
        }
    }

    #[inline(always)]
    fn count(&mut self, task: &Task) {
        self.movable += usize::from(!task.terms().is_pinned);
        self.admitted += usize::from(task.terms().held.is_complete());
    }

    #[inline(always)]
    fn uncount(&mut self, task: Task) -> Task {
        self.movable -= usize::from(!task.terms().is_pinned);
        self.admitted -= usize::from(task.terms().held.is_complete());
        task
    }
}
