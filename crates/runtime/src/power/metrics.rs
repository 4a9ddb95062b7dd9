//! What a scheduler is told. To test one, start from `default()` and fill in the fields.

use std::sync::Arc;
use std::time::Duration;

/// Time with work, and time without.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Times {
    /// In turns, or polls, that found work.
    pub busy: Duration,
    /// For a core, all the rest, with its sleeps. For a group, its polls that found none.
    pub idle: Duration,
}

impl Times {
    /// The two times.
    pub fn new(busy: Duration, idle: Duration) -> Self {
        Self { busy, idle }
    }

    /// The busy share, from 0 to 1.
    pub fn load(&self) -> f64 {
        share(self.busy, self.busy + self.idle)
    }
}

pub(super) fn share(part: Duration, whole: Duration) -> f64 {
    match whole.is_zero() {
        true => 0.0,
        false => part.div_duration_f64(whole).min(1.0),
    }
}

/// The state of a runtime's cores and poll groups.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Metrics {
    /// How long the last period really was. Before the first has ended, what has passed of it.
    pub period: Duration,
    /// By reactor. The first is the *main* core.
    pub cores: Vec<CoreMetrics>,
    /// In the order of their ids.
    pub groups: Vec<GroupMetrics>,
}

/// One reactor, and its CPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CoreMetrics {
    /// The kernel's number for the CPU.
    pub cpu: usize,
    /// Its NUMA node.
    pub node: usize,
    /// The first CPU of its physical core, which SMT siblings share.
    pub physical_core: usize,
    /// Higher on a faster core. It has no unit, and is 0 if the kernel does not say.
    pub capacity: u64,
    /// The frequency that the governor has set, in percent of the highest.
    pub speed: u8,
    /// Whether the scheduler has put it to sleep.
    pub is_asleep: bool,
    /// Its threads and waiting tasks.
    pub threads: usize,
    /// In the last period.
    pub last: Times,
    /// The part of `last.busy` that cannot move: threads, and pollers that are in no group.
    pub last_fixed: Duration,
    /// Since the runtime's start.
    pub total: Times,
}

impl Default for CoreMetrics {
    fn default() -> Self {
        Self {
            cpu: 0,
            node: 0,
            physical_core: 0,
            capacity: 0,
            speed: 100,
            is_asleep: false,
            threads: 0,
            last: Times::default(),
            last_fixed: Duration::ZERO,
            total: Times::default(),
        }
    }
}

/// One poll group.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GroupMetrics {
    /// As [`PollGroup::id`](crate::poller::PollGroup::id) gives it.
    pub id: u64,
    /// The name that it was built with.
    pub name: Arc<str>,
    /// The reactor that has it, or that it has been sent to.
    pub reactor: usize,
    /// Where it started, or where its owner last put it.
    pub home: usize,
    /// Its mask: the reactors that it may run on, in ascending order.
    pub reactors: Arc<[usize]>,
    /// In the last period.
    pub last: Times,
    /// Since its start, or since the runtime's first scheduling call if that was later.
    pub total: Times,
    /// How often it has been polled.
    pub polls: u64,
    /// How many of the polls found work.
    pub busy_polls: u64,
    /// How often it has changed reactors.
    pub moves: u64,
    /// The time since it last arrived on a reactor.
    pub settled_for: Duration,
}
