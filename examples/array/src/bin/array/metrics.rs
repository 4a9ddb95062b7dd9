//! The pool's status, as gauges for Prometheus.

use std::collections::BTreeMap;
use std::time::Duration;

use rmi::metrics::{Gauge, Metric};
use rmi::{CancelToken, Handle};
use rmi_array::{Array, Health, Status};

const INTERVAL: Duration = Duration::from_secs(1);

/// Its name after `array_`, its help, and its value, if that is known.
type Figure = (&'static str, &'static str, fn(&Status) -> Option<u64>);

const FIGURES: &[Figure] = &[
    (
        "healthy",
        "1 if every node is in use and has all of its shards",
        |it| Some((it.health == Health::Healthy).into()),
    ),
    ("serving", "1 if the pool has an owner that serves", |it| {
        Some((it.health != Health::Offline).into())
    }),
    (
        "nodes",
        "The pool's nodes",
        |it| Some(it.nodes.len() as u64),
    ),
    ("nodes_up", "Those that are in use", |it| {
        Some(
            it.nodes
                .iter()
                .filter(|node| node.problem.is_none())
                .count() as u64,
        )
    }),
    ("owner", "The owner's number", |it| Some(it.owner as u64)),
    ("epoch", "It grows with each takeover", |it| Some(it.epoch)),
    (
        "rebuild_segments",
        "Segments that wait to be rebuilt or widened",
        |it| Some(it.rebuild.map_or(0, |it| it.total - it.done)),
    ),
    (
        "damaged_segments",
        "Segments with data that cannot be recovered",
        |it| Some(it.damaged_segments),
    ),
    (
        "repaired_bytes",
        "What the owner has repaired in this term",
        |it| Some(it.repaired),
    ),
    ("capacity_bytes", "What volumes may take", |it| {
        Some(it.space?.capacity)
    }),
    ("used_bytes", "What they take", |it| Some(it.space?.used)),
    ("logical_bytes", "What they hold, without zeroes", |it| {
        Some(it.space?.logical)
    }),
    ("unique_bytes", "The same after deduplication", |it| {
        Some(it.space?.unique)
    }),
    ("compressed_bytes", "The same after compression", |it| {
        Some(it.space?.compressed)
    }),
    ("raw_capacity_bytes", "The slots of all disks", |it| {
        Some(it.space?.raw_capacity)
    }),
    (
        "raw_used_bytes",
        "Those that are taken, with parity and garbage",
        |it| Some(it.space?.raw_used),
    ),
];

/// Until the caller is cancelled. A figure that is not known is left out.
pub fn keep_publishing(array: &Array) {
    let mut gauges = BTreeMap::<&str, Gauge>::new();
    loop {
        let status = array.status();
        for (name, help, value) in FIGURES {
            let metric = Metric::new(format!("array_{name}"), format!("{help}."))
                .label("pool", &status.pool);
            match value(&status).zip(metric.gauge(&Handle::current()).ok()) {
                Some((value, gauge)) => gauges.entry(name).or_insert(gauge).set(value as i64),
                None => drop(gauges.remove(name)),
            }
        }
        if CancelToken::current().wait_timeout(INTERVAL) {
            return;
        }
    }
}
