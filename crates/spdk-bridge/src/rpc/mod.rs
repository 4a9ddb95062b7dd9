//! SPDK's JSON-RPC methods. [`SpdkBuilder::rpc_method`](crate::SpdkBuilder::rpc_method) adds one.

mod built_in;
mod client;
mod methods;
mod sockets;

pub(crate) use built_in::register_built_in;
pub use client::call;
pub(crate) use client::no_such_method;
pub(crate) use methods::{Method, is_for_the_start, register};
pub(crate) use sockets::{close_sockets, open_private_socket, open_public_socket};

/// What an RPC method returns. `?` takes any error, and `Err("text".into())` makes one.
pub type MethodResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
