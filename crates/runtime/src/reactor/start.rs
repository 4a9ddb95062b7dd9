//! Lazy binding: a task gets its permits and a stack only when it is about to run.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::Reactor;
use super::class_queue::ClassQueue;
use super::current::with_reactor;
use super::pool::class::Class;
use super::pool::idle_stacks::IdleStack;
use super::pool::permits::Permits;
use super::pool::{HeldPermits, Limit};
use super::terms::Terms;
use crate::error::Error;
use crate::switch::{Parker, Priority, Running, Stack};
use crate::task::{Finished, Task};

/// The limits on which this reactor has a claim.
#[derive(Default)]
pub(super) struct PermitClaims {
    /// Each with whether a task was refused by it in this turn.
    open: RefCell<Vec<(Arc<Permits>, bool)>>,
    /// The queue that goes first in the next turn, so that classes share a full pool.
    first_served: Cell<usize>,
}

impl PermitClaims {
    #[inline(always)]
    pub(super) fn has_any(&self) -> bool {
        !self.open.borrow().is_empty()
    }
}

impl Reactor {
    /// Starts tasks of one priority, within the turn's budget. Says whether any started.
    #[inline(always)]
    pub(super) fn start_tasks(&self, priority: Priority) -> bool {
        self.backlog.len() > 0 && self.serve_queues(priority)
    }

    #[inline(never)]
    fn serve_queues(&self, priority: Priority) -> bool {
        let positions = self.backlog.positions();
        let first = Some(self.claims.first_served.get()).filter(|&first| first < positions);
        let first = first.unwrap_or(0);
        let mut has_started = false;
        for position in (first..positions).chain(0..first) {
            self.core.begin_step(self.pace.credit());
            while self.core.has_credit()
                && let Some(task) = self.next_task(position, priority)
            {
                has_started = true;
                self.begin_work();
                self.claims.first_served.set(position + 1);
                self.core.spend_credit();
                self.start(task, position, priority);
            }
            self.pace.end_step(self.core.has_credit());
        }
        // Tasks come and go even when none can start.
        self.publish_load();
        has_started
    }

    /// Takes the next task that can have its permits.
    #[inline]
    fn next_task(&self, position: usize, priority: Priority) -> Option<Task> {
        self.backlog.with(position, |queue| {
            if queue.priority != priority || queue.len() == 0 {
                return None;
            }
            // Tasks that cannot start here cannot elsewhere, and two rules could pass them to and fro.
            if queue.blocked.is_none() {
                self.balance(queue);
            }
            let mut task = queue.pop()?;
            let Terms { held, class, .. } = task.terms_mut();
            match held.acquire(self.shared(), class.as_ref(), |from| self.take_permit(from)) {
                Ok(()) => {
                    if queue.blocked.take().is_some() {
                        self.balance_among(queue.len() + 1, queue);
                    }
                    queue.end_shortage_if_empty();
                    Some(task)
                }
                Err(limit) => {
                    // With part of its permits, it could deadlock at the back of another queue.
                    if !task.terms().held.is_nothing() {
                        task.terms_mut().is_pinned = true;
                    }
                    queue.put_back(task);
                    queue.block(limit);
                    let task = queue.pop_admitted().or_else(|| {
                        let may = limit == Limit::Pool && queue.may_overdraw;
                        may.then(|| self.overdraw(queue))?
                            .inspect(|_| queue.restart_wait())
                    });
                    queue.forget_waits_if_empty();
                    task
                }
            }
        })
    }

    #[inline]
    fn take_permit(&self, permits: &Arc<Permits>) -> bool {
        let is_taken = permits.take_or_claim(self.index);
        if permits.has_claim(self.index) {
            let mut open = self.claims.open.borrow_mut();
            match open.iter_mut().find(|(of, _)| Arc::ptr_eq(of, permits)) {
                Some((_, is_needed)) => *is_needed |= !is_taken,
                None => open.push((Arc::clone(permits), !is_taken)),
            }
        }
        is_taken
    }

    /// Withdraws the claims that no task was waiting on in this turn.
    pub(super) fn withdraw_stale_claims(&self) {
        self.claims
            .open
            .borrow_mut()
            .retain_mut(|(permits, is_needed)| {
                if !*is_needed && permits.withdraw(self.index) {
                    self.shared().release(permits, self.index);
                }
                std::mem::take(is_needed)
            });
    }

    #[inline]
    fn start(&self, task: Task, position: usize, priority: Priority) {
        let idle = self.stacks.borrow_mut().take(task.terms().stack_size);
        let IdleStack { parker, stack } = match idle {
            Ok(idle) => idle,
            Err(error) => return self.fail(task, error),
        };
        self.threads.set(self.threads.get() + 1);
        self.core.note_threads(self.threads.get());
        self.shared()
            .board
            .publish_threads(self.index, self.threads.get());
        let body = move |me| {
            with_reactor(|reactor| {
                let reactor = reactor.expect("a thread runs on a reactor");
                reactor.run_tasks(me, task, position);
            });
        };
        match self.core.start(parker, stack, priority, body) {
            Some(stack) => self.retire(parker, stack),
            None => self.publish_load(),
        }
    }

