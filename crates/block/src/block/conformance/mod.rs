//! Checks any [`BlockDevice`] against the trait's contract.
//!
//! **The checks overwrite the device's data.** They need a device of at least 16 blocks, and run on
//! a thread of a runtime.
//!
//! ```
//! # use rmi_runtime as rmi;
//! # use rmi_block::block;
//! use block::{MemoryDevice, conformance};
//!
//! rmi::Runtime::new().unwrap().block_on(|| {
//!     let device = MemoryDevice::new(4 << 20, 512).unwrap();
//!     conformance::check(&device).assert_passed();
//! });
//! ```

mod bench;
mod data;
mod durability;
mod refusals;
mod sparse;

use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use bench::{Bench, Stop, Verdict};

use super::BlockDevice;

type Check = fn(&Bench<'_>) -> Verdict;

const CHECKS: &[(&str, Check)] = &[
    ("a read fills its buffer", data::fills_the_buffer),
    (
        "writes read back, and spare their neighbours",
        data::round_trips,
    ),
    ("scatter lists of any shape work", data::scatter_lists),
    ("a long transfer works", data::long_transfer),
    (
        "flush and forced unit access do as the info says",
        data::flushes,
    ),
    ("written zeroes read back", data::zeroes),
    ("a discard spares its neighbours", data::discards),
    ("holes and zeroes read as zeroes", sparse::extents),
    (
        "quick zeroes are written, or change nothing",
        sparse::quick_zeroes,
    ),
    ("a reset keeps the data", data::resets),
    (
        "random requests agree with a model",
        data::agrees_with_a_model,
    ),
    (
        "threads on every reactor work at once",
        data::works_in_parallel,
    ),
    ("empty requests succeed", refusals::empty),
    ("requests past the end are refused", refusals::past_the_end),
    ("parts of blocks are refused", refusals::parts_of_blocks),
    ("a read-only device refuses changes", refusals::read_only),
    ("the info stays the same", refusals::steady_info),
];

/// Runs every check that needs only the device. A panic fails its check. Parks.
pub fn check(device: &dyn BlockDevice) -> Report {
    let mut report = Report::default();
    if let Some(bench) = report.run("the info is valid", || Bench::new(device)) {
        for (name, check) in CHECKS {
            report.run(name, || check(&bench));
        }
    }
    report
}

/// Checks that flushed and forced writes survive a crash, and that the id does. Parks.
///
/// `power_cycle` loses whatever a crash could, and opens the device again. For a device that keeps
/// its data on another, put a [`FaultyDevice`](super::FaultyDevice) there and cut its power.
///
/// ```
/// # use rmi_runtime as rmi;
/// # use rmi_block::block::{FaultyDevice, MemoryDevice, conformance};
/// # rmi::Runtime::new().unwrap().block_on(|| {
/// let device = FaultyDevice::new(MemoryDevice::new(1 << 20, 512).unwrap(), 1);
/// let report = conformance::check_durability(device, |device| {
///     device.cut_power().unwrap();
///     device.restore_power();
///     device
/// });
/// report.assert_passed();
/// # });
/// ```
pub fn check_durability<D: BlockDevice>(device: D, power_cycle: impl FnMut(D) -> D) -> Report {
    let mut report = Report::default();
    report.run("durable writes survive a crash", || {
        durability::survives(device, power_cycle)
    });
    report
}

/// How each check ended. It displays as one line for each. No method parks.
#[derive(Clone, Debug, Default)]
#[must_use = "a report may hold failures; call `assert_passed`"]
pub struct Report(Vec<(&'static str, Verdict)>);

impl Report {
    fn run<T>(&mut self, name: &'static str, check: impl FnOnce() -> Verdict<T>) -> Option<T> {
        let verdict = panic::catch_unwind(AssertUnwindSafe(check)).unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied());
            Err(Stop::Failed(format!(
                "it panicked: {}",
                text.unwrap_or("no message")
            )))
        });
        self.0
            .push((name, verdict.as_ref().map(drop).map_err(Stop::clone)));
        verdict.ok()
    }

    /// Whether some check passed, and none failed.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none() && self.0.iter().any(|(_, verdict)| verdict.is_ok())
    }

    /// The name of each check that failed, and what it found.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(name, verdict)| match verdict {
            Err(Stop::Failed(finding)) => Some((*name, &**finding)),
            _ => None,
        })
    }

    /// The name of each check that does not apply to the device, and why.
    pub fn skipped(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(name, verdict)| match verdict {
            Err(Stop::Skipped(reason)) => Some((*name, *reason)),
            _ => None,
        })
    }

    /// For a test.
    ///
    /// # Panics
    /// With the whole report, unless it [`passed`](Self::passed).
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.passed(), "the device did not pass:\n{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, verdict)| match verdict {
            Ok(()) => writeln!(f, "ok       {name}"),
            Err(Stop::Skipped(reason)) => writeln!(f, "skipped  {name}: {reason}"),
            Err(Stop::Failed(finding)) => writeln!(f, "FAILED   {name}: {finding}"),
        })
    }
}
