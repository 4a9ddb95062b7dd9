//! `rmi bench`.

mod io;
mod power;
mod prime;
mod rdma;
mod rtt;
mod sieve;

use std::time::Duration;

use clap::Subcommand;
use indicatif::{ProgressBar, ProgressStyle};

use crate::Failure;

#[derive(Subcommand)]
pub enum Benchmark {
    /// Time requests to a bdev, a file or memory
    Io(io::Options),
    /// Compare the static and dynamic schedulers: CPU used, IOPS, and the time to wake
    Power(power::Options),
    /// Sift primes through a chain of filter threads
    Prime(prime::Options),
    /// Time messages, reads and writes between two nodes
    Rdma(rdma::Options),
    /// Time an all-to-all round trip through the task queue and its rivals
    Rtt(rtt::Options),
}

impl Benchmark {
    pub fn run(self) -> Result<(), Failure> {
        if cfg!(debug_assertions) {
            eprintln!("note: this is a debug build; add --release for meaningful figures");
        }
        match self {
            Self::Io(options) => crate::print(&io::run(&options)?, options.json),
            Self::Power(options) => crate::print(&power::run(&options)?, options.json),
            Self::Prime(options) => crate::print(&prime::run(&options)?, options.json),
            Self::Rdma(options) => rdma::run(&options),
            Self::Rtt(options) => crate::print(&rtt::run(&options)?, options.json),
        }
    }
}

/// A bar on stderr, which draws nothing unless that is a terminal.
fn progress_bar(steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {elapsed_precise}");
    ProgressBar::new(steps).with_style(style.expect("the template is valid"))
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .strip_suffix('s')
        .unwrap_or(text)
        .parse()
        .ok()
        .filter(|&it: &f64| it > 0.0);
    let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("write a number of seconds above 0, such as 10 or 0.5")
}
