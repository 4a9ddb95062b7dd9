//! A program's own metrics.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::cells::Cells;
use super::samples::{HistogramStats, MetricStats, MetricValue};
use crate::error::{Error, printable};
use crate::reactor::Handle;

const MOST_BOUNDS: usize = 255;

/// What Prometheus appends to a histogram's name.
const HISTOGRAM_ENDINGS: [&str; 3] = ["_bucket", "_count", "_sum"];

/// The name and the labels of a counter, a gauge or a histogram. No method parks.
///
/// Making the same one twice gives two handles to one value. It is in the runtime's figures until its last
/// handle is dropped. Making one takes a lock, so keep the handle, and do not make it for each request.
///
/// ```
/// # use rmi_runtime as rmi;
/// use rmi::metrics::Metric;
///
/// let runtime = rmi::Runtime::new()?;
/// let hits = Metric::new("dedup_hits_total", "Blocks that were stored already.");
/// let hits = hits.label("volume", "home").counter(runtime.handle())?;
/// hits.add(3);
/// assert!(runtime.handle().stats().to_prometheus().contains("dedup_hits_total{volume=\"home\"} 3"));
/// # Ok::<(), rmi::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Metric {
    pub(super) name: String,
    pub(super) help: String,
    pub(super) labels: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Kind {
    Counter,
    Gauge,
    /// With its bounds. Its words are the sum, and then the buckets.
    Histogram(Box<[f64]>),
}

pub(super) struct Series {
    pub(super) metric: Metric,
    pub(super) kind: Kind,
    cells: Cells,
    /// What `Gauge::set` has added to the cells.
    correction: AtomicU64,
}

/// A count that only grows. Clones share it. No method parks.
#[derive(Clone)]
pub struct Counter(Arc<Series>);

/// A whole number that goes up and down. Clones share it. No method parks.
#[derive(Clone)]
pub struct Gauge(Arc<Series>);

/// Counts values in buckets. Clones share it. No method parks.
#[derive(Clone)]
pub struct Histogram(Arc<Series>);

fn is_name(text: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || it == '_';
    text.starts_with(|it: char| it.is_ascii_alphabetic()) && text.chars().all(is_allowed)
}

impl Metric {
    /// `name` has ASCII letters, digits and underscores. `help` says what it measures.
    pub fn new(name: impl Into<String>, help: impl AsRef<str>) -> Self {
        Self {
            name: name.into(),
            help: printable(help.as_ref().trim()),
            labels: BTreeMap::new(),
        }
    }

    /// Adds a label. Its value may be any text.
    pub fn label(mut self, name: impl Into<String>, value: impl fmt::Display) -> Self {
        (self.labels).insert(name.into(), printable(&value.to_string()));
        self
    }

    /// Makes a counter, whose name must end in `_total`.
    ///
    /// # Errors
    /// If Prometheus would not take the name or a label, or the name is in use with another kind or help.
    pub fn counter(self, runtime: &Handle) -> Result<Counter, Error> {
        self.register(runtime, Kind::Counter).map(Counter)
    }

    /// Makes a gauge, which starts at 0.
    ///
    /// # Errors
    /// As for [`counter`](Self::counter).
    pub fn gauge(self, runtime: &Handle) -> Result<Gauge, Error> {
        self.register(runtime, Kind::Gauge).map(Gauge)
    }

    /// Makes a histogram. Each of the `bounds` is the largest value of a bucket, and a last bucket takes the
    /// rest. [`Histogram::SECONDS`] suits latencies.
    ///
    /// # Errors
    /// As for [`counter`](Self::counter), and unless there are 1 to 255 finite bounds, in rising order.
    pub fn histogram(self, runtime: &Handle, bounds: &[f64]) -> Result<Histogram, Error> {
        let are_valid = (1..=MOST_BOUNDS).contains(&bounds.len())
            && bounds.iter().all(|it| it.is_finite())
            && bounds.is_sorted_by(|low, high| low < high);
        if !are_valid {
            return Err(self.invalid("it needs 1 to 255 finite bounds, in rising order"));
        }
        (self.register(runtime, Kind::Histogram(bounds.into()))).map(Histogram)
    }

    pub(super) fn invalid(&self, problem: impl Into<String>) -> Error {
        Error::InvalidMetric {
            name: printable(&self.name),
            problem: problem.into(),
        }
    }

