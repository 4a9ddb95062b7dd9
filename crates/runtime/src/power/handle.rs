//! The scheduling methods of a runtime's handle.

use std::time::Duration;

use super::Scheduler;
use super::control_loop::ControlLoop;
use super::governor::{Frequencies, Governed, Governor};
use super::metrics::Metrics;
use crate::error::Error;
use crate::reactor::Handle;

const LEAST_PERIOD: Duration = Duration::from_millis(1);

/// The scheduler and the governor in force.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The scheduler's name.
    pub scheduler: String,
    /// Its [settings](Scheduler::settings).
    pub settings: Vec<(&'static str, u64)>,
    /// How often it runs.
    pub period: Duration,
    /// The governor, if there is one.
    pub governor: Option<GovernorStatus>,
}

/// A governor in force.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GovernorStatus {
    /// Its name.
    pub name: String,
    /// By reactor.
    pub cores: Vec<Frequencies>,
}

/// See the module [`scheduler`](crate::scheduler). Periods are counted from the first call that
/// parks, and such calls fail with [`Error::ShutDown`] once a shutdown has begun.
impl Handle {
    /// Replaces the scheduler, and has it balance at once. Parks.
    ///
    /// # Errors
    /// If its [settings](Scheduler::check) are unfit, or that first balance fails. The previous one
    /// then stays.
    #[track_caller]
    pub fn set_scheduler(&self, scheduler: impl Scheduler) -> Result<(), Error> {
        scheduler.check()?;
        let name = scheduler.name().to_owned();
        ControlLoop::ask(self, |controller| {
            controller.set_scheduler(name, Box::new(scheduler))
        })?
    }

    /// Sets how often the scheduler runs. The default is a second. Parks.
    ///
    /// # Errors
    /// If `period` is under a millisecond.
    #[track_caller]
    pub fn set_scheduler_period(&self, period: Duration) -> Result<(), Error> {
        if period < LEAST_PERIOD {
            let (setting, found) = ("the scheduler's period in µs", period.as_micros() as usize);
            return Err(Error::invalid(setting, found, "at least 1000"));
        }
        ControlLoop::ask(self, move |controller| controller.set_period(period))
    }

    /// Stops the present governor, and starts this one. Parks.
    ///
    /// # Errors
    /// If it cannot start, as where the CPUs have no frequency control. The previous one then stays.
    #[track_caller]
    pub fn set_governor(&self, governor: impl Governor) -> Result<(), Error> {
        let governed = Governed::new(governor.name().to_owned(), Box::new(governor));
        ControlLoop::ask(self, |controller| controller.set_governor(governed))?
    }

    /// Stops the governor, if there is one, which puts the frequencies back. Parks.
    ///
    /// # Errors
    /// During a shutdown, which does the same.
    #[track_caller]
    pub fn remove_governor(&self) -> Result<(), Error> {
        ControlLoop::ask(self, |controller| drop(controller.dismiss_governor()))
    }

    /// The scheduler and the governor in force. Parks.
    ///
    /// # Errors
    /// If the governor cannot read the frequencies.
    #[track_caller]
    pub fn scheduler_status(&self) -> Result<Status, Error> {
        ControlLoop::ask(self, |controller| controller.status())?
    }

    /// The cores and poll groups as they are now, with the times of the last period. It needs no
    /// reactor's help, so a stuck one does not hold it up. Parks.
    ///
    /// # Errors
    /// During a shutdown.
    #[track_caller]
    pub fn metrics(&self) -> Result<Metrics, Error> {
        ControlLoop::ask(self, |controller| controller.metrics())
    }

    /// [`PollGroup::move_to`](crate::poller::PollGroup::move_to), by the group's id. Never parks.
    ///
    /// # Errors
    /// If there is no such group, or `reactor` is not in its mask.
    pub fn move_group(&self, group: u64, reactor: usize) -> Result<(), Error> {
        self.shared()
            .groups
            .find(group)?
            .rehome(self.shared(), reactor)
    }
}

/// `PollGroup::set_reactors`, by the group's id. Users do not get this, since soundness can rest on
/// a mask, as it does for a reactor's own SPDK thread.
pub fn set_group_reactors(runtime: &Handle, group: u64, reactors: &[usize]) -> Result<(), Error> {
    let shared = runtime.shared();
    let mask = shared.mask(reactors.iter().copied())?;
    shared.groups.find(group)?.confine(shared, mask);
    Ok(())
}
