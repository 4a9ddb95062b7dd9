//! The work on may, with its fastest channel. may has no bounded one, so its senders never wait.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use may::coroutine::{self, JoinHandle};
use may::sync::spsc::{Receiver, channel};
use may::sync::{Mutex, mpsc};

use crate::{BATCH, BATCHES, CHOICES, CROWD, EACH, ROUND_TRIPS, Sieve, YIELDS, check_sum};

/// Ends a stream. may's receiver can miss a disconnection that races with its parking.
const END: u64 = u64::MAX;

fn until_end(input: &Receiver<u64>) -> impl Iterator<Item = u64> {
    input.iter().take_while(|&number| number != END)
}

fn spawn<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    // SAFETY: may asks for no thread-locals and no deep stacks, and this work has neither.
    unsafe { coroutine::spawn(f) }
}

fn configure() {
    // Enough pooled stacks that a batch of spawns maps none.
    let config = may::config();
    config.set_workers(crate::cpus()).set_pool_capacity(2000);
}

fn time_each(operations: u64, work: fn()) -> f64 {
    configure();
    crate::time_each(operations, || spawn(work).join().unwrap())
}

pub fn yields() -> f64 {
    time_each(2 * YIELDS, || {
        let threads = [(); 2].map(|()| spawn(|| (0..YIELDS).for_each(|_| coroutine::yield_now())));
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    })
}

pub fn ping_pong() -> f64 {
    time_each(ROUND_TRIPS, || {
        let (ping, pings) = channel();
        let (pong, pongs) = channel();
        let echo = spawn(move || until_end(&pings).for_each(|n| pong.send(n).unwrap()));
        for n in 0..ROUND_TRIPS {
            ping.send(n).unwrap();
            assert_eq!(pongs.recv(), Ok(n));
        }
        ping.send(END).unwrap();
        echo.join().unwrap();
    })
}

pub fn spawn_and_join() -> f64 {
    time_each(BATCHES * BATCH, || {
        for _ in 0..BATCHES {
            let threads: Vec<_> = (0..BATCH).map(|n| spawn(move || n)).collect();
            let sum: u64 = threads.into_iter().map(|t| t.join().unwrap()).sum();
            assert_eq!(sum, BATCH * (BATCH - 1) / 2);
        }
    })
}

pub fn mutex() -> f64 {
    time_each(CROWD * EACH, || {
        let count = Arc::new(Mutex::new(0));
        let add = |count: Arc<Mutex<u64>>| (0..EACH).for_each(|_| *count.lock().unwrap() += 1);
        let shares = (0..CROWD).map(|_| Arc::clone(&count));
        let threads: Vec<_> = shares.map(|it| spawn(move || add(it))).collect();
        threads.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(*count.lock().unwrap(), CROWD * EACH);
    })
}

fn feed(sender: mpsc::Sender<u64>) {
    spawn(move || (0..EACH).for_each(|n| sender.send(n).unwrap()));
}

pub fn fan_in() -> f64 {
    time_each(CROWD * EACH, || {
        let (sender, receiver) = mpsc::channel();
        (0..CROWD).for_each(|_| feed(sender.clone()));
        let messages = (0..CROWD * EACH).map(|_| receiver.recv().unwrap());
        check_sum(messages.sum(), CROWD);
    })
}

/// may's `select!` starts a coroutine for each case each time. This form keeps them.
pub fn select() -> f64 {
    time_each(CHOICES * EACH, || {
        let (queues, sum) = ([(); 4].map(|()| mpsc::channel()), &AtomicU64::new(0));
        may::cqueue::scope(|events| {
            for (token, (sender, receiver)) in queues.into_iter().enumerate() {
                feed(sender.clone());
                may::go!(events, token, move |event| {
                    let _open = sender;
                    for n in receiver.iter().take(EACH as usize) {
                        event.send(token);
                        sum.fetch_add(n, Relaxed);
                    }
                });
            }
            while events.poll(None).is_ok() {}
        });
        check_sum(sum.load(Relaxed), CHOICES);
    })
}

pub fn sieve(sieve: Sieve) -> u64 {
    configure();
    let generator = spawn(move || {
        let (numbers, input) = channel();
        let chain = spawn(move || filter(&input, sieve.filters));
        (2..=sieve.limit).for_each(|number| numbers.send(number).unwrap());
        numbers.send(END).unwrap();
        chain.join().unwrap()
    });
    generator.join().unwrap()
}

fn filter(input: &Receiver<u64>, filters_left: u64) -> u64 {
    if filters_left == 0 {
        return until_end(input).count() as u64;
    }
    let Some(prime) = until_end(input).next() else {
        return 0;
    };
    let (output, next_input) = channel();
    let next = spawn(move || filter(&next_input, filters_left - 1));
    for number in until_end(input).filter(|number| !number.is_multiple_of(prime)) {
        output.send(number).unwrap();
    }
    output.send(END).unwrap();
    1 + next.join().unwrap()
}
