//! The figures in Prometheus' text format.

use prometheus::proto::{self, LabelPair, MetricFamily, MetricType};

use super::stats::{GroupStats, IoStats, ReactorStats, Stats};
use crate::error::printable;
use crate::metrics::{HistogramStats, MetricStats, MetricValue, RequestStats};

/// A metric's name after its prefix, its help, and its value. A name that ends in `_total` is a counter.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

const OF_RUNTIME: &[Metric<Stats>] = &[
    ("uptime_seconds", "The runtime's age", |it| {
        it.uptime_seconds
    }),
    ("pool_threads", "The size of the pool", |it| {
        it.max_threads as f64
    }),
    (
        "pool_reserved_threads",
        "Stacks that classes have reserved",
        |it| it.reserved_threads as f64,
    ),
];

const OF_REACTOR: &[Metric<ReactorStats>] = &[
    ("reactor_busy_seconds_total", "Time with work", |it| {
        it.busy_seconds
    }),
    (
        "reactor_sleep_seconds_total",
        "Time asleep in the kernel",
        |it| it.sleep_seconds,
    ),
    (
        "reactor_asleep",
        "1 if the scheduler has put it to sleep",
        |it| u8::from(it.is_asleep).into(),
    ),
    (
        "run_queue_delay_seconds",
        "A probe's wait for its turn",
        |it| it.run_queue_delay_seconds,
    ),
    ("threads", "Threads that have started and not ended", |it| {
        it.threads as f64
    }),
    ("waiting_tasks", "Tasks that wait to start", |it| {
        it.waiting_tasks as f64
    }),
    ("tasks_finished_total", "Tasks that have ended", |it| {
        it.tasks_finished as f64
    }),
    (
        "tasks_moved_total",
        "Tasks that balancing has sent away",
        |it| it.tasks_moved as f64,
    ),
    (
        "lane_overflows_total",
        "Tasks that found a lane full",
        |it| it.lane_overflows as f64,
    ),
];

const OF_IO: &[Metric<IoStats>] = &[
    ("io_reads_total", "Reads", |it| it.reads as f64),
    ("io_read_bytes_total", "Bytes read", |it| {
        it.read_bytes as f64
    }),
    ("io_writes_total", "Writes and sends", |it| it.writes as f64),
    ("io_written_bytes_total", "Bytes written", |it| {
        it.written_bytes as f64
    }),
];

const OF_GROUP: &[Metric<GroupStats>] = &[
    (
        "group_reactor",
        "The reactor that has the poll group",
        |it| it.reactor as f64,
    ),
    (
        "group_busy_seconds_total",
        "Time in polls that found work",
        |it| it.busy_seconds,
    ),
    ("group_polls_total", "Polls", |it| it.polls as f64),
    ("group_moves_total", "Changes of reactor", |it| {
        it.moves as f64
    }),
];

const OF_REQUESTS: &[Metric<RequestStats>] = &[
    ("requests_total", "Requests that have ended", |it| {
        it.requests as f64
    }),
    ("errors_total", "Requests that have failed", |it| {
        it.errors as f64
    }),
    (
        "bytes_total",
        "Bytes of the requests that have succeeded",
        |it| it.bytes as f64,
    ),
    (
        "requests_in_flight",
        "Requests that have begun and not ended",
        |it| it.in_flight as f64,
    ),
];

/// Figures, with their labels.
type Row<'a, T> = (Vec<LabelPair>, &'a T);

fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Vec<LabelPair> {
    let label = |(name, value): (&str, &str)| {
        let mut label = LabelPair::default();
        label.set_name(name.to_owned());
        label.set_value(printable(value));
        label
    };
    pairs.into_iter().map(label).collect()
}

fn number(kind: MetricType, labels: Vec<LabelPair>, value: f64) -> proto::Metric {
    let mut sample = proto::Metric::from_label(labels);
    if kind == MetricType::COUNTER {
        let mut counter = proto::Counter::default();
        counter.set_value(value);
        sample.set_counter(counter);
    } else {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value);
        sample.set_gauge(gauge);
    }
    sample
}

