//! The three phases: gather, balance, apply.

use std::time::{Duration, Instant};

use super::gather::Gatherer;
use super::governor::Governed;
use super::{Decisions, Metrics, Scheduler, Static, Status};
use crate::sys::contain;
use crate::{Error, Handle, clock};

const USUAL_PERIOD: Duration = Duration::from_secs(1);

/// The back-off of a sleeping core whose scheduler has named none.
const SLEEPER_LATENCY: Duration = Duration::from_millis(1);

pub(super) struct Director {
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

impl Director {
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
        self.balance();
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

    fn balance(&mut self) {
        let metrics = self.metrics();
        let decisions = contain(|| self.scheduler.balance(&metrics));
        let decisions = decisions.ok_or_else(|| "it panicked".to_owned());
        match decisions.and_then(|decisions| checked(decisions, &metrics)) {
            Ok(decisions) => self.apply(decisions, &metrics),
            Err(cause) => {
                let scheduler = self.scheduler_name.clone();
                self.set_scheduler(Static.name().to_owned(), Box::new(Static));
                let error = Error::SchedulerFailed { scheduler, cause };
                self.runtime.shared().report(&error);
            }
        }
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
        self.govern();
    }

    fn govern(&mut self) {
        if let Some(governed) = &mut self.governed
            && let Err(error) = governed.apply(self.runtime.cores(), &self.decisions)
        {
            self.dismiss_governor();
            self.runtime.shared().report(&error);
        }
    }

    pub(super) fn set_scheduler(&mut self, name: String, scheduler: Box<dyn Scheduler>) {
        self.scheduler_name = name;
        let previous = std::mem::replace(&mut self.scheduler, scheduler);
        contain(|| drop(previous));
        self.balance();
    }

    /// The period that is under way is cut short, if it would last longer than a new one.
    pub(super) fn set_period(&mut self, period: Duration) {
        self.period = period;
        let ends = [self.due, clock::deadline_after(period)];
        self.due = ends.into_iter().flatten().min();
    }

    /// The previous governor stays if the new one cannot start.
    pub(super) fn set_governor(&mut self, mut governed: Governed) -> Result<(), Error> {
        let cores = self.runtime.cores().to_vec();
        let previous = self.dismiss_governor();
        let outcome = governed.start(&cores);
        self.governed = match outcome {
            Ok(()) => Some(governed),
            Err(_) => previous.and_then(|mut previous| {
                let restarted = previous.start(&cores);
                let restarted = restarted.inspect_err(|error| self.runtime.shared().report(error));
                restarted.ok().map(|()| previous)
            }),
        };
        self.govern();
        outcome
    }

    pub(super) fn dismiss_governor(&mut self) -> Option<Governed> {
        let mut governed = self.governed.take()?;
        if let Err(error) = governed.stop() {
            self.runtime.shared().report(&error);
        }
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
