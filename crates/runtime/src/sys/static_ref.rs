//! An atomic `Option<&'static T>`, which compiles to plain loads and stores.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Publishes nothing: it is for constants, and for parkers that reach the reader through a lock,
/// a mailbox or the registry.
pub struct StaticRef<T: Sync + 'static>(AtomicPtr<T>);

impl<T: Sync> Default for StaticRef<T> {
    fn default() -> Self {
        Self::none()
    }
}

impl<T: Sync> StaticRef<T> {
    pub(crate) const fn none() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The reference.
    #[inline(always)]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: only `set` stores, and it takes a `'static` reference.
        unsafe { self.0.load(Relaxed).as_ref() }
    }

    /// Replaces the reference.
    #[inline(always)]
    pub fn set(&self, value: Option<&'static T>) {
        let pointer = value.map_or(ptr::null(), ptr::from_ref);
        self.0.store(pointer.cast_mut(), Relaxed);
    }
}
