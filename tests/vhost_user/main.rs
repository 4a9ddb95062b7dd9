//! The vhost-user server, against a guest that can misbehave. `scripts/test-exports` has a real one.

mod guest;
mod hostile;
mod requests;
mod restarts;
mod rig;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../nbd/spy.rs"]
mod spy;
mod steady;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
