//! The deadlines of one reactor's threads, in a heap.
//!
//! Most timed waits end before their deadline. Each parker knows its position in the heap, so its
//! timer is removed then, and the heap never holds more entries than there are threads.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::parker::Parker;

pub(super) const UNARMED: u32 = u32::MAX;

/// Children of each entry. Every move writes to a parker, so a shallow heap misses the cache less.
const ARITY: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Timer {
    deadline: Instant,
    pub(super) parker: &'static Parker,
    pub(super) is_sole: bool,
}

#[derive(Default)]
pub(super) struct Timers(Vec<Timer>);

impl Timers {
    #[inline(always)]
    pub(super) fn earliest(&self) -> Option<Instant> {
        self.0.first().map(|timer| timer.deadline)
    }

    pub(super) fn insert(&mut self, parker: &'static Parker, deadline: Instant, is_sole: bool) {
        let timer = Timer {
            deadline,
            parker,
            is_sole,
        };
        self.0.push(timer);
        self.settle(self.0.len() - 1, timer);
    }

    pub(super) fn remove(&mut self, parker: &Parker) {
        let position = parker.entry.timer.load(Relaxed);
        if position != UNARMED {
            parker.entry.timer.store(UNARMED, Relaxed);
            self.0.swap_remove(position as usize);
            if let Some(&moved) = self.0.get(position as usize) {
                self.settle(position as usize, moved);
            }
        }
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        let timer = *self.0.first().filter(|timer| timer.deadline <= now)?;
        self.remove(timer.parker);
        Some(timer)
    }

    /// Moves `timer` up or down from `hole` to where it belongs.
    fn settle(&mut self, mut hole: usize, timer: Timer) {
        while hole > 0 && self.0[(hole - 1) / ARITY].deadline > timer.deadline {
            self.put(hole, self.0[(hole - 1) / ARITY]);
            hole = (hole - 1) / ARITY;
        }
        while let Some(child) = (ARITY * hole + 1..self.0.len().min(ARITY * (hole + 1) + 1))
            .min_by_key(|&child| self.0[child].deadline)
            && self.0[child].deadline < timer.deadline
        {
            self.put(hole, self.0[child]);
            hole = child;
        }
        self.put(hole, timer);
    }

    fn put(&mut self, position: usize, timer: Timer) {
        timer.parker.entry.timer.store(position as u32, Relaxed);
        self.0[position] = timer;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn timers_fire_in_order_whichever_are_removed() {
        let _limit = rmi_testkit::time_limit();
        let start = Instant::now();
        let mut timers = Timers::default();
        let mut armed: Vec<(Instant, &'static Parker)> = Vec::new();
        for _ in 0..3000 {
            let deadline =
                start + Duration::from_millis(crate::sys::clock::random_below(500) as u64);
            armed.push((deadline, Parker::obtain()));
            timers.insert(armed[armed.len() - 1].1, deadline, false);
            if crate::sys::clock::random_below(3) == 0 {
                timers.remove(
                    armed
                        .swap_remove(crate::sys::clock::random_below(armed.len()))
                        .1,
                );
            }
        }
        let cut = start + Duration::from_millis(400);
        let mut due: Vec<Instant> = armed.iter().map(|a| a.0).filter(|&at| at <= cut).collect();
        due.sort();
        let fired = std::iter::from_fn(|| timers.pop_due(cut)).map(|timer| timer.deadline);
        assert_eq!(fired.collect::<Vec<_>>(), due);
        assert!(armed.iter().all(|a| a.1.entry.has_timer() == (a.0 > cut)));
    }
}
