//! Idle stacks, each with its parker. A reactor reuses its own last in, first out, and passes
//! those beyond a small cache to the others.

use std::ptr;
use std::sync::Arc;

use crossbeam_queue::SegQueue;

use crate::error::Error;
use crate::switch::{Parker, Priority, Slabs, Stack};

/// The idle stacks that each of `reactors` keeps to itself. Their sum is bounded, so that the default
/// pool fits the default `vm.max_map_count` on any machine.
fn most_cached(reactors: usize) -> usize {
    (8192 / reactors.max(1)).min(256)
}

/// The most stacks of a pool: one for each thread, and those that other reactors keep idle.
pub fn most_stacks(max_threads: usize, reactors: usize) -> usize {
    max_threads + reactors.saturating_sub(1) * most_cached(reactors).min(max_threads)
}

/// About this much address space is mapped at a time.
const SLAB_BYTES: usize = 16 << 20;

pub(crate) struct IdleStack {
    pub(crate) parker: &'static Parker,
    pub(crate) stack: Stack,
}

/// The idle stacks that any reactor of one runtime may take.
#[derive(Default)]
pub(crate) struct Spare(SegQueue<IdleStack>);

impl Drop for Spare {
    fn drop(&mut self) {
        std::iter::from_fn(|| self.0.pop()).for_each(|idle| idle.parker.recycle());
    }
}

/// One reactor's view of the pool.
pub(crate) struct IdleStacks {
    cached: Vec<IdleStack>,
    most_cached: usize,
    spare: Arc<Spare>,
    slabs: Slabs,
    stack_size: usize,
    runtime: u64,
    reactor: usize,
}

impl IdleStacks {
    pub(crate) fn new(
        spare: Arc<Spare>,
        stack_size: usize,
        runtime: u64,
        (reactor, reactors): (usize, usize),
    ) -> Self {
        Self {
            cached: Vec::with_capacity(most_cached(reactors)),
            most_cached: most_cached(reactors),
            spare,
            slabs: Slabs::new(stack_size, (SLAB_BYTES / stack_size).clamp(1, 128)),
            stack_size,
            runtime,
            reactor,
        }
    }

    /// A stack that has the pool's size, or `at_least` bytes if that is more.
    #[inline]
    pub(crate) fn take(&mut self, at_least: usize) -> Result<IdleStack, Error> {
        if at_least <= self.stack_size
            && let Some(idle) = self.cached.pop()
        {
            return Ok(idle);
        }
        self.take_uncached(at_least)
    }

    fn take_uncached(&mut self, at_least: usize) -> Result<IdleStack, Error> {
        let idle = if at_least > self.stack_size {
            self.with_parker(Stack::alone(at_least)?)
        } else if let Some(idle) = self.spare.0.pop() {
            idle
        } else {
            let stack = self.slabs.carve()?;
            self.with_parker(stack)
        };
        idle.parker.label.set_reactor(Some(self.reactor));
        Ok(idle)
    }

    fn with_parker(&self, stack: Stack) -> IdleStack {
        let parker = Parker::obtain();
        parker.label.set_runtime(self.runtime);
        IdleStack { parker, stack }
    }

    #[inline]
    pub(crate) fn put(&mut self, idle: IdleStack) {
        if idle.stack.size() > self.stack_size {
            idle.parker.recycle();
        } else if self.cached.len() < self.most_cached {
            self.cached.push(idle);
        } else {
            self.pass_on(idle);
        }
    }

    fn pass_on(&self, idle: IdleStack) {
        // A stale hint must not make this reactor take the parker for its own.
        idle.parker.set_home(ptr::null(), Priority::Normal);
        self.spare.0.push(idle);
    }
}

impl Drop for IdleStacks {
    fn drop(&mut self) {
        while let Some(idle) = self.cached.pop() {
            self.pass_on(idle);
        }
    }
}
