//! Sharded state.
#![allow(unsafe_code)]

use std::fmt;

use crossbeam_utils::CachePadded;

use super::current_reactor;
use super::scope::run_borrowing;
use crate::reactor::{Handle, with_reactor};

/// One `T` for each reactor, which that reactor's threads and pollers use without a lock.
///
/// `T` need not be `Sync`, so `Cell` and `RefCell` will do. The threads of one reactor do
/// interleave, though: do not keep a `RefCell` borrowed across a call that may park. No method
/// parks but [`on`](Self::on).
///
/// ```
/// # use rmi_runtime as rmi;
/// use std::cell::Cell;
///
/// rmi::Runtime::new()?.block_on(|| {
///     let requests = rmi::PerReactor::new(|_index| Cell::new(0));
///     rmi::scope(|s| {
///         for _ in 0..100 {
///             s.spawn(|| requests.with(|count| count.set(count.get() + 1)));
///         }
///     });
///     let total: u32 = (0..requests.len()).map(|i| requests.on(i, Cell::get)).sum();
///     assert_eq!(total, 100);
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
///
/// A shard that is not `Sync` cannot be taken to another reactor:
///
/// ```compile_fail,E0277
/// # use rmi_runtime as rmi;
/// let counts = rmi::PerReactor::new(|_| std::cell::Cell::new(0));
/// let mine = counts.get();
/// rmi::scope(|s| drop(s.spawn(|| mine.set(1))));
/// ```
pub struct PerReactor<T> {
    runtime: Handle,
    shards: Box<[CachePadded<T>]>,
}

// SAFETY: unless `T` is `Sync`, a shared `PerReactor` lends each shard to one OS thread only, and
// the reference is then not `Send` (invariants 1 and 10). Shards are made and dropped elsewhere.
unsafe impl<T: Send> Sync for PerReactor<T> {}

#[allow(clippy::len_without_is_empty, reason = "a runtime has a reactor")]
impl<T> PerReactor<T> {
    /// Calls `init` here, with the index of each reactor of the caller's runtime.
    ///
    /// # Panics
    /// If the caller is on no runtime.
    #[track_caller]
    pub fn new(init: impl FnMut(usize) -> T) -> Self {
        Self::for_runtime(&Handle::current(), init)
    }

    /// Like [`new`](Self::new), for the reactors of `runtime`.
    pub fn for_runtime(runtime: &Handle, init: impl FnMut(usize) -> T) -> Self {
        let shards = (0..runtime.reactors()).map(init).map(CachePadded::new);
        Self {
            shards: shards.collect(),
            runtime: runtime.clone(),
        }
    }

    /// The number of shards.
    pub fn len(&self) -> usize {
        self.shards.len()
    }

    /// The shard of the caller's reactor, or `None` off this runtime's reactors. Never parks.
    #[inline]
    pub fn try_get(&self) -> Option<&T> {
        with_reactor(|reactor| {
            let reactor = reactor.filter(|reactor| reactor.handle == self.runtime)?;
            Some(&*self.shards[reactor.index])
        })
    }

    /// The shard of the caller's reactor. Never parks.
    ///
    /// # Panics
    /// Off this runtime's reactors.
    #[inline]
    #[track_caller]
    pub fn get(&self) -> &T {
        self.try_get()
            .expect("a PerReactor was used off its runtime's reactors; use PerReactor::on")
    }

    /// Calls `f` with [`get`](Self::get).
    ///
    /// # Panics
    /// Off this runtime's reactors.
    #[inline]
    #[track_caller]
    pub fn with<R>(&self, f: impl FnOnce(&T) -> R) -> R {
        f(self.get())
    }

    /// Calls `f` with one shard, on a thread of that shard's reactor. Parks, unless the caller is
    /// on that reactor.
    ///
    /// # Panics
    /// With `f`'s panic; if there is no such reactor; and if the runtime is shutting down and the
    /// caller is outside it.
    #[track_caller]
    pub fn on<R: Send>(&self, reactor: usize, f: impl FnOnce(&T) -> R + Send) -> R
    where
        T: Send,
    {
        match self.try_get() {
            Some(shard) if current_reactor() == Some(reactor) => f(shard),
            _ => run_borrowing(&self.runtime, Some(reactor), || f(self.get())),
        }
    }

    /// Every shard, in the reactors' order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &T>
    where
        T: Sync,
    {
        self.shards.iter().map(|shard| &**shard)
    }

    /// Every shard, in the reactors' order.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut T> {
        self.shards.iter_mut().map(|shard| &mut **shard)
    }

    /// Every shard, in the reactors' order.
    pub fn into_vec(self) -> Vec<T> {
        let shards = self.shards.into_iter();
        shards.map(CachePadded::into_inner).collect()
    }
}

impl<T> fmt::Debug for PerReactor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerReactor")
            .field("shards", &self.len())
            .finish_non_exhaustive()
    }
}
