//! A task: one block of memory with a closure, room for its result, and a way to tell its joiner.
//!
//! Two owners share the block. Unsafe code cites these rules:
//!
//! - **T1.** A [`Task`], and then its [`Finished`], has the closure, the terms and the result until it
//!   *ends*. The closure is taken once.
//! - **T2.** The [`Join`] has the result once the task has ended, until it *leaves*.
//! - **T3.** The block lives until both have let go, and the later of them frees it.
#![allow(unsafe_code)]

mod block;
mod done;
mod join;
pub(crate) mod queue;
mod scope;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe, Location};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::thread::Result as Outcome;

pub(crate) use block::reusing_blocks;
pub(crate) use done::Done;
pub(crate) use join::Join;
pub(crate) use scope::ScopeState;

use crate::error::Error;
use crate::hooks;
use crate::switch::Running;
use crate::sys::contain;
use crate::wait::Thread;
use done::Joiner;

/// The start of every task's block.
pub(crate) struct Header {
    actions: &'static Actions,
    pub(crate) spawned_at: &'static Location<'static>,
    /// Made on demand, unless the thread has a name.
    thread: OnceLock<Thread>,
    scope: *const ScopeState,
    terms: UnsafeCell<hooks::Terms>,
    done: Done,
}

impl Header {
    pub(crate) fn thread(&self) -> &Thread {
        self.thread.get_or_init(|| Thread::new(None))
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.thread.get()?.name()
    }
}

#[repr(C)]
struct WithResult<T> {
    header: Header,
    result: UnsafeCell<Option<Outcome<T>>>,
}

#[repr(C)]
struct Whole<F, T> {
    head: WithResult<T>,
    closure: UnsafeCell<ManuallyDrop<F>>,
}

/// The operations that depend on the closure's type.
struct Actions {
    /// Consumes the closure, by calling it or else for the given error, and stores the result.
    /// Returns whether that is a failure.
    resolve: unsafe fn(NonNull<Header>, Option<&mut Option<Error>>) -> bool,
    /// Drops the result, if it is still there, and frees the block.
    free: unsafe fn(NonNull<Header>),
}

impl<F: FnOnce() -> T, T> Whole<F, T> {
    const ACTIONS: Actions = Actions {
        resolve: Self::resolve,
        free: Self::free,
    };

    /// # Safety
    /// `header` starts a `Self`, whose `Task` the caller is consuming.
    unsafe fn resolve(header: NonNull<Header>, error: Option<&mut Option<Error>>) -> bool {
        // SAFETY: the block lives until the task has ended (rule T3).
        let whole = unsafe { header.cast::<Self>().as_ref() };
        // SAFETY: the closure is the task's (rule T1). Exactly one arm below calls this, once.
        let take = || unsafe { ManuallyDrop::take(&mut *whole.closure.get()) };
        let result: Outcome<T> = match error.and_then(Option::take) {
            None => panic::catch_unwind(AssertUnwindSafe(|| take()())),
            Some(error) => {
                contain(|| drop(take()));
                Err(Box::new(error))
            }
        };
        let has_failed = result.is_err();
        // SAFETY: the result is the task's until it has ended, and is `None` so far (rule T1).
        unsafe { whole.head.result.get().write(Some(result)) };
        has_failed
    }

    /// # Safety
    /// `header` starts a `Self` that has been resolved, and the caller is its last owner.
    unsafe fn free(header: NonNull<Header>) {
        // SAFETY: the block is from `allocate`, and the caller is its last owner (rule T3).
        unsafe { block::free(header.cast::<Self>()) }
    }
}

/// A closure that has not started. Dropping it fails its joiner.
pub(crate) struct Task(NonNull<Header>);

// SAFETY: `Task::new` has a task that is not `Send` stay on its OS thread (invariant 1).
unsafe impl Send for Task {}

