//! `rmi bench prime`: its options, checks and report.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use indicatif::HumanCount;
use serde::Serialize;

use super::sieve::{self, Sieve};
use crate::{Failure, cores};
use rmi_values::{self as values, Cores};

/// The generator, and the thread that counts the survivors.
const OTHER_THREADS: usize = 2;

/// What the queues may take together.
const MOST_QUEUE_BYTES: usize = 8 << 30;

#[derive(Args)]
#[command(after_help = "\
Examples:
  rmi bench prime                               10M numbers, 10,000 filters, all cores
  rmi bench prime --limit 1M --filters 1000     a run of under a second
  rmi bench prime --queue mpmc --cores 0 --json")]
pub struct Options {
    /// Sift the numbers from 2 up to this one
    #[arg(long, value_name = "N", default_value = "10M", value_parser = values::count::<u64>)]
    limit: u64,
    /// The number of filter threads
    #[arg(long, value_name = "F", default_value = "10k", value_parser = values::count::<usize>)]
    filters: usize,
    /// The capacity of each queue
    #[arg(long, value_name = "C", default_value = "64", value_parser = values::count::<usize>)]
    capacity: usize,
    /// The kind of queue
    #[arg(long, value_enum, default_value_t = Queue::Spsc)]
    queue: Queue,
    /// The CPUs to use, as 0x3, 0-1, 0,1 or [0,1] [default: all that are allowed]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// The size of the thread pool
    #[arg(long, value_name = "N", default_value = "16384", value_parser = values::count::<usize>)]
    max_threads: usize,
    /// The size of each stack
    #[arg(long, value_name = "SIZE", default_value = "128K", value_parser = values::size::<usize>)]
    stack_size: usize,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Queue {
    /// rmi::sync::spsc
    Spsc,
    /// rmi::sync::queue
    Mpmc,
}

#[derive(Serialize)]
pub struct Report {
    /// The filters' primes and the survivors.
    primes: u64,
    seconds: f64,
    all_prime: bool,
    limit: u64,
    filters: usize,
    capacity: usize,
    queue: Queue,
    cores: Vec<usize>,
}

pub fn run(options: &Options) -> Result<Report, Failure> {
    check(options)?;
    let runtime = cores::runtime_on(options.cores.as_ref())
        .max_threads(options.max_threads)
        .stack_size(options.stack_size)
        .build()?;
    let slips_through = first_composite_survivor(options.filters, options.limit);
    if let Some(composite) = slips_through {
        eprintln!(
            "warning: {} filters are too few for --limit {}: the survivors are not all prime, \
             starting with {composite}; raise --filters or lower --limit",
            options.filters, options.limit
        );
    }
    let (primes, took) = sift(&runtime, options)?;
    runtime.shutdown(Duration::from_secs(5))?;
    Ok(Report {
        primes,
        seconds: took.as_secs_f64(),
        all_prime: slips_through.is_none(),
        limit: options.limit,
        filters: options.filters,
        capacity: options.capacity,
        queue: options.queue,
        cores: runtime.handle().cores().to_vec(),
    })
}

fn check(options: &Options) -> Result<(), Failure> {
    let Options {
        filters,
        capacity,
        max_threads,
        ..
    } = *options;
    let threads = filters.saturating_add(OTHER_THREADS);
    if threads > max_threads {
        return Err(Failure::Usage(format!(
            "{filters} filters need {threads} threads, but the pool has {max_threads}; lower \
             --filters, or raise --max-threads"
        )));
    }
    if threads.saturating_mul(capacity) > MOST_QUEUE_BYTES / size_of::<u64>() {
        return Err(Failure::Usage(format!(
            "queues of capacity {capacity} for {filters} filters would take more than {} GiB; \
             lower --capacity or --filters",
            MOST_QUEUE_BYTES >> 30
        )));
    }
    Ok(())
}

fn sift(runtime: &rmi::Runtime, options: &Options) -> Result<(u64, Duration), Failure> {
    let sieve = Arc::new(Sieve {
        limit: options.limit,
        filters: options.filters,
        capacity: options.capacity,
        progress: Default::default(),
    });
    let run = match options.queue {
        Queue::Spsc => sieve::spsc::run,
        Queue::Mpmc => sieve::queue::run,
    };
    let bar = super::progress_bar(options.limit);
    let (started, shared) = (Instant::now(), Arc::clone(&sieve));
    let mut running = runtime.spawn(move || (run(shared), started.elapsed()));
    let outcome = loop {
        match running.join_timeout(Duration::from_millis(200)) {
            Ok(outcome) => break outcome,
            Err(still_running) => running = still_running,
        }
        bar.set_position(sieve.progress.iter().map(|at| at.load(Relaxed) / 2).sum());
    };
    bar.finish_and_clear();
    outcome.map_err(|_| Failure::Other("a thread of the sieve failed".to_owned()))
}

/// The square of the first prime that has no filter, if that is within the limit.
fn first_composite_survivor(filters: usize, limit: u64) -> Option<u64> {
    let is_prime = |n: &u64| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    let unfiltered = (2..=limit.isqrt()).filter(is_prime).nth(filters)?;
    Some(unfiltered * unfiltered)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue = self.queue.to_possible_value().ok_or(fmt::Error)?;
        write!(
            f,
            "{} {} up to {} in {:.3} s ({} filters, {} queues of {}, cores {:?})",
            HumanCount(self.primes),
            if self.all_prime {
                "primes"
            } else {
                "primes and survivors"
            },
            HumanCount(self.limit),
            self.seconds,
            HumanCount(self.filters as u64),
            queue.get_name(),
            self.capacity,
            self.cores
        )
    }
}
