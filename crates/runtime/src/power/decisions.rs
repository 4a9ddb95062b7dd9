//! What a scheduler answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// What is to hold until the next period. A group that is not named stays where it is, and a core
/// that is not named is awake and at full speed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decisions {
    moves: BTreeMap<u64, usize>,
    asleep: BTreeSet<usize>,
    speeds: BTreeMap<usize, u8>,
    wake_latency: Option<Duration>,
}

impl Decisions {
    /// No change of place, and no saving.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves the group with this id.
    pub fn move_group(&mut self, group: u64, reactor: usize) -> &mut Self {
        self.moves.insert(group, reactor);
        self
    }

    /// Puts a core to sleep: it gets new tasks only while the awake ones have no room, and rests
    /// whenever it is idle. Its threads and groups still run.
    pub fn sleep(&mut self, reactor: usize) -> &mut Self {
        self.asleep.insert(reactor);
        self
    }

    /// Asks the governor, if there is one, for at least this percentage of a core's top frequency.
    pub fn set_speed(&mut self, reactor: usize, percent: u8) -> &mut Self {
        self.speeds.insert(reactor, percent.min(100));
        self
    }

    /// Lets idle cores rest though they are awake, and lets idle groups be skipped, for at most
    /// `latency` at a time. Without this only sleeping cores do so, for at most a millisecond.
    pub fn rest(&mut self, latency: Duration) -> &mut Self {
        self.wake_latency = Some(latency).filter(|latency| !latency.is_zero());
        self
    }

    /// Each group that is to move, and its new reactor.
    pub fn moves(&self) -> impl Iterator<Item = (u64, usize)> + '_ {
        self.moves.iter().map(|(&group, &reactor)| (group, reactor))
    }

    /// Whether a core is to sleep.
    pub fn is_asleep(&self, reactor: usize) -> bool {
        self.asleep.contains(&reactor)
    }

    /// A core's speed, in percent.
    pub fn speed(&self, reactor: usize) -> u8 {
        self.speeds.get(&reactor).copied().unwrap_or(100)
    }

    /// What [`rest`](Self::rest) was given.
    pub fn wake_latency(&self) -> Option<Duration> {
        self.wake_latency
    }

    /// The highest reactor that is named.
    pub(super) fn last_reactor(&self) -> Option<usize> {
        let named = self
            .moves
            .values()
            .chain(&self.asleep)
            .chain(self.speeds.keys());
        named.max().copied()
    }
}
