//! A queue of threads, linked through their parkers.

use std::cell::Cell;
use std::ptr;

use super::parker::Parker;

/// The first thread's `previous` link is never read, so that taking a thread from the front does
/// not touch the one behind it. `last` means nothing while the list is empty. A thread that is in no
/// list has no `next`.
#[derive(Default)]
pub(super) struct List {
    first: Cell<Option<&'static Parker>>,
    last: Cell<Option<&'static Parker>>,
}

impl List {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.first.get().is_none()
    }

    #[inline(always)]
    pub(super) fn first(&self) -> Option<&'static Parker> {
        self.first.get()
    }

    #[inline(always)]
    pub(super) fn starts_with(&self, parker: &Parker) -> bool {
        self.first.get().is_some_and(|first| ptr::eq(first, parker))
    }

    /// Says whether it is behind another.
    #[inline(always)]
    pub(super) fn push_back(&self, parker: &'static Parker) -> bool {
        debug_assert!(parker.entry.next.get().is_none());
        self.attach(parker, Some(parker))
    }

    /// Moves all of `other` to the back.
    #[inline(always)]
    pub(super) fn append(&self, other: &Self) {
        if let Some(first) = other.first.get() {
            other.first.set(None);
            self.attach(first, other.last.get());
        }
    }

    #[inline(always)]
    fn attach(&self, first: &'static Parker, last: Option<&'static Parker>) -> bool {
        let was_empty = self.is_empty();
        if was_empty {
            self.first.set(Some(first));
        } else {
            self.link_last_to(first);
        }
        self.last.set(last);
        !was_empty
    }

    #[inline(always)]
    pub(super) fn pop_front(&self) -> Option<&'static Parker> {
        self.first().inspect(|first| {
            self.remove_first(first);
        })
    }

    /// `first` is this list's. Returns the one that follows it.
    #[inline(always)]
    pub(super) fn remove_first(&self, first: &Parker) -> Option<&'static Parker> {
        let second = first.entry.next.get();
        self.first.set(second);
        second.inspect(|_| first.entry.next.set(None))
    }

    /// Takes out `first`, which is this list's, and adds `last` at the back.
    #[inline(always)]
    pub(super) fn rotate(&self, first: &Parker, last: &'static Parker) {
        debug_assert!(last.entry.next.get().is_none());
        match first.entry.next.get() {
            None => self.first.set(Some(last)),
            second => {
                first.entry.next.set(None);
                self.first.set(second);
                self.link_last_to(last);
            }
        }
        self.last.set(Some(last));
    }

    #[inline(always)]
    fn link_last_to(&self, next: &'static Parker) {
        if let Some(last) = self.last.get() {
            last.entry.next.set(Some(next));
            next.entry.previous.set(Some(last));
        }
    }

    /// `parker` is in this list.
    #[inline(always)]
    pub(super) fn remove(&self, parker: &'static Parker) {
        if self.starts_with(parker) {
            self.pop_front();
            return;
        }
        let (previous, next) = (parker.entry.previous.get(), parker.entry.next.get());
        parker.entry.next.set(None);
        if let Some(previous) = previous {
            previous.entry.next.set(next);
        }
        match next {
            Some(next) => next.entry.previous.set(previous),
            None => self.last.set(previous),
        }
    }

    #[inline(always)]
    pub(super) fn push_front(&self, parker: &'static Parker) {
        let second = self.first.replace(Some(parker));
        parker.entry.next.set(second);
        match second {
            Some(second) => second.entry.previous.set(Some(parker)),
            None => self.last.set(Some(parker)),
        }
    }
}
