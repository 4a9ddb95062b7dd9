//! Real SPDK, through the public API. It starts once in a process, so each test has its own.

mod accel;
mod bdevs;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../vhost_user/guest.rs"]
mod guest;
mod hosting;
mod log;
mod nvme;
mod pools;
#[cfg(feature = "verbs")]
mod rdma;
mod registered;
mod rig;
mod rpc;
mod scheduling;
mod shutdown;
mod socket;
#[path = "../vhost_user/steady.rs"]
mod steady;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../scheduler/sysfs.rs"]
mod sysfs;
mod vhost;
