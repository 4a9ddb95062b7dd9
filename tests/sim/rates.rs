//! The rate limiter and the throttled device, in virtual time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi::CancelToken;
use rmi::block::{BlockDevice, ErrorKind, MemoryDevice, Throttled, WriteOptions, conformance};
use rmi::sim::Simulation;
use rmi::sync::RateLimiter;

use crate::support::*;

fn check(test: fn()) {
    let _limit = time_limit();
    Simulation::new().seeds(0..5).check(test);
}

#[track_caller]
fn assert_takes(millis: u64, work: impl FnOnce()) {
    let began = rmi::now();
    work();
    let (took, least) = (rmi::now() - began, Duration::from_millis(millis));
    assert!((least..least + SHORT).contains(&took), "it took {took:?}");
}

#[test]
fn many_threads_together_get_the_rate_and_one_burst() {
    check(|| {
        let limiter = RateLimiter::new(1000);
        let take = || (0..100).for_each(|_| limiter.acquire(3).unwrap());
        for _ in 0..2 {
            assert_takes(2000, || {
                rmi::scope(|s| (0..7).for_each(|_| drop(s.spawn(take))))
            });
            rmi::sleep(LONG);
        }
    });
}

#[test]
fn a_request_over_the_burst_is_served_in_its_turn() {
    check(|| {
        let (limiter, order) = (RateLimiter::new(10).with_burst(2), Mutex::new(Vec::new()));
        let take = |units| {
            limiter.acquire(units).unwrap();
            order.lock().unwrap().push(units);
        };
        assert!(!limiter.try_acquire(3) && limiter.try_acquire(2) && !limiter.try_acquire(1));
        rmi::scope(|s| {
            s.spawn(|| take(50));
            rmi::sleep(Duration::from_secs(1));
            assert!(!limiter.try_acquire(1));
            assert_takes(4095, || take(1));
        });
        assert_eq!(order.into_inner().unwrap(), [50, 1]);
    });
}

#[test]
fn a_new_rate_and_a_cancellation_reach_a_parked_caller() {
    check(|| {
        let (limiter, token) = (RateLimiter::new(1).with_burst(0), CancelToken::new());
        rmi::scope(|s| {
            let greedy = s.spawn(|| token.run(|| limiter.acquire(u64::MAX)));
            rmi::sleep(SHORT);
            token.cancel();
            assert!(matches!(greedy.join().unwrap(), Err(rmi::Error::Cancelled)));
            let waiter = s.spawn(|| limiter.acquire(1 << 20).unwrap());
            rmi::sleep(SHORT);
            limiter.set_rate(1 << 20);
            assert_takes(995, || waiter.join().unwrap());
        });
        assert_eq!(limiter.rate(), 1 << 20);
    });
}

#[test]
fn a_throttled_device_keeps_to_whichever_cap_is_lower() {
    check(|| {
        let bytes = Arc::new(RateLimiter::new(1 << 20).with_burst(0));
        let disk = Throttled::new(MemoryDevice::new(1 << 20, 512).unwrap())
            .with_requests(RateLimiter::new(100).with_burst(1))
            .with_bytes(Arc::clone(&bytes));
        let write = |len| disk.write(0, (&vec![1; len][..]).into(), WriteOptions::new());
        assert_takes(1000, || (0..101).for_each(|_| write(512).unwrap()));
        rmi::sleep(LONG);
        assert_takes(2000, || (0..4).for_each(|_| write(1 << 19).unwrap()));
        assert_takes(0, || (0..100).for_each(|_| disk.flush().unwrap()));
        let cancelled = CancelToken::new();
        cancelled.cancel();
        assert_eq!(
            cancelled.run(|| write(512)).unwrap_err().kind(),
            ErrorKind::Cancelled
        );
    });
}

#[test]
fn a_throttled_device_keeps_the_contract() {
    let disk = Throttled::new(MemoryDevice::new(1 << 20, 512).unwrap());
    let disk = disk.with_requests(RateLimiter::new(100_000));
    run(2, || conformance::check(&disk).assert_passed());
}

#[test]
fn callers_that_give_up_and_come_back_do_not_use_up_the_rate() {
    check(|| {
        let (limiter, served) = (RateLimiter::new(10), Mutex::new(0));
        let try_often = || {
            for _ in 0..10 {
                let token = CancelToken::new();
                rmi::scope(|s| {
                    s.spawn(|| {
                        token
                            .run(|| limiter.acquire(1))
                            .map(|()| *served.lock().unwrap() += 1)
                    });
                    rmi::sleep(Duration::from_secs(1));
                    token.cancel();
                });
            }
        };
        rmi::scope(|s| (0..50).for_each(|_| drop(s.spawn(try_often))));
        assert!((95..=102).contains(&*served.lock().unwrap()), "{served:?}");
    });
}
