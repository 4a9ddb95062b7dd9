//! Lets fork and join finish when the parents have filled the pool.
//!
//! A task that a thread waits for then starts beyond the pool's limit, on an *overdraft*. A few may do
//! so at once. After those, a task starts only if the latest of them waits for it: this reactor's latest, or
//! that of the whole runtime. So the tree is walked depth first, and the stacks grow only with its depth. If
//! those wait for some other thread, which may need a task here, one more starts each time that the queue
//! has stalled again.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Reactor;
use super::class_queue::ClassQueue;
use super::pool::Limit;
use crate::switch::Parker;
use crate::sys::StaticRef;
use crate::task::Task;
use crate::wait::Mode;

/// One part in this of the pool may be overdrawn at any depth.
const SHARE: usize = 32;

#[derive(Default)]
pub(super) struct Overdraft {
    /// This reactor's threads that run on an overdraft, oldest first, with their ranks.
    threads: RefCell<Vec<(&'static Parker, u64)>>,
    /// For each of the two latest threads, the join whose task a whole queue was last searched for.
    searched: [Cell<Option<(u64, Join)>>; 2],
}

/// A reactor's latest thread on an overdraft, for the other reactors. It is only a hint.
#[derive(Default)]
pub(crate) struct LatestOverdrawn {
    thread: StaticRef<Parker>,
    /// Higher than that of any such thread that was alive when it started.
    rank: AtomicU64,
}

/// A thread's wait for a task or a scope to end.
#[derive(Clone, Copy, PartialEq)]
struct Join {
    address: usize,
    /// The thread's address, and the number of its wait.
    wait: (usize, u32),
}

fn joined_by(thread: &Parker) -> Option<Join> {
    let (number, address, mode) = thread.label.claims.awaited()?;
    let wait = (ptr::from_ref(thread).addr(), number);
    (thread.is_waiting() && mode == Mode::End).then_some(Join { address, wait })
}

impl Reactor {
    #[cold]
    pub(super) fn add_overdrawn(&self, thread: &'static Parker) {
        let rank = self.latest_overdrawn().rank.load(Relaxed) + 1;
        self.overdraft.threads.borrow_mut().push((thread, rank));
        self.publish_latest_overdrawn();
    }

    #[cold]
    pub(super) fn remove_overdrawn(&self, thread: &Parker) {
        let mut threads = self.overdraft.threads.borrow_mut();
        let position = threads.iter().rposition(|it| ptr::eq(it.0, thread));
        threads.remove(position.expect("it has been added"));
        drop(threads);
        self.publish_latest_overdrawn();
    }

    fn publish_latest_overdrawn(&self) {
        let (thread, rank) = self.overdraft.threads.borrow().last().copied().unzip();
        let own = &self.shared().doors[self.index].latest_overdrawn;
        own.thread.set(thread);
        own.rank.store(rank.unwrap_or(0), Relaxed);
    }

    /// Of the whole runtime.
    fn latest_overdrawn(&self) -> &LatestOverdrawn {
        let all = self.shared().doors.iter().map(|it| &it.latest_overdrawn);
        let latest = all.max_by_key(|it| it.rank.load(Relaxed));
        latest.expect("a runtime has a reactor")
    }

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
        let (shared, threads) = (self.shared(), self.overdraft.threads.borrow());
        let share = shared.settings.max_threads / SHARE / shared.doors.len();
        let latest = [
            threads.last().map(|it| it.0),
            self.latest_overdrawn().thread.get(),
        ];
        let joins = latest.map(|thread| joined_by(thread?));
        let may_branch = threads.len() < share.max(1) || queue.has_stalled && joins[0].is_some();
        let mut task = (joins.into_iter().zip(&self.overdraft.searched))
            .find_map(|(join, searched)| pop_joined(queue, join?, searched))
            .or_else(|| may_branch.then(|| queue.pop_near_an_end(Task::is_awaited))?)?;
        queue.has_stalled = false;
        task.terms_mut().held.overdraw();
        Some(task)
    }
}

/// The whole queue is searched only once for each join. A task that comes later is at its back.
fn pop_joined(
    queue: &mut ClassQueue,
    join: Join,
    searched: &Cell<Option<(u64, Join)>>,
) -> Option<Task> {
    let search = Some((queue.class, join));
    (queue.pop_near_an_end(|task| task.is_part_of(join.address)))
        .or_else(|| (searched.replace(search) != search).then(|| queue.pop_at(join.address))?)
}
