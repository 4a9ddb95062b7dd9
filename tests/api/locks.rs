use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::sync::{
    Barrier, Condvar, Mutex, MutexGuard, ReadRecursive, RwLock, RwLockUpgradableReadGuard,
    RwLockWriteGuard, Semaphore, WaitGroup,
};

use crate::support::*;

/// Runs `work` on four threads of each of two reactors, and on two OS threads.
fn from_everywhere(work: impl Fn(usize) + Sync) {
    let _limit = time_limit();
    let (runtime, work) = (builder(2).build().unwrap(), &work);
    std::thread::scope(|os| {
        os.spawn(|| work(8));
        os.spawn(|| work(9));
        runtime.handle().scope(|s| {
            for n in 0..8 {
                s.spawn_on(n % 2, move || work(n));
            }
        });
    });
}

#[test]
fn threads_of_one_reactor_may_sleep_while_they_hold_a_mutex() {
    run(1, || {
        let order = Mutex::new(Vec::new());
        rmi::scope(|s| {
            for n in 0..2 {
                let order = &order;
                s.spawn(move || {
                    let mut order = order.lock();
                    order.push(n);
                    rmi::sleep(SHORT);
                    order.push(n);
                });
            }
        });
        assert_eq!(order.into_inner(), [0, 0, 1, 1]);
    });
}

#[test]
fn a_mutex_excludes_reactors_and_os_threads_whatever_way_they_ask() {
    let total = Mutex::new(0);
    from_everywhere(|_| {
        for round in 0..1000 {
            let timed = || total.try_lock_for(Duration::from_micros(round % 50));
            let mut guard = (round % 3 == 0)
                .then(timed)
                .flatten()
                .unwrap_or_else(|| total.lock());
            let seen = *guard;
            if round % 100 == 0 {
                rmi::yield_now();
            }
            *guard = seen + 1;
            if round % 7 == 0 {
                MutexGuard::unlock_fair(guard);
            }
        }
    });
    assert_eq!(total.into_inner(), 10_000);
}

#[test]
fn a_thread_that_locks_again_at_once_does_not_starve_a_waiter() {
    run(1, || {
        let has_had_its_turn = Mutex::new(false);
        rmi::scope(|s| {
            s.spawn(|| *has_had_its_turn.lock() = true);
            while let guard = has_had_its_turn.lock()
                && !*guard
            {
                rmi::sleep(Duration::from_micros(100));
            }
        });
    });
}

#[test]
fn a_mutex_times_out_and_is_not_poisoned() {
    run(1, || {
        let lock = Mutex::new(1);
        panic_of(|| {
            let _held = lock.lock();
            assert!(lock.try_lock().is_none() && lock.try_lock_for(SHORT).is_none());
            panic!("while held");
        });
        assert_eq!(lock.try_lock().as_deref(), Some(&1));
    });
}

#[test]
fn readers_never_see_half_a_write() {
    let pair = RwLock::new((0, 0));
    let bump = |mut pair: RwLockWriteGuard<'_, (u32, u32)>| {
        pair.0 += 1;
        rmi::yield_now();
        pair.1 += 1;
        let pair = RwLockWriteGuard::downgrade(pair);
        assert_eq!(pair.0, pair.1);
    };
    from_everywhere(|_| {
        for round in 0..300 {
            match round % 6 {
                0 => bump(pair.write()),
                1 => bump(RwLockUpgradableReadGuard::upgrade(pair.upgradable_read())),
                2 => drop(pair.try_write_for(Duration::from_micros(round))),
                _ => {
                    let pair = pair.read();
                    assert_eq!(pair.0, pair.1);
                }
            }
        }
    });
    assert_eq!(pair.into_inner(), (1000, 1000));
}

#[test]
fn a_waiting_writer_holds_back_new_readers_until_it_gives_up() {
    run(1, || {
        let lock = RwLock::new(());
        let _shared = (lock.read(), lock.read());
        rmi::scope(|s| {
            let writer = s.spawn(|| lock.try_write_for(30 * SHORT).is_none());
            yield_until(|| lock.try_read().is_none() || writer.is_finished());
            drop(lock.read());
            assert!(writer.join().unwrap());
        });
    });
}