fn histogram(labels: Vec<LabelPair>, stats: &HistogramStats) -> proto::Metric {
    let (mut histogram, mut so_far) = (proto::Histogram::default(), 0);
    let bucket = |(&bound, count): (&f64, &u64)| {
        let mut bucket = proto::Bucket::default();
        so_far += count;
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(so_far);
        bucket
    };
    histogram.set_bucket(stats.bounds.iter().zip(&stats.counts).map(bucket).collect());
    histogram.set_sample_count(stats.count());
    histogram.set_sample_sum(stats.sum);
    let mut sample = proto::Metric::from_label(labels);
    sample.set_histogram(histogram);
    sample
}

#[derive(Default)]
struct Families(Vec<MetricFamily>);

impl Families {
    /// The samples of one name come one after another.
    fn add(&mut self, name: &str, help: &str, kind: MetricType, sample: proto::Metric) {
        if let Some(last) = self.0.last_mut().filter(|it| it.name() == name) {
            return last.mut_metric().push(sample);
        }
        let mut family = MetricFamily::default();
        family.set_name(printable(name));
        family.set_help(printable(help));
        family.set_field_type(kind);
        family.set_metric(vec![sample]);
        self.0.push(family);
    }

    fn add_all<T>(&mut self, prefix: &str, metrics: &[Metric<T>], rows: &[Row<'_, T>]) {
        for (name, help, value) in metrics {
            let kind = match name.ends_with("_total") {
                true => MetricType::COUNTER,
                false => MetricType::GAUGE,
            };
            let (name, help) = (format!("{prefix}{name}"), format!("{help}."));
            for (labels, row) in rows {
                self.add(&name, &help, kind, number(kind, labels.clone(), value(row)));
            }
        }
    }

    /// `party` is `disk` or `peer`.
    fn add_requests(&mut self, party: &str, all: &[RequestStats]) {
        let rows = Vec::from_iter(all.iter().map(|it| {
            let names = [party, "protocol", "operation"].into_iter();
            (
                labels(names.zip([&*it.name, &it.protocol, &it.operation])),
                it,
            )
        }));
        self.add_all(&format!("rmi_{party}_"), OF_REQUESTS, &rows);
        let (name, help) = (
            format!("rmi_{party}_latency_seconds"),
            "How long requests took.",
        );
        for (labels, row) in rows {
            self.add(
                &name,
                help,
                MetricType::HISTOGRAM,
                histogram(labels, &row.latency),
            );
        }
    }

    fn add_own(&mut self, metric: &MetricStats) {
        let labels = labels(
            metric
                .labels
                .iter()
                .map(|(name, value)| (&**name, &**value)),
        );
        let (kind, sample) = match &metric.value {
            &MetricValue::Counter(it) => (
                MetricType::COUNTER,
                number(MetricType::COUNTER, labels, it as f64),
            ),
            &MetricValue::Gauge(it) => (
                MetricType::GAUGE,
                number(MetricType::GAUGE, labels, it as f64),
            ),
            MetricValue::Histogram(it) => (MetricType::HISTOGRAM, histogram(labels, it)),
        };
        self.add(&metric.name, &metric.help, kind, sample);
    }
}

impl Stats {
    /// The figures in Prometheus' text format. Each name begins with `rmi_`, but for the program's own.
    pub fn to_prometheus(&self) -> String {
        let (mut reactors, mut io) = (Vec::new(), Vec::new());
        for (index, reactor) in self.reactors.iter().enumerate() {
            let (index, cpu) = (index.to_string(), reactor.cpu.to_string());
            reactors.push((labels([("reactor", &*index), ("cpu", &cpu)]), reactor));
            let row = |it: &IoStats| labels([("reactor", &*index), ("kind", &it.kind)]);
            io.extend(reactor.io.iter().map(|it| (row(it), it)));
        }
        let group = |it: &GroupStats| labels([("group", &*it.id.to_string()), ("name", &it.name)]);
        let groups = Vec::from_iter(self.groups.iter().map(|it| (group(it), it)));
        let mut families = Families::default();
        families.add_all("rmi_", OF_RUNTIME, &[(Vec::new(), self)]);
        families.add_all("rmi_", OF_REACTOR, &reactors);
        families.add_all("rmi_", OF_IO, &io);
        families.add_all("rmi_", OF_GROUP, &groups);
        families.add_requests("disk", &self.disks);
        families.add_requests("peer", &self.peers);
        let named = self.metrics.iter().filter(|it| !it.name.is_empty());
        named.for_each(|it| families.add_own(it));
        let text = prometheus::TextEncoder::new().encode_to_string(&families.0);
        text.expect("each family has a name and a sample")
    }
}
