//! Chores for threads and primitives.

use std::time::Duration;

use rmi::sync::queue::{self, select};
use rmi::sync::{Condvar, IVar, Mutex, Semaphore, spsc};
use rmi::{Builder, CancelToken};

pub fn a_moment() -> Duration {
    Duration::from_micros(fastrand::u64(..200))
}

pub fn any_reactor() -> usize {
    fastrand::usize(..rmi::Handle::current().reactors())
}

pub fn spawn_a_tree() {
    fn leaves(depth: u32) -> u32 {
        let Some(below) = depth.checked_sub(1) else {
            return 1;
        };
        let child = move || leaves(below);
        let left = match fastrand::u8(..16) {
            0 if below == 0 => rmi::spawn_blocking(child),
            0..4 => rmi::spawn_on(any_reactor(), child),
            4..8 => rmi::spawn_local(child),
            _ => rmi::spawn(child),
        };
        rmi::scope(|s| s.spawn(child).join().unwrap()) + left.join().unwrap()
    }
    assert_eq!(leaves(5), 32);
}

pub fn race_timeouts() {
    let (sender, receiver) = queue::bounded(fastrand::usize(..3));
    let (mut relay, relayed) = spsc::bounded(fastrand::usize(..3));
    rmi::spawn_on(any_reactor(), move || {
        for number in 0..50 {
            while sender.send_timeout(number, a_moment()).is_err() {}
        }
    });
    rmi::spawn_on(any_reactor(), move || {
        loop {
            select! {
                recv(receiver) -> number => match number {
                    Ok(number) => while relay.send_timeout(number, a_moment()).is_err() {},
                    Err(_) => break,
                },
                recv(queue::after(a_moment())) -> _ => {}
            }
        }
    });
    assert!(relayed.into_iter().eq(0..50));
}

pub fn cancel_waiters() {
    let (parent, permits) = (CancelToken::new(), Semaphore::new(2));
    rmi::scope(|s| {
        for _ in 0..8 {
            let waiter = Builder::new().cancel_token(&parent.child());
            let wait = || {
                let _permit = permits.acquire();
                while !CancelToken::current().wait_timeout(a_moment()) {}
            };
            waiter.spawn_scoped(s, wait).unwrap();
        }
        rmi::sleep(a_moment());
        parent.cancel();
    });
    assert_eq!(permits.available_permits(), 2);
}

struct Planted;

pub fn hush_planted_panics() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic.payload().is::<Planted>() {
            usual(panic);
        }
    }));
}

/// Each thread panics with the lock held, and parks again while it unwinds.
pub fn panic_with_a_lock() {
    struct Lingering<'a>(&'a IVar<()>);
    impl Drop for Lingering<'_> {
        fn drop(&mut self) {
            self.0.read();
        }
    }
    let (count, has_changed, all_are_in) = (Mutex::new(0), Condvar::new(), IVar::new());
    let fail = || {
        let _lingering = Lingering(&all_are_in);
        let mut count = count.lock();
        rmi::yield_now();
        *count += 1;
        has_changed.notify_one();
        std::panic::panic_any(Planted)
    };
    rmi::scope(|s| {
        let threads = [(); 4].map(|()| s.spawn_on(any_reactor(), fail));
        has_changed.wait_while(&mut count.lock(), |count| *count < 4);
        all_are_in.write(()).unwrap();
        for thread in threads {
            let outcome: std::thread::Result<()> = thread.join();
            assert!(outcome.unwrap_err().is::<Planted>());
        }
    });
}
