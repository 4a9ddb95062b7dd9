//! What the dynamic scheduler remembers, so as not to flap.

use std::collections::{BTreeMap, VecDeque};

use crate::power::metrics::{Metrics, share};

/// Periods of low load before anything is gathered, slowed or put to sleep.
pub(super) const CALM: usize = 3;

/// A group's hold doubles up to this, each time that it is spread within this many periods of
/// having been gathered. So a load that comes and goes within that time stops moving it.
const LONGEST_HOLD: usize = 48;

/// A group is taken to cause at most this many times its own load in threads.
const MOST_FOLLOWING: f64 = 7.0;

/// The latest loads, newest first.
#[derive(Clone, Debug, Default)]
pub(super) struct Trace(VecDeque<f64>);

impl Trace {
    fn push(&mut self, load: f64) {
        self.0.truncate(LONGEST_HOLD - 1);
        self.0.push_front(load);
    }

    pub(super) fn peak(&self, periods: usize) -> f64 {
        self.0
            .iter()
            .take(periods)
            .fold(0.0, |peak, &load| load.max(peak))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct GroupHistory {
    /// Its own time.
    pub(super) load: Trace,
    /// With its share of its core's threads, which may follow it, as those of a bdev's requests do.
    pub(super) weight: Trace,
    pub(super) hold: usize,
    /// Periods since it was first seen, or last moved.
    settled: usize,
    was_gathered: bool,
    /// It has left a core's threads, and has been on a full core ever since.
    pub(super) has_fled: bool,
}

impl GroupHistory {
    pub(super) fn is_settled(&self) -> bool {
        self.settled >= self.hold
    }

    pub(super) fn note_spread(&mut self) {
        if self.was_gathered {
            let is_flap = self.settled < LONGEST_HOLD;
            self.hold = if is_flap {
                LONGEST_HOLD.min(self.hold * 2)
            } else {
                CALM
            };
        }
        (self.settled, self.was_gathered) = (0, false);
    }

    pub(super) fn note_gathered(&mut self) {
        (self.settled, self.was_gathered) = (0, true);
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct History {
    pub(super) groups: BTreeMap<u64, GroupHistory>,
    /// By reactor: the load that cannot move.
    pub(super) fixed: Vec<Trace>,
}

impl History {
    pub(super) fn record(&mut self, metrics: &Metrics) {
        let load = |busy, reactor: usize| {
            share(busy, metrics.period) * f64::from(metrics.cores[reactor].speed)
        };
        self.fixed.resize_with(metrics.cores.len(), Trace::default);
        for (reactor, core) in metrics.cores.iter().enumerate() {
            self.fixed[reactor].push(load(core.last_fixed, reactor));
        }
        let mut in_groups = vec![0.0; metrics.cores.len()];
        for group in &metrics.groups {
            in_groups[group.reactor] += load(group.last.busy, group.reactor);
        }
        let mut known = std::mem::take(&mut self.groups);
        for group in &metrics.groups {
            let mut it = known.remove(&group.id).unwrap_or_default();
            let own = load(group.last.busy, group.reactor);
            // `min` takes the number where the quotient is none.
            let following =
                (self.fixed[group.reactor].peak(1) / in_groups[group.reactor]).min(MOST_FOLLOWING);
            it.load.push(own);
            it.weight.push(own * (1.0 + following));
            it.hold = it.hold.max(CALM);
            it.settled = it.settled.saturating_add(1);
            self.groups.insert(group.id, it);
        }
    }
}
