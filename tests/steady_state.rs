//! Switching, waking, sending, receiving and spawning need no allocation and no system call.

use std::time::Duration;

use rmi::sync::queue::{self, select};
use rmi::sync::{LocalIVar, Mutex, spsc};
use rmi_testkit::allocations::Counting;
use rmi_testkit::kernel::exit_after_no_system_calls;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

static LOCK: Mutex<u64> = Mutex::new(0);

/// Starts an echo thread on `reactor`, and returns one round of every kind of operation.
fn round_with_echo_on(reactor: usize) -> impl FnMut() {
    let (mut ping, pings) = spsc::bounded(1);
    let (pong, pongs) = queue::bounded(1);
    let (meet, meetings) = queue::bounded(0);
    rmi::spawn_on(reactor, move || {
        for n in pings {
            *LOCK.lock() += 1;
            pong.send(n).unwrap();
            meet.send(n).unwrap();
        }
    });
    move || {
        let held = LOCK.lock();
        ping.send(7).unwrap();
        rmi::yield_now();
        drop(held);
        assert_eq!(pongs.recv_timeout(Duration::from_secs(30)), Ok(7));
        select! {
            recv(pongs) -> _ => unreachable!(),
            recv(meetings) -> n => assert_eq!(n, Ok(7)),
        }
        let done = LocalIVar::new();
        done.read_with(|| done.write(()).unwrap());
        assert_eq!(rmi::spawn_local(|| 7).join().unwrap(), 7);
    }
}

fn check(reactors: usize) {
    let output = rmi_testkit::in_child_process(|| {
        let runtime = rmi::Runtime::builder().always_poll(true).build().unwrap();
        let echo_reactor = (reactors - 1).min(runtime.handle().reactors() - 1);
        let steady = runtime.handle().spawn_on(0, move || {
            let mut round = round_with_echo_on(echo_reactor);
            (0..5000).for_each(|_| round());
            let before = ALLOCATOR.on_this_thread();
            let allocations = || ALLOCATOR.on_this_thread() - before;
            if echo_reactor == 0 {
                exit_after_no_system_calls(|| {
                    (0..20_000).for_each(|_| round());
                    allocations().min(100) as i32
                });
            }
            // Across cores, a waiter for a lock gives up its CPU if the holder is preempted.
            (0..2000).for_each(|_| round());
            assert_eq!(allocations(), 0);
        });
        steady.join().unwrap();
    });
    let stderr = String::from_utf8_lossy(&output.stderr);
    let meaning = "a status counts allocations, and SIGSYS is a system call";
    assert!(
        output.status.success(),
        "{} ({meaning})\n{stderr}",
        output.status
    );
}

#[test]
fn one_reactor_neither_allocates_nor_calls_the_kernel() {
    check(1);
}

#[test]
fn waking_across_reactors_does_not_allocate() {
    check(2);
}

#[test]
fn an_unbounded_queue_frees_the_memory_of_a_burst_however_it_is_drained() {
    rmi_testkit::alone(|| {
        let (sender, receiver) = queue::unbounded();
        let by_select = || select! { recv(receiver) -> n => n.unwrap() };
        for take in [&by_select as &dyn Fn() -> u64, &|| receiver.recv().unwrap()] {
            let before = ALLOCATOR.bytes();
            (0..500_000).for_each(|n| sender.send(n).unwrap());
            assert!((0..500_000).all(|n| take() == n));
            assert!(ALLOCATOR.bytes() < before + (64 << 10));
        }
    });
}
