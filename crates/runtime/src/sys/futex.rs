//! Sleeping on a word, for plain OS threads. Both calls may wake a sleeper without cause.

use std::time::Duration;

#[cfg(not(loom))]
use rustix::thread::futex::{self, Flags};

use super::model::AtomicU32;

/// Sleeps while `word` holds `expected`, for at most `timeout`.
#[cfg(not(loom))]
pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(super::timespec);
    let _ = futex::wait(word, Flags::PRIVATE, expected, timeout.as_ref());
}

#[cfg(not(loom))]
pub(crate) fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::PRIVATE, 1);
}

#[cfg(loom)]
loom::lazy_static! {
    static ref KERNEL: (loom::sync::Mutex<()>, loom::sync::Condvar) = Default::default();
}

#[cfg(loom)]
pub(crate) fn wait(word: &AtomicU32, expected: u32, _: Option<Duration>) {
    let held = KERNEL.0.lock().unwrap();
    if word.load(std::sync::atomic::Ordering::Relaxed) == expected {
        drop(KERNEL.1.wait(held));
    }
}

#[cfg(loom)]
pub(crate) fn wake(_: &AtomicU32) {
    let _held = KERNEL.0.lock().unwrap();
    KERNEL.1.notify_all();
}
