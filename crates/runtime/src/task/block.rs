//! Memory for tasks. A reactor reuses the blocks of small ones, and so spawns without allocating.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr::{self, NonNull};

#[repr(C, align(16))]
struct Block {
    next: *mut Block,
    rest: [u8; 248],
}

const MOST_SPARE: usize = 4096;

/// The spare blocks of an OS thread.
struct Blocks {
    first: Cell<*mut Block>,
    /// How many more it may keep. That is none, unless it is a reactor.
    room: Cell<usize>,
}

std::thread_local! {
    static SPARE: Blocks = const { Blocks { first: Cell::new(ptr::null_mut()), room: Cell::new(0) } };
}

/// Has the calling OS thread reuse blocks while `run` runs, which does not unwind.
pub(crate) fn reusing_blocks(run: impl FnOnce()) {
    SPARE.with(|spare| {
        spare.room.set(MOST_SPARE);
        run();
        while let Some(block) = spare.pop() {
            // SAFETY: a spare block is unused, and has a block's layout (rule T3).
            unsafe { alloc::dealloc(block.as_ptr().cast(), Layout::new::<Block>()) };
        }
        spare.room.set(0);
    });
}

impl Blocks {
    #[inline(always)]
    fn pop(&self) -> Option<NonNull<Block>> {
        let block = NonNull::new(self.first.get())?;
        // SAFETY: `push` wrote the link, and the block has been ours since (rule T3).
        self.first.set(unsafe { (*block.as_ptr()).next });
        self.room.update(|room| room + 1);
        Some(block)
    }

    /// # Safety
    /// The block is unused, and was allocated with `Block`'s layout.
    #[inline(always)]
    unsafe fn push(&self, block: NonNull<Block>) {
        // SAFETY: the block is unused, and large enough for a link (rule T3).
        unsafe { (*block.as_ptr()).next = self.first.replace(block.as_ptr()) };
        self.room.update(|room| room - 1);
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
    let spare = || SPARE.with(Blocks::pop);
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
            SPARE.with(|spare| match fits::<T>() && spare.room.get() > 0 {
                // SAFETY: the value is gone (rule T3), and a type that fits has a block's layout.
                true => unsafe { spare.push(self.0.cast()) },
                // SAFETY: the value is gone (rule T3), and this is the layout that it was allocated with.
                false => unsafe { alloc::dealloc(self.0.as_ptr().cast(), layout::<T>()) },
            });
        }
    }
    let _release = Release(value);
    // SAFETY: the value is written, and this is its last use (rule T3).
    unsafe { value.drop_in_place() };
}
