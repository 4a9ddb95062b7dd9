//! Storage that each thread has its own copy of.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::thread::AccessError;
use std::{fmt, ptr};

use crate::switch::{Locals, Running};

/// Declares values that each `rmi` thread has its own copy of, as `std::thread_local!` does for
/// OS threads. std's are shared by all the threads of a reactor.
///
/// A value is made at its first use, and dropped before its thread can be joined.
///
/// ```
/// # use rmi_runtime as rmi;
/// use std::cell::Cell;
///
/// rmi::thread_local!(static REQUEST: Cell<u64> = const { Cell::new(0) });
///
/// rmi::Runtime::new()?.block_on(|| {
///     REQUEST.set(7);
///     assert_eq!(rmi::spawn_local(|| REQUEST.get()).join().unwrap(), 0);
///     assert_eq!(REQUEST.get(), 7);
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
#[macro_export]
macro_rules! thread_local {
    () => {};
    ($(#[$meta:meta])* $vis:vis static $name:ident: $type:ty = $init:expr $(; $($rest:tt)*)?) => {
        $(#[$meta])*
        $vis static $name: $crate::LocalKey<$type> = $crate::LocalKey::new(|| $init);
        $($crate::thread_local!($($rest)*);)?
    };
}

/// A key made by [`thread_local!`](crate::thread_local), as in `std::thread::LocalKey`.
///
/// Off any thread, the value belongs to the OS thread. No method parks.
pub struct LocalKey<T: 'static> {
    init: fn() -> T,
}

impl<T> LocalKey<T> {
    #[doc(hidden)]
    pub const fn new(init: fn() -> T) -> Self {
        Self { init }
    }

    /// Calls `f` with the caller's value. `f` may park.
    ///
    /// # Panics
    /// Where [`try_with`](Self::try_with) fails.
    pub fn with<R>(&'static self, f: impl FnOnce(&T) -> R) -> R {
        self.try_with(f)
            .expect("a thread-local was used while its OS thread exits")
    }

    /// Like [`with`](Self::with).
    ///
    /// # Errors
    /// On an OS thread whose thread-locals have been dropped.
    pub fn try_with<R>(&'static self, f: impl FnOnce(&T) -> R) -> Result<R, AccessError> {
        std::thread_local!(static OF_OS_THREAD: Locals = Locals::default());
        let key = ptr::from_ref(self).addr();
        let get = |locals: &Locals| locals.get_or_init(key, || Rc::new((self.init)()));
        let value = match Running::thread() {
            Some(thread) => get(thread.locals()),
            None => OF_OS_THREAD.try_with(get)?,
        };
        Ok(f(value.downcast_ref().expect("a key has one type")))
    }
}

impl<T> LocalKey<Cell<T>> {
    /// Sets the value.
    pub fn set(&'static self, value: T) {
        self.with(|cell| cell.set(value));
    }

    /// Returns a copy of the value.
    pub fn get(&'static self) -> T
    where
        T: Copy,
    {
        self.with(Cell::get)
    }

    /// Takes the value, and leaves the default.
    pub fn take(&'static self) -> T
    where
        T: Default,
    {
        self.with(Cell::take)
    }

    /// Sets the value, and returns the old one.
    pub fn replace(&'static self, value: T) -> T {
        self.with(|cell| cell.replace(value))
    }
}

impl<T> LocalKey<RefCell<T>> {
    /// Calls `f` with the value borrowed.
    pub fn with_borrow<R>(&'static self, f: impl FnOnce(&T) -> R) -> R {
        self.with(|cell| f(&cell.borrow()))
    }

    /// Calls `f` with the value borrowed mutably.
    pub fn with_borrow_mut<R>(&'static self, f: impl FnOnce(&mut T) -> R) -> R {
        self.with(|cell| f(&mut cell.borrow_mut()))
    }

    /// Sets the value.
    pub fn set(&'static self, value: T) {
        self.replace(value);
    }

    /// Takes the value, and leaves the default.
    pub fn take(&'static self) -> T
    where
        T: Default,
    {
        self.with(RefCell::take)
    }

    /// Sets the value, and returns the old one.
    pub fn replace(&'static self, value: T) -> T {
        self.with(|cell| cell.replace(value))
    }
}

impl<T> fmt::Debug for LocalKey<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalKey").finish_non_exhaustive()
    }
}
