//! Buffers, sockets, files and signals, through the public API.

mod buffers;
mod files;
mod signals;
mod sockets;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
