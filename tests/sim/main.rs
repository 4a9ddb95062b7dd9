//! The simulator, and the runtime under it.

mod bugs;
mod campaign;
mod machines;
mod quorums;
mod runtime;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
