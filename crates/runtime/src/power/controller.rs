//! The three phases: gather, balance, apply.

use std::time::{Duration, Instant};

use super::decisions::Decisions;
use super::gather::Gatherer;
use super::governor::Governed;
use super::handle::Status;
use super::metrics::Metrics;
use super::{Scheduler, Static};
use crate::error::Error;
use crate::reactor::Handle;
use crate::sys::{clock, contain};

const USUAL_PERIOD: Duration = Duration::from_secs(1);

/// The back-off of a sleeping core whose scheduler has named none.
const SLEEPER_LATENCY: Duration = Duration::from_millis(1);

pub(super) struct Controller {
    runtime: Handle,
    gatherer: Gatherer,
    scheduler: Box<dyn Scheduler>,
    scheduler_name: String,
    governed: Option<Governed>,
    period: Duration,
    /// `None` if it is too far away to represent.
    pub(super) due: Option<Instant>,
    decisions: Decisions,
}

impl Controller {
    pub(super) fn new(runtime: Handle) -> Self {
        Self {
            gatherer: Gatherer::new(runtime.shared()),
            runtime,
            scheduler: Box::new(Static),
            scheduler_name: Static.name().to_owned(),
            governed: None,
            period: USUAL_PERIOD,
            due: clock::deadline_after(USUAL_PERIOD),
            decisions: Decisions::new(),
        }
    }

    pub(super) fn end_period(&mut self) {
        self.due = clock::deadline_after(self.period);
        self.gatherer.end_period(self.runtime.shared());
        if let Err(error) = self.balance() {
            self.install(Static.name().to_owned(), Box::new(Static));
            let outcome = self.balance().and(Err(error));
            self.report(outcome);
        }
    }

    fn report(&self, outcome: Result<(), Error>) {
        if let Err(error) = outcome {
            self.runtime.shared().report(&error);
        }
    }

    pub(super) fn metrics(&self) -> Metrics {
        let mut metrics = self.gatherer.metrics(self.runtime.shared());
        if let Some(governed) = &self.governed {
            for core in &mut metrics.cores {
                core.speed = governed.speed_of(core.cpu);
            }
        }
        metrics
    }

    fn balance(&mut self) -> Result<(), Error> {
        let metrics = self.metrics();
        let decisions = contain(|| self.scheduler.balance(&metrics));
        let decisions = decisions.ok_or_else(|| "it panicked".to_owned());
        let decisions = decisions.and_then(|decisions| checked(decisions, &metrics));
        let scheduler = self.scheduler_name.clone();
        self.apply(
            decisions.map_err(|cause| Error::SchedulerFailed { scheduler, cause })?,
            &metrics,
        );
        Ok(())
    }

    /// Cores are woken before groups are sent to them, and slow sysfs comes last.
    fn apply(&mut self, decisions: Decisions, metrics: &Metrics) {
        let shared = self.runtime.shared();
        for (reactor, gauge) in shared.board.gauges.iter().enumerate() {
            let is_asleep = decisions.is_asleep(reactor);
            let latency = decisions
                .wake_latency()
                .or(is_asleep.then_some(SLEEPER_LATENCY));
            if gauge.order(is_asleep, latency) {
                shared.doors[reactor].mailbox.nudge();
            }
        }
        let records = shared.groups.all();
        for (id, to) in decisions.moves() {
            if let Ok(record) = records.binary_search_by_key(&id, |it| it.id)
                && let Ok(seen) = metrics.groups.binary_search_by_key(&id, |it| it.id)
            {
                records[record].steer(shared, to, metrics.groups[seen].home);
            }
        }
        self.decisions = decisions;
        let outcome = self.govern();
        self.report(outcome);
    }

    fn govern(&mut self) -> Result<(), Error> {
        let applied = self
            .governed
            .as_mut()
            .map(|it| it.apply(self.runtime.cores(), &self.decisions));
        applied
            .unwrap_or(Ok(()))
            .inspect_err(|_| drop(self.dismiss_governor()))
    }

    fn install(&mut self, name: String, scheduler: Box<dyn Scheduler>) {
        self.scheduler_name = name;
        let previous = std::mem::replace(&mut self.scheduler, scheduler);
        contain(|| drop(previous));
    }

    /// The previous scheduler stays if the new one fails at once.
    pub(super) fn set_scheduler(
        &mut self,
        name: String,
        scheduler: Box<dyn Scheduler>,
    ) -> Result<(), Error> {
        let name = std::mem::replace(&mut self.scheduler_name, name);
        let previous = std::mem::replace(&mut self.scheduler, scheduler);
        self.balance().inspect_err(|_| self.install(name, previous))
    }

    /// The period that is under way is cut short, if it would last longer than a new one.
    pub(super) fn set_period(&mut self, period: Duration) {
        self.period = period;
        let ends = [self.due, clock::deadline_after(period)];
        self.due = ends.into_iter().flatten().min();
    }

    /// The previous governor stays if the new one fails at once.
    pub(super) fn set_governor(&mut self, governed: Governed) -> Result<(), Error> {
        let previous = self.dismiss_governor();
        self.start_governor(governed).inspect_err(|_| {
            let restarted = previous.map_or(Ok(()), |previous| self.start_governor(previous));
            self.report(restarted);
        })
    }

    fn start_governor(&mut self, mut governed: Governed) -> Result<(), Error> {
        governed.start(self.runtime.cores())?;
        self.governed = Some(governed);
        self.govern()
    }

    pub(super) fn dismiss_governor(&mut self) -> Option<Governed> {
        let mut governed = self.governed.take()?;
        self.report(governed.stop());
        Some(governed)
    }

    pub(super) fn status(&mut self) -> Result<Status, Error> {
        let governor = self
            .governed
            .as_mut()
            .map(|it| it.status(self.runtime.cores()));
        Ok(Status {
            scheduler: self.scheduler_name.clone(),
            settings: contain(|| self.scheduler.settings()).unwrap_or_default(),
            period: self.period,
            governor: governor.transpose()?,
        })
    }
}

/// A group that has ended since the scheduler last saw it is no fault.
fn checked(decisions: Decisions, metrics: &Metrics) -> Result<Decisions, String> {
    let reactors = metrics.cores.len();
    if let Some(index) = decisions.last_reactor().filter(|&index| index >= reactors) {
        return Err(Error::NoSuchReactor { index, reactors }.to_string());
    }
    for (id, reactor) in decisions.moves() {
        if let Ok(position) = metrics.groups.binary_search_by_key(&id, |it| it.id)
            && let group = &metrics.groups[position]
            && !group.reactors.contains(&reactor)
        {
            let name = &group.name;
            return Err(format!(
                "it sent poll group `{name}` to reactor {reactor}, outside its mask"
            ));
        }
    }
    Ok(decisions)
}
