//! The tasks that wait on one reactor: those still in its task queue, and one queue for each class.
//!
//! Another reactor may take some of them, so all are behind a lock that is free to their owner.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::class_queue::{ClassQueue, Tally};
use super::pool::class::Class;
use crate::task::Task;
use crate::task::queue::Consumer;
use crate::wait::{Owner, Visitor};

/// Tasks that one turn takes from the task queue (invariant 8).
const TASKS_PER_TURN: usize = 256;

struct Waiting {
    /// For tasks without a class. Its position is 0.
    classless: ClassQueue,
    /// From position 1. A class keeps its queue while that has tasks.
    classed: Vec<ClassQueue>,
    inbound: Consumer<Task>,
}

/// Written only under the lock.
#[derive(Default)]
struct Count(AtomicUsize);

impl Count {
    #[inline(always)]
    fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    fn change(&self, from: usize, to: usize) {
        let count = self.get().wrapping_add(to).wrapping_sub(from);
        self.0.store(count, Relaxed);
    }
}

/// Of the tasks that have left the task queue.
#[derive(Default)]
struct Counts {
    tasks: Count,
    /// Those that are not [plain](Terms::is_plain).
    unusual: Count,
    pinned: Count,
    classed: Count,
    /// Changes whenever the owner looks for a task.
    looks: Count,
}

/// The owner's end.
pub(crate) struct Backlog(Owner<Waiting, Counts>);

/// The other reactors' end.
pub(crate) struct SharedBacklog(Visitor<Waiting, Counts>);

pub(crate) fn new(inbound: Consumer<Task>) -> (Backlog, SharedBacklog) {
    let waiting = Waiting {
        classless: ClassQueue::default(),
        classed: Vec::new(),
        inbound,
    };
    let (owner, visitor) = Owner::new(waiting, Counts::default());
    (Backlog(owner), SharedBacklog(visitor))
}

impl Waiting {
    #[inline(always)]
    fn with<R>(
        &mut self,
        counts: &Counts,
        position: usize,
        f: impl FnOnce(&mut ClassQueue) -> R,
    ) -> R {
        let queue = match position {
            0 => &mut self.classless,
            _ => &mut self.classed[position - 1],
        };
        let before = queue.tally();
        let result = f(queue);
        let Tally {
            tasks,
            unusual,
            pinned,
        } = queue.tally();
        counts.tasks.change(before.tasks, tasks);
        counts.unusual.change(before.unusual, unusual);
        counts.pinned.change(before.pinned, pinned);
        if position > 0 {
            counts.classed.change(before.tasks, tasks);
        }
        result
    }

    #[inline(always)]
    fn push(&mut self, counts: &Counts, task: Task) {
        if task.terms().is_plain {
            self.classless.push_plain(task);
            counts.tasks.change(0, 1);
        } else {
            self.push_unusual(counts, task);
        }
    }

    #[inline(never)]
    fn push_unusual(&mut self, counts: &Counts, task: Task) {
        let class = task.terms().class.as_ref();
        let position = class.map_or(0, |class| 1 + self.index_of(class));
        self.with(counts, position, |queue| queue.push(task));
    }

    fn index_of(&mut self, class: &Class) -> usize {
        let queues = &mut self.classed;
        if let Some(index) = queues.iter().position(|queue| queue.class == class.id()) {
            return index;
        }
        let vacant = queues.iter().position(|queue| queue.len() == 0);
        let index = vacant.unwrap_or_else(|| {
            queues.push(ClassQueue::default());
            queues.len() - 1
        });
        queues[index].class = class.id();
        queues[index].priority = class.priority();
        index
    }

    /// Says whether the task queue had any.
    #[inline(always)]
    fn receive(&mut self, counts: &Counts) -> bool {
        let Some(first) = self.inbound.pop() else {
            return false;
        };
        self.receive_after(counts, first);
        true
    }

    #[inline(never)]
    fn receive_after(&mut self, counts: &Counts, first: Task) {
        self.push(counts, first);
        for _ in 1..TASKS_PER_TURN {
            let Some(task) = self.inbound.pop() else {
                break;
            };
            self.push(counts, task);
        }
    }
}

impl Backlog {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.0.public().tasks.get()
    }

    #[inline(always)]
    pub(super) fn has_classes(&self) -> bool {
        self.0.public().classed.get() > 0
    }

    /// Whether there are tasks, and all are plain.
    #[inline(always)]
    pub(super) fn has_only_plain(&self) -> bool {
        self.len() > 0 && self.0.public().unusual.get() == 0
    }

    /// The number of positions that may have tasks.
    #[inline]
    pub(super) fn positions(&self) -> usize {
        match self.has_classes() {
            true => self.0.with(|waiting, _| 1 + waiting.classed.len()),
            false => 1,
        }
    }

    #[inline(always)]
    pub(super) fn push(&self, task: Task) {
        self.0.with(|waiting, counts| waiting.push(counts, task));
    }

    /// Takes the first task without a class, if it is plain.
    #[inline(always)]
    pub(super) fn pop_plain(&self) -> Option<Task> {
        self.0.with(|waiting, counts| {
            let task = waiting.classless.pop_plain()?;
            counts.tasks.change(1, 0);
            counts.looks.change(0, 1);
            Some(task)
        })
    }

    /// Moves a turn's share of the task queue to the classes' queues. Says whether there was any.
    #[inline(always)]
    pub(super) fn receive(&self) -> bool {
        self.0.with(|waiting, counts| {
            counts.looks.change(0, 1);
            waiting.receive(counts)
        })
    }

    /// Whether [`receive`](Self::receive) would find any.
    pub(super) fn has_inbound(&self) -> bool {
        self.0.with(|waiting, _| !waiting.inbound.is_empty())
    }

    /// Lends out one queue. `f` must not drop or submit a task.
    #[inline(always)]
    pub(super) fn with<R>(&self, position: usize, f: impl FnOnce(&mut ClassQueue) -> R) -> R {
        self.0.with(|waiting, counts| {
            counts.looks.change(0, 1);
            waiting.with(counts, position, f)
        })
    }
}

impl SharedBacklog {
    pub(crate) fn len(&self) -> usize {
        self.0.public().tasks.get()
    }

    pub(super) fn has_movable(&self) -> bool {
        self.len() > self.0.public().pinned.get()
    }

    /// Stands still while the owner is inside one thread or poller.
    pub(super) fn looks(&self) -> usize {
        self.0.public().looks.get()
    }

    /// Takes the tasks that may move, and could start. The owner must be nudged afterwards, since
    /// others may have left its task queue.
    pub(super) fn take_movable(&self) -> VecDeque<Task> {
        let mut taken = VecDeque::new();
        self.0.try_with(|waiting, counts| {
            waiting.receive(counts);
            for position in 0..=waiting.classed.len() {
                waiting.with(counts, position, |queue| {
                    if queue.blocked.is_none() && queue.movable() > 0 {
                        queue.give_away(queue.movable(), |task| taken.push_back(task));
                    }
                });
            }
        });
        taken
    }
}
