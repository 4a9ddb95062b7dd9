//! A folder in which to run `rmi`.

use std::ops::Deref;
use std::time::Duration;

use rmi_testkit::process;
#[allow(unused_imports, reason = "each suite uses a part")]
pub use rmi_testkit::process::{Served, assert_mentions};

pub const RMI: &str = env!("CARGO_BIN_EXE_rmi");

pub struct ServeSandbox(process::Sandbox);

impl ServeSandbox {
    pub fn new() -> Self {
        Self::with_limit(Duration::from_secs(60))
    }

    pub fn with_limit(limit: Duration) -> Self {
        Self(process::Sandbox::new(
            env!("CARGO_TARGET_TMPDIR"),
            RMI,
            limit,
        ))
    }
}

impl Deref for ServeSandbox {
    type Target = process::Sandbox;

    fn deref(&self) -> &process::Sandbox {
        &self.0
    }
}
