//! The sockets, files, signals and I/O buffers of `rmi`. Programs use it through the `rmi` crate.
//!
//! | Module | Job |
//! | --- | --- |
//! | `buf` | scatter lists, pooled buffers, and the registry of their memory |
//! | `driver` | state that each reactor makes on first use, and polls |
//! | `deadline` | timeouts and cancellation |
//! | `readiness` | parking until a descriptor is ready, with epoll |
//! | `net`, `signal` | built on `readiness` |
//! | `fs` | files, on io_uring or on helper threads |
//! | `simulated` | the network and the files of a simulation |
//! | `control`, `metrics` | the control socket and dumps on SIGQUIT; the endpoint for Prometheus |
//!
//! Comments cite the invariants by their numbers in `docs/architecture.md`.

mod acceptor;
mod buf;
mod control;
mod deadline;
mod driver;
pub mod fs;
mod metrics;
pub mod net;
mod readiness;
pub mod signal;
mod simulated;
#[cfg(doctest)]
mod type_checks;

pub use buf::{Bufs, BufsMut, IoBuf};
pub use control::{ControlSocket, dump_on_sigquit};
pub use deadline::is_cancellation;
pub use metrics::Endpoint;

/// What the other `rmi` crates build on. It changes with them, and `rmi` does not export it.
#[doc(hidden)]
pub mod raw {
    pub use crate::buf::registry::{Domain, Region, Registrar, Source, departures};
    pub use crate::buf::scatter::{from_iovecs, from_iovecs_mut, origin};
    pub use crate::buf::volatile::VolatileBufs;
    pub use crate::control::open_diagnostics;
    pub use crate::fs::batch::file_batch;
    pub use crate::fs::helpers::off_reactor;
    pub use crate::fs::ring::driver_command;
    pub use crate::fs::volatile::{read_volatile_at, write_volatile_at};
    pub use crate::net::local_users::LocalUsers;

    /// The network and the files of a simulation.
    pub mod simulated {
        pub use crate::simulated::{
            CrashHook, Files, FilesOfMachines, Listener, Network, ROOT_NAME, Stream, at_crash,
            file_number, host_path,
        };
    }
}
