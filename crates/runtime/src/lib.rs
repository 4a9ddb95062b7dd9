//! The reactors, threads and parking of `rmi`. Programs use it through the `rmi` crate.
//!
//! A module imports only from the rows above its own, and from `hooks`. `tests/layers.rs` reads this
//! table, and holds that order.
//!
//! | Layer | Job |
//! | --- | --- |
//! | `sys` | system calls, the clock and atomics |
//! | `error` | errors, and the text in them |
//! | `switch` | a thread's control block and stack, the run queue, timers and the stack switch |
//! | `wait` | the one parking mechanism, and the monitor that every primitive is built on |
//! | `task` | closures that have not started, and the lanes that carry them |
//! | `reactor` | the loop, the pool, balancing and pollers |
//! | `metrics` | counters, gauges and histograms, with a part for each reactor |
//! | `thread` | spawning and joining, as in `std::thread` |
//! | `power`, `diagnostics`, `simulation` | schedulers and governors; dumps and the watchdog; virtual time |
//! | `api` | starting and stopping, and the public modules |
//! | `raw` | the three seams through which the other crates plug in |
//!
//! Comments cite the invariants by their numbers in `docs/architecture.md`. Rules with a letter are at the
//! top of `switch/parker.rs` (P), `wait/line.rs` (L), `wait/lock.rs` (B) and `task/mod.rs` (T).

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("rmi runs on Linux only, on x86-64 and aarch64");

mod api;
mod diagnostics;
mod error;
mod hooks;
pub mod metrics;
mod power;
#[doc(hidden)]
pub mod raw;
mod reactor;
mod simulation;
mod switch;
mod sys;
mod task;
mod thread;
mod wait;

pub use api::{Runtime, debug, poller, scheduler};
pub use error::{Error, ThreadReport, TrySpawnError};
pub use reactor::{Class, ClassBuilder, Handle, RuntimeBuilder};
pub use switch::Priority;
pub use sys::clock::now;
pub use thread::{
    Builder, JoinHandle, LocalKey, PerReactor, Scope, ScopedJoinHandle, available_parallelism,
    block_on_future, current, current_reactor, park, park_timeout, scope, sleep, sleep_until,
    spawn, spawn_blocking, spawn_local, spawn_on, try_spawn, yield_now,
};
pub use wait::{CancelToken, Thread, ThreadId};

#[cfg(all(test, loom))]
mod loom_tests;
