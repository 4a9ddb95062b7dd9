//! What the tests share.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::sync::queue::{self, Receiver};
use rmi::{Runtime, RuntimeBuilder};
pub use rmi_testkit::time_limit;

/// A timeout that a test expects to expire.
pub const SHORT: Duration = Duration::from_millis(10);
/// A timeout that a test expects never to expire.
pub const LONG: Duration = Duration::from_secs(50);

/// The CPUs that the calling OS thread may use.
pub fn affinity() -> Vec<usize> {
    // SAFETY: all-zero is a valid set, and the kernel writes within its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        assert_eq!(libc::sched_getaffinity(0, size_of_val(&set), &mut set), 0);
        let cpus = 0..libc::CPU_SETSIZE as usize;
        cpus.filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

pub fn set_affinity(cpu: usize) {
    // SAFETY: all-zero is a valid set, and the kernel reads within its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
    }
}

/// `reactors` reactors, however many CPUs there are.
pub fn builder(reactors: usize) -> RuntimeBuilder {
    Runtime::builder().cores(affinity().into_iter().cycle().take(reactors))
}

/// Runs `test` on reactor 0, under a time limit, and checks that nothing is left over.
pub fn run_with<T: Send>(builder: RuntimeBuilder, test: impl FnOnce() -> T + Send) -> T {
    let _limit = time_limit();
    let runtime = builder.build().unwrap();
    let outcome = runtime.handle().scope(|s| s.spawn_on(0, test).join());
    let value = outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload));
    runtime.shutdown(LONG).unwrap();
    value
}

pub fn run<T: Send>(reactors: usize, test: impl FnOnce() -> T + Send) -> T {
    run_with(builder(reactors), test)
}

/// Sends the runtime's reports to a queue. Stalls have tests of their own, and a panic's backtrace
/// can be one.
pub fn reporting(builder: RuntimeBuilder) -> (RuntimeBuilder, Receiver<String>) {
    let (sender, reports) = queue::unbounded();
    let report = move |error: &rmi::Error| drop(sender.try_send(error.to_string()));
    (builder.stall_limit(None).on_report(report), reports)
}

/// Lets the other threads of this reactor run until they park.
pub fn settle() {
    (0..20).for_each(|_| rmi::yield_now());
}

pub fn yield_until(condition: impl Fn() -> bool) {
    while !condition() {
        rmi::yield_now();
    }
}

pub fn message(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
    text.or_else(|| payload.downcast_ref::<String>().cloned())
        .or_else(|| Some(payload.downcast_ref::<rmi::Error>()?.to_string()))
        .expect("a panic with a message")
}

/// The message that `f` panics with.
pub fn panic_of<T>(f: impl FnOnce() -> T) -> String {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(f));
    message(&*outcome.err().expect("a panic"))
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

/// Counts the drops of the values that it hands out.
#[derive(Clone, Default)]
pub struct Drops(Arc<AtomicUsize>);

pub struct Counted(Drops);

impl Drops {
    pub fn value(&self) -> Counted {
        Counted(self.clone())
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, SeqCst);
    }
}

/// Calls a closure when it is dropped.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
