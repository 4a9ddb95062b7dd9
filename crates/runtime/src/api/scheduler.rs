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

pub use crate::power::{
    CoreMetrics, CpuFreq, Decisions, Dynamic, Frequencies, Governor, GovernorStatus, GroupMetrics,
    Metrics, Scheduler, Static, Status, Times,
};
