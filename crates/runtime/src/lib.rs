//! The reactors, threads and parking of `rmi`. Programs use it through the `rmi` crate.
//!
//! The layers, from the bottom:
//!
//! | Module | Job |
//! | --- | --- |
//! | `sys` | system calls |
//! | `park` | the one parking mechanism, and the monitor that every primitive is built on |
//! | `sched` | one reactor's ready threads and timers, and the stack switch |
//! | `task`, `task_queue` | closures that have not started, and the lanes that carry them |
//! | `pool` | stacks, and the permits that limit threads |
//! | `reactor` | the loop |
//! | `sim` | the simulator's core |
//! | `debug` | dumps, the watchdog, live figures |
//! | `scheduler` | where poll groups run, which cores sleep, and how fast they are |
//! | `runtime`, `thread`, `poller` | the public API |
//!
//! Comments cite the invariants by their numbers in `docs/architecture.md`.

#[cfg(not(target_os = "linux"))]
compile_error!("rmi runs on Linux only");

mod cancel;
mod clock;
mod context;
pub mod debug;
mod error;
mod model;
mod park;
mod per_reactor;
pub mod poller;
mod pool;
mod reactor;
mod runtime;
mod sched;
pub mod scheduler;
mod sim;
mod sys;
mod task;
mod task_queue;
mod thread;

pub use cancel::CancelToken;
pub use clock::now;
pub use error::{Error, ThreadReport, TrySpawnError};
pub use per_reactor::PerReactor;
pub use pool::class::{Class, ClassBuilder, Priority};
pub use runtime::{Handle, Runtime, RuntimeBuilder};
pub use thread::{
    Builder, JoinHandle, LocalKey, Scope, ScopedJoinHandle, Thread, ThreadId,
    available_parallelism, block_on_future, current, current_reactor, park, park_timeout, scope,
    sleep, sleep_until, spawn, spawn_blocking, spawn_local, spawn_on, try_spawn, yield_now,
};

/// What the other `rmi` crates build on. It changes with them, and `rmi` does not export it.
#[doc(hidden)]
pub mod raw {
    pub use crate::cancel::{is_cancelled, watched_token};
    pub use crate::clock::{deadline_after, now, random_below};
    pub use crate::debug::watchdog::excuse_stalls;
    pub use crate::debug::{Flow, IoKind, count_io, printable};
    pub use crate::error::cpu_list;
    pub use crate::park::{
        Awaiting, Enrolment, Guard, Latch, LocalEvent, Mode, Monitor, Pair, Peer, StaticRef, Wait,
        assert_may_park, in_scheduler_context, is_os_thread, may_park, note_failed_try,
        note_locked, note_unlocking, spend, wait_any,
    };
    pub use crate::pool::seats::most_stacks;
    pub use crate::reactor::{has_other_work, reactor_key, wake_latency};
    pub use crate::runtime::report_held_guard;
    pub use crate::runtime::{ReactorBody, build_with, spawn_unpinned};
    pub use crate::scheduler::control::set_group_reactors;
    pub use crate::sys::abort_on_unwind;
    pub use crate::sys::affinity::pin_to;
    pub use crate::sys::memory::share_one_heap;
    pub use crate::sys::prefetch::prefetch;
    pub use crate::thread::Latched;

    /// Atomics and cells that loom replaces.
    pub mod model {
        pub use crate::model::*;
        #[cfg(loom)]
        pub use crate::sched::harness::{explore, on_reactor};
    }

    /// The simulator's core.
    pub mod sim {
        pub use crate::sim::{
            Limits, drive, halt, has_leaked, is_simulated, local, machine, poll_at, start_on,
            without_preemption,
        };
    }

    /// The queue that carries tasks to a reactor.
    pub mod task_queue {
        pub use crate::task_queue::{Consumer, Producer, Remote, deal, new};
    }
}

#[cfg(all(test, loom))]
mod loom_tests;