    fn problem(&self, kind: &Kind) -> Option<String> {
        let is_reserved = |label: &str| ["le", "quantile"].contains(&label);
        let bad_label = (self.labels.keys()).find(|it| !is_name(it) || is_reserved(it));
        let ending = HISTOGRAM_ENDINGS
            .iter()
            .find(|it| self.name.ends_with(**it));
        Some(if !is_name(&self.name) {
            "a name starts with a letter, and has only ASCII letters, digits and underscores".into()
        } else if self.name.starts_with("rmi_") {
            "names that start with `rmi_` are the runtime's own".into()
        } else if self.name.ends_with("_total") != (*kind == Kind::Counter) {
            "a counter's name ends in `_total`, and no other does".into()
        } else if let Some(ending) = ending {
            format!("Prometheus keeps the ending `{ending}` for the parts of a histogram")
        } else if self.help.is_empty() {
            "its help is empty; say what it measures".into()
        } else {
            format!(
                "it has the label `{}`, but a label's name is written as a metric's is, and is not `le` or \
                 `quantile`",
                printable(bad_label?)
            )
        })
    }

    fn register(mut self, runtime: &Handle, kind: Kind) -> Result<Arc<Series>, Error> {
        if let Some(problem) = self.problem(&kind) {
            return Err(self.invalid(problem));
        }
        // Prometheus takes an empty label for none.
        self.labels.retain(|_, value| !value.is_empty());
        let words = match &kind {
            Kind::Histogram(bounds) => bounds.len() + 2,
            Kind::Counter | Kind::Gauge => 1,
        };
        runtime.shared().metrics.add_series(Series {
            metric: self,
            kind,
            cells: Cells::new(runtime, words),
            correction: AtomicU64::new(0),
        })
    }
}

impl Series {
    fn total(&self) -> u64 {
        (self.cells.sum(0)).wrapping_add(self.correction.load(Relaxed))
    }

    #[inline]
    fn bounds(&self) -> &[f64] {
        match &self.kind {
            Kind::Histogram(bounds) => bounds,
            Kind::Counter | Kind::Gauge => &[],
        }
    }

    fn histogram(&self) -> HistogramStats {
        let buckets = 1..=self.bounds().len() + 1;
        HistogramStats {
            bounds: self.bounds().to_vec(),
            counts: buckets.map(|word| self.cells.sum(word)).collect(),
            // JSON has no infinity.
            sum: Some(self.cells.float_sum(0))
                .filter(|it| it.is_finite())
                .unwrap_or(f64::MAX),
        }
    }

    pub(super) fn stats(&self) -> MetricStats {
        let Metric { name, help, labels } = self.metric.clone();
        let value = match self.kind {
            Kind::Counter => MetricValue::Counter(self.total()),
            Kind::Gauge => MetricValue::Gauge(self.total().cast_signed()),
            Kind::Histogram(_) => MetricValue::Histogram(self.histogram()),
        };
        MetricStats {
            name,
            help,
            labels,
            value,
        }
    }
}

impl Counter {
    /// Adds one.
    #[inline]
    pub fn increment(&self) {
        self.add(1);
    }

    /// Adds `amount`.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.cells.mine(0, 1).add(0, amount);
    }

    /// The count. It reads every reactor's part, so it is not for the hot path.
    pub fn get(&self) -> u64 {
        self.0.total()
    }
}

impl Gauge {
    /// Adds `amount`, which may be negative.
    #[inline]
    pub fn add(&self, amount: i64) {
        self.0.cells.mine(0, 1).add(0, amount.cast_unsigned());
    }

    /// Replaces the value. It reads every reactor's part, so it is not for the hot path.
    pub fn set(&self, value: i64) {
        let correction = value.cast_unsigned().wrapping_sub(self.0.cells.sum(0));
        self.0.correction.store(correction, Relaxed);
    }

    /// The value. It reads every reactor's part too.
    pub fn get(&self) -> i64 {
        self.0.total().cast_signed()
    }
}

impl Histogram {
    /// Bounds for latencies, from 10 microseconds to 10 seconds.
    pub const SECONDS: &[f64] = &[
        1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25,
        0.5, 1.0, 2.5, 5.0, 10.0,
    ];

    /// Counts `value`. One that is not finite counts in the last bucket, and leaves the sum alone.
    #[inline]
    pub fn observe(&self, value: f64) {
        let bounds = self.0.bounds();
        let shard = self.0.cells.mine(0, bounds.len() + 2);
        if value.is_finite() {
            shard.add_float(0, value);
            shard.add(1 + bounds.partition_point(|bound| *bound < value), 1);
        } else {
            shard.add(1 + bounds.len(), 1);
        }
    }

    /// Counts a time, in seconds.
    #[inline]
    pub fn observe_duration(&self, time: Duration) {
        self.observe(time.as_secs_f64());
    }

    /// The buckets. It reads every reactor's part, so it is not for the hot path.
    pub fn get(&self) -> HistogramStats {
        self.0.histogram()
    }
}

macro_rules! debug_by_name {
    ($($handle:ident),+) => {$(
        impl fmt::Debug for $handle {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($handle)).field(&self.0.metric.name).finish()
            }
        }
    )+};
}

debug_by_name!(Counter, Gauge, Histogram);
