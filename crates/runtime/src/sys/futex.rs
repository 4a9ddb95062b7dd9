//! Sleeping on a word, for plain OS threads. Both calls may wake a sleeper without cause.
#![allow(unsafe_code)]

use std::time::Duration;

use crate::model::AtomicU32;

/// Sleeps while `word` holds `expected`, for at most `timeout`.
#[cfg(not(loom))]
pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(super::timespec);
    let timeout = timeout
        .as_ref()
        .map_or(std::ptr::null(), std::ptr::from_ref);
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the word is valid, and the timeout is null or valid.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, expected, timeout) };
}

#[cfg(not(loom))]
pub(crate) fn wake(word: &AtomicU32) {
    let operation = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the word is valid.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, 1) };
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
