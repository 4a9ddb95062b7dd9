//! Running seeds.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use rmi_rdma::raw::Network;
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

    /// [Runs](Self::run) `main` with each seed, or only with that in the variable `RMI_SEED`.
    ///
    /// # Errors
    /// The first failure.
    ///
    /// # Panics
    /// If there is no seed to try, or `RMI_SEED` is not a number.
    #[track_caller]
    pub fn try_check(&self, main: impl Fn() + Send + Sync + 'static) -> Result<(), Failure> {
        let main = Arc::new(main);
        let run = |seed| {
            let main = Arc::clone(&main);
            self.run(seed, move || main())
        };
        match env::var_os("RMI_SEED").filter(|it| !it.is_empty()) {
            Some(text) => match text.to_str().and_then(|it| it.trim().parse().ok()) {
                Some(seed) => run(seed),
                None => panic!("RMI_SEED is {text:?}, but must be a whole number"),
            },
            None => {
                assert!(
                    !self.seeds.is_empty(),
                    "the seeds {:?} are none",
                    self.seeds
                );
                self.seeds.clone().try_for_each(run)
            }
        }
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
