//! An allocator that counts. A test program makes it its `#[global_allocator]`.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

static IN_PROCESS: AtomicU64 = AtomicU64::new(0);
static BYTES: AtomicU64 = AtomicU64::new(0);
std::thread_local!(static ON_THREAD: Cell<u64> = const { Cell::new(0) });

/// The system's allocator, with counts.
pub struct Counting;

impl Counting {
    /// The allocations of the calling OS thread so far.
    pub fn on_this_thread(&self) -> u64 {
        ON_THREAD.get()
    }

    /// Those of every OS thread.
    pub fn in_process(&self) -> u64 {
        IN_PROCESS.load(SeqCst)
    }

    /// Bytes that are allocated now.
    pub fn bytes(&self) -> u64 {
        BYTES.load(SeqCst)
    }
}

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_PROCESS.fetch_add(1, SeqCst);
        BYTES.fetch_add(layout.size() as u64, SeqCst);
        ON_THREAD.set(ON_THREAD.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size() as u64, SeqCst);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(block, layout) }
    }
}
