//! The scheduler at the sizes that no test machine has.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rmi::sim::Simulation;
use rmi::sync::IVar;
use rmi::{Handle, Runtime};

use crate::support::*;

fn at_each_size(seeds: u64, test: fn(usize)) {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(240));
    for reactors in [40, 128] {
        Simulation::new()
            .seeds(0..seeds)
            .reactors(reactors)
            .check(move || test(reactors));
    }
}

#[test]
fn each_senders_order_holds_across_overflows() {
    at_each_size(3, |reactors| {
        const EACH: usize = 150;
        let seen = &Vec::from_iter((0..reactors).map(|_| AtomicUsize::new(0)));
        rmi::scope(|s| {
            for (from, seen) in seen.iter().enumerate() {
                let take = move |number| move || assert_eq!(seen.fetch_add(1, Relaxed), number);
                s.spawn_on(from, move || {
                    (0..EACH).for_each(|number| drop(s.spawn_on(from % 4, take(number))))
                });
            }
        });
        assert!(seen.iter().all(|it| it.load(Relaxed) == EACH));
        assert!(
            Handle::current()
                .stats()
                .reactors
                .iter()
                .any(|it| it.lane_overflows > 0)
        );
    });
}

fn grow(depth: u32, leaves: &'static AtomicUsize) {
    match depth {
        0 => _ = leaves.fetch_add(1, Relaxed),
        _ => (0..4).for_each(|_| {
            drop(rmi::spawn(move || {
                (rmi::yield_now(), grow(depth - 1, leaves))
            }))
        }),
    }
}

#[test]
fn no_task_is_lost_to_a_small_pool_or_a_shutdown() {
    at_each_size(5, |reactors| {
        let leaves: &'static AtomicUsize = Box::leak(Box::default());
        let runtime = Runtime::builder()
            .cores(0..reactors)
            .max_threads(reactors / 2)
            .build()
            .unwrap();
        runtime.spawn(move || grow(5, leaves));
        rmi::sleep(Duration::from_micros(rmi::sim::random(0..300)));
        runtime.shutdown(LONG).unwrap();
        assert_eq!(leaves.load(Relaxed), 1024);
    });
}

#[test]
fn threads_from_one_spawner_end_up_level() {
    at_each_size(3, |reactors| {
        const EACH: usize = 64;
        let (counts, release) = (&Mutex::new(vec![0; reactors]), &IVar::new());
        rmi::scope(|s| {
            for _ in 0..reactors * EACH {
                s.spawn(|| {
                    counts.lock().unwrap()[rmi::current_reactor().unwrap()] += 1;
                    release.read();
                });
            }
            rmi::sleep(LONG);
            release.write(()).unwrap();
        });
        let counts = counts.lock().unwrap();
        assert_eq!(counts.iter().sum::<usize>(), reactors * EACH);
        // A reactor tolerates a lead of 32 threads, and compares itself once in 8 more.
        assert!(
            counts.iter().all(|count| count.abs_diff(EACH) <= 40),
            "{counts:?}"
        );
    });
}

#[test]
fn fork_and_join_beyond_the_pool_does_not_stall_at_each_step() {
    /// Forks `width` children at each of `depth` levels, and joins them in order.
    fn tree(width: usize, depth: usize, crosses: bool) -> usize {
        let reactors = Handle::current().reactors();
        let fork = |_| {
            let child = move || tree(width, depth - 1, crosses);
            match crosses {
                true => rmi::spawn_on((rmi::current_reactor().unwrap() + 1) % reactors, child),
                false => rmi::spawn(child),
            }
        };
        let children = Vec::from_iter((0..width * depth.min(1)).map(fork));
        1 + children
            .into_iter()
            .map(|it| it.join().unwrap())
            .sum::<usize>()
    }
    /// The thread that takes the pool's last stack forks and joins, again and again.
    fn in_turn(levels: usize) -> usize {
        match levels {
            1 => (0..1000).map(|_| tree(1, 2, false) / 3).sum(),
            _ => rmi::spawn(move || in_turn(levels - 1)).join().unwrap(),
        }
    }
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(240));
    let shapes: [(fn() -> usize, usize); 6] = [
        (|| tree(1, 1000, false), 1001),
        (|| tree(1, 1000, true), 1001),
        (|| tree(2, 10, false), 2047),
        (|| tree(2, 10, true), 2047),
        (|| tree(50, 2, false), 2551),
        (|| in_turn(8), 1000),
    ];
    for (index, (shape, expected)) in shapes.into_iter().enumerate() {
        for reactors in [1, 3] {
            Simulation::new().seeds(0..2).reactors(3).check(move || {
                let runtime = Runtime::builder().cores(0..reactors).max_threads(8);
                let (runtime, began) = (runtime.build().unwrap(), rmi::now());
                assert_eq!(runtime.spawn(shape).join().unwrap(), expected);
                // In virtual time. A stall for each task would take ten seconds or more.
                let took = rmi::now() - began;
                assert!(
                    took < Duration::from_secs(1),
                    "{index}, {reactors}: {took:?}"
                );
                runtime.shutdown(LONG).unwrap();
            });
        }
    }
}
