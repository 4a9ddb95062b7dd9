//! The first phase: reading the counters that reactors keep, and taking differences.

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::metrics::{GroupMetrics, Metrics, Times};
use super::topology;
use crate::reactor::{Gauge, Record, Shared};
use crate::sys::clock;

pub(super) struct Gatherer {
    /// As at the end of the last period.
    previous: Metrics,
    age: Duration,
    group_times: Vec<Duration>,
    has_ended_a_period: bool,
}

fn time(nanos: &AtomicU64) -> Duration {
    Duration::from_nanos(nanos.load(Relaxed))
}

impl Gatherer {
    pub(super) fn new(shared: &Shared) -> Self {
        shared.board.gauges.iter().for_each(Gauge::watch);
        let cores = topology::describe(Path::new(topology::CPUS), &shared.cores);
        let mut gatherer = Self {
            group_times: vec![Duration::ZERO; cores.len()],
            previous: Metrics {
                cores,
                ..Metrics::default()
            },
            age: Duration::ZERO,
            has_ended_a_period: false,
        };
        // The first period begins now.
        (gatherer.previous, gatherer.age, gatherer.group_times) =
            gatherer.since_the_last_period(shared);
        gatherer
    }

    pub(super) fn end_period(&mut self, shared: &Shared) {
        (self.previous, self.age, self.group_times) = self.since_the_last_period(shared);
        self.has_ended_a_period = true;
    }

    /// The present state and totals, with the times of the last whole period.
    pub(super) fn metrics(&self, shared: &Shared) -> Metrics {
        let (mut metrics, ..) = self.since_the_last_period(shared);
        if self.has_ended_a_period {
            metrics.period = self.previous.period;
            for (core, then) in metrics.cores.iter_mut().zip(&self.previous.cores) {
                (core.last, core.last_fixed) = (then.last, then.last_fixed);
            }
            for group in &mut metrics.groups {
                group.last = self
                    .previous_of(group.id)
                    .map_or_else(Times::default, |it| it.last);
            }
        }
        metrics
    }

    fn previous_of(&self, id: u64) -> Option<&GroupMetrics> {
        let groups = &self.previous.groups;
        Some(&groups[groups.binary_search_by_key(&id, |it| it.id).ok()?])
    }

    fn since_the_last_period(&self, shared: &Shared) -> (Metrics, Duration, Vec<Duration>) {
        let age = shared.age(clock::now());
        let period = age.saturating_sub(self.age);
        let (mut cores, mut group_times) = (self.previous.cores.clone(), Vec::new());
        for (index, (core, gauge)) in cores.iter_mut().zip(&shared.board.gauges).enumerate() {
            // A turn is known to be busy only once it has found work, so a reading can be late, and
            // the next one makes up for it.
            let busy = gauge
                .busy_time(age)
                .saturating_sub(core.total.busy)
                .min(period);
            core.last = Times::new(busy, period - busy);
            core.total = Times::new(core.total.busy + busy, core.total.idle + core.last.idle);
            group_times.push(time(&gauge.group_nanos));
            core.last_fixed = busy.saturating_sub(group_times[index] - self.group_times[index]);
            core.is_asleep = gauge.is_asleep();
            core.threads = shared.board.threads(index) + shared.doors[index].backlog.len();
        }
        let groups = shared.groups.all();
        let groups = groups
            .iter()
            .map(|record| self.describe(record, age))
            .collect();
        let metrics = Metrics {
            period,
            cores,
            groups,
        };
        (metrics, age, group_times)
    }

    fn describe(&self, record: &Record, age: Duration) -> GroupMetrics {
        let (counts, placement) = (&record.counts, record.placement());
        let total = Times::new(time(&counts.busy_nanos), time(&counts.idle_nanos));
        let before = self
            .previous_of(record.id)
            .map_or_else(Times::default, |it| it.total);
        let arrivals = counts.arrivals.load(Relaxed);
        GroupMetrics {
            id: record.id,
            name: record.name.clone(),
            reactor: record.wanted(),
            home: placement.home,
            reactors: placement.reactors.clone(),
            last: Times::new(total.busy - before.busy, total.idle - before.idle),
            total,
            polls: counts.polls.load(Relaxed),
            busy_polls: counts.busy_polls.load(Relaxed),
            moves: arrivals.saturating_sub(1),
            settled_for: match arrivals {
                0 => Duration::ZERO,
                _ => age.saturating_sub(time(&counts.arrived_nanos)),
            },
        }
    }
}
