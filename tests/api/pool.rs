use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use rmi::Error;
use rmi::poller::{self, Activity};
use rmi::sync::{Barrier, IVar, queue};

use crate::support::*;

#[test]
fn the_pool_bounds_the_threads_of_all_reactors() {
    run_with(builder(3).max_threads(5), || {
        let (alive, all_four) = (AtomicUsize::new(0), Barrier::new(4));
        rmi::scope(|s| {
            for _ in 0..200 {
                s.spawn(|| {
                    assert!(alive.fetch_add(1, SeqCst) < 4);
                    all_four.wait();
                    alive.fetch_sub(1, SeqCst);
                });
            }
        });
    });
}

#[test]
fn deadlines_fire_in_a_pool_that_is_full_of_timed_waits() {
    let (builder, reports) = reporting(builder(2).max_threads(4));
    run_with(builder, || {
        let never = IVar::<()>::new();
        rmi::scope(|s| {
            for n in 0..30 {
                let timeout = Duration::from_millis(if n < 3 { 1200 } else { 2 });
                let never = &never;
                s.spawn(move || assert_eq!(never.read_timeout(timeout), None));
            }
        });
    });
    assert!(reports.is_empty(), "timed waits are no deadlock");
}

#[test]
fn parents_that_fill_the_pool_and_join_children_are_reported_by_name() {
    let _limit = time_limit();
    let (builder, reports) = reporting(builder(2).max_threads(4));
    let runtime = builder.build().unwrap();
    let all_started = std::sync::Arc::new(Barrier::new(4));
    for n in 0..4 {
        let all_started = all_started.clone();
        let parent = rmi::Builder::new().runtime(runtime.handle());
        let parent = parent.name(format!("parent-{n}")).spawn(move || {
            all_started.wait();
            rmi::spawn(|| ()).join()
        });
        parent.unwrap();
    }
    let expected = [
        "pool of 4",
        "raise max_threads",
        "'parent-3'",
        "parked in join at tests/",
    ];
    assert_mentions(reports.recv().unwrap(), &expected);
    let left = runtime.shutdown(SHORT).unwrap_err();
    assert_mentions(left, &["4 thread(s) and 4 unstarted"]);
}

#[test]
fn a_report_goes_to_stderr_if_nothing_else_takes_it() {
    let stderr = rmi_testkit::alone(|| {
        let runtime = builder(1).max_threads(1).build().unwrap();
        runtime.spawn(|| rmi::spawn(|| ()).join());
        drop(runtime);
    });
    assert_mentions(
        stderr,
        &["rmi: the thread pool of 1", "rmi: shutdown passed"],
    );
}

#[test]
fn try_spawn_hands_the_closure_back_until_there_is_room() {
    run_with(builder(2).max_threads(4), || {
        for _ in 0..100 {
            let (release, released) = queue::bounded::<()>(0);
            let waiters = [(); 3].map(|()| {
                let released = released.clone();
                rmi::try_spawn(move || released.recv().is_err()).unwrap()
            });
            let refused = rmi::try_spawn(|| 7).unwrap_err();
            assert!(matches!(
                refused.error(),
                Error::PoolFull { max_threads: 4, .. }
            ));
            assert_eq!(refused.into_inner()(), 7);
            drop(release);
            assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [true; 3]);
        }
    });
}

#[test]
fn a_task_with_its_room_reserved_does_not_wait_behind_one_without() {
    run_with(builder(1).max_threads(2), || {
        let waits = rmi::spawn(|| 1);
        assert_eq!(rmi::try_spawn(|| 2).unwrap().join().unwrap(), 2);
        assert_eq!(waits.join().unwrap(), 1);
    });
}

#[test]
fn a_busy_reactor_cannot_keep_a_full_pool_to_itself() {
    static STOP: AtomicBool = AtomicBool::new(false);
    fn respawn() {
        if !STOP.load(SeqCst) {
            rmi::spawn_on(0, respawn);
        }
    }
    run_with(builder(2).max_threads(2), || {
        respawn();
        settle();
        rmi::spawn_on(1, || STOP.store(true, SeqCst))
            .join()
            .unwrap();
    });
}

#[test]
fn tasks_that_do_not_park_share_one_warm_stack() {
    run(1, || {
        let address = || {
            let local = 0u8;
            std::hint::black_box(&raw const local).addr()
        };
        let threads = [(); 500].map(|()| rmi::spawn(address));
        let addresses = threads.map(|thread| thread.join().unwrap());
        assert!(addresses.iter().all(|&address| address == addresses[0]));
    });
}

#[test]
fn a_busy_reactor_reports_too_and_the_reporter_can_break_the_deadlock() {
    for activity in [Activity::Busy, Activity::Done] {
        let token = rmi::CancelToken::new();
        let reported = token.clone();
        let builder = builder(1)
            .max_threads(1)
            .on_report(move |_| reported.cancel());
        run_with(builder, || {
            let _poller = poller::every_turn("poller", move || activity);
            let child = rmi::spawn(|| ());
            token.wait();
            assert!(!child.is_finished());
        });
    }
}

#[test]
fn a_ticker_does_not_hide_a_deadlocked_pool() {
    let token = rmi::CancelToken::new();
    let reported = token.clone();
    let builder = builder(1)
        .max_threads(2)
        .on_report(move |_| reported.cancel());
    run_with(builder, || {
        rmi::scope(|s| {
            s.spawn(|| while !token.wait_timeout(SHORT) {});
            let child = s.spawn(|| token.is_cancelled());
            assert!(child.join().unwrap());
        });
    });
}
