use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;

use rmi::Builder;
use rmi::sync::{IVar, Semaphore};
use rmi_testkit::kernel::without_guard_regions;
use rmi_testkit::{alone, in_child_process};

use crate::support::*;

fn recurse(depth: u64) -> u64 {
    match black_box(depth) {
        u64::MAX => 0,
        _ => black_box([recurse(depth + 1); 32])[0],
    }
}

#[inline(never)]
fn large_local() -> u64 {
    black_box(&mut [1u8; 1 << 20]).len() as u64
}

fn assert_overflows(before: fn(), body: fn() -> u64) {
    let output = in_child_process(|| {
        before();
        run(1, || {
            drop(
                Builder::new()
                    .name("deep".into())
                    .spawn(body)
                    .unwrap()
                    .join(),
            )
        });
    });
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    let expected = ["'deep'", "tests/api/stacks.rs", "128 KiB", "stack_size"];
    assert_mentions(String::from_utf8_lossy(&output.stderr), &expected);
}

#[test]
fn endless_recursion_aborts_naming_the_thread_the_size_and_the_setting() {
    assert_overflows(|| (), || recurse(0));
}

#[test]
fn a_large_local_cannot_jump_the_guard() {
    assert_overflows(|| (), large_local);
}

#[test]
fn mprotect_guards_stacks_on_an_older_kernel() {
    assert_overflows(without_guard_regions, || recurse(0));
}

#[test]
fn an_os_threads_overflow_is_still_reported_by_std() {
    let output = in_child_process(|| {
        run(1, || ());
        recurse(0);
    });
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(stderr.contains("has overflowed its stack") && !stderr.contains("rmi thread"));
}

#[test]
fn a_thread_can_ask_for_a_larger_stack_between_ordinary_ones() {
    run(1, || {
        let threads = [0, 4 << 20, 0, 4 << 20, 4 << 20].map(|bytes| {
            let body = move || if bytes > 0 { large_local() } else { 0 };
            Builder::new().stack_size(bytes).spawn(body).unwrap()
        });
        let total: u64 = threads.into_iter().map(|t| t.join().unwrap()).sum();
        assert_eq!(total, 3 << 20);
        let absurd = Builder::new().stack_size(usize::MAX).spawn(|| ());
        assert_mentions(absurd.unwrap_err(), &["stack_size"]);
    });
}

#[test]
fn a_panic_with_a_full_backtrace_and_logging_fit_the_default_stack() {
    let stderr = alone(|| {
        let subscriber = tracing_subscriber::fmt().with_writer(std::io::stderr);
        subscriber.init();
        run(1, || {
            let noisy = Builder::new().name("noisy".into()).spawn(|| {
                let trace = std::backtrace::Backtrace::force_capture();
                tracing::info_span!("request").in_scope(|| tracing::info!(%trace, "logged"));
                panic!("shown");
            });
            assert!(noisy.unwrap().join().is_err());
        });
    });
    let expected = [
        "logged",
        "rmi thread 'noisy'",
        "shown",
        "stack backtrace",
        "stacks.rs",
    ];
    assert_mentions(stderr, &expected);
}

#[test]
fn a_panic_fits_the_smallest_stack() {
    let stderr = alone(|| {
        run_with(builder(1).stack_size(16 << 10), || {
            assert!(rmi::spawn(|| panic!("shown")).join().is_err());
        });
    });
    assert_mentions(stderr, &["shown", "stack backtrace"]);
}

fn mapping_limit() -> usize {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    limit.trim().parse().unwrap()
}

#[test]
fn a_pool_that_mprotect_cannot_guard_names_the_mapping_limit() {
    alone(|| {
        without_guard_regions();
        let too_many = builder(1)
            .stack_size(16 << 10)
            .max_threads(mapping_limit() / 2);
        assert_mentions(
            too_many.build().unwrap_err(),
            &["vm.max_map_count", "max_threads"],
        );
    });
}

#[test]
fn the_default_pool_of_a_large_machine_fits_the_default_mapping_limit() {
    alone(|| {
        without_guard_regions();
        let runtime = builder(96).build().unwrap();
        assert_eq!(runtime.spawn_on(95, || 7).join().unwrap(), 7);
    });
}

#[test]
fn a_thread_that_meets_the_mapping_limit_fails_instead_of_running_unguarded() {
    alone(|| {
        without_guard_regions();
        // Each fits alone. The limit is raised on some machines, so the test stops at 100,000.
        let threads = (mapping_limit() / 3).min(100_000);
        let build = || reporting(builder(1).stack_size(32 << 10).max_threads(threads));
        let runtimes = [build(), build()].map(|(b, reports)| (b.build().unwrap(), reports));
        let release: &IVar<()> = Box::leak(Box::default());
        let fill = |runtime: &rmi::Runtime| {
            let mut handles = Vec::with_capacity(threads);
            for _ in 0..threads {
                let (writer, started) = rmi::sync::oneshot();
                handles.push(runtime.spawn(move || (writer.write(()), release.read())));
                if started.read().is_err() {
                    return Some(message(&*handles.pop().unwrap().join().unwrap_err()));
                }
            }
            None
        };
        let failure = fill(&runtimes[0].0).or_else(|| fill(&runtimes[1].0));
        release.write(()).unwrap();
        match failure {
            Some(failure) => assert_mentions(failure, &["vm.max_map_count"]),
            None => assert!(4 * threads < mapping_limit(), "guards were dropped"),
        }
    });
}

#[test]
fn guard_regions_park_more_threads_than_there_are_mappings() {
    const THREADS: usize = 70_000;
    let _limit = time_limit();
    let runtime = match builder(2).max_threads(THREADS).build() {
        Ok(runtime) => runtime,
        // An older kernel, which has to say so.
        Err(error) => return assert_mentions(error, &["vm.max_map_count", "6.13"]),
    };
    let (started, release) = (Semaphore::new(0), IVar::new());
    runtime.handle().scope(|s| {
        for _ in 0..THREADS {
            s.spawn(|| (started.add_permits(1), release.read()));
        }
        assert!(started.acquire_many_timeout(THREADS, LONG).is_some());
        release.write(()).unwrap();
    });
}
