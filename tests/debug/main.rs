//! Dumps, the watchdog, live figures, spans and the debugger's script.

mod deadlocks;
mod dumps;
mod figures;
mod gdb;
mod metrics;
mod spans;
mod stalls;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
