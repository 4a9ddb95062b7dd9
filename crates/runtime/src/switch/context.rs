//! What the calling OS thread is doing for `rmi`.
//!
//! | `core` | `current` | The caller is |
//! | --- | --- | --- |
//! | none | none | a plain OS thread |
//! | some | none | in scheduler context, and may not park (invariant 7) |
//! | some | some | a thread |
//!
//! The compiler may keep the address of this thread-local across a stack switch. That is sound
//! because a started thread never leaves its reactor (invariant 1).
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;

use super::allowance::Allowance;
use super::bias::BiasOwner;
use super::core::Core;
use super::mailbox::Mailbox;
use super::parker::Parker;
use super::spinning::Failures;
use crate::sys::abort_on_unwind;

/// Not null, which is the home of an OS thread.
const NO_MAILBOX: *const Mailbox = ptr::dangling();

pub(crate) struct Context {
    core: Cell<*const Core>,
    /// That core's, which is only compared.
    mailbox: Cell<*const Mailbox>,
    pub(crate) current: Cell<Option<&'static Parker>>,
    /// This reactor's identity for biased locks.
    pub(crate) bias_owner: Cell<Option<&'static BiasOwner>>,
    pub(crate) allowance: Allowance,
    pub(crate) failures: Failures,
}

impl Context {
    const fn new() -> Self {
        Self {
            core: Cell::new(ptr::null()),
            mailbox: Cell::new(NO_MAILBOX),
            current: Cell::new(None),
            bias_owner: Cell::new(None),
            allowance: Allowance::new(),
            failures: Failures::new(),
        }
    }
}

#[cfg(not(loom))]
std::thread_local!(static CONTEXT: Context = const { Context::new() });
#[cfg(loom)]
loom::thread_local!(static CONTEXT: Context = Context::new());

#[inline(always)]
pub(crate) fn with<R>(f: impl FnOnce(&Context) -> R) -> R {
    // `f` runs outside `LocalKey::with`, which the compiler then always inlines.
    let context = CONTEXT.with(ptr::from_ref);
    // SAFETY: the context has no destructor, so it lasts as long as this OS thread, which a thread never
    // leaves (invariant 1).
    f(unsafe { &*context })
}

#[inline(always)]
pub(crate) fn current() -> Option<&'static Parker> {
    with(|context| context.current.get())
}

/// Calls `f` with the scheduler of the caller's reactor, if it is on one.
#[inline(always)]
pub(crate) fn with_core<R>(f: impl FnOnce(Option<&Core>) -> R) -> R {
    // SAFETY: `enter` borrows the core for as long as the pointer is set. A thread that parks
    // inside `f` can only be resumed by that same core, which does not move (invariants 1 and 5).
    f(unsafe { with(|context| context.core.get()).as_ref() })
}

/// The caller's scheduler, if `parker` is one of its threads of normal priority. The reference is
/// used at once, and not stored.
#[inline(always)]
pub(crate) fn core_of(parker: &Parker) -> Option<&Core> {
    let (mailbox, core) = with(|context| (context.mailbox.get(), context.core.get()));
    // SAFETY: no parker's home is `NO_MAILBOX`, so `enter` has borrowed a core, and that does not move
    // while it has threads (invariants 1 and 5).
    parker
        .is_normal_thread_of(mailbox)
        .then(|| unsafe { &*core })
}

/// Makes this OS thread a reactor while `run` runs. Aborts if `run` unwinds, because suspended
/// stacks may still refer to the reactor (invariant 5).
pub(crate) fn enter(core: &Core, run: impl FnOnce()) {
    let owner = BiasOwner::claim();
    with(|context| context.bias_owner.set(owner));
    enter_unbiased(core, run);
    with(|context| context.bias_owner.set(None));
    if let Some(owner) = owner {
        owner.release();
    }
}

/// Like [`enter`], for a reactor that no lock is to be biased to.
pub(crate) fn enter_unbiased(core: &Core, run: impl FnOnce()) {
    with(|context| {
        context.core.set(core);
        context.mailbox.set(core.mailbox());
        abort_on_unwind(run);
        context.mailbox.set(NO_MAILBOX);
        context.core.set(ptr::null());
    });
}
