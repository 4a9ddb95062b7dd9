use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::sync::{IVar, Mutex, Semaphore};

use crate::support::*;

fn here() -> usize {
    rmi::current_reactor().unwrap()
}

#[test]
fn tasks_that_never_yield_reach_every_reactor() {
    run(4, || {
        let seen = AtomicUsize::new(0);
        while seen.load(SeqCst) != 0b1111 {
            rmi::scope(|s| {
                for _ in 0..64 {
                    s.spawn(|| {
                        seen.fetch_or(1 << here(), SeqCst);
                        std::thread::sleep(Duration::from_micros(200));
                    });
                }
            });
        }
    });
}

#[test]
fn a_task_starts_on_an_empty_reactor_while_its_spawner_computes() {
    run(2, || {
        let ran_on = rmi::spawn(here);
        while !ran_on.is_finished() {
            std::thread::yield_now();
        }
        assert_eq!(ran_on.join().unwrap(), 1);
    });
}

/// Runs `test` on reactor 0, with that many threads parked on reactor `crowded`.
fn beside_parked<R: Send>(threads: usize, crowded: usize, test: impl FnOnce() -> R + Send) -> R {
    run(2, || {
        let (gate, started) = (IVar::new(), Semaphore::new(0));
        rmi::scope(|s| {
            for _ in 0..threads {
                s.spawn_on(crowded, || (started.add_permits(1), gate.read()));
            }
            started.acquire_many(threads).forget();
            let _open = OnDrop(|| gate.write(()).unwrap());
            test()
        })
    })
}

#[test]
fn a_burst_is_shared_wherever_threads_are_parked() {
    for (crowded, pause) in [(0, Duration::ZERO), (1, Duration::ZERO), (0, SHORT * 30)] {
        let on_second: usize = beside_parked(1000, crowded, || {
            rmi::sleep(pause);
            // A sleep holds its reactor as work does, and needs no CPU that another test may have.
            let task = || (std::thread::sleep(Duration::from_micros(500)), here()).1;
            let tasks = Vec::from_iter((0..400).map(|_| rmi::spawn(task)));
            tasks.into_iter().map(|it| it.join().unwrap()).sum()
        });
        assert!((80..=320).contains(&on_second), "{on_second} of 400");
    }
}

#[test]
fn threads_that_have_long_been_parked_do_not_push_a_chain_away() {
    let places = beside_parked(1000, 0, || {
        rmi::sleep(SHORT * 30);
        link(1000)
    });
    let on_second: usize = places.iter().sum();
    assert!((300..=700).contains(&on_second), "{on_second} of 1000");
}

#[test]
fn a_reactor_that_falls_idle_takes_the_tasks_of_one_that_computes() {
    run(2, || {
        let (is_held, started) = (&AtomicUsize::new(0), &AtomicUsize::new(0));
        rmi::scope(|s| {
            s.spawn_on(1, || {
                is_held.store(1, SeqCst);
                while is_held.load(SeqCst) == 1 {}
            });
            yield_until(|| is_held.load(SeqCst) == 1);
            let pinned = s.spawn_local(here);
            let tasks = [(); 16].map(|()| s.spawn(|| (started.fetch_add(1, SeqCst), here()).1));
            is_held.store(2, SeqCst);
            while started.load(SeqCst) < 16 {}
            assert_eq!(tasks.map(|it| it.join().unwrap()), [1; 16]);
            assert_eq!(pinned.join().unwrap(), 0);
        });
    });
}

#[test]
fn a_reactor_that_falls_idle_gets_the_oldest_task_and_not_a_new_one() {
    run(2, || {
        let (is_held, first) = (&AtomicUsize::new(0), &AtomicUsize::new(usize::MAX));
        rmi::scope(|s| {
            s.spawn_on(1, || {
                is_held.store(1, SeqCst);
                while is_held.load(SeqCst) == 1 {}
            });
            yield_until(|| is_held.load(SeqCst) == 1);
            for index in (0..1000).take_while(|_| first.load(SeqCst) == usize::MAX) {
                s.spawn(move || first.compare_exchange(usize::MAX, index, SeqCst, SeqCst));
                is_held.store(2, SeqCst);
            }
            while first.load(SeqCst) == usize::MAX {}
        });
        assert_eq!(first.load(SeqCst), 0);
    });
}

#[test]
fn a_sleeping_reactor_takes_a_first_child_whose_spawner_does_not_stop() {
    beside_parked(1, 1, || {
        for blocks in [false, true] {
            rmi::sleep(SHORT);
            let started = AtomicUsize::new(0);
            let spawner = || {
                rmi::scope(|s| {
                    s.spawn(|| started.store(1, SeqCst));
                    while started.load(SeqCst) == 0 {
                        std::thread::sleep(SHORT * u32::from(blocks));
                    }
                });
            };
            rmi::scope(|s| drop(s.spawn_local(spawner)));
        }
    });
}

