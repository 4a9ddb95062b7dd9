//! Memory for tasks. A reactor reuses the blocks of small ones, and so spawns without allocating.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr::{self, NonNull};

use crate::context;

#[repr(C, align(16))]
struct Block {
    next: *mut Block,
    rest: [u8; 248],
}

const MOST_SPARE: usize = 4096;

/// A reactor's spare blocks.
pub(crate) struct Blocks {
    first: Cell<*mut Block>,
    count: Cell<usize>,
}

impl Blocks {
    pub(crate) fn new() -> Self {
        Self {
            first: Cell::new(ptr::null_mut()),
            count: Cell::new(0),
        }
    }

    #[inline(always)]
    fn pop(&self) -> Option<NonNull<Block>> {
        let block = NonNull::new(self.first.get())?;
        // SAFETY: `push` wrote the link.
        self.first.set(unsafe { (*block.as_ptr()).next });
        self.count.set(self.count.get() - 1);
        Some(block)
    }

    /// # Safety
    /// The block is unused, and was allocated with `Block`'s layout.
    #[inline(always)]
    unsafe fn push(&self, block: NonNull<Block>) {
        // SAFETY: the caller's promise.
        unsafe { (*block.as_ptr()).next = self.first.replace(block.as_ptr()) };
        self.count.set(self.count.get() + 1);
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        while let Some(block) = self.pop() {
            // SAFETY: the promise made to `push`.
            unsafe { alloc::dealloc(block.as_ptr().cast(), Layout::new::<Block>()) };
        }
    }
}

const fn fits<T>() -> bool {
    size_of::<T>() <= size_of::<Block>() && align_of::<T>() <= align_of::<Block>()
}

const fn layout<T>() -> Layout {
    if fits::<T>() {
        Layout::new::<Block>()
    } else {
        Layout::new::<T>()
    }
}

/// Room for a `T`. The caller writes it, since a value that is made first would be copied there.
#[inline(always)]
pub(super) fn allocate<T>() -> NonNull<T> {
    let spare = || context::with_reactor(|reactor| reactor?.blocks.pop());
    let block = fits::<T>().then(spare).flatten().unwrap_or_else(|| {
        // SAFETY: the layout is at least a block's size, or a block's alignment and a header.
        let new = unsafe { alloc::alloc(layout::<T>()) };
        NonNull::new(new.cast()).unwrap_or_else(|| alloc::handle_alloc_error(layout::<T>()))
    });
    block.cast()
}

/// Drops the value and frees its block, even if the drop panics.
///
/// # Safety
/// The pointer is from [`allocate`], its value is written, and nothing uses it again.
#[inline]
pub(super) unsafe fn free<T>(value: NonNull<T>) {
    struct Release<T>(NonNull<T>);
    impl<T> Drop for Release<T> {
        #[inline(always)]
        fn drop(&mut self) {
            context::with_reactor(|reactor| match reactor.map(|reactor| &reactor.blocks) {
                // SAFETY: the value is gone, and a type that fits has a block's layout.
                Some(spare) if fits::<T>() && spare.count.get() < MOST_SPARE => unsafe {
                    spare.push(self.0.cast());
                },
                // SAFETY: the value is gone, and this is the layout that it was allocated with.
                _ => unsafe { alloc::dealloc(self.0.as_ptr().cast(), layout::<T>()) },
            });
        }
    }
    let _release = Release(value);
    // SAFETY: the caller's promise.
    unsafe { value.drop_in_place() };
}
