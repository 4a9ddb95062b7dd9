//! Running seeds.

use std::io::{self, Write};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use rmi_io::raw::simulated::Network;
use rmi_runtime::raw::simulation::{Limits, drive};
use rmi_runtime::{Runtime, RuntimeBuilder};

/// The settings of a simulation. No method parks. Those that run it block the calling OS thread.
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    seeds: Range<u64>,
    runtime: RuntimeBuilder,
    limits: Limits,
}

/// A run that failed. It displays, also for `Debug`, with its cause, its dump and how to replay it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// A panic, a deadlock, or the limit that was passed.
    pub cause: String,
    /// The threads that were left on each machine that had not crashed, with their backtraces.
    pub dump: String,
}

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|it| !it.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

impl Default for Simulation {
    fn default() -> Self {
        Self {
            seeds: 0..100,
            runtime: Runtime::builder(),
            limits: Limits {
                time: Duration::from_secs(24 * 3600),
                steps: 20_000_000,
                allows_panics: false,
            },
        }
    }
}

impl Simulation {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The seeds to try. The default is `0..100`.
    pub fn seeds(mut self, seeds: Range<u64>) -> Self {
        self.seeds = seeds;
        self
    }

    /// Gives the main thread's runtime this many reactors. The default is 2.
    pub fn reactors(mut self, reactors: usize) -> Self {
        self.runtime = self.runtime.cores(0..reactors);
        self
    }

    /// Gives the main thread's runtime these settings. In a simulation, any CPUs may be named.
    pub fn runtime(mut self, runtime: RuntimeBuilder) -> Self {
        self.runtime = runtime;
        self
    }

    /// Fails a run after this much virtual time. The default is a day.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.limits.time = limit;
        self
    }

    /// Fails a run after this many turns of its reactors. The default is 20 million.
    pub fn step_limit(mut self, steps: u64) -> Self {
        self.limits.steps = steps;
        self
    }

    /// Has only the main thread's panic fail a run. By default any does, even one that is caught.
    pub fn allow_panics(mut self, allow: bool) -> Self {
        self.limits.allows_panics = allow;
        self
    }

    /// Runs `main` as a thread of a new simulation, with one seed. Blocks the calling OS thread.
    ///
    /// When `main` returns, every runtime is shut down. What has not ended after a virtual minute is
    /// leaked.
    ///
    /// # Errors
    /// If a thread panics, threads deadlock, nothing can ever wake `main`, or a limit is passed.
    pub fn run<T: Send + 'static>(
        &self,
        seed: u64,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let name_of = |machine| {
            Network::get()
                .map(|it| it.name_of(machine))
                .unwrap_or_default()
        };
        let Self {
            runtime, limits, ..
        } = self.clone();
        let outcome = crate::host::run(move || drive(seed, runtime, &limits, name_of, main));
        let unstarted = |error| {
            Err((
                format!("its OS thread could not start: {error}"),
                String::new(),
            ))
        };
        let outcome = outcome.unwrap_or_else(unstarted);
        outcome.map_err(|(cause, dump)| Failure { seed, cause, dump })
    }

    /// The seeds that [`check`](Self::check) tries: the one in the variable `RMI_SEED`, or else a range such as
    /// `200..400` in `RMI_SEEDS`, or else [those that were set](Self::seeds).
    ///
    /// # Panics
    /// If there is none, or a variable has another form.
    #[track_caller]
    pub fn seeds_to_try(&self) -> RangeInclusive<u64> {
        let number = |text: &str| text.trim().parse::<u64>().ok();
        if let Some(text) = variable("RMI_SEED") {
            let Some(seed) = number(&text) else {
                panic!("RMI_SEED is {text:?}, but must be a whole number");
            };
            return seed..=seed;
        }
        let seeds = match variable("RMI_SEEDS") {
            None => self.seeds.clone(),
            Some(text) => match text.split_once("..").map(|it| (number(it.0), number(it.1))) {
                Some((Some(start), Some(end))) => start..end,
                _ => panic!("RMI_SEEDS is {text:?}, but must be a range such as 0..500"),
            },
        };
        assert!(!seeds.is_empty(), "the seeds {seeds:?} are none");
        seeds.start..=seeds.end - 1
    }

    /// [Runs](Self::run) `main` with each of the [seeds to try](Self::seeds_to_try).
    ///
    /// # Errors
    /// The first failure.
    ///
    /// # Panics
    /// As [`seeds_to_try`](Self::seeds_to_try) does.
    #[track_caller]
    pub fn try_check(&self, main: impl Fn() + Send + Sync + 'static) -> Result<(), Failure> {
        let main = Arc::new(main);
        for seed in self.seeds_to_try() {
            let main = Arc::clone(&main);
            self.run(seed, move || main())?;
        }
        if let (None, Some(seeds)) = (variable("RMI_SEED"), variable("RMI_SEEDS")) {
            // `rmi campaign` looks for this line. The test harness would hold back an `eprintln!`.
            let _ = io::stderr().write_all(format!("seeds {seeds} passed\n").as_bytes());
        }
        Ok(())
    }

    /// Like [`try_check`](Self::try_check), for a test.
    ///
    /// # Panics
    /// With the first failure.
    #[track_caller]
    pub fn check(&self, main: impl Fn() + Send + Sync + 'static) {
        if let Err(failure) = self.try_check(main) {
            panic!("{failure}");
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, cause, dump } = self;
        write!(
            f,
            "seed {seed} failed: {cause}\n\n{dump}To replay it, set RMI_SEED={seed}"
        )
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
