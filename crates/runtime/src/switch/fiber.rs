//! The reactor's side of a switch: starting, resuming and tracing a thread's coroutine.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem::offset_of;
use std::ops::Range;
use std::panic::Location;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use corosensei::{Coroutine, Yielder};

use super::activity::LastRun;
use super::allowance::CALLS_PER_SLICE;
use super::core::Core;
use super::doing::Doing;
use super::entry::UNSTAMPED;
use super::locals::Locals;
use super::parker::Parker;
use super::priority::Priority;
use super::running::Running;
use super::spans::Spans;
use super::stack::Stack;
use super::{context, spans};
use crate::hooks;
use crate::sys::{StaticRef, clock, unwind};

/// Why a thread is resumed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Run,
    /// It only takes its backtrace, and suspends again.
    Trace,
}

/// Why a thread suspends: one of the two constants, or the address of an [`Errand`].
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Pause(pub(super) *mut Errand);

impl Pause {
    pub(super) const YIELDED: Self = Self(ptr::null_mut());
    pub(super) const PARKED: Self = Self(ptr::without_provenance_mut(usize::MAX));

    /// `YIELDED`, unless the thread is in the middle of a wait. That saves it a check of its own.
    #[inline(always)]
    pub(super) fn yielding(parker: &Parker) -> Self {
        Self(ptr::without_provenance_mut(parker.state() as usize))
    }
}

#[cold]
fn refuse_yield() -> ! {
    panic!("a thread has yielded in the middle of a wait");
}

/// The start of a closure on a suspended stack, which the reactor is to call on its own. It says
/// whether the thread goes on at once.
pub(super) type Errand = unsafe fn(Pause) -> bool;

type Stackful = Coroutine<Order, Pause, (), Stack>;

