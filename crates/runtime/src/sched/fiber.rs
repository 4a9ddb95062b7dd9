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

use std::any::Any;
use std::cell::{Cell, RefCell, UnsafeCell};
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, offset_of};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use corosensei::{Coroutine, Yielder};

use super::Core;
use super::activity::LastRun;
use super::entry::UNSTAMPED;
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

/// Why a thread suspends: one of the two constants, or the address of an [`Errand`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Pause(*mut Errand);

impl Pause {
    pub(super) const YIELDED: Self = Self(ptr::null_mut());
    pub(crate) const PARKED: Self = Self(ptr::without_provenance_mut(u8::MAX as usize));

    /// `YIELDED`, unless the thread is in the middle of a wait. That saves it a check of its own.
    #[inline(always)]
    fn yielding(parker: &Parker) -> Self {
        Self(ptr::without_provenance_mut(parker.state().into()))
    }
}

#[cold]
fn refuse_yield() -> ! {
    panic!("a thread has yielded in the middle of a wait");
}

/// The start of a closure on a suspended stack, which the reactor is to call on its own. It says
/// whether the thread goes on at once.
type Errand = unsafe fn(Pause) -> bool;

type Stackful = Coroutine<Order, Pause, (), Stack>;

std::thread_local! {
    /// The thread that has been told to trace itself, and its answer.
    static TRACED: Cell<Option<&'static Parker>> = const { Cell::new(None) };
    static TRACE: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// The part of a parker that only its owner's OS thread touches, but for reading the atomics.
#[repr(C)]
pub(crate) struct Fiber {
    yielder: Cell<*const Yielder<Order, Pause>>,
    coroutine: UnsafeCell<Option<Stackful>>,
    /// Its lowest address, and its top.
    stack: [AtomicUsize; 2],
    task: AtomicPtr<Header>,
    has_spawned: Cell<bool>,
    has_spun: Cell<bool>,
    is_unpreemptible: Cell<bool>,
    locals: Locals,
    spans: Spans,
    last_run: LastRun,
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
            last_run: LastRun::default(),
            has_spawned: Cell::new(false),
            has_spun: Cell::new(false),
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
    pub(crate) unsafe fn suspend(&self, pause: Pause) {
        // SAFETY: the yielder lives on the running thread's stack.
        let yielder = unsafe { &*self.yielder.get() };
        if yielder.suspend(pause) == Order::Trace {
            Self::answer_traces();
        }
    }

    #[cold]
    #[inline(never)]
    fn answer_traces() {
        let fiber = &TRACED.get().expect("only `trace` gives that order").fiber;
        // SAFETY: that is the running thread, so the yielder lives on its stack.
        let yielder = unsafe { &*fiber.yielder.get() };
        loop {
            let stack = fiber.stack();
            // The unwinder needs more stack than the thread may have left.
            yielder.on_parent_stack(|| {
                TRACE.with_borrow_mut(|trace| {
                    unwind::walk(Some(stack), |_, address| trace.push(address))
                });
            });
            if yielder.suspend(Pause::PARKED) == Order::Run {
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
        parker.set_priority(priority);
        self.stamp(parker);
        self.activity.add(&fiber.last_run);
        // corosensei aborts if the body unwinds.
        let coroutine = Coroutine::with_stack(stack, move |yielder: &Yielder<Order, Pause>, _| {
            parker.fiber.yielder.set(yielder);
            body(Running::new(parker));
        });
        // SAFETY: the parker is not in use, so its slot is empty and unborrowed.
        unsafe { fiber.coroutine.get().write(Some(coroutine)) };
        let has_ended = self.settle(parker, self.switch_to(parker));
        // SAFETY: the thread has just ended.
        has_ended.then(|| unsafe { self.take_stack(parker) })
    }

    /// Runs ready threads while the step has credit, and passes on those that finish.
    #[inline(never)]
    pub(crate) fn run_ready(&self, priority: Priority, finished: &dyn Fn(&'static Parker, Stack)) {
        let Some(mut parker) = self.next_ready(priority) else {
            return;
        };
        loop {
            let mut pause = self.switch_to(parker);
            if priority == Priority::Normal {
                while let Some(next) = pause.and_then(|pause| self.successor(parker, pause)) {
                    parker = next;
                    pause = self.switch_to(parker);
                }
            }
            if self.settle(parker, pause) {
                // SAFETY: the thread has just ended.
                finished(parker, unsafe { self.take_stack(parker) });
            }
            let Some(next) = self.next_ready(priority) else {
                return;
            };
            parker = next;
        }
    }

    /// Runs a thread of this core that is in none of its lists. `None` if it has ended. The caller
    /// goes on to another switch, or to [`settle`](Self::settle).
    #[inline(always)]
    fn switch_to(&self, parker: &'static Parker) -> Option<Pause> {
        context::with(|context| context.allowance.renew(self.allowance.get()));
        Self::resume(parker)
    }

    #[inline(always)]
    fn resume(parker: &'static Parker) -> Option<Pause> {
        // SAFETY: only this core's loop touches the slot, and the loop does not nest. A thread is
        // started or ready only while it has a coroutine, which has not finished.
        let coroutine = unsafe {
            let coroutine = (*parker.fiber.coroutine.get()).as_mut().unwrap_unchecked();
            std::hint::assert_unchecked(!coroutine.done());
            coroutine
        };
        context::with(|context| context.current.set(Some(parker)));
        coroutine.resume(Order::Run).as_yield()
    }

    /// Deals with a thread that has just left the core. Says whether it has ended.
    #[inline(always)]
    fn settle(&self, parker: &'static Parker, mut pause: Option<Pause>) -> bool {
        loop {
            context::with(|context| context.current.set(None));
            match pause {
                None => return true,
                Some(Pause::PARKED) => break,
                Some(Pause::YIELDED) => break self.requeue(parker),
                Some(Pause(address)) if address.addr() <= usize::from(u8::MAX) => refuse_yield(),
                // SAFETY: the errand is on the stack that has just been suspended.
                Some(errand) if unsafe { (*errand.0)(errand) } => pause = Self::resume(parker),
                Some(_) => break,
            }
        }
        if spans::may_exist() {
            parker.fiber.spans.leave();
        }
        false
    }

    /// Comes before a thread's first run under each stamp, and before every run once spans exist.
    #[cold]
    #[inline(never)]
    pub(super) fn keep_books(&self, parker: &'static Parker) {
        self.stamp(parker);
        self.activity.remove(&parker.fiber.last_run);
        self.activity.add(&parker.fiber.last_run);
        // It has left its list, and a subscriber's code must not find it there.
        if parker.is_queued() {
            parker.claim_alone();
        }
        parker.fiber.spans.enter();
    }

    #[inline(always)]
    fn stamp(&self, parker: &Parker) {
        // In this order, since the stamp changes after spans have come to exist.
        let stamp = self.mailbox().beat();
        let stamp = if spans::may_exist() { UNSTAMPED } else { stamp };
        parker.entry.stamp.store(stamp, Relaxed);
    }

    /// # Safety
    /// The caller is this core's loop, and the thread has ended.
    #[inline]
    unsafe fn take_stack(&self, parker: &Parker) -> Stack {
        self.activity.remove(&parker.fiber.last_run);
        // SAFETY: nothing runs on the coroutine any more, and only this core touches the slot.
        let coroutine = unsafe { (*parker.fiber.coroutine.get()).take() };
        coroutine.expect("a thread has a stack").into_stack()
    }

    /// The return addresses of a thread, if it is one of this core's. The caller is the core's loop.
    pub(crate) fn trace(&self, parker: &'static Parker) -> Option<Vec<usize>> {
        // Only this core makes a parker's home its own, and it undoes that before it lets go.
        self.is_home_of(parker).then_some(())?;
        // SAFETY: the parker is this core's, whose loop is not inside any thread.
        let coroutine = unsafe { &mut *parker.fiber.coroutine.get() }.as_mut()?;
        self.mailbox().beat();
        TRACED.set(Some(parker));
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
        fiber.has_spun.set(false);
        let result = crate::sys::abort_on_unwind(f);
        fiber.task.store(ptr::null_mut(), Relaxed);
        result
    }

    /// Clears what a task has left behind, once its result has been published or dropped.
    #[inline(always)]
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
            || context::with(|context| context.allowance.is_yielding())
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

    /// Whether the caller is this thread, on its own stack.
    #[inline(always)]
    fn is_current(self) -> bool {
        context::current().is_some_and(|now| ptr::eq(now, self.parker))
    }

    /// Lets the reactor do whatever else it has to do. Says whether the caller is a thread.
    #[inline(always)]
    pub(crate) fn yield_now() -> bool {
        context::with(|context| {
            let Some(parker) = context.current.get() else {
                return false;
            };
            context.allowance.mark_yielding();
            // SAFETY: it is the running thread's.
            unsafe { parker.fiber.suspend(Pause::yielding(parker)) };
            true
        })
    }

    /// See [`note_failed_try`](crate::park::note_failed_try).
    #[inline(never)]
    pub(crate) fn note_failed_try(self, object: usize) {
        let has_spun = &self.parker.fiber.has_spun;
        let is_spinning = context::with(|context| {
            let count = context.allowance.fail_try();
            context.failures.add(count, object, has_spun.get())
        });
        if is_spinning && !self.is_unpreemptible() && self.parker.is_idle() {
            has_spun.set(true);
            Self::yield_now();
        }
    }

    /// Stops the thread, and calls `pending` in scheduler context (invariant 7). If that returns
    /// true the thread stays parked until it is delivered, and otherwise it goes on at once.
    ///
    /// # Safety
    /// `pending` returns true only if it has left the parker where exactly one claimant finds it.
    #[inline(always)]
    pub(crate) unsafe fn park_after<F: FnOnce() -> bool>(self, wait: &Wait, pending: F) {
        #[repr(C)]
        struct Call<F> {
            errand: Errand,
            pending: ManuallyDrop<F>,
            panic: Option<Box<dyn Any + Send>>,
        }
        unsafe fn run<F: FnOnce() -> bool>(pause: Pause) -> bool {
            // SAFETY: the errand starts a call, whose thread is suspended, and it runs once.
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
        if !self.is_current() || self.parker.begin_own(wait).is_none() {
            wait.refuse();
        }
        let mut call = Call {
            errand: run::<F>,
            pending: ManuallyDrop::new(pending),
            panic: None,
        };
        self.parker.entry.note_frame();
        // SAFETY: this is the running thread, and its stack stays in place (invariant 5).
        unsafe { self.parker.fiber.suspend(Pause((&raw mut call).cast())) };
        self.parker.end();
        if let Some(payload) = call.panic {
            panic::resume_unwind(payload);
        }
    }

    /// Parks until `deadline`, which nothing can cut short.
    pub(crate) fn sleep(self, wait: &Wait, deadline: std::time::Instant) {
        if !self.is_current() || self.parker.begin_own(wait).is_none() {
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
