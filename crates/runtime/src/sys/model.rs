//! Atomics and cells that become loom's under `--cfg loom`, so that loom checks the real code.

#[cfg(loom)]
pub use loom::sync::Arc;
#[cfg(not(loom))]
pub use std::sync::Arc;

#[cfg(loom)]
pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, fence};
#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, fence};

/// Declares a `const fn`, except under loom, whose atomics have no constant constructors.
#[doc(hidden)]
#[macro_export]
macro_rules! const_fn {
    ($(#[$meta:meta])* $vis:vis fn $($rest:tt)*) => {
        #[cfg(not(loom))]
        $(#[$meta])*
        $vis const fn $($rest)*

        #[cfg(loom)]
        $(#[$meta])*
        $vis fn $($rest)*
    };
}

/// An `UnsafeCell` whose callers say whether they read or write, which loom checks for races.
pub struct UnsafeCell<T> {
    #[cfg(not(loom))]
    cell: std::cell::UnsafeCell<T>,
    #[cfg(loom)]
    cell: loom::cell::UnsafeCell<T>,
}

impl<T> UnsafeCell<T> {
    const_fn! {
        /// Wraps a value.
        pub fn new(value: T) -> Self {
            Self {
                #[cfg(not(loom))]
                cell: std::cell::UnsafeCell::new(value),
                #[cfg(loom)]
                cell: loom::cell::UnsafeCell::new(value),
            }
        }
    }

    /// A pointer for reading now.
    #[inline(always)]
    pub fn for_read(&self) -> *const T {
        #[cfg(not(loom))]
        return self.cell.get();
        #[cfg(loom)]
        return self.cell.with(|pointer| pointer);
    }

    /// A pointer for writing now.
    #[inline(always)]
    pub fn for_write(&self) -> *mut T {
        #[cfg(not(loom))]
        return self.cell.get();
        #[cfg(loom)]
        return self.cell.with_mut(|pointer| pointer);
    }

    /// Unwraps the value.
    pub fn into_inner(self) -> T {
        self.cell.into_inner()
    }
}

/// Waits for another OS thread to leave a short critical section.
#[derive(Default)]
pub struct Backoff {
    #[cfg(not(loom))]
    backoff: crossbeam_utils::Backoff,
}

impl Backoff {
    /// Spins at first. Later calls give up the CPU, in case the other thread needs this one.
    pub fn snooze(&self) {
        #[cfg(not(loom))]
        self.backoff.snooze();
        #[cfg(loom)]
        loom::thread::yield_now();
    }
}
