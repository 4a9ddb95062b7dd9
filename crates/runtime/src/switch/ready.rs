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

use super::list::List;
use super::parker::Parker;
use super::priority::Priority;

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
    is_prefetching: Cell<bool>,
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
    pub(super) fn set_prefetching(&self, is_prefetching: bool) {
        self.is_prefetching.set(is_prefetching);
    }

    #[inline(always)]
    pub(super) fn push_high(&self, parker: &'static Parker) {
        self.high.push_back(parker);
    }

    #[inline(always)]
    pub(super) fn push_woken(&self, parker: &'static Parker) {
        // One that runs next has usually run just before.
        parker.mark_queued();
        if self.ordinary.push_back(parker) && self.is_prefetching.get() {
            parker.warm_up();
        }
    }

    #[inline(always)]
    pub(super) fn push_favoured(&self, parker: &'static Parker) {
        parker.warm_up();
        self.favoured.push_back(parker);
    }

    #[inline(always)]
    pub(super) fn push_ordinary(&self, parker: &'static Parker) {
        self.ordinary.push_back(parker);
    }

    #[inline(always)]
    pub(super) fn push_yielded(&self, parker: &'static Parker, priority: Priority) {
        match priority {
            Priority::Normal => self.yielded.push_back(parker),
            Priority::High => self.yielded_high.push_back(parker),
        };
    }

    #[inline(always)]
    pub(super) fn has_yielded(&self, priority: Priority) -> bool {
        match priority {
            Priority::Normal => !self.yielded.is_empty(),
            Priority::High => !self.yielded_high.is_empty(),
        }
    }

    #[inline(always)]
    pub(super) fn has_favoured(&self) -> bool {
        !self.favoured.is_empty()
    }

    #[inline(always)]
    pub(super) fn first_ordinary(&self) -> Option<&'static Parker> {
        self.ordinary.first()
    }

    /// Takes out `first`, which is the first ordinary thread, and adds `last` at the back.
    #[inline(always)]
    pub(super) fn rotate(&self, first: &'static Parker, last: &'static Parker) {
        self.ordinary.rotate(first, last);
    }

    /// Takes out `first`, which is the first ordinary thread.
    #[inline(always)]
    pub(super) fn take_first(&self, first: &'static Parker) {
        // In a long list, what a wake has prefetched is gone again by the thread's turn.
        if let Some(next) = self.ordinary.remove_first(first)
            && self.is_prefetching.get()
            && first.is_queued()
        {
            next.warm_up();
            next.entry.next.get().inspect(|it| it.warm_up_entry());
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

    /// Puts first a woken thread that is in the ordinary list.
    #[inline(always)]
    pub(super) fn favour(&self, parker: &'static Parker) {
        parker.claim_alone();
        self.ordinary.remove(parker);
        match self.favoured.is_empty() || may_pass(&self.passed_favoured) {
            true => self.favoured.push_front(parker),
            false => _ = self.favoured.push_back(parker),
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
        self.first_ordinary()
            .inspect(|first| self.take_first(first))
    }
}
