use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rmi::sync::{IVar, Mutex, oneshot, queue};
use rmi::{Builder, Handle, PerReactor};

use crate::support::*;

#[test]
fn a_scoped_blocking_call_borrows_and_is_waited_for() {
    run(1, || {
        let mut place = Some(0);
        rmi::scope(|s| {
            s.spawn_blocking(|| {
                std::thread::sleep(SHORT);
                place = rmi::current_reactor();
            });
        });
        assert_eq!(place, None);
    });
}

#[test]
fn a_panic_reaches_the_joiner_and_spares_the_reactor() {
    run(1, || {
        let failure = rmi::spawn(|| panic!("bad block")).join().unwrap_err();
        assert_eq!(message(&*failure), "bad block");
        assert_eq!(rmi::spawn(|| 7).join().unwrap(), 7);
    });
}

#[test]
fn block_on_borrows_and_passes_on_a_panic() {
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    let mut total = 0;
    runtime.block_on(|| total += 5);
    assert_eq!(total, 5);
    assert_eq!(panic_of(|| runtime.block_on(|| panic!("inner"))), "inner");
    assert_eq!(runtime.block_on(|| Handle::current().block_on(|| 3)), 3);
}

#[test]
fn a_thread_may_park_in_a_destructor_while_it_and_a_neighbour_panic() {
    run(1, || {
        let (neighbour_is_done, wait_for_neighbour) = queue::bounded::<()>(0);
        let first = rmi::spawn(move || {
            let _parks = OnDrop(|| assert!(wait_for_neighbour.recv().is_err()));
            panic!("first");
        });
        settle();
        assert!(std::thread::panicking(), "as the docs say");
        let second = rmi::spawn(|| panic!("second")).join().unwrap_err();
        drop(neighbour_is_done);
        assert_eq!(message(&*second), "second");
        assert_eq!(message(&*first.join().unwrap_err()), "first");
        assert!(!std::thread::panicking());
    });
}

#[test]
fn a_detached_result_may_park_or_panic_as_it_is_dropped() {
    run(1, || {
        let (dropped, was_dropped) = queue::bounded(0);
        drop(rmi::spawn(|| OnDrop(|| panic!("in a destructor"))));
        drop(rmi::spawn(|| OnDrop(move || dropped.send(1).unwrap())));
        settle();
        assert_eq!(was_dropped.recv(), Ok(1));
    });
}

