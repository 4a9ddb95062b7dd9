//! The work on tokio, with its faster single-threaded scheduler where there is one CPU.

use std::sync::Arc;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Mutex;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::JoinHandle;

use crate::{
    BATCH, BATCHES, CAPACITY, CHOICES, CROWD, EACH, ROUND_TRIPS, Sieve, YIELDS, check_sum,
};

fn runtime() -> Runtime {
    match crate::cpus() {
        1 => Builder::new_current_thread().build().unwrap(),
        _ => Builder::new_multi_thread().build().unwrap(),
    }
}

/// Runs the work as a task, whose wakes are cheaper than those of `block_on`'s own future.
fn time_each<F: Future<Output = ()> + Send + 'static>(operations: u64, work: fn() -> F) -> f64 {
    let runtime = runtime();
    crate::time_each(operations, || {
        runtime.block_on(runtime.spawn(work())).unwrap()
    })
}

pub fn yields() -> f64 {
    time_each(2 * YIELDS, || async {
        let tasks = [(); 2].map(|()| {
            tokio::spawn(async {
                for _ in 0..YIELDS {
                    tokio::task::yield_now().await;
                }
            })
        });
        for task in tasks {
            task.await.unwrap();
        }
    })
}

pub fn ping_pong() -> f64 {
    time_each(ROUND_TRIPS, || async {
        let (ping, mut pings) = channel(1);
        let (pong, mut pongs) = channel(1);
        let echo = tokio::spawn(async move {
            while let Some(n) = pings.recv().await {
                pong.send(n).await.unwrap();
            }
        });
        for n in 0..ROUND_TRIPS {
            ping.send(n).await.unwrap();
            assert_eq!(pongs.recv().await, Some(n));
        }
        drop(ping);
        echo.await.unwrap();
    })
}

pub fn spawn_and_join() -> f64 {
    time_each(BATCHES * BATCH, || async {
        for _ in 0..BATCHES {
            let tasks: Vec<_> = (0..BATCH).map(|n| tokio::spawn(async move { n })).collect();
            let mut sum = 0;
            for task in tasks {
                sum += task.await.unwrap();
            }
            assert_eq!(sum, BATCH * (BATCH - 1) / 2);
        }
    })
}

pub fn mutex() -> f64 {
    time_each(CROWD * EACH, || async {
        let count = Arc::new(Mutex::new(0));
        let add = |count: Arc<Mutex<u64>>| async move {
            for _ in 0..EACH {
                *count.lock().await += 1;
            }
        };
        let shares = (0..CROWD).map(|_| Arc::clone(&count));
        for task in Vec::from_iter(shares.map(add).map(tokio::spawn)) {
            task.await.unwrap();
        }
        assert_eq!(*count.lock().await, CROWD * EACH);
    })
}

fn feed(sender: Sender<u64>) {
    tokio::spawn(async move {
        for n in 0..EACH {
            sender.send(n).await.unwrap();
        }
    });
}

pub fn fan_in() -> f64 {
    time_each(CROWD * EACH, || async {
        let ((sender, mut receiver), mut sum) = (channel(CAPACITY), 0);
        (0..CROWD).for_each(|_| feed(sender.clone()));
        for _ in 0..CROWD * EACH {
            sum += receiver.recv().await.unwrap();
        }
        check_sum(sum, CROWD);
    })
}

pub fn select() -> f64 {
    time_each(CHOICES * EACH, || async {
        let [mut a, mut b, mut c, mut d] = [(); 4].map(|()| channel(CAPACITY));
        [&a, &b, &c, &d]
            .into_iter()
            .for_each(|it| feed(it.0.clone()));
        let mut sum = 0;
        for _ in 0..CHOICES * EACH {
            sum += tokio::select! {
                n = a.1.recv() => n.unwrap(),
                n = b.1.recv() => n.unwrap(),
                n = c.1.recv() => n.unwrap(),
                n = d.1.recv() => n.unwrap(),
            };
        }
        check_sum(sum, CHOICES);
    })
}

pub fn sieve(sieve: Sieve) -> u64 {
    let runtime = runtime();
    let generator = runtime.spawn(async move {
        let (numbers, input) = channel(sieve.capacity);
        let chain = spawn_filter(input, sieve.filters, sieve.capacity);
        for number in 2..=sieve.limit {
            numbers.send(number).await.unwrap();
        }
        drop(numbers);
        chain.await.unwrap()
    });
    runtime.block_on(generator).unwrap()
}

fn spawn_filter(mut input: Receiver<u64>, filters_left: u64, capacity: usize) -> JoinHandle<u64> {
    tokio::spawn(async move {
        if filters_left == 0 {
            let mut survivors = 0;
            while input.recv().await.is_some() {
                survivors += 1;
            }
            return survivors;
        }
        let Some(prime) = input.recv().await else {
            return 0;
        };
        let (output, next_input) = channel(capacity);
        let next = spawn_filter(next_input, filters_left - 1, capacity);
        while let Some(number) = input.recv().await {
            if !number.is_multiple_of(prime) {
                output.send(number).await.unwrap();
            }
        }
        drop(output);
        1 + next.await.unwrap()
    })
}
