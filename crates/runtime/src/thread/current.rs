//! The calling thread, and `park`.

use std::time::Duration;

use crate::switch::Running;
use crate::sys::clock;
use crate::wait::{Thread, Wait};

/// Parks until [`Thread::unpark`] is called for the caller, or returns at once if it has been.
#[track_caller]
pub fn park() {
    current().wait(&Wait::new(&"park"));
}

/// Parks like [`park`], for at most `timeout`.
#[track_caller]
pub fn park_timeout(timeout: Duration) {
    current().wait(&Wait::new(&"park").until(clock::deadline_after(timeout)));
}

/// The calling thread. Off any thread, this stands for the OS thread. Never parks.
pub fn current() -> Thread {
    std::thread_local!(static OF_OS_THREAD: Thread = Thread::of_os_thread());

    let of_task = |me: Running| me.with_header(|task| Some(task?.thread().clone()));
    Running::caller()
        .and_then(of_task)
        .or_else(|| OF_OS_THREAD.try_with(Thread::clone).ok())
        .unwrap_or_else(Thread::of_os_thread)
}
