//! An idle reactor takes the unstarted tasks of one that is held by a single thread or poller.
//!
//! The busy reactor does nothing for this (invariant 2). An idle one looks at it from time to time,
//! and pays for the lock. Of those that sleep, one is the *watcher*, and wakes for its looks.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Reactor;
use super::gauge::add;
use super::shared::Door;

/// Between two looks. The pause doubles for as long as a reactor stays idle.
const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// A reactor is held once it has run for this long without looking at its tasks. That is more than an
/// ordinary turn takes.
const HELD_AFTER: Duration = Duration::from_micros(140);

/// A watcher gives up after this many of its slowest looks in a row have found no waiting task.
const MOST_EMPTY_LOOKS: u8 = 2;

/// A reactor that had waiting tasks at the last look.
struct Suspect {
    reactor: usize,
    looks: usize,
    /// Its CPU time when its count of looks was first seen at that value.
    cpu_time: Duration,
}

/// It starts anew whenever its reactor begins to ask for tasks.
#[derive(Default)]
pub(super) struct Rescue {
    suspects: RefCell<Vec<Suspect>>,
    next_look: Cell<Option<Instant>>,
    pause: Cell<Duration>,
    has_looked: Cell<bool>,
    empty_looks: Cell<u8>,
}

impl Reactor {
    /// For a reactor that asks for tasks: looks at the others if that is due. Says whether it must take
    /// another turn before it sleeps.
    pub(super) fn rescue(&self, now: Instant, is_about_to_sleep: bool) -> bool {
        let rescue = &self.rescue;
        let due = rescue.next_look.get().unwrap_or(now + FIRST_PAUSE);
        rescue.next_look.set(Some(due));
        (due <= now || is_about_to_sleep && !rescue.has_looked.get()) && self.look(now)
    }

    /// When a reactor that is about to sleep must wake for its next look.
    pub(super) fn next_look(&self) -> Option<Instant> {
        let (rescue, board) = (&self.rescue, &self.shared().board);
        let has_suspects = !rescue.suspects.borrow().is_empty();
        if has_suspects && board.appoint_watcher(self.index) || board.is_watcher(self.index) {
            return rescue.next_look.get();
        }
        None
    }

    /// Follows the end of this reactor's request for tasks.
    #[inline]
    pub(super) fn end_rescue(&self) {
        let rescue = &self.rescue;
        rescue.next_look.set(None);
        rescue.pause.set(Duration::ZERO);
        rescue.has_looked.set(false);
        rescue.empty_looks.set(0);
        let had_suspects = rescue.suspects.borrow_mut().drain(..).count() > 0;
        if self.shared().board.dismiss_watcher(self.index) && had_suspects {
            self.call_watcher();
        }
    }

    /// Has an idle reactor watch, since a task has stayed behind a running thread.
    #[cold]
    pub(super) fn call_watcher(&self) {
        let shared = self.shared();
        if !shared.is_simulated
            && let Some(asker) = shared.board.awake_asker_besides(self.index)
            && shared.board.appoint_watcher(asker)
        {
            shared.doors[asker].mailbox.nudge();
        }
    }

    fn look(&self, now: Instant) -> bool {
        let rescue = &self.rescue;
        let pause = (rescue.pause.get() * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        rescue.pause.set(pause);
        rescue.next_look.set(Some(now + pause));
        rescue.has_looked.set(true);
        let mut suspects = rescue.suspects.borrow_mut();
        let mut has_taken = false;
        for (reactor, door) in self.shared().doors.iter().enumerate() {
            let position = suspects.iter().position(|it| it.reactor == reactor);
            let seen = position.map(|position| suspects.swap_remove(position));
            let has_tasks = door.backlog.has_movable()
                || !door.tasks.is_empty()
                || door.was_given.load(Relaxed);
            if reactor == self.index || !has_tasks || door.mailbox.is_asleep() {
                continue;
            }
            let (looks, os_thread) = (door.backlog.looks(), &door.pulse.os_thread);
            let mut cpu_time = os_thread.cpu_time();
            if seen.as_ref().is_some_and(|it| it.looks != looks) {
                door.was_given.store(false, Relaxed);
            }
            if let Some(seen) = seen.filter(|it| it.looks == looks) {
                // One that only waits for a CPU is left alone: taking would wait for that CPU too.
                let is_held = || cpu_time >= seen.cpu_time + HELD_AFTER || os_thread.is_blocked();
                has_taken = has_taken || is_held() && self.take_from(door);
                cpu_time = seen.cpu_time;
            }
            suspects.push(Suspect {
                reactor,
                looks,
                cpu_time,
            });
        }
        let board = &self.shared().board;
        if !suspects.is_empty() || !board.is_watcher(self.index) || pause < LONGEST_PAUSE {
            rescue.empty_looks.set(0);
        } else if rescue.empty_looks.replace(rescue.empty_looks.get() + 1) + 1 >= MOST_EMPTY_LOOKS {
            board.dismiss_watcher(self.index);
            // A task that came meanwhile has called no watcher.
            rescue.has_looked.set(false);
            return true;
        }
        has_taken
    }

    fn take_from(&self, door: &Door) -> bool {
        door.was_given.store(false, Relaxed);
        let tasks = door.backlog.take_movable();
        door.mailbox.nudge();
        add(&self.gauge().tasks_moved, tasks.len() as u64);
        let has_any = !tasks.is_empty();
        tasks.into_iter().for_each(|task| self.backlog.push(task));
        has_any
    }
}
