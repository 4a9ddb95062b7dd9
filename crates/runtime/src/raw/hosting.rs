//! For whatever lives on the reactors beside the threads, as SPDK, an RDMA engine or io_uring does.
//!
//! [`build_with`] starts reactors on the host's own OS threads. The host's work is then done by
//! [pollers](crate::poller), which may ask their reactor what else it has to do, and [count](count_io)
//! their I/O in its figures. Whatever serves a disk or has peers keeps their [`Requests`].

pub use crate::api::{ReactorBody, build_with};
pub use crate::diagnostics::watchdog::excuse_stalls;
pub use crate::error::{cpu_list, printable};
pub use crate::metrics::{Detached, InFlight, Party, Requests};
pub use crate::power::set_group_reactors;
pub use crate::reactor::{
    Flow, IoKind, count_io, has_other_work, most_stacks, reactor_key, spawn_unpinned, wake_latency,
};
pub use crate::sys::affinity::pin_to;
pub use crate::sys::memory::share_one_heap;
pub use crate::sys::prefetch::prefetch;
pub use crate::wait::start_afresh;

/// The queue that carries tasks to a reactor, for its benchmark.
pub mod task_queue {
    pub use crate::task::queue::{Consumer, Producer, Remote, deal, new};
}