impl Task {
    /// # Safety
    /// - Unless `F` and `T` are `Send`, the task stays on this OS thread.
    /// - Unless they are `'static`, they outlive `scope`, which waits for the task (invariant 5).
    #[inline(always)]
    pub(crate) unsafe fn new<F: FnOnce() -> T, T>(
        closure: F,
        terms: hooks::Terms,
        name: Option<String>,
        spawned_at: &'static Location<'static>,
        scope: Option<&ScopeState>,
    ) -> (Self, Join<T>) {
        let scope = scope.map_or(ptr::null(), ScopeState::enter);
        let whole = block::allocate::<Whole<F, T>>();
        let value = Whole {
            head: WithResult {
                header: Header {
                    actions: &Whole::<F, T>::ACTIONS,
                    spawned_at,
                    thread: OnceLock::new(),
                    scope,
                    terms: UnsafeCell::new(terms),
                    done: Done::new(),
                },
                result: UnsafeCell::new(None),
            },
            closure: UnsafeCell::new(ManuallyDrop::new(closure)),
        };
        // SAFETY: the block is unused, and has room for the value (rule T3).
        unsafe { whole.write(value) };
        let task = Self(whole.cast());
        if name.is_some() {
            task.header().thread.get_or_init(|| Thread::new(name));
        }
        let join = Join {
            block: whole.cast(),
            result: PhantomData,
        };
        (task, join)
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the block lives until the task has ended, which consumes it (rule T3).
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn terms(&self) -> &hooks::Terms {
        // SAFETY: the terms are the task's (rule T1).
        unsafe { &*self.header().terms.get() }
    }

    #[inline(always)]
    pub(crate) fn terms_mut(&mut self) -> &mut hooks::Terms {
        // SAFETY: the terms are the task's (rule T1).
        unsafe { &mut *self.header().terms.get() }
    }

    /// The thread's identity, if it has been made.
    pub(crate) fn identity(&self) -> Option<&Thread> {
        self.header().thread.get()
    }

    /// Whether a thread has parked until this task ends.
    pub(crate) fn is_awaited(&self) -> bool {
        // SAFETY: the scope waits until this task has left it (invariant 5).
        let scope = unsafe { self.header().scope.as_ref() };
        self.header().done.is_awaited() || scope.is_some_and(ScopeState::is_awaited)
    }

    /// Whether this is the task at `address`, or belongs to the scope there.
    pub(crate) fn is_part_of(&self, address: usize) -> bool {
        self.address() == address || self.header().scope.addr() == address
    }

    pub(crate) fn address(&self) -> usize {
        self.0.addr().get()
    }

    /// Calls the closure as `me`, and drops its thread-locals.
    #[inline(always)]
    pub(crate) fn run(self, me: Running) -> Finished {
        let label = &me.parker().label;
        label.begin_task(self.header().spawned_at, self.header().scope.addr());
        let task = ManuallyDrop::new(self);
        let has_failed = me.as_task(task.header(), || {
            // SAFETY: this consumes the task (rule T1).
            let has_failed = unsafe { (task.header().actions.resolve)(task.0, None) };
            me.locals().destroy();
            has_failed
        });
        let header = task.0;
        Finished { header, has_failed }
    }

    /// Drops the closure uncalled, and gives the joiner `error` as its panic's payload.
    pub(crate) fn fail(self, error: Error) {
        // SAFETY: the task is not used or dropped again (rule T1).
        unsafe { ManuallyDrop::new(self).fail_in_place(error) }
    }

    /// # Safety
    /// This consumes the task.
    #[cold]
    unsafe fn fail_in_place(&mut self, error: Error) {
        drop(std::mem::take(self.terms_mut()));
        let header = self.0;
        // SAFETY: the caller gives up the task (rule T1).
        let has_failed = unsafe { (self.header().actions.resolve)(header, Some(&mut Some(error))) };
        Finished { header, has_failed }.publish();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        // SAFETY: the task is being dropped (rule T1).
        unsafe { self.fail_in_place(Error::ShutDown) }
    }
}

/// A task whose result its joiner has not been told of.
#[must_use]
pub(crate) struct Finished {
    header: NonNull<Header>,
    has_failed: bool,
}

impl Finished {
    /// Wakes the joiner. If there is none, this drops the result, and so may park.
    #[inline(always)]
    pub(crate) fn publish(self) {
        let header = self.header.as_ptr();
        // SAFETY: the block lives until the task has ended (rule T3).
        let is_published = unsafe { (*header).scope.is_null() && (*header).done.try_end() };
        if !is_published {
            self.publish_slowly();
        }
    }

    #[inline(never)]
    fn publish_slowly(self) {
        let header = self.header.as_ptr();
        // SAFETY: the block lives until the task has ended (rule T3).
        let (done, scope, free) =
            unsafe { (&(*header).done, (*header).scope, (*header).actions.free) };
        // SAFETY: the scope waits until this task has left it (invariant 5).
        if let Some(scope) = unsafe { scope.as_ref() }.filter(|_| self.has_failed) {
            scope.count_failure();
        }
        match done.end() {
            // SAFETY: the joiner has let go, so this is the last owner (rule T3).
            Joiner::Gone => drop(contain(|| unsafe { free(self.header) })),
            Joiner::Present(waker) => drop(waker.map(|waker| contain(|| waker.wake()))),
        }
        if !scope.is_null() {
            // SAFETY: the task entered the scope, and holds nothing borrowed any more (invariant 5).
            unsafe { ScopeState::leave(scope) };
        }
    }
}
