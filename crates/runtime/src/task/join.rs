//! The joiner's half of a task.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::task::Waker;
use std::thread::Result as Outcome;

use super::{Header, Joiner, WithResult};
use crate::park::Latch;

pub(crate) struct Join<T> {
    pub(super) block: NonNull<WithResult<T>>,
    pub(super) result: PhantomData<T>,
}

// SAFETY: the only thing of the task's that a `Join` hands out or drops is its result.
unsafe impl<T: Send> Send for Join<T> {}
// SAFETY: a shared `Join` reaches only the latch and the thread's identity, which are `Sync`.
unsafe impl<T: Send> Sync for Join<T> {}

impl<T> Unpin for Join<T> {}

impl<T> Join<T> {
    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: the block lives until this is dropped.
        unsafe { &self.block.as_ref().header }
    }

    #[inline]
    pub(crate) fn latch(&self) -> &Latch<Joiner> {
        &self.header().done
    }

    /// Takes the result, if it is there and has not been taken.
    #[inline]
    pub(crate) fn try_take(&mut self) -> Option<Outcome<T>> {
        // SAFETY: once the latch is set, the result is the joiner's.
        let take = || unsafe { (*self.block.as_ref().result.get()).take() };
        self.latch().is_set().then(take).flatten()
    }

    /// Has `waker` woken when the latch is set, unless it already is. Says whether it did.
    pub(crate) fn register(&self, waker: &Waker) -> bool {
        // Wakers run users' code when they are cloned or dropped, so that stays outside the lock.
        let mut waker = Some(waker.clone());
        let mut joiner = self.latch().lock();
        let is_pending = !self.latch().is_set();
        if is_pending {
            std::mem::swap(&mut joiner.waker, &mut waker);
        }
        is_pending
    }

    /// Leaves the block to the task, unless that has finished. Says whether it did.
    fn detach(header: NonNull<Header>) -> bool {
        // SAFETY: the block lives until the lock is released with the task detached.
        let done = unsafe { &(*header.as_ptr()).done };
        let mut joiner = done.lock();
        let is_running = !done.is_set();
        joiner.is_detached = is_running;
        is_running
    }
}

impl<T> Drop for Join<T> {
    #[inline]
    fn drop(&mut self) {
        if self.latch().is_set() {
            self.latch().wait_until_released();
        } else if Self::detach(self.block.cast()) {
            return;
        }
        // SAFETY: the task has set the latch and released its lock, so this is the last owner.
        unsafe { (self.header().actions.free)(self.block.cast()) }
    }
}
