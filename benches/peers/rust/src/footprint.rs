//! What rmi costs while it does nothing.

use std::fs;
use std::time::{Duration, Instant};

use rmi::Runtime;
use rmi::sync::{IVar, Semaphore};

pub fn resident_bytes() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmRSS:"));
    let kib = line.unwrap().split_whitespace().nth(1).unwrap();
    kib.parse::<f64>().unwrap() * 1024.0
}

/// The growth of the resident set with a million threads parked.
pub fn bytes_per_parked_thread() -> f64 {
    const THREADS: usize = 1_000_000;
    let before = resident_bytes();
    let runtime = Runtime::builder().max_threads(THREADS).build().unwrap();
    let (started, release) = (Semaphore::new(0), IVar::new());
    runtime.handle().scope(|s| {
        for _ in 0..THREADS {
            s.spawn(|| {
                started.add_permits(1);
                release.read();
            });
        }
        started.acquire_many(THREADS).forget();
        let grown = resident_bytes() - before;
        release.write(()).unwrap();
        grown / THREADS as f64
    })
}

fn cpu_nanoseconds() -> f64 {
    let of_os_thread = |entry: std::io::Result<fs::DirEntry>| -> f64 {
        let stat = fs::read_to_string(entry.unwrap().path().join("schedstat")).unwrap();
        stat.split_whitespace().next().unwrap().parse().unwrap()
    };
    let os_threads = fs::read_dir("/proc/self/task").unwrap();
    os_threads.map(of_os_thread).sum()
}

/// The process's CPU time while one thread wakes ten times a second.
pub fn idle_percent_of_a_core() -> f64 {
    Runtime::new().unwrap().block_on(|| {
        let (started, before) = (Instant::now(), cpu_nanoseconds());
        (0..20).for_each(|_| rmi::sleep(Duration::from_millis(100)));
        100.0 * (cpu_nanoseconds() - before) / started.elapsed().as_nanos() as f64
    })
}
