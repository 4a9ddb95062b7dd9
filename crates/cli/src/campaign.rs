//! `rmi campaign`: many seeds of a simulated test, in batches.
//!
//! A simulated crash leaks memory until its process exits, so each batch has a process of its own.

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZero;
use std::ops::Range;
use std::process::{Command, Output, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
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

/// A batch that did not pass.
struct Setback {
    seeds: Range<u64>,
    output: Option<Output>,
    cause: String,
}

impl Options {
    pub fn run(&self) -> Result<(), Failure> {
        let Some(end) = self.first.checked_add(self.seeds.get()) else {
            return Err(Failure::Usage(
                "the last seed must fit in 64 bits".to_owned(),
            ));
        };
        let style =
            ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} seeds, {eta} left");
        let bar = ProgressBar::new(self.seeds.get()).with_style(style.map_err(failed)?);
        bar.tick();
        let (next, setbacks) = (AtomicU64::new(self.first), Mutex::new(Vec::new()));
        let end_of = |start: u64| start.saturating_add(self.batch.get()).min(end);
        let work = || {
            while let Ok(start) =
                next.try_update(Relaxed, Relaxed, |it| (it < end).then(|| end_of(it)))
            {
                match self.run_batch(start..end_of(start)) {
                    Ok(()) => bar.inc(end_of(start) - start),
                    Err(setback) => {
                        next.store(end, Relaxed);
                        setbacks
                            .lock()
                            .unwrap_or_else(PoisonError::into_inner)
                            .push(setback);
                    }
                }
            }
        };
        let cpus = || thread::available_parallelism().map_or(1, NonZero::get);
        let jobs = self.jobs.map_or_else(cpus, |it| it.get().into());
        thread::scope(|s| (0..jobs).for_each(|_| drop(s.spawn(work))));
        bar.finish_and_clear();
        let setbacks = setbacks
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        let Some(setback) = setbacks.into_iter().min_by_key(|it| it.seeds.start) else {
            let count = HumanCount(self.seeds.get());
            return Ok(writeln!(io::stdout(), "{count} seeds passed")?);
        };
        if let Some(output) = setback.output {
            let _ = io::stderr().write_all(&[output.stdout, output.stderr].concat());
        }
        Err(failed(format!(
            "with RMI_SEEDS={:?}, {}",
            setback.seeds, setback.cause
        )))
    }

    fn run_batch(&self, seeds: Range<u64>) -> Result<(), Box<Setback>> {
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
        let output = outcome.ok();
        Err(Box::new(Setback {
            seeds,
            output,
            cause,
        }))
    }
}
