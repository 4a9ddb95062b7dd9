//! The figures in Prometheus' text format.

use std::fmt::Write;

use super::stats::{GroupStats, IoStats, ReactorStats, Stats};
use crate::error::printable;

/// A metric's name after `rmi_`, its help, and its value. A name that ends in `_total` is a counter.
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

fn quoted(text: &str) -> String {
    format!(
        "\"{}\"",
        printable(text).replace('\\', "\\\\").replace('"', "\\\"")
    )
}

fn write_all<T>(text: &mut String, metrics: &[Metric<T>], rows: &[(String, &T)]) {
    for (name, help, value) in metrics {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(text, "# HELP rmi_{name} {help}.\n# TYPE rmi_{name} {kind}");
        for (labels, row) in rows {
            let _ = writeln!(text, "rmi_{name}{labels} {}", value(row));
        }
    }
}

impl Stats {
    /// The figures in Prometheus' text format. Each name begins with `rmi_`.
    pub fn to_prometheus(&self) -> String {
        let (mut reactors, mut io) = (Vec::new(), Vec::new());
        for (index, reactor) in self.reactors.iter().enumerate() {
            reactors.push((
                format!("{{reactor=\"{index}\",cpu=\"{}\"}}", reactor.cpu),
                reactor,
            ));
            io.extend(reactor.io.iter().map(|it| {
                (
                    format!("{{reactor=\"{index}\",kind={}}}", quoted(&it.kind)),
                    it,
                )
            }));
        }
        let groups = self.groups.iter().map(|it| {
            (
                format!("{{group=\"{}\",name={}}}", it.id, quoted(&it.name)),
                it,
            )
        });
        let mut text = String::new();
        write_all(&mut text, OF_RUNTIME, &[(String::new(), self)]);
        write_all(&mut text, OF_REACTOR, &reactors);
        write_all(&mut text, OF_IO, &io);
        write_all(&mut text, OF_GROUP, &Vec::from_iter(groups));
        text
    }
}
