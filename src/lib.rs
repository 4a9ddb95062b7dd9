//! Green threads for storage services: plain blocking code at the speed of callbacks.
//!
//! A [`Runtime`] has one pinned *reactor* for each core. [`spawn`] submits a *task*, which becomes
//! a *thread* when a reactor gives it a pooled stack. A thread that waits *parks*, and its reactor
//! runs another. The API follows `std::thread`, `parking_lot` and `crossbeam-channel`.
//! [`net`] and [`fs`] have sockets and files that park. A [`block::BlockDevice`] is a disk, which
//! [`vhost_user`], [`ublk`] and [`nbd`] serve. [`rdma`] joins nodes. A [`scheduler`] lets idle cores sleep.
//! [`debug`] has dumps, [`metrics`] serves figures, and [`sim`] replays a bug from its seed.
//!
//! ```
//! use rmi::sync::{IVar, queue};
//!
//! fn main() -> Result<(), rmi::Error> {
//!     let runtime = rmi::Runtime::builder().build()?;
//!     runtime.block_on(|| {
//!         let (tx, rx) = queue::bounded::<u64>(64);
//!         let total = IVar::new();
//!         rmi::scope(|s| {
//!             s.spawn(move || (1..=100).for_each(|n| tx.send(n).unwrap()));
//!             s.spawn(|| total.write(rx.iter().sum::<u64>()).unwrap());
//!             assert_eq!(*total.read(), 5050);
//!         });
//!     });
//!     runtime.shutdown(std::time::Duration::from_secs(5))
//! }
//! ```
//!
//! # Rules for code on a thread
//!
//! - Threads are not preempted. A long computation should call [`yield_now`], and a blocking
//!   system call belongs in [`spawn_blocking`].
//! - Use the locks in [`sync`] wherever a thread may park while it holds one.
//! - A started thread stays on its reactor, so values that are not `Send` are safe across a park.
//! - The threads of a reactor share its OS thread. They share std's thread-locals, for which there
//!   is [`thread_local!`]. They also share `std::thread::panicking`, which is true for all of them
//!   while one is parked in a destructor during its panic; a std mutex that one of them unlocks
//!   then may be poisoned.
//! - Do not park inside a library that keeps a scoped pointer in an OS thread-local, as
//!   `scoped-tls` does. That is unsound in every stackful runtime.

pub use rmi_runtime::{
    Builder, CancelToken, Class, ClassBuilder, Error, Handle, JoinHandle, LocalKey, PerReactor,
    Priority, Runtime, RuntimeBuilder, Scope, ScopedJoinHandle, Thread, ThreadId, ThreadReport,
    TrySpawnError, block_on_future, current, current_reactor, now, poller, scheduler, scope, sleep,
    sleep_until, spawn, spawn_blocking, spawn_local, spawn_on, thread_local, try_spawn, yield_now,
};
#[doc(inline)]
pub use {
    rmi_block::block,
    rmi_export::{nbd, ublk, vhost_user},
    rmi_io::{fs, net, signal},
    rmi_sim as sim,
};

#[cfg(feature = "spdk")]
#[doc(inline)]
pub use rmi_spdk as spdk;

/// Thread dumps and live figures. [`Handle::dump`] and [`Handle::stats`] take them, and the watchdog's
/// settings are on [`RuntimeBuilder`]. No method of a dump or of the figures parks.
pub mod debug {
    pub use rmi_io::{ControlSocket, dump_on_sigquit};
    pub use rmi_runtime::debug::{
        Dump, Frame, GroupStats, IoStats, ReactorStats, Stats, ThreadInfo, ThreadState,
    };
}

/// A program's own counters, gauges and histograms, and the endpoint that serves them beside the figures of
/// its reactors, disks and peers. `docs/metrics.md` is the manual.
pub mod metrics {
    pub use rmi_io::Endpoint;
    pub use rmi_runtime::metrics::{
        Counter, Gauge, Histogram, HistogramStats, Metric, MetricStats, MetricValue, RequestStats,
    };
}

/// The options with which `rmi serve` offers a disk, for a command of your own. It needs the feature `clap`.
#[cfg(feature = "clap")]
pub mod exports {
    pub use rmi_export::{ExportOptions, PrepareError, PreparedExports, Servers};
}

/// I/O buffers, and what sockets and files have in common.
pub mod io {
    pub use rmi_io::{Bufs, BufsMut, IoBuf, is_cancellation};
}

