//! The joiner's half of a task.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::thread::Result as Outcome;

use super::Header;
use super::WithResult;
use super::done::Done;

pub(crate) struct Join<T> {
    pub(super) block: NonNull<WithResult<T>>,
    pub(super) result: PhantomData<T>,
}

// SAFETY: the only thing of the task's that a `Join` hands out or drops is its result (rule T2).
unsafe impl<T: Send> Send for Join<T> {}
// SAFETY: a shared `Join` reaches only its end and the thread's identity, which are `Sync` (rule T2).
unsafe impl<T: Send> Sync for Join<T> {}

impl<T> Unpin for Join<T> {}

impl<T> Join<T> {
    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: the block lives until this is dropped (rule T3).
        unsafe { &self.block.as_ref().header }
    }

    #[inline]
    pub(crate) fn done(&self) -> &Done {
        &self.header().done
    }

    /// Takes the result, if it is there and has not been taken.
    #[inline]
    pub(crate) fn try_take(&mut self) -> Option<Outcome<T>> {
        // SAFETY: once the task has ended, the result is the joiner's (rule T2).
        let take = || unsafe { (*self.block.as_ref().result.get()).take() };
        self.done().has_ended().then(take).flatten()
    }
}

impl<T> Drop for Join<T> {
    #[inline]
    fn drop(&mut self) {
        let header = self.block.cast::<Header>();
        // SAFETY: the block lives until both owners have let go, and this frees it only as the last (rule T3).
        unsafe {
            if (*header.as_ptr()).done.leave() {
                ((*header.as_ptr()).actions.free)(header);
            }
        }
    }
}
