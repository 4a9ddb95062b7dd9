use std::fs;
use std::time::Duration;

use rmi::sync::{queue, spsc};

use crate::support::*;

/// The calling OS thread's folder in `/proc`.
fn os_thread() -> String {
    let path = fs::read_link("/proc/thread-self").unwrap();
    format!("/proc/{}", path.display())
}

fn status_field(os_thread: &str, name: &str) -> String {
    let status = fs::read_to_string(format!("{os_thread}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    line.unwrap().trim().to_owned()
}

fn sleeps_so_far(os_thread: &str) -> String {
    status_field(os_thread, "voluntary_ctxt_switches:")
}

#[test]
fn an_idle_reactor_sleeps_undisturbed_until_a_message_a_task_or_a_timer() {
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    let (requests, inbox) = queue::bounded(0);
    let reactor = runtime.block_on(os_thread);
    let server = runtime.spawn(move || inbox.recv().map(rmi::sleep));
    // A reactor that polled, or woke on a period, would never pass this.
    let stays_asleep = || loop {
        let before = sleeps_so_far(&reactor);
        std::thread::sleep(Duration::from_millis(300));
        if status_field(&reactor, "State:").starts_with('S') && sleeps_so_far(&reactor) == before {
            break;
        }
    };
    stays_asleep();
    assert_eq!(runtime.block_on(|| 7), 7);
    stays_asleep();
    requests.send(SHORT).unwrap();
    assert_eq!(server.join().unwrap(), Ok(()));
}

#[test]
fn a_reactor_that_always_polls_never_sleeps() {
    run_with(builder(1).always_poll(true), || {
        let me = os_thread();
        // The kernel can make any thread wait now and then, as for a page fault.
        let is_quiet = |_| {
            let before = sleeps_so_far(&me);
            rmi::sleep(SHORT);
            sleeps_so_far(&me) == before
        };
        assert!((0..100).any(is_quiet));
    });
}

#[test]
fn no_wake_is_lost_between_reactors_and_an_os_thread_that_never_poll() {
    const ROUNDS: u32 = 5000;
    run_with(builder(2).idle_poll(Duration::ZERO), || {
        let (mut to_reactor, at_reactor) = spsc::bounded(1);
        let (to_os_thread, at_os_thread) = queue::bounded(1);
        let (to_start, at_start) = queue::bounded(0);
        rmi::spawn_on(1, move || {
            at_reactor
                .into_iter()
                .try_for_each(|n| to_os_thread.send(n))
        });
        rmi::spawn_blocking(move || {
            let through_a_task = |n| rmi::spawn_on(1, move || n).join().unwrap();
            at_os_thread
                .iter()
                .try_for_each(|n| to_start.send(through_a_task(n)))
        });
        for n in 0..ROUNDS {
            to_reactor.send(n).unwrap();
            let back = at_start.recv().unwrap();
            assert_eq!(rmi::spawn_on(1, move || back).join().unwrap(), n);
        }
    });
}
