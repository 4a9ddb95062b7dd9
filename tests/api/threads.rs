use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rmi::sync::{IVar, Mutex, oneshot, queue};
use rmi::{Builder, Handle};

use crate::support::*;

#[test]
fn a_panic_reaches_the_joiner_and_spares_the_reactor() {
    run(1, || {
        let failure = rmi::spawn(|| panic!("bad block")).join().unwrap_err();
        assert_eq!(message(&*failure), "bad block");
        assert_eq!(rmi::spawn(|| 7).join().unwrap(), 7);
    });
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
    let _limit = time_limit();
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
