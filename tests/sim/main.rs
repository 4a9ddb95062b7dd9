//! The simulator, and the runtime under it.

mod bugs;
mod campaign;
mod checker;
mod conditions;
mod files;
mod journal;
mod machines;
mod quorums;
mod ranges;
mod rates;
mod runtime;
mod sockets;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
