//! What dumps and simulations cost.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rmi::Runtime;
use rmi::sim::{Machine, Simulation};
use rmi::sync::{IVar, Semaphore, queue};

use crate::footprint::resident_bytes;

/// The time of a dump of a full pool on one reactor, and that reactor's longest turn meanwhile, in ms.
pub fn dump() -> (f64, f64) {
    const THREADS: usize = 16_384;
    let first = Runtime::new().unwrap().handle().cores()[0];
    let runtime = Runtime::builder().cores([first]).build().unwrap();
    let (started, release, is_over) = (Semaphore::new(0), IVar::new(), AtomicBool::new(false));
    runtime.handle().scope(|s| {
        for _ in 1..THREADS {
            s.spawn(|| (started.add_permits(1), release.read()));
        }
        started.acquire_many(THREADS - 1).forget();
        let longest = s.spawn(|| {
            let mut longest = Duration::ZERO;
            started.add_permits(1);
            while !is_over.load(Relaxed) {
                let began = Instant::now();
                rmi::yield_now();
                longest = longest.max(began.elapsed());
            }
            longest
        });
        started.acquire().forget();
        let began = Instant::now();
        let dump = runtime.handle().dump().unwrap();
        let (_text, took) = (dump.to_string(), began.elapsed());
        assert_eq!(
            dump.threads
                .iter()
                .filter(|it| it.backtrace.is_some())
                .count(),
            THREADS
        );
        is_over.store(true, Relaxed);
        let longest = longest.join().unwrap();
        release.write(()).unwrap();
        (took.as_secs_f64() * 1e3, longest.as_secs_f64() * 1e3)
    })
}

/// Ten threads on four reactors, each with a timeout every 100 ms for a virtual hour, in ms.
pub fn simulated_hour() -> f64 {
    let began = Instant::now();
    let wait = || {
        (0..36_000).all(|_| {
            queue::never::<()>()
                .recv_timeout(Duration::from_millis(100))
                .is_err()
        })
    };
    let main = move || rmi::scope(|s| (0..10).for_each(|_| drop(s.spawn(wait))));
    Simulation::new().reactors(4).run(0, main).unwrap();
    began.elapsed().as_secs_f64() * 1e3
}

/// The KiB that a seed leaks in which a machine of two reactors crashes with this many threads.
pub fn leak_of_a_crash(threads: usize) -> f64 {
    const SEEDS: u64 = 1000;
    let before = resident_bytes();
    Simulation::new().seeds(0..SEEDS).check(move || {
        let machine = Machine::new("victim");
        machine.start(2, move || {
            (0..threads).for_each(|_| drop(rmi::spawn(rmi::thread::park)))
        });
        rmi::sleep(Duration::from_secs(1));
        machine.crash();
    });
    (resident_bytes() - before) / 1024.0 / SEEDS as f64
}