#[test]
fn an_upgrade_goes_ahead_of_waiting_writers() {
    run(1, || {
        let order = RwLock::new(Vec::new());
        rmi::scope(|s| {
            let upgradable = order.upgradable_read();
            assert!(order.try_upgradable_read().is_none() && order.try_read().is_some());
            s.spawn(|| order.write().push("writer"));
            settle();
            let upgraded = RwLockUpgradableReadGuard::try_upgrade(upgradable);
            upgraded.unwrap().push("upgrade");
        });
        assert_eq!(order.into_inner(), ["upgrade", "writer"]);
    });
}

#[test]
fn a_condvar_passes_a_turn_round_reactors_and_os_threads() {
    let (turn, changed) = (Mutex::new(0), Condvar::new());
    from_everywhere(|me| {
        for _ in 0..50 {
            let mut turn = turn.lock();
            changed.wait_while(&mut turn, |turn| *turn % 10 != me);
            *turn += 1;
            changed.notify_all();
        }
    });
    assert_eq!(turn.into_inner(), 500);
}

#[test]
fn a_condvar_counts_its_wakes_and_times_out() {
    run(1, || {
        let (lock, changed) = (Mutex::new(()), Condvar::new());
        assert!(changed.wait_for(&mut lock.lock(), SHORT).timed_out());
        assert!(
            changed
                .wait_while_for(&mut lock.lock(), |()| true, SHORT)
                .timed_out()
        );
        assert!(!changed.notify_one());
        rmi::scope(|s| {
            for _ in 0..3 {
                s.spawn(|| assert!(!changed.wait_for(&mut lock.lock(), LONG).timed_out()));
            }
            settle();
            assert!(changed.notify_one());
            assert_eq!(changed.notify_all(), 2);
        });
    });
}

#[test]
fn a_condvar_asks_its_condition_once_for_each_wait() {
    run(1, || {
        let (asked, changed) = (Mutex::new(0), Condvar::new());
        let ask = |asked: &mut u32| (*asked += 1, true).1;
        let outcome = changed.wait_while_for(&mut asked.lock(), ask, SHORT);
        assert_eq!((outcome.timed_out(), *asked.lock()), (true, 1));
    });
}

#[test]
fn a_condvar_takes_one_mutex_at_a_time() {
    run(1, || {
        let (first, second, changed) = (Mutex::new(()), Mutex::new(()), Condvar::new());
        rmi::scope(|s| {
            s.spawn(|| changed.wait(&mut first.lock()));
            settle();
            let refusal = panic_of(|| changed.wait(&mut second.lock()));
            assert_mentions(refusal, &["two mutexes"]);
            assert!(changed.notify_one());
            assert!(changed.wait_for(&mut second.lock(), SHORT).timed_out());
        });
    });
}

#[test]
fn a_mutex_that_one_reactor_has_long_had_to_itself_wakes_a_stranger() {
    run(2, || {
        for _ in 0..200 {
            let count = Mutex::new(0);
            let add = |times| (0..times).for_each(|_| *count.lock() += 1);
            add(2000);
            rmi::scope(|s| (s.spawn_on(1, || add(100)), add(5000)).1);
            assert_eq!(count.into_inner(), 7100);
        }
    });
}

#[test]
fn a_semaphore_never_lends_more_than_it_has() {
    let (semaphore, lent) = (Semaphore::new(4), AtomicUsize::new(0));
    from_everywhere(|me| {
        for round in 0..300 {
            let wanted = 1 + me % 3;
            let timed = semaphore.acquire_many_timeout(wanted, Duration::from_micros(round));
            let _permits = timed.unwrap_or_else(|| semaphore.acquire_many(wanted));
            assert!(lent.fetch_add(wanted, SeqCst) + wanted <= 4);
            rmi::yield_now();
            lent.fetch_sub(wanted, SeqCst);
        }
    });
    assert_eq!(semaphore.available_permits(), 4);
}

