//! The whole server, over a socket.
#![no_main]

#[path = "../../tests/nbd/session.rs"]
mod session;

use std::sync::LazyLock;

static TARGET: LazyLock<session::Target> = LazyLock::new(session::Target::start);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET.check(bytes));
