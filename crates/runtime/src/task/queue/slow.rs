//! An unbounded multi-producer queue: a lock-free stack that the consumer takes whole.
//!
//! A producer that is preempted halfway holds up nobody, which matters for unpinned OS threads.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::sys::model::{AtomicPtr, UnsafeCell};

struct Node<T> {
    item: UnsafeCell<Option<T>>,
    older: *mut Node<T>,
}

pub(super) struct Slow<T> {
    newest: CachePadded<AtomicPtr<Node<T>>>,
    items: PhantomData<Box<Node<T>>>,
}

// SAFETY: items only pass through, each to one taker.
unsafe impl<T: Send> Send for Slow<T> {}
// SAFETY: a shared queue never lends an item, and only moves it from its pusher to one taker.
unsafe impl<T: Send> Sync for Slow<T> {}

impl<T> Slow<T> {
    pub(super) fn new() -> Self {
        Self {
            newest: CachePadded::new(AtomicPtr::new(ptr::null_mut())),
            items: PhantomData,
        }
    }

    #[inline(never)]
    pub(super) fn push(&self, item: T) {
        let node = Box::into_raw(Box::new(Node {
            item: UnsafeCell::new(Some(item)),
            older: ptr::null_mut(),
        }));
        let _ = self.newest.fetch_update(Release, Relaxed, |newest| {
            // SAFETY: the node is ours until the update succeeds.
            unsafe { (*node).older = newest };
            Some(node)
        });
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.newest.load(Relaxed).is_null()
    }

    /// Moves every item to `into`, which is empty, oldest first.
    pub(super) fn take_all(&self, into: &mut VecDeque<T>) {
        let mut cursor = self.newest.swap(ptr::null_mut(), Acquire);
        while !cursor.is_null() {
            // SAFETY: the swap made the chain ours, and each node came from a box.
            let node = unsafe { Box::from_raw(cursor) };
            cursor = node.older;
            // SAFETY: the node is ours, and its pusher wrote the item before the update that published it.
            if let Some(item) = unsafe { (*node.item.for_write()).take() } {
                into.push_front(item);
            }
        }
    }
}

impl<T> Drop for Slow<T> {
    fn drop(&mut self) {
        self.take_all(&mut VecDeque::new());
    }
}
