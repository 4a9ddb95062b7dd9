//! A model of a machine, which plays load traces to a scheduler.

use std::time::Duration;

use rmi::scheduler::{CoreMetrics, Decisions, Dynamic, GroupMetrics, Metrics, Scheduler, Times};

const PERIOD: Duration = Duration::from_secs(1);

/// Demands are in percent of a core at full speed. A core that is asked for more shares itself out.
pub struct Machine {
    pub scheduler: Dynamic,
    pub metrics: Metrics,
    /// By group, whose id is its position.
    pub demands: Vec<f64>,
    /// By core: its threads' demand.
    pub threads: Vec<f64>,
    /// The demand in threads that each unit of a group's causes, on the group's core.
    pub following: f64,
    pub has_governor: bool,
    pub decisions: Decisions,
    pub moves: usize,
}

impl Machine {
    /// The groups start on the cores in turn.
    pub fn new(cores: usize, groups: usize) -> Self {
        let mut metrics = Metrics::default();
        metrics.period = PERIOD;
        metrics.cores.extend((0..cores).map(|cpu| {
            let mut core = CoreMetrics::default();
            (core.cpu, core.physical_core) = (cpu, cpu);
            core
        }));
        metrics.groups.extend((0..groups).map(|id| {
            let mut group = GroupMetrics::default();
            (group.id, group.reactor, group.home) = (id as u64, id % cores, id % cores);
            group.reactors = (0..cores).collect();
            group
        }));
        Self {
            scheduler: Dynamic::new(),
            metrics,
            demands: vec![0.0; groups],
            threads: vec![0.0; cores],
            following: 0.0,
            has_governor: false,
            decisions: Decisions::new(),
            moves: 0,
        }
    }

    pub fn places(&self) -> Vec<usize> {
        self.metrics.groups.iter().map(|it| it.reactor).collect()
    }

    pub fn awake(&self) -> Vec<usize> {
        (0..self.threads.len())
            .filter(|&it| !self.decisions.is_asleep(it))
            .collect()
    }

    /// By core.
    pub fn asked(&self) -> Vec<f64> {
        let mut asked = self.threads.clone();
        for (group, demand) in self.metrics.groups.iter().zip(&self.demands) {
            asked[group.reactor] += demand * (1.0 + self.following);
        }
        asked
    }

    /// The work that the next period would do, in cores at full speed.
    pub fn throughput(&self) -> f64 {
        let cores = self.asked().into_iter().zip(&self.metrics.cores);
        cores
            .map(|(asked, core)| asked.min(core.speed.into()))
            .sum::<f64>()
            / 100.0
    }

    /// Returns the number of moves.
    pub fn run(&mut self, periods: usize) -> usize {
        let before = self.moves;
        (0..periods).for_each(|_| self.period());
        self.moves - before
    }

    fn period(&mut self) {
        let asked = self.asked();
        let Metrics { cores, groups, .. } = &mut self.metrics;
        let time = |demand: f64, at: usize, core: &CoreMetrics| {
            PERIOD.mul_f64(demand / asked[at].max(core.speed.into()))
        };
        for (at, core) in cores.iter_mut().enumerate() {
            let busy = time(asked[at], at, core);
            (core.last, core.last_fixed) = (Times::new(busy, PERIOD - busy), busy);
        }
        for (group, &demand) in groups.iter_mut().zip(&self.demands) {
            let core = &mut cores[group.reactor];
            group.last.busy = time(demand, group.reactor, core);
            core.last_fixed = core.last_fixed.saturating_sub(group.last.busy);
        }
        self.decisions = self.scheduler.balance(&self.metrics);
        for (id, to) in self.decisions.moves() {
            let group = &mut self.metrics.groups[id as usize];
            assert!(group.reactors.contains(&to) && to != group.reactor);
            group.reactor = to;
            self.moves += 1;
        }
        for (at, core) in self.metrics.cores.iter_mut().enumerate() {
            core.is_asleep = self.decisions.is_asleep(at);
            if self.has_governor {
                core.speed = self.decisions.speed(at).max(25);
            }
        }
        let is_stranded =
            |it: &GroupMetrics| it.reactors.len() > 1 && self.decisions.is_asleep(it.reactor);
        assert!(!self.decisions.is_asleep(0) && !self.metrics.groups.iter().any(is_stranded));
    }
}
