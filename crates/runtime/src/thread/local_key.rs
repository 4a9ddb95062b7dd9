//! Storage that each thread has its own copy of.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::thread::AccessError;
use std::{fmt, ptr};

use crate::sched::Running;
use crate::sys::contain;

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

/// A value, and the address of its key.
type Slot = (usize, Rc<dyn Any>);

/// The values of one thread.
#[derive(Default)]
#[allow(
    clippy::box_collection,
    reason = "most threads have none, so this stays one word"
)]
pub(crate) struct Locals(Cell<Option<Box<Vec<Slot>>>>);

impl Locals {
    fn with_slots<R>(&self, f: impl FnOnce(&mut Vec<Slot>) -> R) -> R {
        let mut slots = self.0.take().unwrap_or_default();
        let result = f(&mut slots);
        self.0.set(Some(slots));
        result
    }

    fn find(&self, key: usize) -> Option<Rc<dyn Any>> {
        self.with_slots(|slots| Some(Rc::clone(&slots.iter().find(|slot| slot.0 == key)?.1)))
    }

    fn get_or_init(&self, key: usize, init: impl FnOnce() -> Rc<dyn Any>) -> Rc<dyn Any> {
        self.find(key).unwrap_or_else(|| {
            let value = init();
            self.with_slots(|slots| slots.push((key, Rc::clone(&value))));
            value
        })
    }

    /// Drops the values, newest first.
    #[inline]
    pub(crate) fn destroy(&self) {
        if let Some(slots) = self.0.take() {
            self.0.set(Some(slots));
            self.destroy_each();
        }
    }

    #[cold]
    fn destroy_each(&self) {
        /// A destructor may use a key, and so make a value again. Past this many, they are leaked.
        const MOST_REMADE: usize = 64;
        for _ in 0..self.with_slots(|slots| slots.len()) + MOST_REMADE {
            let Some(slot) = self.with_slots(Vec::pop) else {
                break;
            };
            contain(|| drop(slot));
        }
        self.with_slots(|slots| slots.drain(..).for_each(std::mem::forget));
        self.0.set(None);
    }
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
