//! What a thread is in the middle of, for dumps: a list that runs through its stack.
//!
//! A thread pays a few stores for each entry. The text is made only for a dump, by the thread's own reactor,
//! while the thread is suspended.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::{fmt, ptr};

use super::context;
use crate::sys::contain;

/// The start of an [`Entry`], whatever its closure is.
struct Link {
    outer: *const Link,
    /// Takes the address of this link.
    describe: unsafe fn(*const Link, &mut fmt::Formatter<'_>) -> fmt::Result,
}

/// It is small, since each word may be another cache line of a thread's stack.
#[repr(C)]
struct Entry<F> {
    link: Link,
    closure: F,
}

/// # Safety
/// `link` was made from a reference to an `Entry<F>` that is still alive.
unsafe fn describe_with<F: Fn(&mut fmt::Formatter<'_>) -> fmt::Result>(
    link: *const Link,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    // SAFETY: the caller has promised that.
    (unsafe { &(*link.cast::<Entry<F>>()).closure })(f)
}

/// The innermost entry, or null.
pub(super) struct Doing(Cell<*const Link>);

/// Takes an entry off the list, also in a panic.
struct Leave<'a>(&'a Link);

impl Drop for Leave<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // A thread's own code always finds the same parker here, so this need not be kept on the stack.
        if let Some(parker) = context::current() {
            parker.fiber.doing.0.set(self.0.outer);
        }
    }
}

/// Calls `work`. A dump that is taken meanwhile shows what `describe` writes, if the caller is a thread.
///
/// `describe` runs in scheduler context, so it must not park.
#[inline(always)]
pub fn doing<R, F: Fn(&mut fmt::Formatter<'_>) -> fmt::Result>(
    describe: F,
    work: impl FnOnce() -> R,
) -> R {
    // For the benchmark of what this costs.
    if cfg!(rmi_without_figures) {
        return work();
    }
    let list = context::current().map(|parker| &parker.fiber.doing);
    let link = Link {
        outer: list.map_or(ptr::null(), |it| it.0.get()),
        describe: describe_with::<F>,
    };
    let entry = Entry {
        link,
        closure: describe,
    };
    list.inspect(|it| it.0.set(ptr::from_ref(&entry).cast()));
    let _leave = Leave(&entry.link);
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
        while let Some(link) = unsafe { next.as_ref() } {
            // SAFETY: `doing` has listed the address of the whole entry, with the function for its type.
            let text = fmt::from_fn(|f| unsafe { (link.describe)(next, f) });
            texts.extend(contain(|| text.to_string()));
            next = link.outer;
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
