//! One run of a simulation, and what it says when that fails.

use std::fmt::Write;
use std::time::{Duration, Instant};

use super::panic_hook::install_panic_hook;
use crate::diagnostics::{describe_overflow, find_deadlock, take_dump};
use crate::error::Error;
use crate::reactor::{Handle, RuntimeBuilder};
use crate::simulation::World;
use crate::sys::overflow::SignalStack;
use crate::sys::{clock, overflow};
use crate::thread::{Builder, JoinHandle};

/// What is left when the main thread has returned gets this long to end, or this many steps.
const WIND_DOWN: Duration = Duration::from_secs(60);
const WIND_DOWN_STEPS: u64 = 1_000_000;

/// When a run counts as failed.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Limits {
    pub time: Duration,
    pub steps: u64,
    pub allows_panics: bool,
}

/// Runs `main` on a simulated runtime. The calling OS thread is used for nothing else, and must not
/// exit once it [has leaked](crate::raw::simulation::has_leaked).
///
/// # Errors
/// Why the run failed, and a dump. `name_of` names the machines in that.
pub fn drive<T: Send + 'static>(
    seed: u64,
    settings: RuntimeBuilder,
    limits: &Limits,
    name_of: fn(usize) -> String,
    main: impl FnOnce() -> T + Send + 'static,
) -> Result<T, (String, String)> {
    let unstarted = |error: Error| (error.to_string(), String::new());
    let signal_stack =
        SignalStack::new().map_err(|error| unstarted(Error::os("map a signal stack", error)))?;
    install_panic_hook();
    let world = World::begin(seed);
    let began = clock::now();
    let runtime = settings.build_simulated(0).map_err(unstarted)?;
    let main = Builder::new()
        .name("main".to_owned())
        .runtime(&runtime)
        .spawn(main)
        .map_err(|error| unstarted(Error::os("start the main thread", error)))?;
    overflow::reporting(&signal_stack, describe_overflow, || {
        let outcome = world
            .run(main, limits, name_of)
            .map_err(|cause| (cause, world.dump(began, name_of)));
        world.halt_all();
        drop(world.locals.take());
        outcome
    })
}

impl World {
    fn run<T>(
        &self,
        main: JoinHandle<T>,
        limits: &Limits,
        name_of: fn(usize) -> String,
    ) -> Result<T, String> {
        let (began, mut steps) = (clock::now(), 0);
        // Tickers can keep a deadlocked simulation going, so it is searched each time its age doubles.
        let mut search_at = Duration::from_secs(1);
        while !main.is_finished() {
            let (has_moved, age) = (self.step(), clock::now() - began);
            self.check_for_panics(limits, name_of)?;
            steps += 1;
            let cause = match () {
                () if !has_moved => Some("every thread waits, and no timer is set".to_owned()),
                () if age > limits.time => Some(format!(
                    "it passed its limit of {:?} of virtual time",
                    limits.time
                )),
                () if steps > limits.steps => {
                    Some(format!("it passed its limit of {} steps", limits.steps))
                }
                () => None,
            };
            if cause.is_some() || age > search_at {
                search_at = age.saturating_mul(2);
                self.check_for_deadlocks()?;
            }
            cause.map_or(Ok(()), Err)?;
        }
        let value = main.join().map_err(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied());
            format!(
                "the main thread panicked: {}",
                text.unwrap_or("with no message")
            )
        })?;
        self.paused.take();
        self.runtimes()
            .iter()
            .for_each(|(_, runtime)| _ = runtime.shared().begin_shutdown());
        let deadline = clock::now() + WIND_DOWN;
        for _ in (0..WIND_DOWN_STEPS).take_while(|_| clock::now() < deadline && self.step()) {
            self.check_for_panics(limits, name_of)?;
        }
        self.check_for_deadlocks().map(|()| value)
    }

    fn check_for_panics(
        &self,
        limits: &Limits,
        name_of: fn(usize) -> String,
    ) -> Result<(), String> {
        let panic = self.first_panic.take();
        panic
            .filter(|_| !limits.allows_panics)
            .map_or(Ok(()), |(machine, panic)| {
                Err(format!("on machine `{}`, {panic}", name_of(machine)))
            })
    }

    fn check_for_deadlocks(&self) -> Result<(), String> {
        let found = self
            .runtimes()
            .iter()
            .find_map(|(_, runtime)| find_deadlock(runtime.shared()));
        found.map_or(Ok(()), |deadlock| Err(deadlock.to_string()))
    }

    fn dump(&self, began: Instant, name_of: fn(usize) -> String) -> String {
        let answer = || {
            self.reactors()
                .iter()
                .for_each(|reactor| reactor.answer_inspections())
        };
        let mut text = format!("That was at {:?} of virtual time.\n", clock::now() - began);
        for &(machine, at) in self.crashes.borrow().iter() {
            let _ = writeln!(
                text,
                "Machine `{}` crashed at {:?}.",
                name_of(machine),
                at - began
            );
        }
        for &machine in self.paused.borrow().iter() {
            let _ = writeln!(text, "Machine `{}` is paused.", name_of(machine));
        }
        text.push('\n');
        for (machine, runtime) in self.runtimes() {
            let _ = writeln!(
                text,
                "machine `{}`: {}\n",
                name_of(machine),
                take_dump(runtime.shared(), answer)
            );
        }
        text
    }
}

/// Starts a runtime on a machine. The caller is in a simulation.
pub fn start_on(machine: usize, settings: RuntimeBuilder) -> Result<Handle, Error> {
    settings.build_simulated(machine)
}
