//! The devices and the conformance suite, through the public API.

mod conformance;
mod faulty;
mod file_device;
mod file_formats;
mod file_mishaps;
mod journal;
mod memory_device;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../api/support.rs"]
mod support;
mod vocabulary;
