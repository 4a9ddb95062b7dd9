//! The changes that a device was asked for, and what a read may find after them.
//!
//! A change *hides* an earlier one that had ended before it began, from the reads that begin after it has
//! succeeded. A read may find any change that is not hidden from it, and any mixture of those. A change
//! that a crash may have lost hides nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::ops::Range;
use std::time::Duration;

/// Orders the beginnings and the ends of requests.
pub(super) type Tick = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Write,
    WriteZeroes,
    Discard,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    UnderWay,
    /// Its caller's machine has crashed.
    Abandoned,
    Failed,
    Cached,
    /// It was not durable at a crash.
    InDoubt,
    Durable,
}

struct Change {
    kind: Kind,
    fua: bool,
    sectors: Range<u64>,
    machine: usize,
    time: Duration,
    began: Tick,
    ended: Tick,
    fate: Fate,
}

impl Change {
    fn hides(&self, earlier: &Self, read_began: Tick) -> bool {
        matches!(self.fate, Fate::Cached | Fate::Durable)
            && earlier.ended < self.began
            && self.ended < read_began
    }
}

/// Fills a sector with bytes that no other change and no other sector has.
pub(super) fn stamp(change: usize, sector: u64, bytes: &mut [u8]) {
    let mut noise = fastrand::Rng::with_seed((change as u64) << 32 ^ sector);
    noise.fill(bytes);
    bytes[..8].copy_from_slice(&(change as u64).to_le_bytes());
    bytes[8..16].copy_from_slice(&sector.to_le_bytes());
}

#[derive(Default)]
pub(super) struct History {
    now: Tick,
    last_crash: Tick,
    changes: Vec<Change>,
    /// Those whose fate a flush or a crash can still alter.
    unsettled: BTreeSet<usize>,
    /// For each sector, its changes that are not hidden for good.
    sectors: BTreeMap<u64, Vec<usize>>,
    /// The beginning of each read that is under way, and its caller's machine.
    reads: BTreeMap<Tick, usize>,
    pub(super) sectors_checked: u64,
}

impl History {
    pub(super) fn tick(&mut self) -> Tick {
        self.now += 1;
        self.now
    }

    pub(super) fn begin_change(
        &mut self,
        (kind, fua): (Kind, bool),
        sectors: Range<u64>,
        machine: usize,
        time: Duration,
    ) -> usize {
        let (number, began) = (self.changes.len(), self.tick());
        for sector in sectors.clone() {
            self.forget_hidden(sector);
            self.sectors.entry(sector).or_default().push(number);
        }
        self.unsettled.insert(number);
        self.changes.push(Change {
            kind,
            fua,
            sectors,
            machine,
            time,
            began,
            ended: Tick::MAX,
            fate: Fate::UnderWay,
        });
        number
    }

    pub(super) fn end_change(&mut self, number: usize, has_succeeded: bool) {
        let (now, last_crash) = (self.tick(), self.last_crash);
        let change = &mut self.changes[number];
        change.ended = now;
        change.fate = match () {
            () if !has_succeeded => Fate::Failed,
            () if change.fua => Fate::Durable,
            // Its answer may have been on its way during the crash.
            () if change.began < last_crash => Fate::InDoubt,
            () => return change.fate = Fate::Cached,
        };
        self.unsettled.remove(&number);
    }

    /// Gives new fates to the unsettled changes that `choose` has one for.
    fn settle(&mut self, choose: impl Fn(&Change) -> Option<Fate>) {
        let (now, changes) = (self.tick(), &mut self.changes);
        self.unsettled.retain(|&number| {
            let change = &mut changes[number];
            let Some(fate) = choose(change) else {
                return true;
            };
            (change.fate, change.ended) = (fate, change.ended.min(now));
            false
        });
    }

    pub(super) fn note_flush(&mut self, began: Tick) {
        self.settle(|it| (it.fate == Fate::Cached && it.ended < began).then_some(Fate::Durable));
    }

    pub(super) fn note_lost_cache(&mut self) {
        self.last_crash = self.tick();
        self.settle(|it| (it.fate == Fate::Cached).then_some(Fate::InDoubt));
    }

