//! The cost of each basic operation, for tuning. `scripts/compare` has the comparisons with peers.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::Criterion;
use rmi::Runtime;
use rmi::sync::queue::{self, select};
use rmi::sync::{LocalIVar, Mutex, Rcu, spsc};

/// Times `work(iterations)` on a thread of reactor 0.
fn bench(criterion: &mut Criterion, runtime: &Runtime, name: &str, work: fn(u64)) {
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|iterations| {
            let timed = move || {
                let started = Instant::now();
                work(iterations);
                started.elapsed()
            };
            runtime.handle().spawn_on(0, timed).join().unwrap()
        });
    });
}

fn yield_alone(times: u64) {
    for _ in 0..times {
        rmi::yield_now();
    }
}

fn yield_beside_a_timer(times: u64) {
    let token = rmi::CancelToken::new();
    rmi::scope(|s| {
        s.spawn_local(|| token.wait_timeout(Duration::from_secs(3600)));
        yield_alone(times);
        token.cancel();
    });
}

fn spsc_stream(messages: u64) {
    let (mut sender, receiver) = spsc::bounded(64);
    rmi::spawn_local(move || (0..messages).try_for_each(|n| sender.send(n)));
    black_box(receiver.into_iter().sum::<u64>());
}

fn mpmc_stream<const CAPACITY: usize, const SENDER_REACTOR: usize>(messages: u64) {
    let (sender, receiver) = queue::bounded(CAPACITY);
    rmi::spawn_on(SENDER_REACTOR, move || {
        (0..messages).try_for_each(|n| sender.send(n))
    });
    black_box(receiver.iter().sum::<u64>());
}

fn select_over_four(messages: u64) {
    let queues = [(); 4].map(|()| queue::bounded(1));
    for n in 0..messages {
        queues[n as usize % 4].0.send(n).unwrap();
        select! {
            recv(queues[0].1) -> n => black_box(n.unwrap()),
            recv(queues[1].1) -> n => black_box(n.unwrap()),
            recv(queues[2].1) -> n => black_box(n.unwrap()),
            recv(queues[3].1) -> n => black_box(n.unwrap()),
        };
    }
}

fn spawn_and_join<const REACTOR: usize>(times: u64) {
    for n in 0..times {
        black_box(rmi::spawn_on(REACTOR, move || n).join().unwrap());
    }
}

fn mutex_on<const REACTORS: usize>(times: u64) {
    let total = Mutex::new(0u64);
    rmi::scope(|s| {
        for reactor in 0..REACTORS {
            s.spawn_on(reactor, || {
                (0..times / REACTORS as u64).for_each(|_| *total.lock() += 1)
            });
        }
    });
}

fn rcu_read(times: u64) {
    let table = Rcu::new(7u64);
    for _ in 0..times {
        black_box(*table.read());
    }
}

fn local_ivar_completed_at_once(times: u64) {
    for n in 0..times {
        let done = LocalIVar::new();
        black_box(done.read_with(|| done.write(n).unwrap()));
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let runtime = Runtime::new().unwrap();
    let mut add = |name, work| bench(&mut criterion, &runtime, name, work);
    add("yield/alone", yield_alone);
    add("yield/beside a timer", yield_beside_a_timer);
    add("spsc/stream", spsc_stream);
    add("mpmc/stream", mpmc_stream::<64, 0>);
    add("mpmc/rendezvous", mpmc_stream::<0, 0>);
    add("mpmc/select over four", select_over_four);
    add("spawn and join/one at a time", spawn_and_join::<0>);
    add("mutex/uncontended", mutex_on::<1>);
    add("rcu/read", rcu_read);
    add("local ivar/completed at once", local_ivar_completed_at_once);
    if runtime.handle().reactors() > 1 {
        add("mpmc/stream across cores", mpmc_stream::<64, 1>);
        add("spawn and join/across cores", spawn_and_join::<1>);
        add("mutex/two cores", mutex_on::<2>);
    }
    criterion.final_summary();
}
