//! What a thread is in the middle of, for dumps: a list that runs through its stack.
//!
//! A thread pays a few stores for each entry. The text is made only for a dump, by the thread's own reactor,
//! while the thread is suspended.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::{fmt, ptr};

use super::context;
use crate::sys::contain;

type Describe<'a> = &'a dyn Fn(&mut fmt::Formatter<'_>) -> fmt::Result;

struct Entry<'a> {
    describe: Describe<'a>,
    outer: *const Entry<'static>,
}

/// The innermost entry, or null.
pub(super) struct Doing(Cell<*const Entry<'static>>);

/// Takes an entry off the list, also in a panic.
struct Leave(&'static Doing, *const Entry<'static>);

impl Drop for Leave {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.0.set(self.1);
    }
}

/// Calls `work`. A dump that is taken meanwhile shows what `describe` writes, if the caller is a thread.
///
/// `describe` runs in scheduler context, so it must not park.
#[inline(always)]
pub fn doing<R>(
    describe: impl Fn(&mut fmt::Formatter<'_>) -> fmt::Result,
    work: impl FnOnce() -> R,
) -> R {
    // For the benchmark of what this costs.
    if cfg!(rmi_without_figures) {
        return work();
    }
    let list = context::current().map(|parker| &parker.fiber.doing);
    let entry = Entry {
        describe: &describe,
        outer: list.map_or(ptr::null(), |it| it.0.get()),
    };
    let _leave = list.map(|list| Leave(list, list.0.replace(ptr::from_ref(&entry).cast())));
    work()
}

impl Doing {
    pub(super) const fn nothing() -> Self {
        Self(Cell::new(ptr::null()))
    }

    /// The entries' texts, innermost first.
    ///
    /// # Safety
    /// The caller is the thread's reactor, and the thread is suspended.
    pub(super) unsafe fn describe(&self) -> Vec<String> {
        let (mut texts, mut next) = (Vec::new(), self.0.get());
        // SAFETY: an entry is listed only while `doing` has it on the suspended stack (invariant 5). What it
        // borrows is shared with this OS thread alone, unless it is `Sync` (invariant 1).
        while let Some(entry) = unsafe { next.as_ref() } {
            texts.extend(contain(|| fmt::from_fn(entry.describe).to_string()));
            next = entry.outer;
        }
        texts
    }
}

/// An operation, its offset and its length, as the start of a description: "a read of 512 bytes at 0 on".
#[derive(Clone, Copy)]
pub struct Described<'a>(pub &'a str, pub u64, pub u64);

impl fmt::Display for Described<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(operation, _, 0) => write!(f, "a {operation} of"),
            Self(operation, offset, len) => {
                write!(f, "a {operation} of {len} bytes at {offset} on")
            }
        }
    }
}
