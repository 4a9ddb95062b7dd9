//! `rmi dump`, `rmi top` and `rmi doctor`, as processes.

mod doctor;
mod live;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../serve/served.rs"]
mod served;
