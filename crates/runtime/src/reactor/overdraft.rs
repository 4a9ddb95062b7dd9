//! Lets fork and join finish when the parents have filled the pool.
//!
//! A task that a thread waits for then starts beyond the pool's limit, on an *overdraft*. A few may do
//! so at once. After those, a task starts only if the latest of them waits for it. So the tree is walked
//! depth first, and the stacks grow only with its depth. If the latest waits for some other thread, which
//! may need a task here, one more starts each time that the queue has stalled again.

use std::cell::RefCell;
use std::ptr;

use super::Reactor;
use super::class_queue::ClassQueue;
use crate::park::{Mode, Parker};
use crate::pool::Limit;
use crate::task::Task;

/// One part in this of the pool may be overdrawn at any depth.
const SHARE: usize = 32;

/// This reactor's threads that run on an overdraft, oldest first.
#[derive(Default)]
pub(super) struct Overdraft(RefCell<Vec<&'static Parker>>);

impl Overdraft {
    #[cold]
    pub(super) fn add(&self, thread: &'static Parker) {
        self.0.borrow_mut().push(thread);
    }

    #[cold]
    pub(super) fn remove(&self, thread: &Parker) {
        let mut threads = self.0.borrow_mut();
        let position = threads.iter().rposition(|it| ptr::eq(*it, thread));
        threads.remove(position.expect("it has been added"));
    }
}

/// The address of the task or the scope whose end a thread waits for.
fn joined_by(thread: &Parker) -> Option<usize> {
    let (_, address, mode) = thread.label.claims.awaited()?;
    (thread.is_waiting() && mode == Mode::End).then_some(address)
}

impl Reactor {
    /// Decides whether a queue may overdraw, after it has started no task for a while. `is_stuck`
    /// says that it would be reported otherwise.
    #[cold]
    pub(super) fn review_overdraft(&self, queue: &mut ClassQueue, limit: Limit, is_stuck: bool) {
        // A task that holds its class's permit must stay first.
        let has_cap = queue
            .first()
            .and_then(|it| it.class.as_ref()?.cap())
            .is_some();
        queue.may_overdraw = limit == Limit::Pool
            && !has_cap
            && queue.has_awaited()
            && (queue.may_overdraw || is_stuck || self.are_most_threads_joining());
        if queue.may_overdraw {
            queue.gather_awaited();
            queue.has_stalled = true;
        }
    }

    fn are_most_threads_joining(&self) -> bool {
        let is_ours = |it: &&Parker| it.label.runtime() == self.shared().id && it.label.has_task();
        let votes = Parker::all()
            .filter(is_ours)
            .map(|it| joined_by(it).is_some());
        votes
            .map(|is_for| if is_for { 1 } else { -1 })
            .sum::<isize>()
            > 0
    }

    /// A task that may start although the pool is full.
    #[cold]
    pub(super) fn overdraw(&self, queue: &mut ClassQueue) -> Option<Task> {
        let (shared, threads) = (self.shared(), self.overdraft.0.borrow());
        let share = shared.settings.max_threads / SHARE / shared.doors.len();
        let mut task = match threads.last().filter(|_| threads.len() >= share) {
            None => queue.pop_newest(Task::is_awaited),
            Some(latest) => {
                let joined = joined_by(latest)?;
                let child = queue.pop_newest(|task| task.is_part_of(joined));
                child.or_else(|| {
                    queue
                        .has_stalled
                        .then(|| queue.pop_newest(Task::is_awaited))?
                })
            }
        }?;
        queue.has_stalled = false;
        task.terms_mut().held.overdraw();
        Some(task)
    }
}
