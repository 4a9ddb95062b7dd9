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
