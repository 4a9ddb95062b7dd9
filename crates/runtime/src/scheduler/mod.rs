//! Where poll groups run, which cores sleep, and how fast they are.
//!
//! Once in each period, an OS thread beside the reactors gathers [`Metrics`], asks the
//! [`Scheduler`] for [`Decisions`], and has the reactors and the [`Governor`] carry them out. No
//! reactor stops for that. A runtime begins with [`Static`], and with no governor.
//!
//! Nothing in this module parks. The methods of [`Handle`](crate::Handle) that do say so.
//!
//! ```
//! # use rmi_runtime as rmi;
//! use rmi::scheduler::Dynamic;
//! use std::time::Duration;
//!
//! let runtime = rmi::Runtime::new()?;
//! let dynamic = Dynamic::new().wake_latency(Duration::from_micros(500));
//! runtime.handle().set_scheduler(dynamic)?;
//! for core in runtime.handle().metrics()?.cores {
//!     println!("CPU {}: {:.0}% busy", core.cpu, 100.0 * core.last.load());
//! }
//! # Ok::<(), rmi::Error>(())
//! ```

pub(crate) mod control;
mod cpufreq;
mod decisions;
mod director;
mod dynamic;
mod gather;
mod governor;
mod metrics;
mod office;
mod topology;

pub use control::{GovernorStatus, Status};
pub use cpufreq::CpuFreq;
pub use decisions::Decisions;
pub use dynamic::Dynamic;
pub use governor::{Frequencies, Governor};
pub use metrics::{CoreMetrics, GroupMetrics, Metrics, Times};
pub(crate) use office::Office;

use crate::Error;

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
