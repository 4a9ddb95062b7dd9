//! Initialisation that happens once, and may park.
#![cfg(not(loom))]

use std::fmt;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::{IVar, Mutex};

/// Runs one initialiser, as `parking_lot::Once` and `std::sync::Once` do. The initialiser may park,
/// and other callers then park until it has ended.
///
/// ```
/// static START: rmi_sync::Once = rmi_sync::Once::new();
/// START.call_once(|| println!("once"));
/// assert!(START.is_completed());
/// ```
#[derive(Default)]
pub struct Once {
    is_done: AtomicBool,
    /// The initialiser holds it.
    running: Mutex<()>,
    has_begun: AtomicBool,
}

/// How far a [`Once`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnceState {
    /// No initialiser has run.
    New,
    /// The last initialiser panicked.
    Poisoned,
    /// An initialiser is running.
    InProgress,
    /// An initialiser has returned.
    Done,
}

impl OnceState {
    /// Whether the last initialiser panicked.
    pub fn poisoned(self) -> bool {
        self == Self::Poisoned
    }

    /// [`poisoned`](Self::poisoned), under std's name.
    pub fn is_poisoned(self) -> bool {
        self.poisoned()
    }

    /// Whether an initialiser has returned.
    pub fn done(self) -> bool {
        self == Self::Done
    }
}

impl Once {
    /// One that has run no initialiser.
    pub const fn new() -> Self {
        Self {
            is_done: AtomicBool::new(false),
            running: Mutex::new(()),
            has_begun: AtomicBool::new(false),
        }
    }

    /// Whether an initialiser has returned. If so, the caller sees what it wrote. Never parks.
    #[inline]
    pub fn is_completed(&self) -> bool {
        self.is_done.load(Acquire)
    }

    /// How far it has come. Never parks.
    pub fn state(&self) -> OnceState {
        // In the opposite order to the stores, so that a success is not taken for a panic.
        let (has_begun, is_running) = (self.has_begun.load(Acquire), self.running.is_locked());
        std::sync::atomic::fence(Acquire);
        match (self.is_completed(), is_running, has_begun) {
            (true, ..) => OnceState::Done,
            (_, true, _) => OnceState::InProgress,
            (.., true) => OnceState::Poisoned,
            _ => OnceState::New,
        }
    }

    /// Calls `f`, unless an initialiser has returned. Parks while another is running.
    ///
    /// # Panics
    /// If an earlier initialiser has panicked.
    #[inline]
    #[track_caller]
    pub fn call_once(&self, f: impl FnOnce()) {
        self.call_once_force(|state| {
            assert!(!state.poisoned(), "an earlier initialiser has panicked");
            f();
        });
    }

    /// Like [`call_once`](Self::call_once), but also runs after a panic, of which `f` is told.
    #[inline]
    #[track_caller]
    pub fn call_once_force(&self, f: impl FnOnce(OnceState)) {
        if self.is_completed() {
            return;
        }
        let _running = self.running.lock();
        if !self.is_completed() {
            f(match self.has_begun.swap(true, Release) {
                true => OnceState::Poisoned,
                false => OnceState::New,
            });
            self.is_done.store(true, Release);
        }
    }
}

impl RefUnwindSafe for Once {}

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Once")
            .field("state", &self.state())
            .finish()
    }
}

/// A cell that is written once, as `std::sync::OnceLock`. Its initialiser may park.
///
/// ```
/// static NAME: rmi_sync::OnceLock<String> = rmi_sync::OnceLock::new();
/// assert_eq!(NAME.get_or_init(|| "first".into()), "first");
/// assert_eq!(NAME.get_or_init(|| "second".into()), "first");
/// ```
pub struct OnceLock<T> {
    value: IVar<T>,
    /// The initialiser holds it.
    running: Mutex<()>,
}

