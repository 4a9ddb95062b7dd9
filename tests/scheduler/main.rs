//! Poll groups, schedulers and governors.

mod governors;
mod groups;
mod live;
mod machine;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
mod sysfs;
mod traces;
