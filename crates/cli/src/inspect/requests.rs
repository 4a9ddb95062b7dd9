//! The tables of disks and of peers.

use std::collections::HashMap;

use indicatif::{BinaryBytes, HumanCount};
use rmi::metrics::RequestStats;
use rmi_runtime::raw::hosting::printable;

use super::rates::{Table, delay};

const HEADINGS: &[&str] = &[
    "name",
    "via",
    "operation",
    "ops/s",
    "bytes/s",
    "errors",
    "in flight",
    "p50",
    "p99",
];

/// The bound of the bucket that has that share of the requests since `was`.
fn percentile(was: &RequestStats, now: &RequestStats, share: f64) -> String {
    let earlier = was.latency.counts.iter().chain(std::iter::repeat(&0));
    let counts =
        (now.latency.counts.iter().zip(earlier)).map(|(now, was)| now.saturating_sub(*was));
    let mut rank = (counts.clone().sum::<u64>() as f64 * share).ceil() as u64;
    let bucket = counts.into_iter().position(|count| {
        rank = rank.saturating_sub(count);
        rank == 0 && count > 0
    });
    match bucket.map(|it| (now.latency.bounds.get(it), now.latency.bounds.last())) {
        Some((Some(&bound), _)) => delay(bound),
        Some((None, Some(&highest))) => format!("> {}", delay(highest)),
        _ => "-".to_owned(),
    }
}

/// Has a row for each operation that has been used, and one for a disk or a peer that has had none.
pub(super) fn table(
    title: &'static str,
    before: &[RequestStats],
    now: &[RequestStats],
    seconds: f64,
) -> Table {
    let key = |it: &RequestStats| [&it.name, &it.protocol, &it.operation].map(String::clone);
    let (before, nothing) = (
        HashMap::<_, _>::from_iter(before.iter().map(|it| (key(it), it))),
        RequestStats::default(),
    );
    let rate = |now: u64, was: u64| (now.saturating_sub(was) as f64 / seconds).round() as u64;
    let row = |it: &RequestStats| {
        let was = before.get(&key(it)).copied().unwrap_or(&nothing);
        vec![
            printable(if it.name.is_empty() {
                "(default)"
            } else {
                &it.name
            }),
            printable(&it.protocol),
            printable(&it.operation),
            HumanCount(rate(it.requests, was.requests)).to_string(),
            BinaryBytes(rate(it.bytes, was.bytes)).to_string(),
            HumanCount(it.errors).to_string(),
            HumanCount(it.in_flight).to_string(),
            percentile(was, it, 0.5),
            percentile(was, it, 0.99),
        ]
    };
    let is_used = |it: &RequestStats| it.requests > 0 || it.in_flight > 0;
    let parties = now.chunk_by(|a, b| (&a.name, &a.protocol) == (&b.name, &b.protocol));
    let shown = parties.flat_map(|rows| {
        let idle = rows.first().filter(|_| !rows.iter().any(is_used));
        rows.iter().filter(|it| is_used(it)).chain(idle)
    });
    Table {
        title,
        headings: HEADINGS,
        rows: shown.map(row).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_those_of_the_interval() {
        let with = |counts: [u64; 3]| {
            let mut stats = RequestStats::default();
            (stats.latency.bounds, stats.latency.counts) = (vec![1e-6, 2e-3], counts.into());
            stats
        };
        let (was, now) = (with([1000, 0, 0]), with([1001, 97, 2]));
        assert_eq!(
            [0.5, 0.99].map(|it| percentile(&was, &now, it)),
            ["2.0 ms", "> 2.0 ms"]
        );
        assert_eq!(percentile(&now, &now, 0.5), "-");
    }
}
