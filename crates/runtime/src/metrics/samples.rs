//! The metrics at one moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The requests of one kind to one disk or peer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequestStats {
    /// The name of an NBD export, a bdev or a peer, or the path of a vhost-user socket or a ublk disk.
    pub name: String,
    /// For a disk: `nbd`, `vhost-user`, `ublk` or `bdev`. For a peer: `verbs` or `tcp`.
    pub protocol: String,
    /// Such as `read` or `call`.
    pub operation: String,
    /// Those that have ended, well or not.
    pub requests: u64,
    /// Those that have failed.
    pub errors: u64,
    /// Of those that have succeeded.
    pub bytes: u64,
    /// Those that have begun and not ended.
    pub in_flight: u64,
    /// In seconds. A reactor that begins more than 50,000 in a second times only some, and each of those
    /// stands for the ones that it skipped.
    pub latency: HistogramStats,
}

/// How many values fell in each bucket.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HistogramStats {
    /// The largest value of each bucket but the last, which has no bound.
    pub bounds: Vec<f64>,
    /// By bucket. They are not cumulative.
    pub counts: Vec<u64>,
    /// Of the values.
    pub sum: f64,
}

/// One of the program's own metrics.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MetricStats {
    /// Its name.
    pub name: String,
    /// What it measures.
    pub help: String,
    /// By name.
    pub labels: BTreeMap<String, String>,
    /// Its value.
    pub value: MetricValue,
}

/// The value of a [`MetricStats`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MetricValue {
    /// A counter's.
    Counter(u64),
    /// A gauge's.
    Gauge(i64),
    /// A histogram's.
    Histogram(HistogramStats),
}

impl RequestStats {
    pub(super) fn absorb(&mut self, other: &Self) {
        self.requests += other.requests;
        self.errors += other.errors;
        self.bytes = self.bytes.wrapping_add(other.bytes);
        self.in_flight += other.in_flight;
        self.latency.sum += other.latency.sum;
        let pairs = self.latency.counts.iter_mut().zip(&other.latency.counts);
        pairs.for_each(|(count, more)| *count += more);
    }
}

impl HistogramStats {
    /// The number of values.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }
}
