//! The cost of one operation among a given number of threads, timers or connections.

use std::io::{Read, Write};
use std::time::Duration;

use rmi::Runtime;
use rmi::net::{TcpListener, TcpStream};
use rmi::sync::{Barrier, queue};
use rustix::process::{Resource, getrlimit, setrlimit};

fn runtime() -> Runtime {
    Runtime::builder().max_threads(1 << 17).build().unwrap()
}

/// Runs `work` on `count` threads, and returns the nanoseconds for each of their `operations` in
/// all. Starting and ending the threads is not timed.
fn time_each(count: usize, operations: usize, work: impl Fn(usize) + Sync) -> f64 {
    let (barrier, work) = (&Barrier::new(count + 1), &work);
    let rounds = operations / count;
    rmi::scope(|s| {
        for thread in 0..count {
            s.spawn(move || {
                for _ in 0..2 {
                    barrier.wait();
                    (0..rounds).for_each(|_| work(thread));
                    barrier.wait();
                }
            });
        }
        crate::time_each((rounds * count) as u64, || {
            barrier.wait();
            barrier.wait();
        })
    })
}

/// One token goes round a ring of threads.
pub fn threads(count: usize) -> f64 {
    let ring: Vec<_> = (0..count).map(|_| queue::bounded(1)).collect();
    ring[0].0.send(()).unwrap();
    runtime().block_on(|| {
        time_each(count, 2_000_000, |thread| {
            ring[thread].1.recv().unwrap();
            ring[(thread + 1) % count].0.send(()).unwrap();
        })
    })
}

/// Each thread sleeps for random times, which are so short that some timer is always due.
pub fn timers(count: usize) -> f64 {
    let longest = 20 * count as u64;
    runtime().block_on(|| {
        time_each(count, 1_000_000, |_| {
            rmi::sleep(Duration::from_nanos(fastrand::u64(1000..longest.max(1001))));
        })
    })
}

/// Each connection has 64 bytes echoed over loopback.
pub fn connections(count: usize) -> f64 {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    runtime().block_on(|| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = |_| {
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (mut server, _) = listener.accept().unwrap();
            rmi::spawn(move || {
                let mut bytes = [0; 64];
                while server.read_exact(&mut bytes).is_ok() {
                    server.write_all(&bytes).unwrap();
                }
            });
            client
        };
        let clients: Vec<_> = (0..count).map(connect).collect();
        time_each(count, 20_000, |thread| {
            let (mut client, mut bytes) = (&clients[thread], [7; 64]);
            client.write_all(&bytes).unwrap();
            client.read_exact(&mut bytes).unwrap();
        })
    })
}