    #[cold]
    fn fail(&self, task: Task, error: Error) {
        let (shared, terms) = (self.shared(), task.terms());
        terms.held.release(shared, terms.class.as_ref(), self.index);
        shared.report(&error);
        task.fail(error);
        shared.life.count_finished(self.index);
        self.publish_load();
    }

    /// A thread's whole life. When its task ends it takes the next one of the same class, on its
    /// warm stack and with the same permits.
    #[inline]
    fn run_tasks(&self, me: Running, mut task: Task, position: usize) {
        let Terms {
            mut held,
            stack_size,
            ..
        } = *task.terms();
        if held.is_overdrawn() {
            self.add_overdrawn(me.parker());
        }
        // Such a thread's permit is always one of the pool's.
        let is_plain = position == 0 && stack_size == 0 && held.is_plain();
        loop {
            let (finished, class) = task.run_on_terms(me);
            let next = if is_plain && self.has_plain_successor() {
                self.finish(me, finished);
                self.next_plain_task(held)
            } else {
                let needs = (position, stack_size, class.as_ref());
                self.finish_and_go_on(me, finished, needs, &mut held)
            };
            let Some(next) = next else {
                return;
            };
            if self.backlog.len() == 0 {
                // `serve_queues` will not.
                self.publish_load();
            }
            task = next;
            self.core.spend_credit();
        }
    }

    #[inline(always)]
    fn finish(&self, me: Running, finished: Finished) {
        finished.publish();
        me.finish_task();
        self.shared().life.count_finished(self.index);
    }

    #[inline(always)]
    fn has_plain_successor(&self) -> bool {
        self.core.has_credit()
            && self.backlog.has_only_plain()
            && !self.shared().pool.is_wanted()
            && !self.is_balancing_due()
    }

    /// Gives up the permits if there is none after all, as when dropping a result has parked.
    #[inline(always)]
    fn next_plain_task(&self, held: HeldPermits) -> Option<Task> {
        let next = self.backlog.pop_plain();
        if next.is_none() {
            held.release(self.shared(), None, self.index);
        }
        next
    }

    /// Publishes a result, and returns the next task that fits this thread's queue, stack size and
    /// class. Otherwise it gives up the permits.
    #[inline(never)]
    fn finish_and_go_on(
        &self,
        me: Running,
        finished: Finished,
        (position, stack_size, class): (usize, usize, Option<&Class>),
        held: &mut HeldPermits,
    ) -> Option<Task> {
        let (shared, own) = (self.shared(), *held);
        // One that holds its own permits needs only the stack.
        let fits = |queue: &mut ClassQueue, takes_permits: bool| {
            let has_room = |next: &Terms| match takes_permits {
                true => next.held.is_nothing(),
                false => next.held.is_complete(),
            };
            queue.class == class.map_or(0, Class::id)
                && queue
                    .first()
                    .is_some_and(|it| has_room(it) && it.stack_size == stack_size)
        };
        let may_go_on = self.core.has_credit() && self.backlog.len() > 0 && !own.is_overdrawn();
        let keeps_permits = may_go_on
            && !own.is_wanted(shared, class)
            && self.backlog.with(position, |queue| fits(queue, true));
        // Whoever has joined this task finds its permits free, or taken by a task that waited.
        if !keeps_permits {
            own.release(shared, class, self.index);
        }
        self.finish(me, finished);
        if own.is_overdrawn() {
            self.remove_overdrawn(me.parker());
        }
        if !may_go_on {
            return None;
        }
        // Dropping the result may have parked, so look again.
        let next = self.backlog.with(position, |queue| {
            if keeps_permits {
                self.balance(queue);
                queue.blocked = None;
            }
            let next = fits(queue, keeps_permits).then(|| queue.pop()).flatten();
            queue.end_shortage_if_empty();
            next
        });
        let Some(mut next) = next else {
            if keeps_permits {
                own.release(shared, class, self.index);
            }
            return None;
        };
        match keeps_permits {
            true => next.terms_mut().held = own,
            false => *held = next.terms().held,
        }
        Some(next)
    }

    /// Takes back the stack of a thread that has ended.
    #[inline(never)]
    pub(super) fn retire(&self, parker: &'static Parker, stack: Stack) {
        self.stacks.borrow_mut().put(IdleStack { parker, stack });
        self.threads.set(self.threads.get() - 1);
        self.core.note_threads(self.threads.get());
        self.note_fewer_threads();
        self.publish_load();
    }
}
