//! SPDK's JSON-RPC methods. [`SpdkBuilder::rpc_method`](crate::SpdkBuilder::rpc_method) adds one.

mod built_in;
mod client;
mod hooks;
mod log_levels;
mod methods;
mod public;
mod reactors;
mod scheduling;
mod socket_file;
mod sockets;
mod table;
mod threads;

pub(crate) use built_in::{register_built_in, signal_this_process};
pub use client::call;
pub(crate) use client::no_such_method;
pub(crate) use hooks::{Call, Fault, Reply};
pub(crate) use hooks::{Guard, install_guards};
pub(crate) use methods::Method;
pub(crate) use public::open_public_socket;
pub(crate) use scheduling::{Schedulers, add_scheduler_subsystem, set_wake_latency};
pub(crate) use sockets::{close_sockets, open_private_sockets, with_public_socket_paused};
pub(crate) use table::{is_for_the_start, register};

/// What an RPC method returns. `?` takes any error, and `Err("text".into())` makes one.
pub type MethodResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
