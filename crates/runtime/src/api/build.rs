//! From settings to a runtime.

use std::sync::PoisonError;
use std::time::Duration;

use super::launch;
use super::runtime::Runtime;
use crate::diagnostics::watchdog;
use crate::error::Error;
use crate::reactor::{Handle, RuntimeBuilder, most_stacks, with_reactor};
use crate::simulation;
use crate::switch::check_mapping_limit;
use crate::sys::{affinity, memory};

impl RuntimeBuilder {
    /// Starts the reactors. Blocks the calling OS thread until they run.
    ///
    /// # Errors
    /// If a setting is out of range, a CPU is not allowed, the pool cannot be guarded within
    /// `vm.max_map_count`, or the kernel refuses a thread or a descriptor.
    pub fn build(self) -> Result<Runtime, Error> {
        match simulation::is_simulated() {
            true => self
                .build_simulated(simulation::machine())
                .map(|handle| Runtime { handle }),
            false => self.build_with(usize::MAX, launch::on_std_threads),
        }
    }

    /// Idle reactors ask for tasks and sleep at once, and the simulator does the watchdog's work.
    pub(crate) fn build_simulated(mut self, machine: usize) -> Result<Handle, Error> {
        let cores = self.cores.take().unwrap_or_else(|| vec![0, 1]);
        if cores.is_empty() {
            return Err(Error::invalid("the number of reactors", 0, "at least 1"));
        }
        self.check(cores.len())?;
        self.stack_size = self.stack_size.next_multiple_of(memory::page_size());
        let settings = self
            .idle_poll(Duration::ZERO)
            .always_poll(false)
            .stall_limit(None)
            .find_deadlocks(false);
        launch::simulate(settings, cores, machine)
    }

    pub(super) fn build_with(
        mut self,
        most_by_default: usize,
        launcher: impl launch::Launcher,
    ) -> Result<Runtime, Error> {
        if simulation::is_simulated() {
            return Err(Error::NotSimulated { what: "SPDK" });
        }
        let allowed = allowed_cpus()?;
        let by_default = || allowed.iter().copied().take(most_by_default).collect();
        let cores = self.cores.take().unwrap_or_else(by_default);
        if cores.is_empty() {
            return Err(Error::NoCores { allowed });
        }
        if let Some(&core) = cores.iter().find(|core| !allowed.contains(core)) {
            return Err(Error::CoreNotAllowed { core, allowed });
        }
        self.check(cores.len())?;
        check_mapping_limit(most_stacks(self.max_threads, cores.len()))?;
        self.stack_size = self.stack_size.next_multiple_of(memory::page_size());
        let handle: Handle = launch::start(self, cores, allowed, launcher)?;
        let runtime = Runtime { handle };
        let watchdog = watchdog::start(runtime.handle())?;
        *runtime
            .handle
            .shared()
            .watchdog
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = watchdog;
        Ok(runtime)
    }
}

/// A reactor's pin says nothing about what its process may use.
fn allowed_cpus() -> Result<Vec<usize>, Error> {
    match with_reactor(|reactor| Some(reactor?.shared().allowed_cpus.clone())) {
        Some(allowed) => Ok(allowed),
        None => affinity::allowed_cpus().map_err(|error| Error::os("read the CPU affinity", error)),
    }
}