#[test]
fn a_thread_that_only_yields_does_not_keep_a_task_from_outside_waiting() {
    run(1, || {
        let runtime = rmi::Handle::current();
        (0..10_000).for_each(|_| rmi::yield_now());
        std::thread::scope(|s| {
            let submitted = s.spawn(|| runtime.spawn(|| ()));
            let task = submitted.join().unwrap();
            (0..2).for_each(|_| rmi::yield_now());
            assert!(task.is_finished());
        });
    });
}

#[test]
fn long_lived_threads_from_one_spawner_are_spread_level() {
    run(4, || {
        let (counts, started) = (Mutex::new([0; 4]), Semaphore::new(0));
        let release = IVar::new();
        rmi::scope(|s| {
            for _ in 0..2000 {
                s.spawn(|| {
                    counts.lock()[here()] += 1;
                    started.add_permits(1);
                    release.read();
                });
                started.acquire().forget();
            }
            release.write(()).unwrap();
        });
        let counts = counts.into_inner();
        assert!(counts.iter().all(|n| (440..=560).contains(n)), "{counts:?}");
    });
}

#[test]
fn long_lived_threads_from_pairs_of_pinned_requests_are_spread_level() {
    let on_second = run(2, || {
        let (gate, started) = (&IVar::new(), &AtomicUsize::new(0));
        let on_second = &AtomicUsize::new(0);
        let stay = || {
            on_second.fetch_add(here(), SeqCst);
            started.fetch_add(1, SeqCst);
            gate.read();
        };
        rmi::scope(|s| {
            for pairs in 1..=300 {
                (0..2).for_each(|_| drop(s.spawn_on(1, move || drop(s.spawn(stay)))));
                // Reactor 0 stays busy, and so never asks.
                yield_until(|| started.load(SeqCst) == 2 * pairs);
                std::thread::sleep(Duration::from_micros(200));
            }
            gate.write(()).unwrap();
        });
        on_second.load(SeqCst)
    });
    assert!((260..=340).contains(&on_second), "{on_second} of 600");
}

/// The reactors of a chain of that many threads.
fn link(left: usize) -> Vec<usize> {
    let mut rest = match left {
        1 => Vec::new(),
        _ => rmi::spawn(move || link(left - 1)).join().unwrap(),
    };
    rest.push(here());
    rest
}

#[test]
fn a_chain_of_threads_stays_together_in_long_level_runs() {
    let places = run(2, || link(1000));
    let moves = places.windows(2).filter(|pair| pair[0] != pair[1]).count();
    let on_second: usize = places.iter().sum();
    assert!(moves <= 25, "{moves} moves");
    assert!((460..=540).contains(&on_second), "{on_second} of 1000");
}

#[test]
fn pinned_tasks_never_move_when_their_neighbours_do() {
    run(3, || {
        let pinned = (0..3000).map(|n| {
            drop(rmi::spawn(|| ()));
            match n % 2 {
                0 => rmi::spawn_on(0, here),
                _ => rmi::spawn_local(here),
            }
        });
        for thread in pinned.collect::<Vec<_>>() {
            assert_eq!(thread.join().unwrap(), 0);
        }
    });
}

#[test]
fn tasks_that_cannot_start_do_not_bounce_between_reactors() {
    let moves = run_with(builder(2).max_threads(101), || {
        let (gate, started) = (&IVar::new(), &AtomicUsize::new(0));
        rmi::scope(|s| {
            // Reactor 1 is idle and so asks for tasks, and has the lead and so passes them on.
            for _ in 0..100 {
                s.spawn_on(1, || (started.fetch_add(1, SeqCst), gate.read()));
            }
            yield_until(|| started.load(SeqCst) == 100);
            (0..2).for_each(|_| drop(s.spawn(|| ())));
            rmi::sleep(SHORT * 20);
            let reactors = rmi::Handle::current().stats().reactors;
            gate.write(()).unwrap();
            reactors.iter().map(|it| it.tasks_moved).sum::<u64>()
        })
    });
    assert!(moves <= 2 * 4, "{moves} moves");
}

#[test]
fn two_tasks_that_waited_for_room_are_shared_with_an_idle_reactor() {
    let are_shared = || {
        let (gate, started) = (&IVar::new(), &AtomicUsize::new(0));
        rmi::scope(|s| {
            // These fill the pool, and keep reactor 1 from asking.
            let hold = || {
                started.fetch_add(1, SeqCst);
                yield_until(|| gate.try_read().is_some());
            };
            let holders = [s.spawn_on(1, hold), s.spawn_on(1, hold)];
            yield_until(|| started.load(SeqCst) == 2);
            let pair = [s.spawn(here), s.spawn(here)];
            rmi::sleep(SHORT);
            // Reactor 0 is held until there is room for both.
            gate.write(()).unwrap();
            while !holders.iter().all(|it| it.is_finished()) {
                std::thread::yield_now();
            }
            std::thread::sleep(SHORT);
            pair.map(|it| it.join().unwrap()) == [0, 1]
        })
    };
    let runtime = || builder(2).max_threads(3);
    assert!((0..50).any(|_| run_with(runtime(), are_shared)));
}
