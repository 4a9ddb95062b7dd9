//! The stack switch.
//!
//! ```text
//! reactor's own stack            a thread's pooled stack
//!   Core::start, Core::resume ──►  the thread's code
//!                             ◄──  Fiber::suspend, or the thread's end
//! ```
//!
//! Threads never switch to one another directly. corosensei enters with a `call` and leaves with
//! a `ret`, so the CPU predicts both as long as the suspension is inlined into a frame that does
//! not return in between. That is why the path to `suspend` is `#[inline(always)]`, except
//! for its large steps in debug builds, where every inlined copy would add to the caller's frame.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell, UnsafeCell};
use std::marker::PhantomData;
use std::mem::offset_of;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::Core;
use super::spans::{self, Spans};
use crate::park::{Parker, Wait};
use crate::pool::stack::{Bounds, Stack};
use crate::sys::unwind;
use crate::task::Header;
use crate::thread::Locals;
use crate::{Priority, context};

/// Why a thread is resumed.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Run,
    /// It only takes its backtrace, and suspends again.
    Trace,
}

/// The budget of a thread that is on its way out of a yield.
const YIELDING: i32 = i32::MIN / 2;

type Stackful = Coroutine<Order, (), (), Stack>;

std::thread_local!(static TRACE: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

/// The part of a parker that only its owner's OS thread touches, but for reading the atomics.
#[repr(C)]
pub(crate) struct Fiber {
    yielder: Cell<*const Yielder<Order, ()>>,
    coroutine: UnsafeCell<Option<Stackful>>,
    /// Its lowest address, and its top.
    stack: [AtomicUsize; 2],
    task: AtomicPtr<Header>,
    has_spawned: Cell<bool>,
    is_unpreemptible: Cell<bool>,
    locals: Locals,
    spans: Spans,
}

// SAFETY: the fields are reached only through `Running`, which is the caller's own and `!Send`,
// and by the reactor that holds the thread (invariant 1). A parker changes hands only when it
// has no coroutine, no task and no locals.
unsafe impl Sync for Fiber {}
// SAFETY: the same.
unsafe impl Send for Fiber {}

impl Fiber {
    pub(crate) fn new() -> Self {
        Self {
            yielder: Cell::new(ptr::null()),
            coroutine: UnsafeCell::new(None),
            stack: Default::default(),
            task: AtomicPtr::default(),
            spans: Spans::default(),
            has_spawned: Cell::new(false),
            is_unpreemptible: Cell::new(false),
            locals: Locals::default(),
        }
    }

    /// For the debugger: the coroutine's start and end, and the stack's bounds.
    pub(crate) const OFFSETS: [usize; 3] = [
        offset_of!(Self, coroutine),
        offset_of!(Self, coroutine) + size_of::<Option<Stackful>>(),
        offset_of!(Self, stack),
    ];

    pub(crate) fn stack(&self) -> Range<usize> {
        self.stack[0].load(Relaxed)..self.stack[1].load(Relaxed)
    }

    /// 0 outside a task's closure and its locals' destructors.
    pub(crate) fn task_address(&self) -> usize {
        self.task.load(Relaxed).addr()
    }

    /// Switches to the reactor, and returns when it resumes this thread.
    ///
    /// # Safety
    /// This is the running thread's fiber.
    #[inline(always)]
    pub(crate) unsafe fn suspend(&self) {
        // SAFETY: the yielder lives on the running thread's stack.
        let yielder = unsafe { &*self.yielder.get() };
        if yielder.suspend(()) == Order::Trace {
            self.answer_traces(yielder);
        }
    }

    #[cold]
    #[inline(never)]
    fn answer_traces(&self, yielder: &Yielder<Order, ()>) {
        loop {
            let stack = self.stack();
            // The unwinder needs more stack than the thread may have left.
            yielder.on_parent_stack(|| {
                TRACE.with_borrow_mut(|trace| {
                    unwind::walk(Some(stack), |_, address| trace.push(address))
                });
            });
            if yielder.suspend(()) == Order::Run {
                return;
            }
        }
    }
}

impl Core {
    /// Runs `body` as a thread until it first parks. Returns the stack if it finished instead.
    ///
    /// The caller is this core's loop, and owns the parker, which is not in use.
    #[inline]
    pub(crate) fn start(
        &self,
        parker: &'static Parker,
        stack: Stack,
        priority: Priority,
        body: impl FnOnce(Running) + 'static,
    ) -> Option<Stack> {
        let fiber = &parker.fiber;
        fiber.stack[0].store(stack.bounds().low(), Relaxed);
        fiber.stack[1].store(stack.bounds().top(), Relaxed);
        parker.entry.top.store(stack.bounds().top(), Relaxed);
        parker.set_home(self.mailbox());
        let is_high = priority == Priority::High;
        parker.entry.is_high.store(is_high, Relaxed);
        // corosensei aborts if the body unwinds.
        let coroutine = Coroutine::with_stack(stack, move |yielder: &Yielder<Order, ()>, _| {
            parker.fiber.yielder.set(yielder);
            body(Running::new(parker));
        });
        // SAFETY: the parker is not in use, so its slot is empty and unborrowed.
        unsafe { fiber.coroutine.get().write(Some(coroutine)) };
        self.resume(parker)
    }

    /// Runs a thread of this core that is in none of its lists. Returns the stack if it finished.
    #[inline(always)]
    pub(super) fn resume(&self, parker: &'static Parker) -> Option<Stack> {
        match spans::has_subscriber() {
            true => self.resume_in_spans(parker),
            false => self.switch_to(parker),
        }
    }

    #[cold]
    #[inline(never)]
    fn resume_in_spans(&self, parker: &'static Parker) -> Option<Stack> {
        parker.fiber.spans.enter();
        let stack = self.switch_to(parker);
        if stack.is_none() {
            parker.fiber.spans.leave();
        }
        stack
    }

    #[inline(always)]
    fn switch_to(&self, parker: &'static Parker) -> Option<Stack> {
        // SAFETY: only this core's loop touches the slot, and the loop does not nest.
        let slot = unsafe { &mut *parker.fiber.coroutine.get() };
        let coroutine = slot.as_mut().expect("a ready thread has a stack");
        context::with(|context| {
            context.current.set(Some(parker));
            context.budget.set(self.calls_per_slice.get());
        });
        let outcome = coroutine.resume(Order::Run);
        context::with(|context| context.current.set(None));
        match outcome {
            CoroutineResult::Yield(()) => None,
            CoroutineResult::Return(()) => {
                parker.fiber.spans.forget();
                slot.take().map(Coroutine::into_stack)
            }
        }
    }

    /// The return addresses of a thread, if it is one of this core's. The caller is the core's loop.
    pub(crate) fn trace(&self, parker: &'static Parker) -> Option<Vec<usize>> {
        // Only this core makes a parker's home its own, and it undoes that before it lets go.
        self.is_home_of(parker).then_some(())?;
        // SAFETY: the parker is this core's, whose loop is not inside any thread.
        let coroutine = unsafe { &mut *parker.fiber.coroutine.get() }.as_mut()?;
        self.mailbox().beat();
        coroutine.resume(Order::Trace);
        Some(TRACE.take())
    }
}

/// The caller's own parker, with the right to use its fiber.
#[derive(Clone, Copy)]
pub(crate) struct Running {
    parker: &'static Parker,
    not_send: PhantomData<*const ()>,
}

impl Running {
    #[inline(always)]
    fn new(parker: &'static Parker) -> Self {
        Self {
            parker,
            not_send: PhantomData,
        }
    }

    /// The caller, if it is a thread.
    #[inline(always)]
    pub(crate) fn thread() -> Option<Self> {
        context::current().map(Self::new)
    }

    /// The caller, if it is a thread or an OS thread.
    pub(crate) fn caller() -> Option<Self> {
        Parker::of_caller().map(Self::new)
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
    pub(crate) fn as_task<R>(self, header: &Header, f: impl FnOnce() -> R) -> R {
        let fiber = &self.parker.fiber;
        fiber.task.store(ptr::from_ref(header).cast_mut(), Relaxed);
        fiber.has_spawned.set(false);
        let result = crate::sys::abort_on_unwind(f);
        fiber.task.store(ptr::null_mut(), Relaxed);
        result
    }

    /// Clears what a task has left behind, once its result has been published or dropped.
    #[inline]
    pub(crate) fn finish_task(self) {
        self.locals().destroy();
        self.parker.label.end_task();
    }

    pub(crate) fn with_header<R>(self, f: impl FnOnce(Option<&Header>) -> R) -> R {
        // SAFETY: `as_task` borrows the header while the pointer is set, further up this stack.
        f(unsafe { self.parker.fiber.task.load(Relaxed).as_ref() })
    }

    /// Whether the thread goes on when its budget is used up. Returns the former setting.
    pub(crate) fn set_unpreemptible(self, is_unpreemptible: bool) -> bool {
        self.parker.fiber.is_unpreemptible.replace(is_unpreemptible)
    }

    pub(crate) fn is_unpreemptible(self) -> bool {
        self.parker.fiber.is_unpreemptible.get()
    }

    /// For a signal handler: whether the thread has begun to park, to yield or to end.
    pub(crate) fn may_be_leaving(self) -> bool {
        !self.parker.is_idle()
            || self.parker.fiber.task_address() == 0
            || context::with(|context| context.budget.get()) == YIELDING
    }

    /// Records a spawn, and says whether it is this task's first.
    #[inline]
    pub(crate) fn note_spawn(self) -> bool {
        !self.parker.fiber.has_spawned.replace(true)
    }

    pub(crate) fn size_of_stack_guarded_at(self, address: usize) -> Option<usize> {
        let bounds = Bounds::from(self.parker.fiber.stack());
        bounds.is_guard(address).then_some(bounds.size())
    }

    /// Whether the caller is this thread, on its own stack and not in the middle of a wait.
    #[inline(always)]
    fn may_switch(self) -> bool {
        context::current().is_some_and(|now| ptr::eq(now, self.parker)) && self.parker.is_idle()
    }

    /// Lets the reactor take a turn.
    #[inline(always)]
    pub(crate) fn yield_now(self, wait: Wait) {
        context::with_core(|core| {
            let Some(core) = core.filter(|_| self.may_switch()) else {
                wait.refuse()
            };
            core.ready.push_yielded(self.parker);
        });
        context::with(|context| context.budget.set(YIELDING));
        // SAFETY: `may_switch` held.
        unsafe { self.parker.fiber.suspend() };
    }

    /// Parks until `deadline`, which nothing can cut short.
    pub(crate) fn sleep(self, wait: &Wait, deadline: std::time::Instant) {
        if !self.may_switch() || Parker::begin(wait).is_none() {
            wait.refuse();
        }
        super::arm_timer(self.parker, deadline, true);
        // SAFETY: the wait was begun above on the caller's parker.
        unsafe { self.parker.park(None) };
    }

    /// Runs `f` on the reactor's own stack, where it cannot park (invariant 7).
    #[inline]
    pub(crate) fn in_scheduler_context<R>(self, f: impl FnOnce() -> R) -> R {
        struct SameOsThread<F>(F);
        // SAFETY: the closure runs on this OS thread. corosensei asks for `Send` to keep the
        // yielder out of it, and with `current` cleared nothing in it can reach the yielder.
        unsafe impl<F> Send for SameOsThread<F> {}

        let was = context::with(|context| context.current.take());
        assert!(was.is_some_and(|was| ptr::eq(was, self.parker)));
        let f = SameOsThread(AssertUnwindSafe(f));
        // SAFETY: this is the running thread, so the yielder lives on its stack.
        let yielder = unsafe { &*self.parker.fiber.yielder.get() };
        let outcome = yielder.on_parent_stack(move || panic::catch_unwind({ f }.0));
        context::with(|context| context.current.set(was));
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }
}
