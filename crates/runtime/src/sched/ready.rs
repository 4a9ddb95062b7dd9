//! Which thread runs next.
//!
//! In plain arrival order, a pipeline's batches only shrink: each stage runs as soon as it has one
//! message. So two kinds of thread are *favoured*, and run before the ordinary ones:
//!
//! - The thread at the other end of the queue that the running thread parks on. It has a whole
//!   queue's worth of work.
//! - A thread woken from elsewhere. It is usually the reason that another core is waiting.
//!
//! Favour is bounded, so that every ready thread runs (invariant 8).

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::list::List;
use crate::Priority;
use crate::park::Parker;

/// After this many favours in a row, the thread that has waited longest goes first.
const FAVOURS_IN_A_ROW: u32 = 15;

#[derive(Default)]
pub(super) struct Ready {
    high: List,
    favoured: List,
    ordinary: List,
    /// Threads that become ready in the next turn.
    yielded_high: List,
    yielded: List,
    /// Times that the first ordinary thread has been passed over.
    passed_ordinary: Cell<u32>,
    /// Times that the first favoured thread has been.
    passed_favoured: Cell<u32>,
}

/// Counts one more favour, or refuses it and starts counting again.
#[inline(always)]
fn may_pass(passed: &Cell<u32>) -> bool {
    let may = passed.get() < FAVOURS_IN_A_ROW;
    passed.set(if may { passed.get() + 1 } else { 0 });
    may
}

impl Ready {
    #[inline(always)]
    pub(super) fn push_high(&self, parker: &'static Parker) {
        self.high.push_back(parker);
    }

    #[inline(always)]
    pub(super) fn push_woken(&self, parker: &'static Parker) {
        parker.warm_up();
        parker.entry.is_woken.store(true, Relaxed);
        self.ordinary.push_back(parker);
    }

    #[inline(always)]
    pub(super) fn push_favoured(&self, parker: &'static Parker) {
        parker.warm_up();
        self.favoured.push_back(parker);
    }

    #[inline(always)]
    pub(super) fn push_yielded(&self, parker: &'static Parker) {
        match parker.entry.priority() {
            Priority::Normal => self.yielded.push_back(parker),
            Priority::High => self.yielded_high.push_back(parker),
        }
    }

    #[inline(always)]
    pub(super) fn readmit_yielded(&self) {
        self.high.append(&self.yielded_high);
        self.ordinary.append(&self.yielded);
    }

    #[inline(always)]
    pub(super) fn is_next(&self, parker: &Parker) -> bool {
        self.ordinary.starts_with(parker) && self.favoured.is_empty()
    }

    /// Puts one of this reactor's threads first, if it has been woken and is not yet favoured.
    #[inline(never)]
    pub(super) fn favour(&self, parker: &'static Parker) {
        if parker.entry.is_woken.load(Relaxed) {
            parker.entry.is_woken.store(false, Relaxed);
            self.ordinary.remove(parker);
            match self.favoured.is_empty() || may_pass(&self.passed_favoured) {
                true => self.favoured.push_front(parker),
                false => self.favoured.push_back(parker),
            }
        }
    }

    #[inline(always)]
    pub(super) fn has(&self, priority: Priority) -> bool {
        match priority {
            Priority::Normal => !self.ordinary.is_empty() || !self.favoured.is_empty(),
            Priority::High => !self.high.is_empty(),
        }
    }

    #[inline(always)]
    pub(super) fn pop(&self, priority: Priority) -> Option<&'static Parker> {
        if priority == Priority::High {
            return self.high.pop_front();
        }
        if !self.favoured.is_empty()
            && (self.ordinary.is_empty() || may_pass(&self.passed_ordinary))
        {
            return self.favoured.pop_front();
        }
        let parker = self.ordinary.pop_front()?;
        if parker.entry.is_woken.load(Relaxed) {
            parker.entry.is_woken.store(false, Relaxed);
            // In a long list, what a wake has prefetched is gone again by the thread's turn.
            if let Some(next) = self.ordinary.first() {
                next.warm_up();
                next.entry.next.get().inspect(|it| it.warm_up_entry());
            }
        }
        Some(parker)
    }
}
