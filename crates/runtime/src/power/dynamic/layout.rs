//! One period's cores and groups, as the moves so far would leave them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Limits;
use super::history::{CALM, GroupHistory, History, Trace};
use crate::power::decisions::Decisions;
use crate::power::metrics::{CoreMetrics, GroupMetrics, Metrics};

pub(super) const MAIN: usize = 0;

pub(super) struct Layout<'a> {
    pub(super) limits: Limits,
    pub(super) cores: Vec<Core<'a>>,
    pub(super) groups: Vec<Group<'a>>,
}

pub(super) struct Core<'a> {
    pub(super) facts: &'a CoreMetrics,
    pub(super) fixed: &'a Trace,
    /// Positions in the layout's groups.
    pub(super) groups: Vec<usize>,
    /// The other reactors on its physical core.
    siblings: Vec<usize>,
    /// In the last period.
    pub(super) load: f64,
    /// Its load is not known to be all that it wants.
    pub(super) is_pressed: bool,
}

pub(super) struct Group<'a> {
    pub(super) facts: &'a GroupMetrics,
    pub(super) history: &'a mut GroupHistory,
    pub(super) reactor: usize,
    /// In the last period.
    pub(super) load: f64,
}

impl Core<'_> {
    /// At the speed that it had.
    pub(super) fn busy_percent(&self) -> f64 {
        100.0 * self.facts.last.load()
    }
}

impl Group<'_> {
    pub(super) fn can_move(&self) -> bool {
        self.facts.reactors.len() > 1
    }
}

impl<'a> Layout<'a> {
    pub(super) fn new(metrics: &'a Metrics, limits: Limits, history: &'a mut History) -> Self {
        let mut physical = BTreeMap::<usize, Vec<usize>>::new();
        for (reactor, core) in metrics.cores.iter().enumerate() {
            physical
                .entry(core.physical_core)
                .or_default()
                .push(reactor);
        }
        let core = |(reactor, (facts, fixed)): (usize, (&'a CoreMetrics, &'a Trace))| Core {
            facts,
            fixed,
            groups: Vec::new(),
            siblings: physical[&facts.physical_core]
                .iter()
                .copied()
                .filter(|&it| it != reactor)
                .collect(),
            load: fixed.peak(1),
            is_pressed: 100.0 * facts.last.load() > limits.core.min(limits.busy - 0.5),
        };
        let mut cores = Vec::from_iter(
            metrics
                .cores
                .iter()
                .zip(&history.fixed)
                .enumerate()
                .map(core),
        );
        let mut histories = BTreeMap::from_iter(history.groups.iter_mut());
        let mut groups = Vec::new();
        for facts in &metrics.groups {
            let Some(history) = histories.remove(&facts.id) else {
                continue;
            };
            let (load, core) = (history.load.peak(1), &mut cores[facts.reactor]);
            history.has_fled &= core.is_pressed;
            core.groups.push(groups.len());
            core.load += load;
            groups.push(Group {
                facts,
                history,
                reactor: facts.reactor,
                load,
            });
        }
        Self {
            limits,
            cores,
            groups,
        }
    }

    pub(super) fn relocate(&mut self, position: usize, to: usize) {
        let group = &mut self.groups[position];
        let from = &mut self.cores[std::mem::replace(&mut group.reactor, to)];
        from.groups.retain(|&it| it != position);
        from.load -= group.load;
        self.cores[to].groups.push(position);
        self.cores[to].load += group.load;
    }

    /// Whether a core has so little to do that it counts as free.
    pub(super) fn is_free(&self, reactor: usize) -> bool {
        let core = &self.cores[reactor];
        !core.is_pressed && core.load < self.limits.load.max(1.0)
    }

    /// Lower is better: a physical core to itself, then the node of the group's memory, then a core
    /// that is at work already, then a faster one.
    pub(super) fn preference(&self, position: usize, reactor: usize) -> impl Ord + use<> {
        let (core, home) = (
            &self.cores[reactor],
            &self.cores[self.groups[position].facts.home],
        );
        (
            !core.siblings.iter().all(|&sibling| self.is_free(sibling)),
            core.facts.node != home.facts.node,
            self.is_free(reactor),
            Reverse(core.facts.capacity),
            reactor,
        )
    }

    /// A core's highest load in the last `periods`, had it had its present groups.
    pub(super) fn peak(&self, reactor: usize, periods: usize) -> f64 {
        let core = &self.cores[reactor];
        let groups = core
            .groups
            .iter()
            .map(|&it| self.groups[it].history.load.peak(periods));
        core.fixed.peak(periods) + groups.sum::<f64>()
    }

    pub(super) fn has_movable_groups(&self, reactor: usize) -> bool {
        self.cores[reactor]
            .groups
            .iter()
            .any(|&it| self.groups[it].can_move())
    }

    pub(super) fn decide(&self, decisions: &mut Decisions) {
        for group in self
            .groups
            .iter()
            .filter(|it| it.reactor != it.facts.reactor)
        {
            decisions.move_group(group.facts.id, group.reactor);
        }
        let peaks = Vec::from_iter((0..self.cores.len()).map(|it| self.peak(it, CALM)));
        let (mut light, awake): (Vec<_>, Vec<_>) = (0..self.cores.len()).partition(|&it| {
            it != MAIN
                && self.is_free(it)
                && peaks[it] < self.limits.load.max(1.0)
                && !self.has_movable_groups(it)
        });
        // A light core's tasks will go to the awake ones, so it stays awake if they have no room.
        let room_on = |reactor: usize| (self.limits.comfortable() - peaks[reactor]).max(0.0);
        let mut room: f64 = awake.into_iter().map(room_on).sum();
        light.sort_by(|&a, &b| peaks[b].total_cmp(&peaks[a]));
        for reactor in light {
            if peaks[reactor] <= room.max(1.0) {
                room -= peaks[reactor];
                decisions.sleep(reactor);
            } else {
                room += room_on(reactor);
            }
        }
        // A core is slowed only as far as it would still count as idle, and by half at a time.
        for (reactor, core) in self
            .cores
            .iter()
            .enumerate()
            .filter(|(_, core)| !core.is_pressed)
        {
            let speed = 100.0 * peaks[reactor] / self.limits.load.max(1.0);
            decisions.set_speed(
                reactor,
                speed.max(f64::from(core.facts.speed) / 2.0).ceil() as u8,
            );
        }
    }
}
