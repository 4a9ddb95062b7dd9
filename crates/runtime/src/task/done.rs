//! How a task tells its joiner that it has ended. That takes one compare-and-swap, and a lock only if
//! somebody has waited.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::task::Waker;

use crate::switch::context;
use crate::sys::model::AtomicU8;
use crate::wait::{Enrolment, Guard, Monitor, Wait};

/// The task has let go of its block. With `WATCHED`, it is set under the monitor's lock.
const ENDED: u8 = 1;
/// The joiner has let go.
const DETACHED: u8 = 2;
/// Somebody may be in the monitor's line, or have left a waker there. It is set under that lock.
const WATCHED: u8 = 4;
/// A thread has parked until the task ends, with no deadline.
const AWAITED: u8 = 8;

pub(crate) struct Done {
    state: AtomicU8,
    monitor: Monitor<Option<Waker>>,
}

/// What a task finds as it ends.
pub(super) enum Joiner {
    Present(Option<Waker>),
    /// The block is the task's to free.
    Gone,
}

impl Done {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self {
            state: AtomicU8::new(0),
            monitor: Monitor::new(None),
        }
    }

    /// If so, the caller sees the task's result.
    #[inline(always)]
    pub(crate) fn has_ended(&self) -> bool {
        self.state.load(Acquire) & ENDED != 0
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.state.load(Relaxed) & AWAITED != 0
    }

    /// Ends the task, if its joiner is present and has not waited. The joiner may then free it at once.
    #[inline(always)]
    pub(super) fn try_end(&self) -> bool {
        let ended = self.state.compare_exchange(0, ENDED, AcqRel, Relaxed);
        ended.is_ok()
    }

    /// Ends the task in any case. Unless the joiner has gone, it may free the task at once.
    pub(super) fn end(&self) -> Joiner {
        // The joiner let go without a wait, or it will wait for this lock before it frees the task.
        if self.state.load(Acquire) == DETACHED {
            return Joiner::Gone;
        }
        let mut guard = self.monitor.lock();
        if self.state.fetch_or(ENDED | WATCHED, AcqRel) & DETACHED != 0 {
            return Joiner::Gone;
        }
        guard.wake_all(0);
        Joiner::Present(guard.take())
    }

    /// The joiner lets go. Says whether it was the last to, and so must free the task.
    #[inline(always)]
    pub(super) fn leave(&self) -> bool {
        self.state.load(Acquire) == ENDED || self.leave_slowly()
    }

    fn leave_slowly(&self) -> bool {
        let before = self.state.fetch_or(DETACHED, AcqRel);
        if before & (ENDED | WATCHED) == ENDED | WATCHED {
            self.monitor.wait_until_released();
        }
        before & ENDED != 0
    }

    /// Takes the lock, unless the task has ended.
    fn watch(&self, more: u8) -> Option<Guard<'_, Option<Waker>>> {
        let guard = self.monitor.lock();
        (self.state.fetch_or(WATCHED | more, AcqRel) & ENDED == 0).then_some(guard)
    }

    /// Parks until the task has ended or the deadline has passed.
    pub(crate) fn wait(&self, wait: &Wait) {
        let holds_a_stack = wait.deadline().is_none() && context::current().is_some();
        if let Some(guard) = self.watch(u8::from(holds_a_stack) * AWAITED) {
            guard.wait(0, 0, wait);
        }
    }

    /// Joins the line unless the task has ended, and says whether it joined.
    pub(crate) fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize) -> bool {
        let join = |mut guard| enrolment.join(&mut guard, 0, None, key);
        self.watch(0).map(join).is_some()
    }

    /// Has `waker` woken at the end, unless that has come. Says whether it did.
    pub(crate) fn register(&self, waker: &Waker) -> bool {
        // Wakers run users' code when they are cloned or dropped, so that stays outside the lock.
        let mut waker = Some(waker.clone());
        let swap = |mut guard: Guard<'_, _>| std::mem::swap(&mut *guard, &mut waker);
        self.watch(0).map(swap).is_some()
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::switch::harness::{explore, on_reactor};

    #[test]
    fn exactly_one_owner_frees_a_task_however_its_joiner_has_waited() {
        let _limit = rmi_testkit::time_limit();
        let in_an_hour = crate::sys::clock::deadline_after(Duration::from_secs(3600));
        for deadline in [None, Some(None), Some(in_an_hour)] {
            explore(4, move || {
                let done = Arc::new(Done::new());
                let task = Arc::clone(&done);
                let ending = loom::thread::spawn(move || {
                    !task.try_end() && matches!(task.end(), Joiner::Gone)
                });
                let joiner_frees = on_reactor(move || {
                    deadline.inspect(|&at| done.wait(&Wait::new(&"test").until(at)));
                    assert!(deadline != Some(None) || done.has_ended());
                    done.leave()
                });
                assert_ne!(joiner_frees, ending.join().unwrap());
            });
        }
    }
}
