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

use crate::park::{Parker, Place};
use crate::reactor::Reactor;
use crate::sched::{Allowance, Core, Failures};

pub(crate) struct Context {
    core: Cell<*const Core>,
    reactor: Cell<*const Reactor>,
    pub(crate) current: Cell<Option<&'static Parker>>,
    /// This reactor's identity for biased locks.
    pub(crate) place: Cell<Option<&'static Place>>,
    pub(crate) allowance: Allowance,
    pub(crate) failures: Failures,
}

impl Context {
    const fn new() -> Self {
        Self {
            core: Cell::new(ptr::null()),
            reactor: Cell::new(ptr::null()),
            current: Cell::new(None),
            place: Cell::new(None),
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
    // SAFETY: the context has no destructor, so it lasts as long as this OS thread.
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

/// Calls `f` with the caller's reactor, if it is on one.
#[inline(always)]
pub(crate) fn with_reactor<R>(f: impl FnOnce(Option<&Reactor>) -> R) -> R {
    // SAFETY: as in `with_core`.
    f(unsafe { with(|context| context.reactor.get()).as_ref() })
}

/// Makes this OS thread a reactor while `run` runs. Aborts if `run` unwinds, because suspended
/// stacks may still refer to the reactor (invariant 5).
pub(crate) fn enter(core: &Core, reactor: Option<&Reactor>, run: impl FnOnce()) {
    let place = Place::claim();
    with(|context| context.place.set(place));
    enter_unbiased(core, reactor, run);
    with(|context| context.place.set(None));
    if let Some(place) = place {
        place.release();
    }
}

/// Like [`enter`], for a reactor that no lock is to be biased to.
pub(crate) fn enter_unbiased(core: &Core, reactor: Option<&Reactor>, run: impl FnOnce()) {
    with(|context| {
        context.core.set(core);
        context
            .reactor
            .set(reactor.map_or(ptr::null(), ptr::from_ref));
        crate::sys::abort_on_unwind(run);
        context.core.set(ptr::null());
        context.reactor.set(ptr::null());
    });
}
