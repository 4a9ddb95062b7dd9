//! A program's own counters, gauges and histograms, and the figures of each disk and peer.
//!
//! Each reactor counts in cache lines of its own, and a reader adds them up.

mod cells;
mod own;
mod registry;
mod requests;
mod samples;

pub use own::{Counter, Gauge, Histogram, Metric};
pub(crate) use registry::Registry;
#[doc(hidden)]
pub use requests::{Detached, InFlight, Party, Requests};
pub use samples::{HistogramStats, MetricStats, MetricValue, RequestStats};
