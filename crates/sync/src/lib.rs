//! I-structures, q-structures and locks for `rmi` threads. Programs use them as `rmi::sync`,
//! whose page has the rules that they share.
// loom has no constant constructors, so the locks go without their `lock_api` fronts there.
#![cfg_attr(loom, allow(dead_code))]

mod barrier;
mod condvar;
mod gate;
mod ivar;
mod local_ivar;
mod mutex;
mod once;
pub mod oneshot;
pub mod queue;
#[cfg(not(loom))]
mod range_lock;
#[cfg(not(loom))]
mod rate_limiter;
mod rcu;
mod rwlock;
mod semaphore;
pub mod spsc;
mod wait_group;

pub use barrier::{Barrier, BarrierWaitResult};
#[cfg(not(loom))]
pub use condvar::{Condvar, WaitTimeoutResult};
pub use ivar::IVar;
pub use local_ivar::LocalIVar;
/// The crate that [`Mutex`] and [`RwLock`] are made with.
pub use lock_api;
pub use mutex::RawMutex;
#[cfg(not(loom))]
pub use mutex::{MappedMutexGuard, Mutex, MutexGuard};
#[cfg(not(loom))]
pub use once::{LazyLock, Once, OnceLock, OnceState};
pub use oneshot::oneshot;
#[cfg(not(loom))]
pub use range_lock::{RangeGuard, RangeLock};
#[cfg(not(loom))]
pub use rate_limiter::RateLimiter;
#[cfg(not(loom))]
pub use rcu::{Rcu, RcuGuard};
pub use rwlock::RawRwLock;
#[cfg(not(loom))]
pub use rwlock::{
    MappedRwLockReadGuard, MappedRwLockWriteGuard, ReadRecursive, RwLock, RwLockReadGuard,
    RwLockUpgradableReadGuard, RwLockWriteGuard,
};
pub use semaphore::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
pub use wait_group::WaitGroup;

/// What the other `rmi` crates build on. It changes with them, and `rmi` does not export it.
#[doc(hidden)]
pub mod raw {
    pub use crate::queue::operation::{Operation, Ticket};
}

#[cfg(all(test, loom))]
mod loom_tests;
