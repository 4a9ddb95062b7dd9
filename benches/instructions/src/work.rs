//! The operations that are counted, as a user's crate would write them.

use std::hint::black_box;

use rmi::sync::{Mutex, queue, spsc};

/// Does an operation the given number of times, which is a multiple of `BATCH`.
pub type Work = fn(u64);

pub const BATCH: u64 = 1000;

pub const ALL: [(&str, Work); 6] = [
    ("yield", yields),
    ("ping-pong", ping_pong_spsc),
    ("ping-pong-queue", ping_pong_queue),
    ("spawn", spawn_and_join),
    ("mutex", mutex),
    ("select", select),
];

fn yields(count: u64) {
    let half = move || (0..count / 2).for_each(|_| rmi::yield_now());
    for thread in [rmi::spawn(half), rmi::spawn(half)] {
        thread.join().unwrap();
    }
}

macro_rules! ping_pong {
    ($name:ident, $queue:ident) => {
        #[allow(unused_mut, reason = "only spsc ends need it")]
        fn $name(count: u64) {
            let (mut ping, pings) = $queue::bounded(1);
            let (mut pong, mut pongs) = $queue::bounded(1);
            let echo = rmi::spawn(move || {
                for n in pings {
                    pong.send(n).unwrap();
                }
            });
            for n in 0..count {
                ping.send(n).unwrap();
                assert_eq!(pongs.recv(), Ok(n));
            }
            drop(ping);
            echo.join().unwrap();
        }
    };
}

ping_pong!(ping_pong_spsc, spsc);
ping_pong!(ping_pong_queue, queue);

fn spawn_and_join(count: u64) {
    for _ in 0..count / BATCH {
        let threads: Vec<_> = (0..BATCH).map(|n| rmi::spawn(move || n)).collect();
        let sum: u64 = threads.into_iter().map(|it| it.join().unwrap()).sum();
        assert_eq!(sum, BATCH * (BATCH - 1) / 2);
    }
}

fn mutex(count: u64) {
    let total = Mutex::new(0);
    (0..count).for_each(|_| *black_box(&total).lock() += 1);
    assert_eq!(total.into_inner(), count);
}

/// One message from one of four queues, with its send.
fn select(count: u64) {
    let [a, b, c, d] = [(); 4].map(|()| queue::bounded(64));
    for sender in [&a, &b, &c, &d].map(|it| it.0.clone()) {
        rmi::spawn(move || (0..count / 4).for_each(|_| sender.send(1).unwrap()));
    }
    let messages = (0..count).map(|_| {
        queue::select! {
            recv(a.1) -> n => n.unwrap(),
            recv(b.1) -> n => n.unwrap(),
            recv(c.1) -> n => n.unwrap(),
            recv(d.1) -> n => n.unwrap(),
        }
    });
    assert_eq!(messages.sum::<u64>(), count);
}
