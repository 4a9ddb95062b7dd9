//! A thread's side of a switch.
#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::context;
use super::fiber::{Errand, Pause};
use super::locals::Locals;
use super::parker::Parker;
use crate::hooks;
use crate::sys::abort_on_unwind;

/// The caller's own parker, with the right to use its fiber. It stays in the frames of its thread.
#[derive(Clone, Copy)]
pub(crate) struct Running {
    parker: &'static Parker,
    not_send: PhantomData<*const ()>,
}

impl Running {
    /// # Safety
    /// The parker is the caller's.
    #[inline(always)]
    pub(crate) unsafe fn new(parker: &'static Parker) -> Self {
        Self {
            parker,
            not_send: PhantomData,
        }
    }

    /// The caller, if it is a thread.
    #[inline(always)]
    pub(crate) fn thread() -> Option<Self> {
        // SAFETY: the core sets the current parker for as long as its thread runs (rule P2).
        context::current().map(|parker| unsafe { Self::new(parker) })
    }

    #[inline(always)]
    pub(crate) fn parker(self) -> &'static Parker {
        self.parker
    }

    pub(crate) fn locals(self) -> &'static Locals {
        &self.parker.fiber.locals
    }

    /// Makes `header` the caller's task while `f` runs. `f` does not unwind.
    #[inline]
    pub(crate) fn as_task<R>(self, header: &hooks::TaskHeader, f: impl FnOnce() -> R) -> R {
        let fiber = &self.parker.fiber;
        fiber.task.store(ptr::from_ref(header).cast_mut(), Relaxed);
        fiber.has_spawned.set(false);
        fiber.has_spun.set(false);
        let result = abort_on_unwind(f);
        fiber.task.store(ptr::null_mut(), Relaxed);
        result
    }

    pub(crate) fn with_header<R>(self, f: impl FnOnce(Option<&hooks::TaskHeader>) -> R) -> R {
        // SAFETY: `as_task` borrows the header while the pointer is set, further up this stack (rule P2).
        f(unsafe { self.parker.fiber.task.load(Relaxed).as_ref() })
    }

    /// Whether the thread goes on when its budget is used up. Returns the former setting.
    pub(crate) fn set_unpreemptible(self, is_unpreemptible: bool) -> bool {
        self.parker.fiber.is_unpreemptible.replace(is_unpreemptible)
    }

    pub(crate) fn is_unpreemptible(self) -> bool {
        self.parker.fiber.is_unpreemptible.get()
    }

    /// Records a spawn, and says whether it is this task's first.
    #[inline]
    pub(crate) fn note_spawn(self) -> bool {
        !self.parker.fiber.has_spawned.replace(true)
    }

    /// Whether the caller is this thread, on its own stack.
    fn is_current(self) -> bool {
        context::current().is_some_and(|now| ptr::eq(now, self.parker))
    }

    #[inline(always)]
    fn switch_out(self, pause: Pause) {
        debug_assert!(self.is_current());
        // SAFETY: a `Running` does not leave its thread's frames, and an OS thread's never comes here
        // (rule P2).
        unsafe { self.parker.fiber.suspend(pause) };
    }

    /// Lets the reactor do whatever else it has to do.
    #[inline(always)]
    pub(crate) fn yield_now(self) {
        self.switch_out(Pause::yielding(self.parker));
    }

    /// Stops the thread, which is in a wait, until it is delivered.
    #[inline(always)]
    pub(crate) fn suspend(self) {
        self.parker.entry.note_frame();
        self.switch_out(Pause::PARKED);
    }

    /// Counts a `try_` call on `object` that has failed, and yields if the thread is plainly spinning.
    #[inline(never)]
    pub(crate) fn note_failed_try(self, object: usize) {
        let has_spun = &self.parker.fiber.has_spun;
        let is_spinning = context::with(|context| {
            let count = context.allowance.fail_try();
            context.failures.add(count, object, has_spun.get())
        });
        if is_spinning && !self.is_unpreemptible() && self.parker.is_idle() {
            has_spun.set(true);
            self.yield_now();
        }
    }

    /// Stops the thread, which is in a wait, and calls `pending` in scheduler context (invariant 7). If
    /// that returns true the thread stays parked until it is delivered, and otherwise it goes on at
    /// once. Ends the wait.
    #[inline(always)]
    pub(crate) fn suspend_after<F: FnOnce() -> bool>(self, pending: F) {
        #[repr(C)]
        struct Call<F> {
            errand: Errand,
            pending: ManuallyDrop<F>,
            panic: Option<Box<dyn Any + Send>>,
        }
        unsafe fn run<F: FnOnce() -> bool>(pause: Pause) -> bool {
            // SAFETY: the errand starts a call, whose thread is suspended (invariant 5), and it runs once.
            let (call, pending) = unsafe {
                let call = &mut *pause.0.cast::<Call<F>>();
                (&mut call.panic, ManuallyDrop::take(&mut call.pending))
            };
            let stays = panic::catch_unwind(AssertUnwindSafe(pending));
            !stays.unwrap_or_else(|payload| {
                *call = Some(payload);
                false
            })
        }
        let mut call = Call {
            errand: run::<F>,
            pending: ManuallyDrop::new(pending),
            panic: None,
        };
        self.parker.entry.note_frame();
        self.switch_out(Pause((&raw mut call).cast()));
        self.parker.end();
        if let Some(payload) = call.panic {
            panic::resume_unwind(payload);
        }
    }

    /// Runs `f` on the reactor's own stack, where it cannot park (invariant 7).
    #[inline]
    pub(crate) fn in_scheduler_context<R>(self, f: impl FnOnce() -> R) -> R {
        struct SameOsThread<F>(F);
        // SAFETY: the closure runs on this OS thread (invariant 1). corosensei asks for `Send` to keep
        // the yielder out of it, and with `current` cleared nothing in it can reach the yielder.
        unsafe impl<F> Send for SameOsThread<F> {}

        let was = context::with(|context| context.current.take());
        assert!(was.is_some_and(|was| ptr::eq(was, self.parker)));
        let f = SameOsThread(AssertUnwindSafe(f));
        // SAFETY: this is the running thread, so the yielder lives on its stack (invariant 5).
        let yielder = unsafe { &*self.parker.fiber.yielder.get() };
        let outcome = yielder.on_parent_stack(move || panic::catch_unwind({ f }.0));
        context::with(|context| context.current.set(was));
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }
}
