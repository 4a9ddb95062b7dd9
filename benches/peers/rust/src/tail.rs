//! Tail latency. A client process opens many idle connections, and then sends requests of uneven cost
//! on one more, at random times. A server starts a task for each, which computes for that long.
//!
//! `benches/peers/go/main.go` has the same server.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant, SystemTime};

use tokio::io::AsyncReadExt;

const IDLE_CONNECTIONS: usize = 3000;
const TIME: Duration = Duration::from_secs(3);
/// One request in ten has the second cost.
const COSTS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];

/// When it was sent, by the clock that processes share, and its cost. Both are in nanoseconds.
type Request = [u8; 16];

fn wall_nanos() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
}

/// The client. The requests' costs add up to `percent` of its CPUs.
pub fn send_requests(port: u16, percent: f64) -> f64 {
    let connect = || loop {
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
            Ok(stream) => return stream,
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    // The pause keeps a listener's queue from overflowing.
    let pause = |_: &TcpStream| std::thread::sleep(Duration::from_micros(20));
    let idle = std::iter::repeat_with(connect).inspect(pause);
    let _idle = Vec::from_iter(idle.take(IDLE_CONNECTIONS));
    let mut stream = connect();
    stream.set_nodelay(true).unwrap();
    std::thread::sleep(Duration::from_millis(300));

    let mean_cost = (9 * COSTS[0] + COSTS[1]) / 10;
    let mean_gap = mean_cost.div_f64(percent / 100.0 * crate::cpus() as f64);
    let (mut random, began) = (fastrand::Rng::with_seed(1), Instant::now());
    let (mut due, mut sent) = (Duration::ZERO, 0.0);
    while due < TIME {
        due += mean_gap.mul_f64(-(1.0 - random.f64()).ln());
        std::thread::sleep(due.saturating_sub(began.elapsed()));
        let cost = COSTS[usize::from(random.u8(..10) == 0)].as_nanos();
        let request = cost << 64 | u128::from(wall_nanos());
        stream.write_all(&request.to_le_bytes()).unwrap();
        sent += 1.0;
    }
    sent
}

/// Returns the request's latency in nanoseconds.
fn serve(request: Request) -> u64 {
    let (request, began) = (u128::from_le_bytes(request), Instant::now());
    while began.elapsed().as_nanos() < request >> 64 {}
    wall_nanos().saturating_sub(request as u64)
}

fn p99_micros(mut latencies: Vec<u64>) -> f64 {
    latencies.sort_unstable();
    latencies[latencies.len() * 99 / 100] as f64 / 1000.0
}

pub fn on_rmi(port: u16) -> f64 {
    rmi::Runtime::new().unwrap().block_on(|| {
        let listener = rmi::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
        for _ in 0..IDLE_CONNECTIONS {
            let (mut idle, _) = listener.accept().unwrap();
            rmi::spawn(move || idle.read(&mut [0]));
        }
        let mut stream = std::io::BufReader::new(listener.accept().unwrap().0);
        let (mut request, mut tasks) = (Request::default(), Vec::new());
        while stream.read_exact(&mut request).is_ok() {
            tasks.push(rmi::spawn(move || serve(request)));
        }
        p99_micros(tasks.into_iter().map(|it| it.join().unwrap()).collect())
    })
}

pub fn on_tokio(port: u16) -> f64 {
    let server = async move {
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = listener.await.unwrap();
        for _ in 0..IDLE_CONNECTIONS {
            let (mut idle, _) = listener.accept().await.unwrap();
            tokio::spawn(async move { idle.read_u8().await });
        }
        let mut stream = tokio::io::BufReader::new(listener.accept().await.unwrap().0);
        let (mut request, mut tasks) = (Request::default(), Vec::new());
        while stream.read_exact(&mut request).await.is_ok() {
            tasks.push(tokio::spawn(async move { serve(request) }));
        }
        let mut latencies = Vec::new();
        for task in tasks {
            latencies.push(task.await.unwrap());
        }
        p99_micros(latencies)
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(runtime.spawn(server)).unwrap()
}
