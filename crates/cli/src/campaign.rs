//! `rmi campaign`: many seeds of a simulated test, in batches.
//!
//! A simulated crash leaks memory until its process exits, so each batch has a process of its own.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZero;
use std::ops::Range;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::thread;

use clap::Args;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};

use crate::{Failure, failed};

pub const EXAMPLES: &str = "\
Examples:
  rmi campaign --seeds 100000 -- cargo test --release survives_crashes
  rmi campaign --first 100000 --seeds 5000 --jobs 4 -- target/release/my-simulation

The command is run once for each batch, with RMI_SEEDS set to a range that rmi::sim::check then tries.
The campaign ends at the first batch that fails, and prints that batch's output.";

#[derive(Args)]
pub struct Options {
    /// How many seeds to try
    #[arg(long, value_name = "COUNT")]
    seeds: NonZero<u64>,
    /// The first seed
    #[arg(long, value_name = "SEED", default_value_t = 0)]
    first: u64,
    /// The seeds of one process, which bounds its memory
    #[arg(long, value_name = "COUNT", default_value = "200")]
    batch: NonZero<u64>,
    /// How many processes to run at once [default: one for each CPU]
    #[arg(long, value_name = "COUNT")]
    jobs: Option<NonZero<u16>>,
    /// The test to run, and its arguments
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// Why a batch did not pass.
struct Setback {
    output: Vec<u8>,
    cause: String,
}

struct Progress {
    untried: Range<u64>,
    /// The first seed of each batch that is running. One that hangs stays the lowest.
    running: BTreeSet<u64>,
    failure: Option<Failure>,
}

impl Progress {
    fn begin_batch(&mut self, size: u64, bar: &ProgressBar) -> Option<Range<u64>> {
        let Range { start, end } = self.untried;
        let seeds = (start < end && self.failure.is_none())
            .then(|| start..start.saturating_add(size).min(end))?;
        self.untried.start = seeds.end;
        self.running.insert(start);
        self.show(bar);
        Some(seeds)
    }

    /// A failure is printed at once, since another batch may never end.
    fn end_batch(&mut self, seeds: Range<u64>, outcome: Result<(), Setback>, bar: &ProgressBar) {
        self.running.remove(&seeds.start);
        self.show(bar);
        match outcome {
            Ok(()) => bar.inc(seeds.end - seeds.start),
            Err(_) if self.failure.is_some() => {}
            Err(Setback { output, cause }) => {
                let _ = bar.suspend(|| io::stderr().write_all(&output));
                self.failure = Some(failed(format!("with RMI_SEEDS={seeds:?}, {cause}")));
            }
        }
    }

    fn show(&self, bar: &ProgressBar) {
        if let Some(oldest) = self.running.first() {
            bar.set_message(format!("the oldest batch began at seed {oldest}"));
        }
    }
}

impl Options {
    pub fn run(&self) -> Result<(), Failure> {
        let Some(end) = self.first.checked_add(self.seeds.get()) else {
            return Err(Failure::Usage(
                "the last seed must fit in 64 bits".to_owned(),
            ));
        };
        let style = ProgressStyle::with_template(
            "{wide_bar} {human_pos}/{human_len} seeds, {eta} left; {msg}",
        );
        let bar = ProgressBar::new(self.seeds.get()).with_style(style.map_err(failed)?);
        let progress = Mutex::new(Progress {
            untried: self.first..end,
            running: BTreeSet::new(),
            failure: None,
        });
        let progress = || progress.lock().unwrap_or_else(PoisonError::into_inner);
        let work = || {
            let next = || progress().begin_batch(self.batch.get(), &bar);
            while let Some(seeds) = next() {
                let outcome = self.run_batch(seeds.clone());
                progress().end_batch(seeds, outcome, &bar);
            }
        };
        let cpus = || thread::available_parallelism().map_or(1, NonZero::get);
        let jobs = self.jobs.map_or_else(cpus, |it| it.get().into());
        thread::scope(|s| (0..jobs).for_each(|_| drop(s.spawn(work))));
        bar.finish_and_clear();
        progress().failure.take().map_or(Ok(()), Err)?;
        let count = HumanCount(self.seeds.get());
        Ok(writeln!(io::stdout(), "{count} seeds passed")?)
    }

    fn run_batch(&self, seeds: Range<u64>) -> Result<(), Setback> {
        let (program, passed) = (&self.command[0], format!("seeds {seeds:?} passed"));
        let outcome = Command::new(program)
            .args(&self.command[1..])
            .env("RMI_SEEDS", format!("{seeds:?}"))
            .env_remove("RMI_SEED")
            .stdin(Stdio::null())
            .output();
        let cause = match &outcome {
            Err(error) => format!("`{}` could not start: {error}", program.display()),
            Ok(output) if !output.status.success() => {
                format!("the command failed with {}", output.status)
            }
            Ok(output) if String::from_utf8_lossy(&output.stderr).contains(&passed) => return Ok(()),
            Ok(_) => "the command ran no simulation; check the test's name, and give nextest --no-capture".to_owned(),
        };
        let output = outcome.map_or(Vec::new(), |it| [it.stdout, it.stderr].concat());
        Err(Setback { output, cause })
    }
}
