//! loom explores the real lanes, handshake, lock, permits and parking. `scripts/test` runs these.

use std::sync::Arc;
use std::time::Duration;

use loom::thread;

use crate::reactor::Permits;
use crate::switch::Mailbox;
use crate::switch::harness::{explore, on_reactor};
use crate::sys::clock;
use crate::task::queue;
use crate::wait::{Latch, Lock, Monitor, Owner, Wait, wait_any};

fn timed() -> Wait {
    Wait::new(&"test").until(clock::deadline_after(Duration::from_secs(3600)))
}

fn pop_waiting<T>(consumer: &mut queue::Consumer<T>) -> T {
    loop {
        match consumer.pop() {
            Some(item) => return item,
            None => thread::yield_now(),
        }
    }
}

#[test]
fn a_lane_keeps_its_order_into_and_out_of_an_overflow() {
    check(4, || {
        let (mut consumer, mut producers, _) = queue::new(1);
        let mut producer = producers.remove(0);
        let pushing = thread::spawn(move || (0..4).for_each(|n| _ = producer.push(Box::new(n))));
        for n in 0..4 {
            assert_eq!(*pop_waiting(&mut consumer), n);
        }
        pushing.join().unwrap();
        assert!(consumer.is_empty());
    });
}

#[test]
fn a_lane_and_an_os_thread_share_the_slow_queue_in_order() {
    check(2, || {
        let (mut consumer, mut producers, remote) = queue::new(1);
        let mut producer = producers.remove(0);
        let threads = [
            thread::spawn(move || (0..3).for_each(|n| _ = producer.push((0, n)))),
            thread::spawn(move || (0..2).for_each(|n| remote.push((1, n)))),
        ];
        let mut items: Vec<(usize, u32)> = (0..3).filter_map(|_| consumer.pop()).collect();
        threads.into_iter().for_each(|t| t.join().unwrap());
        items.extend(std::iter::from_fn(|| consumer.pop()));
        items.sort_by_key(|item| item.0);
        assert_eq!(items, [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]);
    });
}

#[test]
fn a_reactor_never_sleeps_through_a_task() {
    check(4, || {
        let mailbox = Arc::new(Mailbox::new().unwrap());
        let (mut consumer, mut producers, _) = queue::new(1);
        let (mut producer, door) = (producers.remove(0), Arc::clone(&mailbox));
        let pushing = thread::spawn(move || {
            for n in 0..2 {
                producer.push(n);
                door.nudge_if_away();
            }
        });
        let mut received = Vec::new();
        while received.len() < 2 {
            if mailbox.has_mail() {
                assert_eq!(mailbox.take().count(), 0);
            }
            match consumer.pop() {
                Some(n) => received.push(n),
                None => _ = mailbox.sleep(|| !consumer.is_empty(), &[], None),
            }
        }
        assert_eq!(received, [0, 1]);
        pushing.join().unwrap();
    });
}

#[test]
fn a_reactor_that_is_quiet_hears_of_a_task() {
    check(4, || {
        let mailbox = Arc::new(Mailbox::new().unwrap());
        let (consumer, mut producers, _) = queue::new(1);
        let (mut producer, door) = (producers.remove(0), Arc::clone(&mailbox));
        let pushing = thread::spawn(move || {
            producer.push(());
            door.nudge_if_away();
        });
        mailbox.begin_quiet(|| !consumer.is_empty());
        pushing.join().unwrap();
        assert!(!mailbox.is_quiet());
    });
}

#[test]
fn an_owner_and_two_visitors_exclude_each_other() {
    check(3, || {
        let (owner, visitor) = Owner::new(0, ());
        let visitor = Arc::new(visitor);
        let visits = [(); 2].map(|()| {
            let visitor = Arc::clone(&visitor);
            thread::spawn(move || visitor.try_with(|count, ()| *count += 1).is_some())
        });
        (0..2).for_each(|_| owner.with(|count, ()| *count += 1));
        let visits: u32 = visits.map(|it| u32::from(it.join().unwrap())).iter().sum();
        assert_eq!(owner.with(|count, ()| *count), 2 + visits);
    });
}

#[test]
fn a_reactor_never_sleeps_through_a_wake() {
    check(4, || {
        let latch = Arc::new(Latch::new(()));
        let setter = Arc::clone(&latch);
        let setting = thread::spawn(move || setter.set());
        assert!(on_reactor(move || latch.wait(&Wait::new(&"test"))));
        setting.join().unwrap();
    });
}

#[test]
fn of_a_wake_and_a_timeout_one_wins_and_neither_reaches_the_next_wait() {
    for is_on_reactor in [true, false] {
        check(3, move || {
            let monitors = Arc::new((Monitor::<()>::new(()), Latch::new(())));
            let waker = Arc::clone(&monitors);
            let waking = thread::spawn(move || {
                let has_woken = waker.0.lock().wake_one(0, 7).is_some();
                waker.1.set();
                has_woken
            });
            let waiter = move || {
                let reply = monitors.0.lock().wait(0, 0, &timed());
                assert!(monitors.1.wait(&Wait::new(&"test")));
                reply
            };
            let reply = if is_on_reactor {
                on_reactor(waiter)
            } else {
                waiter()
            };
            assert_eq!(reply, waking.join().unwrap().then_some(7));
        });
    }
}

#[test]
fn of_a_value_a_cancellation_and_a_timeout_one_wins() {
    check(2, || {
        let monitors = Arc::new([(); 2].map(|()| Monitor::<()>::new(())));
        let wakers = [0, 1].map(|key| {
            let monitors = Arc::clone(&monitors);
            thread::spawn(move || monitors[key].lock().wake_one(0, key).map(|_| (key, key)))
        });
        let answer = on_reactor(move || {
            wait_any(2, &timed(), |enrolment| {
                (0..2).for_each(|key| enrolment.join(&mut monitors[key].lock(), 0, Some(0), key));
                true
            })
        });
        let winners: Vec<_> = wakers
            .into_iter()
            .filter_map(|w| w.join().unwrap())
            .collect();
        assert_eq!(winners, Vec::from_iter(answer));
    });
}

#[test]
fn a_biased_lock_excludes_while_it_is_revoked_and_changes_owner() {
    check(3, || {
        let lock = Arc::new(Lock::new(0));
        let add = |times: u32| {
            let lock = Arc::clone(&lock);
            move || on_reactor(move || (0..times).for_each(|_| *lock.lock() += 1))
        };
        let other = thread::spawn(add(3));
        add(3)();
        other.join().unwrap();
        assert_eq!(*lock.lock(), 6);
    });
}

#[test]
fn a_released_permit_reaches_a_reactor_that_claims_it() {
    check(4, || {
        let permits = Arc::new(Permits::new(1, 2));
        assert!(permits.try_take(0));
        let holder = Arc::clone(&permits);
        let releasing = thread::spawn(move || {
            let mut nudged = None;
            holder.release(0, |reactor| nudged = Some(reactor));
            nudged
        });
        let is_taken = permits.take_or_claim(1);
        let is_granted = releasing.join().unwrap() == Some(1);
        assert_ne!(is_taken, is_granted);
        assert_eq!(permits.withdraw(1), is_granted);
        assert!(!permits.try_take(0) && !permits.is_wanted());
    });
}

fn check(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(300));
    explore(preemptions, test);
}
