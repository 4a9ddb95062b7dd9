//! The dynamic scheduler.
//!
//! It spreads on the evidence of one period, and gathers on that of several, and only up to a
//! margin below the limit at which it spreads. Loads are in percent of a core at full speed.

mod gathering;
mod history;
mod layout;
mod spreading;

use std::time::Duration;

use history::History;
use layout::Layout;

use super::Scheduler;
use super::decisions::Decisions;
use super::metrics::Metrics;
use crate::error::Error;

/// Spreads poll groups as soon as a core is full, gathers idle ones on the main core, puts the
/// empty cores to sleep, lets the others rest when idle, and slows lightly loaded ones.
///
/// Limits are in percent of a core, and have SPDK's names and defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dynamic {
    limits: Limits,
    wake_latency: Duration,
    history: History,
}

#[derive(Clone, Copy, Debug)]
struct Limits {
    load: f64,
    core: f64,
    busy: f64,
}

impl Limits {
    /// How far gathering fills a core.
    fn comfortable(&self) -> f64 {
        self.core * 7.0 / 8.0
    }
}

impl Default for Dynamic {
    fn default() -> Self {
        Self {
            limits: Limits {
                load: 20.0,
                core: 80.0,
                busy: 95.0,
            },
            wake_latency: Duration::from_millis(1),
            history: History::default(),
        }
    }
}

impl Dynamic {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// A group with less load than this is idle, and a core with less may sleep. The default is 20.
    pub fn load_limit(mut self, percent: u8) -> Self {
        self.limits.load = percent.into();
        self
    }

    /// A core with more load than this sheds groups. The default is 80.
    pub fn core_limit(mut self, percent: u8) -> Self {
        self.limits.core = percent.into();
        self
    }

    /// From this load on, a core's groups are taken to want more than they get, and each is given a
    /// core of its own if there are enough. The default is 95.
    pub fn core_busy(mut self, percent: u8) -> Self {
        self.limits.busy = percent.into();
        self
    }

    /// The most that resting may add to a request that comes after a pause. The default is 1 ms.
    /// With zero, cores that are awake rest no more than under `static`.
    pub fn wake_latency(mut self, latency: Duration) -> Self {
        self.wake_latency = latency;
        self
    }
}

impl Scheduler for Dynamic {
    fn name(&self) -> &str {
        "dynamic"
    }

    fn balance(&mut self, metrics: &Metrics) -> Decisions {
        let mut decisions = Decisions::new();
        decisions.rest(self.wake_latency);
        if !metrics.cores.is_empty() {
            self.history.record(metrics);
            let mut layout = Layout::new(metrics, self.limits, &mut self.history);
            layout.spread();
            layout.gather();
            layout.decide(&mut decisions);
        }
        decisions
    }

    fn settings(&self) -> Vec<(&'static str, u64)> {
        let Limits { load, core, busy } = self.limits;
        vec![
            ("load_limit", load as u64),
            ("core_limit", core as u64),
            ("core_busy", busy as u64),
            (
                "wake_latency",
                self.wake_latency.as_micros().try_into().unwrap_or(u64::MAX),
            ),
        ]
    }

    fn check(&self) -> Result<(), Error> {
        let Limits { load, core, busy } = self.limits;
        for (setting, found, least) in [
            ("load_limit", load, 0.0),
            ("core_limit", core, 1.0),
            ("core_busy", busy, 1.0),
        ] {
            if !(least..=100.0).contains(&found) {
                return Err(Error::invalid(
                    setting,
                    found as usize,
                    format!("from {least} to 100"),
                ));
            }
        }
        if load > core {
            return Err(Error::invalid(
                "load_limit",
                load as usize,
                format!("at most core_limit, which is {core}"),
            ));
        }
        Ok(())
    }
}
