//! The work on rmi. Its sieve is `rmi bench prime`.

use std::hint::black_box;
use std::sync::Arc;

use rmi::Runtime;
use rmi::sync::{Mutex, queue, spsc};

use crate::{BATCH, BATCHES, CAPACITY, CHOICES, CROWD, EACH, ROUND_TRIPS, YIELDS, check_sum};

fn time_each(operations: u64, work: fn()) -> f64 {
    let runtime = Runtime::new().unwrap();
    crate::time_each(operations, || runtime.block_on(work))
}

pub fn yields() -> f64 {
    time_each(2 * YIELDS, || {
        let threads = [(); 2].map(|()| {
            rmi::spawn(|| {
                for _ in 0..YIELDS {
                    rmi::yield_now();
                }
            })
        });
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    })
}

macro_rules! ping_pong {
    ($name:ident, $queue:ident) => {
        #[allow(unused_mut, reason = "only spsc ends need it")]
        pub fn $name() -> f64 {
            time_each(ROUND_TRIPS, || {
                let (mut ping, pings) = $queue::bounded(1);
                let (mut pong, mut pongs) = $queue::bounded(1);
                let echo = rmi::spawn(move || {
                    for n in pings {
                        pong.send(n).unwrap();
                    }
                });
                for n in 0..ROUND_TRIPS {
                    ping.send(n).unwrap();
                    assert_eq!(pongs.recv(), Ok(n));
                }
                drop(ping);
                echo.join().unwrap();
            })
        }
    };
}

ping_pong!(ping_pong_spsc, spsc);
ping_pong!(ping_pong_mpmc, queue);

pub fn spawn_and_join() -> f64 {
    time_each(BATCHES * BATCH, || {
        for _ in 0..BATCHES {
            let threads: Vec<_> = (0..BATCH).map(|n| rmi::spawn(move || n)).collect();
            let sum: u64 = threads.into_iter().map(|t| t.join().unwrap()).sum();
            assert_eq!(sum, BATCH * (BATCH - 1) / 2);
        }
    })
}

pub fn mutex() -> f64 {
    time_each(CROWD * EACH, || {
        let count = Arc::new(Mutex::new(0));
        let add = |count: Arc<Mutex<u64>>| (0..EACH).for_each(|_| *count.lock() += 1);
        let shares = (0..CROWD).map(|_| Arc::clone(&count));
        let threads: Vec<_> = shares.map(|it| rmi::spawn(move || add(it))).collect();
        threads.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(*count.lock(), CROWD * EACH);
    })
}

fn feed(sender: queue::Sender<u64>) {
    rmi::spawn(move || (0..EACH).for_each(|n| sender.send(n).unwrap()));
}

pub fn fan_in() -> f64 {
    time_each(CROWD * EACH, || {
        let (sender, receiver) = queue::bounded(CAPACITY);
        (0..CROWD).for_each(|_| feed(sender.clone()));
        let messages = (0..CROWD * EACH).map(|_| receiver.recv().unwrap());
        check_sum(messages.sum(), CROWD);
    })
}

pub fn select() -> f64 {
    time_each(CHOICES * EACH, || {
        let [a, b, c, d] = [(); 4].map(|()| queue::bounded(CAPACITY));
        [&a, &b, &c, &d]
            .into_iter()
            .for_each(|it| feed(it.0.clone()));
        let messages = (0..CHOICES * EACH).map(|_| {
            queue::select! {
                recv(a.1) -> n => n.unwrap(),
                recv(b.1) -> n => n.unwrap(),
                recv(c.1) -> n => n.unwrap(),
                recv(d.1) -> n => n.unwrap(),
            }
        });
        check_sum(messages.sum(), CHOICES);
    })
}

/// Tasks that compute for anything from a microsecond to a millisecond, the long ones in clumps.
pub fn uneven_tasks() -> f64 {
    const TASKS: u64 = 10_000;
    fn compute(task: u64) -> u64 {
        let weight_of_clump = ((task / 20).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) % 101;
        let steps = 1000 << (weight_of_clump * (task % 11) / 100);
        (0..steps).fold(task, |x, _: u64| black_box(x.wrapping_mul(31) ^ (x >> 7)))
    }
    time_each(TASKS, || {
        let threads: Vec<_> = (0..TASKS).map(|n| rmi::spawn(move || compute(n))).collect();
        for thread in threads {
            black_box(thread.join().unwrap());
        }
    })
}