#[test]
fn a_large_request_is_not_overtaken_by_small_ones() {
    run(1, || {
        let (semaphore, order) = (Arc::new(Semaphore::new(1)), RefCell::new(Vec::new()));
        rmi::scope(|s| {
            for wanted in [2, 1] {
                let (semaphore, order) = (&semaphore, &order);
                s.spawn_local(move || {
                    let _permits = semaphore.acquire_many(wanted).into_owned(semaphore);
                    order.borrow_mut().push(wanted);
                });
            }
            settle();
            assert!(semaphore.try_acquire().is_none());
            semaphore.add_permits(1);
        });
        assert_eq!(
            (order.into_inner(), semaphore.available_permits()),
            (vec![2, 1], 2)
        );
    });
}

#[test]
fn a_barrier_opens_once_a_round_with_one_leader() {
    let (barrier, arrivals, leaders) = (Barrier::new(10), AtomicUsize::new(0), AtomicUsize::new(0));
    from_everywhere(|_| {
        for round in 1..=50 {
            arrivals.fetch_add(1, SeqCst);
            leaders.fetch_add(usize::from(barrier.wait().is_leader()), SeqCst);
            assert!(arrivals.load(SeqCst) >= 10 * round);
        }
    });
    assert_eq!(leaders.into_inner(), 50);
}

#[test]
fn a_party_that_times_out_has_not_arrived() {
    run(1, || {
        let barrier = Barrier::new(2);
        assert!(barrier.wait_timeout(SHORT).is_none() && barrier.try_wait().is_none());
        rmi::scope(|s| {
            s.spawn(|| barrier.wait());
            settle();
            assert!(barrier.try_wait().unwrap().is_leader());
        });
    });
}

#[test]
fn a_wait_group_waits_for_its_last_member() {
    run(2, || {
        let (group, drops) = (WaitGroup::new(), Drops::default());
        let member = group.clone();
        let group = group
            .try_wait()
            .unwrap_err()
            .wait_timeout(SHORT)
            .unwrap_err();
        for _ in 0..50 {
            let in_this_order = (drops.value(), member.clone());
            rmi::spawn(move || (rmi::yield_now(), drop(in_this_order)));
        }
        drop(member);
        group.wait();
        assert_eq!(drops.count(), 50);
        assert!(WaitGroup::new().wait_timeout(Duration::ZERO).is_ok());
    });
}

#[test]
fn a_second_upgradable_reader_that_waits_does_not_shut_out_plain_readers() {
    run(1, || {
        let lock = RwLock::new(0);
        rmi::scope(|s| {
            let first = lock.upgradable_read();
            let second = s.spawn(|| *lock.upgradable_read());
            settle();
            assert!(lock.try_read().is_some());
            // A reader that stands behind both a waiting upgradable one and a writer that gives up.
            let writer = s.spawn(|| lock.try_write_for(SHORT).is_none());
            let reader = s.spawn(|| *lock.read());
            assert!(writer.join().unwrap());
            assert_eq!(reader.join().unwrap(), 0);
            assert!(!second.is_finished());
            *RwLockUpgradableReadGuard::upgrade(first) = 1;
            assert_eq!(second.join().unwrap(), 1);
        });
    });
}

#[test]
fn a_recursive_read_passes_a_waiting_writer_and_not_a_holder() {
    run(1, || {
        let lock = RwLock::new(0);
        rmi::scope(|s| {
            let outer = lock.read();
            s.spawn(|| *lock.write() = 1);
            settle();
            assert!(lock.try_read().is_none());
            assert_eq!(*lock.read_recursive(), 0);
            assert_eq!(lock.try_read_recursive().as_deref(), Some(&0));
            drop(outer);
        });
        let held = lock.write();
        assert!(lock.try_read_recursive().is_none());
        assert!(lock.try_read_recursive_for(SHORT).is_none());
        drop(held);
        assert_eq!(*lock.read_recursive(), 1);
    });
}

#[test]
fn an_upgradable_guard_can_let_a_waiting_writer_go_first() {
    run(1, || {
        let lock = RwLock::new(0);
        rmi::scope(|s| {
            let mut guard = lock.upgradable_read();
            s.spawn(|| *lock.write() = 1);
            settle();
            rmi::sync::RwLockUpgradableReadGuard::bump(&mut guard);
            assert_eq!(*guard, 1);
        });
    });
}