    /// What a machine had asked for before it crashed can no longer land.
    pub(super) fn note_fence(&mut self, machine: usize, crashed: Tick) {
        let was_left = |began, on| on == machine && began < crashed;
        self.reads.retain(|&began, &mut on| !was_left(began, on));
        self.settle(|it| {
            (it.fate == Fate::UnderWay && was_left(it.began, it.machine)).then_some(Fate::Abandoned)
        });
    }

    fn forget_hidden(&mut self, sector: u64) {
        let oldest_read = self.reads.keys().next().copied().unwrap_or(self.now);
        let (changes, known) = (&self.changes, self.sectors.entry(sector).or_default());
        let durable = known.iter().map(|&it| &changes[it]);
        let durable = durable.filter(|it| it.fate == Fate::Durable && it.ended < oldest_read);
        if let Some(latest) = durable.max_by_key(|it| it.began) {
            known.retain(|&it| !latest.hides(&changes[it], oldest_read));
        }
    }

    pub(super) fn begin_read(&mut self, machine: usize) -> Tick {
        let began = self.tick();
        self.reads.insert(began, machine);
        began
    }

    pub(super) fn end_read(&mut self, began: Tick) {
        self.reads.remove(&began);
    }

    /// The changes that a read may find in a sector, or `None` if it may find anything.
    pub(super) fn visible(&self, sector: u64, read_began: Tick) -> Option<Vec<usize>> {
        let (known, changes) = (self.sectors.get(&sector)?, &self.changes);
        // Until one change hides it, the sector may hold what it did at first.
        let hiders = known
            .iter()
            .map(|&it| &changes[it])
            .filter(|it| matches!(it.fate, Fate::Cached | Fate::Durable) && it.ended < read_began);
        let latest = hiders.max_by_key(|it| it.began)?;
        let mut visible = known.clone();
        visible.retain(|&it| !latest.hides(&changes[it], read_began));
        let is_known = |it: &Change| it.kind != Kind::Discard && it.fate != Fate::Failed;
        let are_known = visible.iter().all(|&it| is_known(&changes[it]));
        are_known.then_some(visible)
    }

    /// The error says what was found, and what might have been.
    pub(super) fn check(
        &mut self,
        sector: u64,
        found: &[u8],
        read_began: Tick,
    ) -> Result<(), String> {
        let Some(visible) = self.visible(sector, read_began) else {
            return Ok(());
        };
        self.sectors_checked += 1;
        let contents = Vec::from_iter(
            visible
                .iter()
                .map(|&it| self.content(it, sector, found.len())),
        );
        let is_allowed = |(place, byte)| contents.iter().any(|it: &Vec<u8>| it[place] == byte);
        if contents.iter().any(|it| it == found)
            || found.iter().copied().enumerate().all(is_allowed)
        {
            return Ok(());
        }
        let mut text = format!("{}\nIt may hold only:", self.describe(found, sector));
        for number in visible {
            let _ = write!(text, "\n  request {number}: {}", self.changes[number]);
        }
        Err(text)
    }

    fn content(&self, number: usize, sector: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        if self.changes[number].kind == Kind::Write {
            stamp(number, sector, &mut bytes);
        }
        bytes
    }

    fn describe(&self, found: &[u8], sector: u64) -> String {
        let word =
            |at: usize| u64::from_le_bytes(*found[at..].first_chunk().expect("it is a sector"));
        let (number, meant_for) = (word(0) as usize, word(8));
        match self.changes.get(number) {
            _ if found.iter().all(|&it| it == 0) => "zeroes".to_owned(),
            Some(change) if found == self.content(number, meant_for, found.len()) => {
                let whose = match meant_for == sector {
                    true => "old data".to_owned(),
                    false => format!("the data of sector {meant_for}"),
                };
                format!("{whose}, from\n  request {number}: {change}")
            }
            _ => "bytes that no request wrote".to_owned(),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            sectors,
            time,
            ..
        } = self;
        let fua = if self.fua { " with FUA" } else { "" };
        let fate = match self.fate {
            Fate::UnderWay => "has not returned",
            Fate::Abandoned => "was cut off by a crash",
            Fate::Failed => "failed",
            Fate::Cached => "succeeded",
            Fate::InDoubt => "succeeded, but was not durable at a crash",
            Fate::Durable => "succeeded, and was made durable",
        };
        write!(
            f,
            "{kind:?}{fua} of sectors {sectors:?}, which began at {time:?} and {fate}"
        )
    }
}
