//! The NBD server, against a client that can misbehave. `crates/cli/tests/serve` has the real ones.

mod access;
mod fuzz_corpus;
mod handshake;
mod limits;
mod pieces;
mod requests;
mod rig;
mod session;
mod settings;
mod shutdown;
mod spy;
mod structured;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