#[test]
fn closures_and_results_of_any_shape_are_dropped_once() {
    #[repr(align(256))]
    struct Aligned(#[allow(dead_code)] Counted);
    let drops = Drops::default();
    run(2, || {
        for round in 0..300 {
            let (small, large) = (drops.value(), ([7u8; 3000], Aligned(drops.value())));
            let small = rmi::spawn(move || small);
            let large = rmi::spawn(move || {
                assert!((&raw const large.1).addr().is_multiple_of(256));
                large
            });
            if round % 2 == 0 {
                small.join().unwrap();
                assert_eq!(large.join().unwrap().0, [7; 3000]);
            }
        }
    });
    assert_eq!(drops.count(), 600);
}

#[test]
fn threads_have_names_and_ids() {
    run(1, || {
        let handle = Builder::new()
            .name("scrub".into())
            .spawn(rmi::current)
            .unwrap();
        let outside = handle.thread().clone();
        let inside = handle.join().unwrap();
        assert_eq!((inside.name(), inside.id()), (Some("scrub"), outside.id()));
        let next = rmi::spawn(rmi::current).join().unwrap();
        assert_eq!(next.name(), None);
        assert_ne!(next.id(), inside.id());
    });
}

#[test]
fn a_thread_stays_on_its_pinned_reactor_and_os_thread() {
    run(3, || {
        let runtime = Handle::current();
        for (index, &core) in runtime.cores().iter().enumerate() {
            let thread = rmi::spawn_on(index, move || {
                let (os_thread, local) = (std::thread::current().id(), Rc::new(index));
                rmi::sleep(Duration::from_millis(1));
                assert_eq!(std::thread::current().id(), os_thread);
                assert_eq!(rmi::spawn_local(move || *local).join().unwrap(), index);
                (rmi::current_reactor(), affinity())
            });
            assert_eq!(thread.join().unwrap(), (Some(index), vec![core]));
        }
    });
    assert_eq!(rmi::current_reactor(), None);
}

#[test]
fn spawning_in_the_wrong_place_names_the_cause() {
    let other = builder(1).build().unwrap();
    assert_mentions(panic_of(|| rmi::spawn(|| ())), &["not part of", "Handle"]);
    assert_mentions(panic_of(|| rmi::spawn_local(|| ())), &["spawn_local"]);
    run(2, || {
        assert_mentions(
            panic_of(|| rmi::spawn_on(2, || ())),
            &["no reactor 2", "has 2"],
        );
        assert!(Builder::new().reactor(1).spawn_local(|| ()).is_err());
        let elsewhere = Builder::new().runtime(other.handle());
        assert!(elsewhere.spawn_local(|| ()).is_err());
    });
}

#[test]
fn each_producers_tasks_start_in_order_across_an_overflow() {
    const TASKS: usize = 3000;
    static IS_HELD: AtomicBool = AtomicBool::new(true);
    run(3, || {
        let (sender, started) = queue::unbounded();
        let runtime = Handle::current();
        let produce = |producer: usize| {
            for n in 0..TASKS {
                let sender = sender.clone();
                runtime.spawn_on(2, move || sender.try_send((producer, n)).unwrap());
                if n == TASKS / 2 {
                    IS_HELD.store(false, SeqCst);
                }
            }
        };
        // While this holds reactor 2, the lanes to it fill up.
        rmi::spawn_on(2, || {
            while IS_HELD.load(SeqCst) {
                std::hint::spin_loop()
            }
        });
        std::thread::scope(|os| {
            os.spawn(|| produce(2));
            rmi::scope(|s| {
                s.spawn_on(1, || produce(1));
                produce(0);
            });
        });
        let mut next = [0; 3];
        for (producer, n) in started.iter().take(3 * TASKS) {
            assert_eq!(n, next[producer]);
            next[producer] += 1;
        }
    });
}

#[test]
fn a_scope_waits_for_unstarted_and_nested_threads_even_while_it_panics() {
    run_with(builder(2).max_threads(3), || {
        let finished = Mutex::new(0);
        let failure = panic_of(|| {
            rmi::scope(|s| {
                for _ in 0..20 {
                    s.spawn(|| {
                        rmi::sleep(Duration::from_millis(1));
                        s.spawn(|| *finished.lock() += 1);
                    });
                }
                panic!("the scope's own");
            })
        });
        assert_eq!(
            (failure.as_str(), *finished.lock()),
            ("the scope's own", 20)
        );
    });
}

#[test]
fn a_scope_panics_only_for_failures_that_nobody_joined() {
    run(2, || {
        rmi::scope(|s| assert!(s.spawn(|| panic!("seen")).join().is_err()));
        let unseen = || rmi::scope(|s| drop(s.spawn(|| panic!("unseen"))));
        assert_eq!(panic_of(unseen), "a scoped thread panicked");
    });
}

#[test]
fn a_scope_drops_unjoined_results_before_it_returns() {
    run(2, || {
        let (drops, count) = (Drops::default(), Cell::new(0));
        rmi::scope(|s| {
            s.spawn_on(1, || (OnDrop(|| rmi::sleep(SHORT)), drops.value()));
            s.spawn_local(|| count.set(1));
            std::mem::forget(s.spawn(|| ()));
        });
        assert_eq!((drops.count(), count.get()), (1, 1));
    });
}

#[test]
fn a_join_can_time_out_and_be_tried_again() {
    run(1, || {
        let (writer, reader) = oneshot();
        let handle = rmi::spawn(|| reader.read().unwrap());
        let handle = handle.try_join().unwrap_err();
        let handle = handle.join_timeout(SHORT).unwrap_err();
        assert!(!handle.is_finished());
        writer.write(9).unwrap();
        assert_eq!(handle.join_timeout(Duration::MAX).unwrap().unwrap(), 9);
    });
}

#[test]
fn sleepers_wake_in_the_order_of_their_deadlines_and_never_early() {
    run(1, || {
        let (order, all_started) = (RefCell::new(Vec::new()), IVar::<Instant>::new());
        rmi::scope(|s| {
            for ms in [30, 10, 40, 20] {
                let (order, all_started) = (&order, &all_started);
                s.spawn_local(move || {
                    let deadline = *all_started.read() + Duration::from_millis(200 + ms);
                    rmi::sleep_until(deadline);
                    assert!(Instant::now() >= deadline);
                    order.borrow_mut().push(ms);
                });
            }
            settle();
            all_started.write(Instant::now()).unwrap();
        });
        assert_eq!(*order.borrow(), [10, 20, 30, 40]);
    });
}

#[test]
fn calls_that_never_block_starve_neither_timers_nor_new_tasks() {
    let spinners: [fn(&AtomicBool); 5] = [
        |stop| {
            let lock = Mutex::new(());
            while !stop.load(SeqCst) {
                drop(lock.lock());
            }
        },
        |stop| {
            let (sender, receiver) = queue::bounded(1);
            while !stop.load(SeqCst) {
                sender.send(()).unwrap();
                receiver.recv().unwrap();
            }
        },
        |stop| {
            let (mut sender, receiver) = rmi::sync::spsc::bounded(1);
            drop(rmi::spawn_local(move || receiver.into_iter().count()));
            while !stop.load(SeqCst) {
                sender.send(()).unwrap();
            }
        },
        |stop| {
            let (_, mut receiver) = rmi::sync::spsc::bounded::<()>(1);
            while !stop.load(SeqCst) {
                assert!(receiver.recv().is_err());
            }
        },
        |stop| {
            while !stop.load(SeqCst) {
                rmi::spawn(|| ()).join().unwrap();
            }
        },
    ];
    run(1, || {
        for spin in spinners {
            let stop = AtomicBool::new(false);
            rmi::scope(|s| {
                s.spawn(|| spin(&stop));
                rmi::sleep(SHORT);
                s.spawn(|| stop.store(true, SeqCst));
            });
        }
    });
}

#[test]
fn thread_locals_are_each_threads_own_and_are_dropped_before_the_join() {
    rmi::thread_local! {
        static NUMBER: Cell<u32> = const { Cell::new(0) };
        static HELD: RefCell<Vec<Counted>> = RefCell::default();
    }
    run(1, || {
        let drops = Drops::default();
        rmi::scope(|s| {
            let threads = [1, 2, 3].map(|n| {
                let drops = &drops;
                s.spawn(move || {
                    assert_eq!(NUMBER.replace(n), 0);
                    HELD.with_borrow_mut(|held| held.push(drops.value()));
                    (0..n - 1).for_each(|_| rmi::yield_now());
                    assert_eq!(NUMBER.get(), n);
                })
            });
            for (joined, thread) in threads.into_iter().enumerate() {
                thread.join().unwrap();
                assert!(drops.count() > joined);
            }
        });
    });
    NUMBER.set(4);
    assert_eq!(NUMBER.get(), 4);
}

#[test]
fn spawn_blocking_leaves_the_reactor_live_and_is_not_pinned_to_it() {
    let allowed = affinity();
    run(1, || {
        let (release, released) = std::sync::mpsc::channel();
        let call = rmi::spawn_blocking(move || {
            std::thread::sleep(Duration::from_millis(200));
            // Only a reactor that runs during this call can end it.
            released.recv().unwrap();
            let spawned = rmi::spawn(rmi::current_reactor).join().unwrap();
            (affinity(), rmi::current_reactor(), spawned)
        });
        rmi::sleep(SHORT);
        release.send(()).unwrap();
        assert_eq!(call.join().unwrap(), (allowed, None, Some(0)));
        let failure = rmi::spawn_blocking(|| panic!("helper")).join().unwrap_err();
        assert_eq!(message(&*failure), "helper");
    });
}

#[test]
fn blocking_calls_run_side_by_side_up_to_their_limit() {
    run_with(builder(1).max_blocking_threads(4), || {
        let all_four = std::sync::Arc::new(std::sync::Barrier::new(4));
        let calls = [(); 12].map(|()| {
            let all_four = all_four.clone();
            rmi::spawn_blocking(move || (all_four.wait(), std::thread::current().id()).1)
        });
        let helpers: std::collections::HashSet<_> = calls.map(|c| c.join().unwrap()).into();
        assert_eq!(helpers.len(), 4);
    });
}

#[test]
fn each_reactor_has_its_own_shard() {
    let shards = run(3, || {
        let shards = PerReactor::new(|index| RefCell::new(vec![index]));
        rmi::scope(|s| {
            for index in 0..3 {
                let shards = &shards;
                s.spawn_on(index, move || shards.get().borrow_mut().push(10 + index));
            }
        });
        assert_eq!(shards.on(2, |shard| shard.borrow().len()), 2);
        shards
    });
    assert!(shards.try_get().is_none());
    run(1, || assert!(shards.try_get().is_none()));
    let shards: Vec<_> = shards
        .into_vec()
        .into_iter()
        .map(RefCell::into_inner)
        .collect();
    assert_eq!(shards, [[0, 10], [1, 11], [2, 12]]);
}

#[test]
fn runtimes_in_one_process_share_primitives_and_nest() {
    run(1, || {
        let other = builder(2).build().unwrap();
        let (requests, inbox) = queue::bounded(0);
        let server = other.spawn(move || (inbox.iter().sum::<u32>(), Handle::current()));
        (1..=100).for_each(|n| requests.send(n).unwrap());
        drop(requests);
        assert_eq!(server.join().unwrap(), (5050, other.handle().clone()));
        other.shutdown(LONG).unwrap();
    });
}

#[test]
fn code_for_std_threads_ports_by_its_use_line() {
    use rmi::thread;
    run(3, || {
        assert_eq!(thread::available_parallelism().unwrap().get(), 3);
        let worker = thread::Builder::new().name("worker".into()).spawn(|| {
            thread::current().unpark();
            thread::park();
            thread::park_timeout(SHORT);
            thread::park();
        });
        let worker = worker.unwrap();
        thread::sleep(5 * SHORT);
        assert!(!worker.is_finished());
        while !worker.is_finished() {
            worker.thread().unpark();
            thread::yield_now();
        }
        let outcome: thread::Result<()> = worker.join();
        outcome.unwrap();
    });
}