impl<T> OnceLock<T> {
    /// An empty cell.
    pub const fn new() -> Self {
        Self {
            value: IVar::new(),
            running: Mutex::new(()),
        }
    }

    /// The value, if there is one. Never parks.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    /// The value, if there is one.
    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.value.get_mut()
    }

    /// Parks until there is a value.
    #[track_caller]
    pub fn wait(&self) -> &T {
        self.value.read()
    }

    /// Writes the cell. Parks while an initialiser is running.
    ///
    /// # Errors
    /// Hands `value` back if the cell has one.
    #[track_caller]
    pub fn set(&self, value: T) -> Result<(), T> {
        let _running = self.running.lock();
        self.value.write(value)
    }

    /// The value, which `f` makes if there is none. Parks while another initialiser is running. If
    /// `f` panics, the cell stays empty.
    #[inline]
    #[track_caller]
    pub fn get_or_init(&self, f: impl FnOnce() -> T) -> &T {
        if self.get().is_none() {
            let _running = self.running.lock();
            if self.get().is_none() {
                drop(self.value.write(f()));
            }
        }
        self.get().expect("it has been written")
    }

    /// Empties the cell.
    pub fn take(&mut self) -> Option<T> {
        std::mem::take(self).into_inner()
    }

    /// The value, if there is one.
    pub fn into_inner(self) -> Option<T> {
        self.value.into_inner()
    }
}

impl<T> Default for OnceLock<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> From<T> for OnceLock<T> {
    fn from(value: T) -> Self {
        let cell = Self::new();
        drop(cell.value.write(value));
        cell
    }
}

impl<T: Clone> Clone for OnceLock<T> {
    fn clone(&self) -> Self {
        self.get().cloned().map(Self::from).unwrap_or_default()
    }
}

impl<T: PartialEq> PartialEq for OnceLock<T> {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl<T: Eq> Eq for OnceLock<T> {}

impl<T: RefUnwindSafe + UnwindSafe> RefUnwindSafe for OnceLock<T> {}

impl<T: fmt::Debug> fmt::Debug for OnceLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OnceLock").field(&self.get()).finish()
    }
}

/// A value that is made at its first use, as `std::sync::LazyLock`. Its initialiser may park, and so
/// may any use until that has ended.
///
/// ```
/// static PRIMES: rmi_sync::LazyLock<Vec<u32>> = rmi_sync::LazyLock::new(|| vec![2, 3, 5]);
/// assert_eq!(PRIMES.len(), 3);
/// ```
pub struct LazyLock<T, F = fn() -> T> {
    value: IVar<T>,
    /// The initialiser holds the lock.
    init: Mutex<Option<F>>,
}

impl<T, F: FnOnce() -> T> LazyLock<T, F> {
    /// One that `init` will make.
    pub const fn new(init: F) -> Self {
        Self {
            value: IVar::new(),
            init: Mutex::new(Some(init)),
        }
    }

    /// The value. Parks while it is being made.
    ///
    /// # Panics
    /// If the initialiser panics, or has.
    #[inline]
    #[track_caller]
    pub fn force(this: &Self) -> &T {
        if this.value.get().is_none() {
            let mut init = this.init.lock();
            if let Some(init) = init.take() {
                drop(this.value.write(init()));
            }
        }
        this.value.get().expect("the initialiser has panicked")
    }
}

impl<T, F: FnOnce() -> T> Deref for LazyLock<T, F> {
    type Target = T;

    #[inline]
    #[track_caller]
    fn deref(&self) -> &T {
        Self::force(self)
    }
}

impl<T: Default> Default for LazyLock<T> {
    fn default() -> Self {
        Self::new(T::default)
    }
}

impl<T: RefUnwindSafe + UnwindSafe, F: UnwindSafe> RefUnwindSafe for LazyLock<T, F> {}

impl<T: fmt::Debug, F> fmt::Debug for LazyLock<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LazyLock").field(&self.value.get()).finish()
    }
}
