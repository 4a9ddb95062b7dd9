//! `rmi::rdma`, against nodes in other processes.
//!
//! The suite uses TCP on loopback. With `RMI_TEST_TRANSPORT=verbs` it uses the devices that
//! `scripts/soft-roce` makes, and must run one test at a time.

mod budget;
mod calls;
mod delivery;
mod failures;
mod fuzz_corpus;
mod handshake;
mod memory;
mod messages;
mod namespaces;
mod remote;
mod rig;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
mod typed;
mod users;
#[cfg(feature = "verbs")]
mod verbs;