std::thread_local! {
    /// The thread that has been told to trace itself, and its answer.
    static TRACED: Cell<Option<&'static Parker>> = const { Cell::new(None) };
    static TRACE: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// The part of a parker that only its owner's OS thread touches, but for reading the atomics.
#[repr(C)]
pub(crate) struct Fiber {
    pub(super) yielder: Cell<*const Yielder<Order, Pause>>,
    coroutine: UnsafeCell<Option<Stackful>>,
    /// Of the latest wait.
    pub(super) reason: StaticRef<&'static str>,
    pub(super) parked_at: StaticRef<Location<'static>>,
    pub(super) doing: Doing,
    /// By the coarse clock. The slow way in or out of a thread writes it, and every tick of that clock
    /// sends the next switch that way.
    ran_at: AtomicU64,
    /// Its lowest address, and its top.
    stack: [AtomicUsize; 2],
    pub(super) task: AtomicPtr<hooks::TaskHeader>,
    pub(super) has_spawned: Cell<bool>,
    pub(super) has_spun: Cell<bool>,
    pub(super) is_unpreemptible: Cell<bool>,
    pub(super) locals: Locals,
    spans: Spans,
    last_run: LastRun,
}

// SAFETY: the cells are reached only through `Running`, which is the caller's own and `!Send`, and
// by the reactor that holds the thread (invariant 1 and rule P2).
unsafe impl Sync for Fiber {}
// SAFETY: a parker that changes hands holds nothing of its last OS thread's (rule P2).
unsafe impl Send for Fiber {}

impl Fiber {
    pub(crate) fn new() -> Self {
        Self {
            yielder: Cell::new(ptr::null()),
            coroutine: UnsafeCell::new(None),
            reason: StaticRef::none(),
            parked_at: StaticRef::none(),
            doing: Doing::nothing(),
            ran_at: AtomicU64::new(0),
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

    /// For the debugger: the coroutine's start and end, the stack's bounds, and the latest wait.
    pub(crate) const OFFSETS: [usize; 5] = [
        offset_of!(Self, coroutine),
        offset_of!(Self, coroutine) + size_of::<Option<Stackful>>(),
        offset_of!(Self, stack),
        offset_of!(Self, reason),
        offset_of!(Self, parked_at),
    ];

    /// The reason and the location of the latest wait.
    pub(crate) fn wait(&self) -> Option<(&'static str, &'static Location<'static>)> {
        self.reason.get().copied().zip(self.parked_at.get())
    }

    #[inline(always)]
    pub(crate) fn note_time(&self) {
        self.ran_at.store(clock::coarse(), Relaxed);
    }

    /// The time since it last ran, to within a tick of the watchdog.
    pub(crate) fn idle_for(&self) -> std::time::Duration {
        clock::since_coarse(self.ran_at.load(Relaxed))
    }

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
    pub(super) unsafe fn suspend(&self, pause: Pause) {
        // SAFETY: the yielder lives on the running thread's stack (invariant 5).
        let yielder = unsafe { &*self.yielder.get() };
        if yielder.suspend(pause) == Order::Trace {
            Self::answer_traces();
        }
    }

    #[cold]
    #[inline(never)]
    fn answer_traces() {
        let fiber = &TRACED.get().expect("only `trace` gives that order").fiber;
        // SAFETY: that is the running thread, so the yielder lives on its stack (invariant 5).
        let yielder = unsafe { &*fiber.yielder.get() };
        loop {
            let stack = fiber.stack();
            // The unwinder needs more stack than the thread may have left.
            yielder.on_parent_stack(|| TRACE.set(unwind::walk(stack)));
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
        let addresses = stack.addresses();
        fiber.stack[0].store(addresses.start, Relaxed);
        fiber.stack[1].store(addresses.end, Relaxed);
        parker.entry.top.store(addresses.end, Relaxed);
        parker.set_home(self.mailbox(), priority);
        self.stamp(parker);
        self.activity.add(&fiber.last_run);
        // corosensei aborts if the body unwinds.
        let coroutine = Coroutine::with_stack(stack, move |yielder: &Yielder<Order, Pause>, _| {
            parker.fiber.yielder.set(yielder);
            // SAFETY: this is the thread itself (rule P2).
            body(unsafe { Running::new(parker) });
        });
        // SAFETY: the parker is not in use, so its slot is empty and unborrowed (rule P2).
        unsafe { fiber.coroutine.get().write(Some(coroutine)) };
        self.settle(parker, self.switch_to(parker))
    }

    /// Runs ready threads while the step has credit, and passes on those that finish.
    #[inline(never)]
    pub(crate) fn run_ready(&self, priority: Priority, finished: &dyn Fn(&'static Parker, Stack)) {
        while let Some(parker) = self.next_ready(priority) {
            let (parker, pause) = match priority {
                Priority::Normal => self.run_chain(parker),
                Priority::High => (parker, self.switch_to(parker)),
            };
            if let Some(stack) = self.settle(parker, pause) {
                finished(parker, stack);
            }
        }
    }

    /// Runs a thread and its successors, until one has to be settled.
    #[inline(always)]
    fn run_chain(&self, parker: &'static Parker) -> (&'static Parker, Option<Pause>) {
        let (parker, pause) = self.follow::<false>(parker, self.switch_to(parker));
        match pause {
            None | Some(Pause::YIELDED | Pause::PARKED) => (parker, pause),
            Some(_) => self.follow::<true>(parker, pause),
        }
    }

    /// Goes on from a thread that has just left the core. Only two registers outlast a switch, so this is a
    /// function of its own, and one copy of it leaves errands out.
    #[inline(never)]
    fn follow<const RUNS_ERRANDS: bool>(
        &self,
        mut parker: &'static Parker,
        mut pause: Option<Pause>,
    ) -> (&'static Parker, Option<Pause>) {
        loop {
            let Some(reason) = pause else {
                return (parker, None);
            };
            let next = if reason == Pause::YIELDED {
                let Some(next) = self.successor_of_yielded(parker) else {
                    return (parker, Some(Pause::YIELDED));
                };
                next
            } else if reason == Pause::PARKED {
                let Some(next) = self.successor_of_parked() else {
                    return (parker, Some(Pause::PARKED));
                };
                next
            } else if RUNS_ERRANDS {
                pause = Self::run_errand(parker, reason);
                continue;
            } else {
                return (parker, pause);
            };
            parker = next;
            context::with(|context| context.allowance.renew(CALLS_PER_SLICE));
            pause = Self::resume(parker);
        }
    }

    /// Runs a thread of this core that is in none of its lists. `None` if it has ended. The caller
    /// goes on to another switch, or to [`settle`](Self::settle).
    #[inline(always)]
    fn switch_to(&self, parker: &'static Parker) -> Option<Pause> {
        let calls = self.simulated_calls.get().unwrap_or(CALLS_PER_SLICE);
        context::with(|context| context.allowance.renew(calls));
        Self::resume(parker)
    }

    #[inline(always)]
    fn resume(parker: &'static Parker) -> Option<Pause> {
        // SAFETY: only this core's loop touches the slot, and the loop does not nest (rule P2). A
        // thread is started or ready only while it has a coroutine that has not finished (rule P3).
        let coroutine = unsafe {
            let coroutine = (*parker.fiber.coroutine.get()).as_mut().unwrap_unchecked();
            std::hint::assert_unchecked(!coroutine.done());
            coroutine
        };
        context::with(|context| context.current.set(Some(parker)));
        coroutine.resume(Order::Run).as_yield()
    }

    /// Calls the closure that a thread has just suspended with. Returns how the thread has left the
    /// core after that.
    #[inline(always)]
    fn run_errand(parker: &'static Parker, errand: Pause) -> Option<Pause> {
        context::with(|context| context.current.set(None));
        if errand.0.addr() <= usize::from(u8::MAX) {
            refuse_yield();
        }
        // SAFETY: the errand is on the stack that has just been suspended (invariant 5).
        match unsafe { (*errand.0)(errand) } {
            true => Self::resume(parker),
            false => Some(Pause::PARKED),
        }
    }

    /// Deals with a thread that has just left the core. Returns its stack if it has ended.
    #[inline(always)]
    fn settle(&self, parker: &'static Parker, mut pause: Option<Pause>) -> Option<Stack> {
        loop {
            context::with(|context| context.current.set(None));
            match pause {
                None => return Some(self.take_stack(parker)),
                Some(Pause::PARKED) => break,
                Some(Pause::YIELDED) => break self.requeue(parker),
                Some(errand) => pause = Self::run_errand(parker, errand),
            }
        }
        parker.fiber.note_time();
        if spans::may_exist() {
            parker.fiber.spans.leave();
        }
        None
    }

    /// Comes before a thread's first run under each stamp, and before every run once spans exist.
    #[cold]
    #[inline(never)]
    pub(super) fn keep_books(&self, parker: &'static Parker) {
        self.stamp(parker);
        parker.fiber.note_time();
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
        let is_slow = spans::may_exist() || self.simulated_calls.get().is_some();
        let stamp = if is_slow { UNSTAMPED } else { stamp };
        parker.entry.stamp.store(stamp, Relaxed);
    }

    /// The thread has ended.
    #[inline]
    fn take_stack(&self, parker: &Parker) -> Stack {
        self.activity.remove(&parker.fiber.last_run);
        // SAFETY: nothing runs on the coroutine any more, and only this core touches the slot (rule P2).
        let coroutine = unsafe { (*parker.fiber.coroutine.get()).take() };
        coroutine.expect("a thread has a stack").into_stack()
    }

    /// The return addresses of a thread, and what it is doing, if it is one of this core's. The caller is the
    /// core's loop.
    pub(crate) fn trace(&self, parker: &'static Parker) -> Option<(Vec<usize>, Vec<String>)> {
        // Only this core makes a parker's home its own, and it undoes that before it lets go.
        self.is_home_of(parker).then_some(())?;
        // SAFETY: the parker is this core's, whose loop is not inside any thread (rule P2).
        let coroutine = unsafe { &mut *parker.fiber.coroutine.get() }.as_mut()?;
        self.mailbox().beat();
        TRACED.set(Some(parker));
        coroutine.resume(Order::Trace);
        // SAFETY: the thread is this core's, and has suspended again.
        Some((TRACE.take(), unsafe { parker.fiber.doing.describe() }))
    }
}
