//! Schedulers and governors, and the OS thread that runs them.

mod control_loop;
mod controller;
mod cpufreq;
mod decisions;
mod dynamic;
mod gather;
mod governor;
mod handle;
mod metrics;
mod topology;

pub(crate) use control_loop::ControlLoop;
pub use cpufreq::CpuFreq;
pub use decisions::Decisions;
pub use dynamic::Dynamic;
pub use governor::{Frequencies, Governor};
pub use handle::{GovernorStatus, Status, set_group_reactors};
pub use metrics::{CoreMetrics, GroupMetrics, Metrics, Times};

use crate::error::Error;

/// A policy for poll groups and cores. It runs on an OS thread of its own, so it may block, but it
/// must not call the scheduling methods of its runtime's [`Handle`](crate::Handle).
pub trait Scheduler: Send + 'static {
    /// Its name in reports.
    fn name(&self) -> &str;

    /// Called when the scheduler is set, and then once in each period. If it panics, or names a
    /// reactor that does not exist or is outside a group's mask, that is an error: at first for
    /// the caller, and later in a report, when [`Static`] takes over.
    fn balance(&mut self, metrics: &Metrics) -> Decisions;

    /// Its settings by name, for [`Status`].
    fn settings(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }

    /// Called before the scheduler is set.
    ///
    /// # Errors
    /// If its settings are unfit. The previous scheduler then stays.
    fn check(&self) -> Result<(), Error> {
        Ok(())
    }
}

impl Scheduler for Box<dyn Scheduler> {
    fn name(&self) -> &str {
        (**self).name()
    }

    fn balance(&mut self, metrics: &Metrics) -> Decisions {
        (**self).balance(metrics)
    }

    fn settings(&self) -> Vec<(&'static str, u64)> {
        (**self).settings()
    }

    fn check(&self) -> Result<(), Error> {
        (**self).check()
    }
}

/// Keeps each poll group at its home, and every core awake and at full speed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Static;

impl Scheduler for Static {
    fn name(&self) -> &str {
        "static"
    }

    fn balance(&mut self, metrics: &Metrics) -> Decisions {
        let mut decisions = Decisions::new();
        for group in metrics.groups.iter().filter(|it| it.reactor != it.home) {
            decisions.move_group(group.id, group.home);
        }
        decisions
    }
}
