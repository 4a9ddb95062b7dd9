//! Control of the CPUs' frequencies.

use std::collections::BTreeMap;
use std::io;

use super::decisions::Decisions;
use super::handle::GovernorStatus;
use crate::error::Error;
use crate::sys::contain;

/// Sets the frequencies of CPUs, in kHz, as the scheduler's speeds ask. It runs on the scheduler's
/// OS thread, so it may block. One that fails or panics is stopped and reported.
pub trait Governor: Send + 'static {
    /// Its name in reports.
    fn name(&self) -> &str;

    /// Takes control of `cpus`. It may be called again after a [`stop`](Self::stop).
    ///
    /// # Errors
    /// If it cannot. It must then have changed nothing.
    fn start(&mut self, cpus: &[usize]) -> io::Result<()>;

    /// What a CPU can run at, and what it runs at now.
    ///
    /// # Errors
    /// If that cannot be read.
    fn frequencies(&mut self, cpu: usize) -> io::Result<Frequencies>;

    /// Has a CPU run at one of its available frequencies.
    ///
    /// # Errors
    /// If that is refused.
    fn set_frequency(&mut self, cpu: usize, khz: u32) -> io::Result<()>;

    /// Puts back what [`start`](Self::start) found. It is called when the governor is replaced,
    /// and when a shutdown begins.
    ///
    /// # Errors
    /// If something could not be put back.
    fn stop(&mut self) -> io::Result<()>;
}

/// A CPU's frequencies, in kHz.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frequencies {
    /// In ascending order.
    pub available: Vec<u32>,
    /// It need not be one of those.
    pub current: u32,
}

impl Frequencies {
    /// Sorts `available`.
    pub fn new(available: impl IntoIterator<Item = u32>, current: u32) -> Self {
        let mut available = Vec::from_iter(available);
        available.sort_unstable();
        available.dedup();
        Self { available, current }
    }
}

/// A governor, and what it has been told.
pub(super) struct Governed {
    governor: Box<dyn Governor>,
    name: String,
    /// By CPU: its frequencies, and the one that has been set.
    cpus: BTreeMap<usize, (Vec<u32>, Option<u32>)>,
}

impl Governed {
    pub(super) fn new(name: String, governor: Box<dyn Governor>) -> Self {
        let cpus = BTreeMap::new();
        Self {
            governor,
            name,
            cpus,
        }
    }

    fn call<T>(&mut self, f: impl FnOnce(&mut dyn Governor) -> io::Result<T>) -> Result<T, Error> {
        let outcome = contain(|| f(&mut *self.governor));
        let outcome = outcome.unwrap_or_else(|| Err(io::Error::other("it panicked")));
        outcome.map_err(|source| Error::GovernorFailed {
            governor: self.name.clone(),
            source,
        })
    }

    pub(super) fn start(&mut self, cores: &[usize]) -> Result<(), Error> {
        self.cpus = cores.iter().map(|&cpu| (cpu, (Vec::new(), None))).collect();
        let cpus = Vec::from_iter(self.cpus.keys().copied());
        self.call(|governor| governor.start(&cpus))?;
        for cpu in cpus {
            let available = self.call(|governor| match governor.frequencies(cpu)?.available {
                none if none.iter().all(|&khz| khz == 0) => {
                    Err(io::Error::other(format!("it lists none for CPU {cpu}")))
                }
                available => Ok(available),
            });
            let available = available.inspect_err(|_| drop(self.stop()))?;
            self.cpus
                .insert(cpu, (Frequencies::new(available, 0).available, None));
        }
        Ok(())
    }

    pub(super) fn stop(&mut self) -> Result<(), Error> {
        self.call(|governor| governor.stop())
    }

    /// Sets each CPU to the lowest frequency that gives its reactors their speeds.
    pub(super) fn apply(&mut self, cores: &[usize], decisions: &Decisions) -> Result<(), Error> {
        let mut speeds = BTreeMap::<usize, u8>::new();
        for (reactor, &cpu) in cores.iter().enumerate() {
            let speed = speeds.entry(cpu).or_default();
            *speed = decisions.speed(reactor).max(*speed);
        }
        for (cpu, speed) in speeds {
            let (available, set) = self.cpus.get_mut(&cpu).expect("it was started with these");
            let top = available[available.len() - 1];
            let is_enough = |&khz: &u32| u64::from(khz) * 100 >= u64::from(top) * u64::from(speed);
            let khz = available.iter().copied().find(is_enough).unwrap_or(top);
            if set.replace(khz) != Some(khz) {
                self.call(|governor| governor.set_frequency(cpu, khz))?;
            }
        }
        Ok(())
    }

    /// In percent.
    pub(super) fn speed_of(&self, cpu: usize) -> u8 {
        let (available, set) = &self.cpus[&cpu];
        let top = u64::from(available[available.len() - 1]);
        set.map_or(100, |khz| (u64::from(khz) * 100 / top).max(1) as u8)
    }

    pub(super) fn status(&mut self, cores: &[usize]) -> Result<GovernorStatus, Error> {
        let cores = self.call(|it| cores.iter().map(|&cpu| it.frequencies(cpu)).collect())?;
        let name = self.name.clone();
        Ok(GovernorStatus { name, cores })
    }
}
