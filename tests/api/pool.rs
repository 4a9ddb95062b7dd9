use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use rmi::Error;
use rmi::poller::{self, Activity};
use rmi::sync::{Barrier, IVar, queue};

use crate::support::*;

/// Unlike a join, this does not tell the runtime which task the caller waits for.
fn hear_from_a_child() {
    let (sender, receiver) = queue::bounded(1);
    rmi::spawn(move || sender.send(()));
    receiver.recv().unwrap();
}

/// Counts the threads that are alive, and the most that have been.
#[derive(Default)]
struct Census {
    alive: AtomicUsize,
    most: AtomicUsize,
}

impl Census {
    fn during<R>(&self, f: impl FnOnce() -> R) -> R {
        self.most
            .fetch_max(self.alive.fetch_add(1, SeqCst) + 1, SeqCst);
        let result = f();
        self.alive.fetch_sub(1, SeqCst);
        result
    }
}

#[test]
fn more_parents_than_the_default_pool_holds_each_join_a_child() {
    // Before Linux 6.13, its stacks take the mappings that other tests need.
    rmi_testkit::alone(|| {
        let (builder, reports) = reporting(builder(2));
        run_with(builder, || {
            let parent = |n: u64| {
                rmi::sleep(SHORT * 30);
                rmi::spawn(move || n).join().unwrap()
            };
            let parents = Vec::from_iter((0..40_000).map(|n| rmi::spawn(move || parent(n))));
            let sum: u64 = parents.into_iter().map(|it| it.join().unwrap()).sum();
            assert_eq!(sum, 40_000 * 39_999 / 2);
        });
        assert_eq!(reports.try_recv().ok(), None);
    });
}

#[test]
fn a_tree_of_joins_and_scopes_finishes_with_few_threads_beyond_the_pool() {
    fn leaves(census: &'static Census, width: usize, depth: usize) -> usize {
        let child = move || leaves(census, width, depth - 1);
        census.during(|| match depth {
            0 => 1,
            _ if depth.is_multiple_of(3) => {
                let sum = AtomicUsize::new(0);
                let add = || sum.fetch_add(child(), SeqCst);
                rmi::scope(|s| (0..width).for_each(|_| drop(s.spawn(add))));
                sum.into_inner()
            }
            _ => {
                let children = Vec::from_iter((0..width).map(|_| rmi::spawn(child)));
                children.into_iter().map(|it| it.join().unwrap()).sum()
            }
        })
    }
    for (reactors, pool, width, depth) in
        [(1, 1, 2, 10), (2, 4, 2, 12), (2, 8, 40, 2), (3, 16, 1, 500)]
    {
        let census = &*Box::leak(Box::default());
        let (builder, reports) = reporting(builder(reactors).max_threads(pool));
        let found = run_with(builder, || leaves(census, width, depth));
        assert_eq!(found, width.pow(depth as u32));
        let most = census.most.load(SeqCst);
        assert!(most <= (pool + reactors) * (depth + 1), "{most} threads");
        assert_eq!(reports.try_recv().ok(), None);
    }
}

#[test]
fn a_join_finishes_although_threads_that_never_end_fill_most_of_the_pool() {
    let (builder, reports) = reporting(builder(1).max_threads(4));
    run_with(builder, || {
        let gate = IVar::new();
        rmi::scope(|s| {
            (0..3).for_each(|_| drop(s.spawn(|| gate.read())));
            assert_eq!(s.spawn(|| 7).join().unwrap(), 7);
            gate.write(()).unwrap();
        });
    });
    assert_eq!(reports.try_recv().ok(), None);
}

#[test]
fn joins_of_a_slow_thread_do_not_overdraw_by_the_width_of_their_scope() {
    run_with(builder(1).max_threads(4), || {
        let census = Census::default();
        let slow = Vec::from_iter((0..2000).map(|n| {
            rmi::spawn_blocking(move || std::thread::sleep(SHORT * 20 * u32::from(n < 500)))
        }));
        rmi::scope(|s| {
            for call in slow {
                s.spawn(|| census.during(|| call.join().unwrap()));
            }
        });
        assert!(census.most.into_inner() < 250);
    });
}

#[test]
fn a_capped_class_whose_first_task_is_joined_goes_on_once_the_pool_has_room() {
    run_with(builder(1).max_threads(3), || {
        let runtime = rmi::Handle::current();
        let class = rmi::Class::builder("one").cap(1).build(&runtime).unwrap();
        let slow = || rmi::spawn_blocking(|| std::thread::sleep(SHORT * 10)).join();
        let holders = [(); 2].map(|()| rmi::spawn(slow));
        settle();
        let tasks = [1, 2].map(|n| rmi::Builder::new().class(&class).spawn(move || n).unwrap());
        assert_eq!(tasks.map(|it| it.join().unwrap()), [1, 2]);
        assert!(holders.into_iter().all(|it| it.join().is_ok()));
    });
}

#[test]
fn a_child_beyond_the_pool_that_is_stuck_is_reported_too() {
    let _limit = time_limit();
    let (builder, reports) = reporting(builder(1).max_threads(1));
    let runtime = builder.build().unwrap();
    runtime.spawn(|| rmi::spawn(hear_from_a_child).join());
    assert_mentions(
        reports.recv().unwrap(),
        &["pool of 1", "parked in queue recv"],
    );
    assert_mentions(
        runtime.shutdown(SHORT).unwrap_err(),
        &["2 thread(s) and 1 unstarted"],
    );
}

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
        let (never, census) = (IVar::<()>::new(), Census::default());
        rmi::scope(|s| {
            for n in 0..30 {
                let timeout = Duration::from_millis(if n < 3 { 1200 } else { 2 });
                let (never, census) = (&never, &census);
                s.spawn(move || census.during(|| assert_eq!(never.read_timeout(timeout), None)));
            }
        });
        assert_eq!(census.most.load(SeqCst), 3);
    });
    assert!(reports.is_empty(), "timed waits are no deadlock");
}

#[test]
fn parents_that_fill_the_pool_and_wait_for_messages_of_children_are_reported_by_name() {
    let _limit = time_limit();
    let (builder, reports) = reporting(builder(2).max_threads(4));
    let runtime = builder.build().unwrap();
    let all_started = std::sync::Arc::new(Barrier::new(4));
    for n in 0..4 {
        let all_started = all_started.clone();
        let parent = rmi::Builder::new().runtime(runtime.handle());
        let parent = parent.name(format!("parent-{n}")).spawn(move || {
            all_started.wait();
            hear_from_a_child()
        });
        parent.unwrap();
    }
    let expected = [
        "pool of 4",
        "raise max_threads",
        "'parent-3'",
        "parked in queue recv at tests/",
    ];
    assert_mentions(reports.recv().unwrap(), &expected);
    let left = runtime.shutdown(SHORT).unwrap_err();
    assert_mentions(left, &["4 thread(s) and 4 unstarted"]);
}

#[test]
fn a_report_goes_to_stderr_if_nothing_else_takes_it() {
    let stderr = rmi_testkit::alone(|| {
        let runtime = builder(1).max_threads(1).build().unwrap();
        runtime.spawn(hear_from_a_child);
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
            hear_from_a_child();
            assert!(token.is_cancelled());
        });
    });
}
