//! The watchdog's reports of a reactor that is held.

use std::hint::black_box;
use std::panic;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rmi::poller::{self, Activity};
use rmi::sync::queue::{self, Receiver};
use rmi::{Builder, Runtime, RuntimeBuilder};

use crate::dumps::hold_the_core;
use crate::support::*;

fn watched(builder: RuntimeBuilder) -> (Runtime, Receiver<String>) {
    let (sender, reports) = queue::unbounded();
    let report = move |error: &rmi::Error| drop(sender.try_send(error.to_string()));
    (builder.on_report(report).build().unwrap(), reports)
}

#[inline(never)]
fn read_the_disk(is_held: &AtomicBool) {
    while is_held.load(SeqCst) {
        std::thread::sleep(Duration::from_millis(200));
    }
}

#[test]
fn a_blocking_call_is_reported_but_not_through_spawn_blocking() {
    static IS_HELD: AtomicBool = AtomicBool::new(true);
    let (_limit, (runtime, reports)) = (time_limit(), watched(builder(1)));
    runtime.spawn(|| rmi::spawn_blocking(|| read_the_disk(&IS_HELD)).join());
    assert!(reports.recv_timeout(SHORT * 50).is_err());
    let direct = Builder::new()
        .name("direct".to_owned())
        .runtime(runtime.handle());
    direct.spawn(|| read_the_disk(&IS_HELD)).unwrap();
    assert_mentions(
        reports.recv().unwrap(),
        &[
            "thread 'direct'",
            file!(),
            "reactor 0",
            "100ms",
            "blocked in the kernel",
            "read_the_disk",
        ],
    );
    IS_HELD.store(false, SeqCst);
    runtime.shutdown(LONG).unwrap();
    assert!(reports.is_empty());
}

#[inline(never)]
fn repeat_while(is_held: &AtomicBool, work: fn()) {
    while is_held.load(SeqCst) {
        work();
    }
}

#[allow(unsafe_code)]
fn load_a_library() {
    // SAFETY: the name is a C string, and nothing of the library is used.
    unsafe {
        let library = libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null() && libc::dlclose(library) == 0);
    }
}

#[test]
fn a_thread_that_is_unwinding_allocating_or_loading_a_library_is_reported_and_goes_on() {
    let unwind = || drop(panic::catch_unwind(|| panic::resume_unwind(Box::new(()))));
    let allocate = || drop(black_box(Vec::<u8>::with_capacity(5000)));
    let _limit = time_limit();
    for work in [unwind, allocate, load_a_library] {
        let mut whole = 0;
        for _ in 0..10 {
            let (runtime, reports) = watched(builder(1).stall_limit(SHORT / 4));
            let is_held = AtomicBool::new(true);
            let report = runtime.handle().scope(|s| {
                s.spawn(|| repeat_while(&is_held, work));
                (reports.recv().unwrap(), is_held.store(false, SeqCst)).0
            });
            whole += usize::from(report.contains("repeat_while"));
            runtime.shutdown(LONG).unwrap();
        }
        // The unwinder's last instructions, and a library that has been unloaded, have no rules.
        assert!(whole >= 5, "only {whole} of 10 backtraces were whole");
    }
}

#[test]
fn a_loop_in_a_poller_is_reported_at_the_chosen_limit() {
    static IS_HELD: AtomicBool = AtomicBool::new(true);
    let (_limit, (runtime, reports)) = (time_limit(), watched(builder(2).stall_limit(SHORT)));
    runtime.spawn_on(1, || {
        poller::every_turn("slow\n", || (hold_the_core(&IS_HELD), Activity::Done).1).detach()
    });
    assert_mentions(
        reports.recv().unwrap(),
        &[
            "poller `slow\\n`",
            "reactor 1",
            "10ms",
            "computing",
            "hold_the_core",
        ],
    );
    IS_HELD.store(false, SeqCst);
    assert_mentions(
        builder(1).stall_limit(Duration::ZERO).build().unwrap_err(),
        &["stall_limit"],
    );
}

#[test]
fn a_std_mutex_held_across_a_park_names_the_thread_that_blocks() {
    static LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
    rmi_testkit::alone(|| {
        let (runtime, reports) = watched(builder(1));
        for name in ["first", "second"] {
            let thread = Builder::new()
                .name(name.to_owned())
                .runtime(runtime.handle());
            thread
                .spawn(|| drop((LOCK.lock(), rmi::sleep(LONG))))
                .unwrap();
        }
        assert_mentions(
            reports.recv().unwrap(),
            &["thread 'second'", "reactor 0", "std lock", "mutex"],
        );
        std::process::exit(0);
    });
}

#[test]
fn a_reactor_that_is_busy_or_idle_or_waits_for_a_cpu_is_not_reported() {
    let _limit = time_limit();
    let crowded = Runtime::builder()
        .cores([affinity()[0]; 48])
        .always_poll(true);
    for builder in [builder(2), crowded] {
        let (runtime, reports) = watched(builder);
        runtime.handle().scope(|s| {
            for reactor in 1..runtime.handle().reactors() {
                let began = Instant::now();
                s.spawn_on(reactor, move || {
                    yield_until(|| began.elapsed() > SHORT * 60)
                });
            }
        });
        assert_eq!(reports.try_recv().ok(), None);
    }
}