/// Typed services, messages, reads and writes between nodes, over RDMA verbs or TCP.
///
/// A [`Node`](rdma::Node) listens, connects, and [provides](rdma::Node::provide) each
/// [`Service`](rdma::Service). A [`Peer`](rdma::Peer) is another node. Below the services it has the calls
/// [`send`](rdma::Peer::send), [`recv`](rdma::Peer::recv), [`call`](rdma::Peer::call),
/// [`read`](rdma::Peer::read) and [`write`](rdma::Peer::write). Each reactor has its own *links* to each peer,
/// which on the verbs transport are queue pairs. `docs/rdma.md` is the manual.
///
/// ```
/// use rmi::rdma::{Node, Service};
///
/// /// How often a byte is in the request's bulk data.
/// const COUNT: Service<u8, usize, String> = Service::new(1, "count");
///
/// let runtime = rmi::Runtime::new()?;
/// let server = Node::builder().listen("127.0.0.1:0").build(runtime.handle())?;
/// server.provide(COUNT, |byte, call| Ok(call.data().iter().filter(|it| **it == byte).count()))?;
///
/// let client = Node::builder().build(runtime.handle())?;
/// let peer = client.peer(server.local_addrs()[0])?;
/// assert_eq!(COUNT.with(&7).data(&[7; 65536]).call(&peer)?, 65536);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub mod rdma {
    pub use rmi_rdma::{
        Access, Answer, Call, CallError, Context, Error, ErrorKind, Event, ExposeError, Exposure,
        Fate, Inbox, LinkInfo, Message, NoQuorum, Node, NodeBuilder, Options, Outcome, Peer,
        Pending, Port, RemoteBuf, Replies, Reply, Request, Result, Service, Transport,
    };
}

/// I-structures, q-structures and locks.
///
/// A call that waits parks the calling thread, never its reactor. Everything but
/// [`LocalIVar`](sync::LocalIVar) also works from a plain OS thread, and between runtimes.
///
/// In scheduler context a call that would have to wait panics. Nothing here parks unless it says so:
/// the `try_` forms without a timeout, unlocking, notifying, writing an i-structure and dropping a
/// handle never wait. So that a busy thread cannot hold its reactor, a call that can park may yield even
/// when it need not wait, and so may a failed `try_` call in a thread that is plainly spinning on it.
pub mod sync {
    pub use rmi_sync::{
        Barrier, BarrierWaitResult, Condvar, IVar, LazyLock, LocalIVar, MappedMutexGuard,
        MappedRwLockReadGuard, MappedRwLockWriteGuard, Mutex, MutexGuard, Once, OnceLock,
        OnceState, OwnedSemaphorePermit, RangeGuard, RangeLock, RateLimiter, RawMutex, RawRwLock,
        Rcu, RcuGuard, ReadRecursive, RwLock, RwLockReadGuard, RwLockUpgradableReadGuard,
        RwLockWriteGuard, Semaphore, SemaphorePermit, WaitGroup, WaitTimeoutResult, lock_api,
        oneshot, queue, spsc,
    };
}

/// The names of `std::thread`, so that `use rmi::thread;` can replace `use std::thread;`.
pub mod thread {
    pub use std::thread::{AccessError, Result};

    pub use rmi_runtime::{
        Builder, JoinHandle, LocalKey, Scope, ScopedJoinHandle, Thread, ThreadId,
        available_parallelism, current, park, park_timeout, scope, sleep, sleep_until, spawn,
        yield_now,
    };
}

#[cfg(doctest)]
mod rejected;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../docs/io.md")]
struct Io;

#[cfg(doctest)]
#[doc = include_str!("../docs/devices.md")]
struct Devices;

#[cfg(doctest)]
#[doc = include_str!("../docs/journal.md")]
struct Journal;

#[cfg(doctest)]
#[doc = include_str!("../docs/serving.md")]
struct Serving;

#[cfg(doctest)]
#[doc = include_str!("../docs/nbd.md")]
struct Nbd;

#[cfg(doctest)]
#[doc = include_str!("../docs/rdma.md")]
struct Rdma;

#[cfg(doctest)]
#[doc = include_str!("../docs/scheduling.md")]
struct Scheduling;

#[cfg(doctest)]
#[doc = include_str!("../docs/debugging.md")]
struct Debugging;

#[cfg(doctest)]
#[doc = include_str!("../docs/metrics.md")]
struct Metrics;

#[cfg(doctest)]
#[doc = include_str!("../docs/simulation.md")]
struct Simulation;

#[cfg(all(doctest, feature = "spdk"))]
#[doc = include_str!("../docs/spdk.md")]
struct Spdk;

#[cfg(all(doctest, feature = "spdk"))]
#[doc = include_str!("../docs/nvme.md")]
struct Nvme;

#[cfg(doctest)]
#[doc = include_str!("../docs/from-callbacks.md")]
struct FromCallbacks;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
