//! The same work on rmi, tokio and may, for `scripts/compare`. It uses every allowed CPU.
//!
//! `rmi-peers RUNTIME WORK [ARGUMENTS]` prints one JSON object: `value`, which is
//! mostly nanoseconds for one operation, or `seconds` and `primes` for the sieve.

mod between_nodes;
mod diagnostics;
mod file_reads;
mod footprint;
mod on_may;
mod on_rmi;
mod on_tokio;
#[cfg(feature = "spdk")]
mod passthrough;
mod scale;
mod sockets;
mod tail;

use std::process::ExitCode;
use std::time::{Duration, Instant};

// `benches/peers/go/main.go` has the same numbers.
const YIELDS: u64 = 2_000_000;
const ROUND_TRIPS: u64 = 1_000_000;
const BATCHES: u64 = 300;
const BATCH: u64 = 1000;
/// Threads that share a mutex or a queue.
const CROWD: u64 = 8;
/// Queues in a `select`.
const CHOICES: u64 = 4;
/// Locks or messages for each of those.
const EACH: u64 = 250_000;
const CAPACITY: usize = 64;

#[derive(Clone, Copy)]
struct Sieve {
    limit: u64,
    filters: u64,
    capacity: usize,
}

/// Checks the sum of what `senders` have sent, each from 0 up to `EACH`.
fn check_sum(sum: u64, senders: u64) {
    assert_eq!(sum, senders * EACH * (EACH - 1) / 2);
}

fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `work` once to warm up, and returns the nanoseconds per operation of a second run.
fn time_each(operations: u64, work: impl Fn()) -> f64 {
    work();
    let started = Instant::now();
    work();
    started.elapsed().as_nanos() as f64 / operations as f64
}

fn sift(run: fn(Sieve) -> u64, numbers: &[&str]) -> Option<String> {
    let [limit, filters, capacity] = numbers else {
        return None;
    };
    let sieve = Sieve {
        limit: limit.parse().ok()?,
        filters: filters.parse().ok()?,
        capacity: capacity.parse().ok()?,
    };
    let started = Instant::now();
    let primes = run(sieve);
    let seconds = started.elapsed().as_secs_f64();
    Some(format!(r#"{{"seconds": {seconds}, "primes": {primes}}}"#))
}

fn run(arguments: &[&str]) -> Option<String> {
    let value = match arguments {
        ["tokio", "sieve", numbers @ ..] => return sift(on_tokio::sieve, numbers),
        ["sockets", "ping-pong"] => sockets::half_round_trip(),
        ["may", "sieve", numbers @ ..] => return sift(on_may::sieve, numbers),
        ["rmi", "yield"] => on_rmi::yields(),
        ["rmi", "ping-pong"] => on_rmi::ping_pong_spsc(),
        ["rmi", "ping-pong-mpmc"] => on_rmi::ping_pong_mpmc(),
        ["rmi", "spawn"] => on_rmi::spawn_and_join(),
        ["rmi", "mutex"] => on_rmi::mutex(),
        ["rmi", "fan-in"] => on_rmi::fan_in(),
        ["rmi", "select"] => on_rmi::select(),
        ["rmi", "threads", count] => scale::threads(count.parse().ok()?),
        ["rmi", "timers", count] => scale::timers(count.parse().ok()?),
        ["rmi", "connections", count] => scale::connections(count.parse().ok()?),
        ["rmi", "serve", port] => between_nodes::serve(port.parse().ok()?),
        ["rmi", "calls", port] => between_nodes::calls(port.parse().ok()?),
        ["rmi", "stream", senders, port] => {
            between_nodes::stream(port.parse().ok()?, senders.parse().ok()?)
        }
        ["rmi", "uneven"] => on_rmi::uneven_tasks(),
        ["rmi", "parked"] => footprint::bytes_per_parked_thread(),
        ["rmi", "dump"] => diagnostics::dump().0,
        ["rmi", "dump-hold"] => diagnostics::dump().1,
        ["rmi", "hour"] => diagnostics::simulated_hour(),
        ["rmi", "crash", threads] => diagnostics::leak_of_a_crash(threads.parse().ok()?),
        ["rmi", "idle"] => footprint::idle_percent_of_a_core(),
        [
            "rmi",
            "read",
            path,
            mode @ ("cached" | "direct"),
            depth,
            seconds,
        ] => {
            let time = Duration::from_secs(seconds.parse().ok()?);
            file_reads::nanos_each(path, *mode == "direct", depth.parse().ok()?, time)
        }
        #[cfg(feature = "spdk")]
        ["passthrough", kind @ ("Rust" | "C"), seconds] => {
            passthrough::nanos_each(*kind == "Rust", Duration::from_secs(seconds.parse().ok()?))
        }
        ["requests", port, percent] => {
            tail::send_requests(port.parse().ok()?, percent.parse().ok()?)
        }
        ["rmi", "tail", port] => tail::on_rmi(port.parse().ok()?),
        ["tokio", "tail", port] => tail::on_tokio(port.parse().ok()?),
        ["tokio", "yield"] => on_tokio::yields(),
        ["tokio", "ping-pong"] => on_tokio::ping_pong(),
        ["tokio", "spawn"] => on_tokio::spawn_and_join(),
        ["tokio", "mutex"] => on_tokio::mutex(),
        ["tokio", "fan-in"] => on_tokio::fan_in(),
        ["tokio", "select"] => on_tokio::select(),
        ["may", "yield"] => on_may::yields(),
        ["may", "ping-pong"] => on_may::ping_pong(),
        ["may", "spawn"] => on_may::spawn_and_join(),
        ["may", "mutex"] => on_may::mutex(),
        ["may", "fan-in"] => on_may::fan_in(),
        ["may", "select"] => on_may::select(),
        _ => return None,
    };
    Some(format!(r#"{{"value": {value}}}"#))
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let Some(result) = run(&arguments) else {
        eprintln!("usage: rmi-peers RUNTIME WORK [ARGUMENTS]; see scripts/compare");
        return ExitCode::from(2);
    };
    println!("{result}");
    ExitCode::SUCCESS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peers_sieves_count_the_primes() {
        let _limit = rmi_testkit::time_limit();
        for runtime in ["tokio", "may"] {
            let result = run(&[runtime, "sieve", "10000", "100", "64"]).unwrap();
            assert!(result.ends_with(r#""primes": 1229}"#), "{result}");
        }
    }
}
