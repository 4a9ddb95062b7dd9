//! What reactors publish for balancing: their loads, and whether they are asking for tasks.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::gauge::Gauge;
use crate::switch::ActiveThreads;

/// The state of a reactor that asks, and what it adds to the count of askers.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(super) enum Asker {
    Awake = 1,
    /// The scheduler has put it to sleep, so it is the last resort.
    Asleep = 1 << 32,
}

const NOBODY: usize = usize::MAX;

/// However many more parked threads one reactor has than another, they count as this many. That is
/// enough to keep long-lived threads level, and too little to outweigh real load.
const MOST_PARKED_LEAD: isize = 64;

struct Row {
    /// Threads and waiting tasks.
    load: AtomicUsize,
    threads: AtomicUsize,
    activity: AtomicU64,
    /// An [`Asker`], or 0.
    request: AtomicU64,
}

/// Everything here is advice: a stale reading costs balance, never a task.
pub(crate) struct Board {
    rows: Box<[CachePadded<Row>]>,
    pub(crate) gauges: Box<[Gauge]>,
    /// At least the sum of the requests, so that busy reactors check one word.
    askers: CachePadded<AtomicU64>,
    /// The sleeping reactor that wakes to look for tasks that are held up, or `NOBODY`.
    watcher: CachePadded<AtomicUsize>,
    turn: CachePadded<AtomicUsize>,
}

impl Board {
    /// Every reactor starts out asking.
    pub(crate) fn new(reactors: usize) -> Self {
        let row = |_| Row {
            load: AtomicUsize::new(0),
            threads: AtomicUsize::new(0),
            activity: AtomicU64::new(0),
            request: AtomicU64::new(Asker::Awake as u64),
        };
        Self {
            rows: (0..reactors).map(row).map(CachePadded::new).collect(),
            gauges: (0..reactors).map(|_| Gauge::default()).collect(),
            askers: CachePadded::new(AtomicU64::new(reactors as u64)),
            watcher: CachePadded::new(AtomicUsize::new(NOBODY)),
            turn: CachePadded::default(),
        }
    }

    #[inline(always)]
    pub(super) fn publish(
        &self,
        reactor: usize,
        load: usize,
        threads: usize,
        active: ActiveThreads,
    ) {
        let row = &self.rows[reactor];
        row.load.store(load, Relaxed);
        row.threads.store(threads, Relaxed);
        row.activity.store(active.0, Relaxed);
    }

    #[inline(always)]
    pub(super) fn publish_threads(&self, reactor: usize, threads: usize) {
        self.rows[reactor].threads.store(threads, Relaxed);
    }

    pub(crate) fn threads(&self, reactor: usize) -> usize {
        self.rows[reactor].threads.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn has_watcher(&self) -> bool {
        self.watcher.load(Relaxed) != NOBODY
    }

    pub(super) fn is_watcher(&self, reactor: usize) -> bool {
        self.watcher.load(Relaxed) == reactor
    }

    /// Fails if there is one.
    pub(super) fn appoint_watcher(&self, reactor: usize) -> bool {
        let appoint = || {
            self.watcher
                .compare_exchange(NOBODY, reactor, AcqRel, Relaxed)
        };
        !self.has_watcher() && appoint().is_ok()
    }

    /// For `reactor` only. Says whether it was the watcher.
    pub(super) fn dismiss_watcher(&self, reactor: usize) -> bool {
        self.is_watcher(reactor) && self.watcher.swap(NOBODY, AcqRel) == reactor
    }

    pub(super) fn awake_asker_besides(&self, reactor: usize) -> Option<usize> {
        let is_asking = |row: &Row| row.request.load(Relaxed) == Asker::Awake as u64;
        let any = self.askers.load(Relaxed) as u32 > 0;
        let mut others = (0..self.rows.len()).filter(|&index| index != reactor);
        any.then(|| others.find(|&index| is_asking(&self.rows[index])))?
    }

    /// The reactor has no request at present.
    pub(super) fn ask(&self, reactor: usize, asker: Asker) {
        self.askers.fetch_add(asker as u64, AcqRel);
        self.rows[reactor].request.swap(asker as u64, AcqRel);
    }

    /// Ends a reactor's request, and says whether it had one.
    pub(super) fn withdraw(&self, reactor: usize) -> bool {
        let request = &self.rows[reactor].request;
        let taken = if request.load(Relaxed) == 0 {
            0
        } else {
            request.swap(0, AcqRel)
        };
        if taken != 0 {
            self.askers.fetch_sub(taken, AcqRel);
        }
        taken != 0
    }

    #[inline(always)]
    pub(super) fn has_askers(&self) -> bool {
        self.askers.load(Relaxed) > 0
    }

    /// The least loaded of the reactors that `accept` takes, and its load.
    fn lightest(&self, accept: impl Fn(usize, &Row) -> bool) -> Option<(usize, usize)> {
        let rows = self.rows.iter().enumerate();
        rows.filter(|(index, row)| accept(*index, row))
            .map(|(index, row)| (index, row.load.load(Relaxed)))
            .min_by_key(|&(_, load)| load)
    }

    /// The other reactor that `reactor` leads by the most, if that is at least `least`, and the lead.
    /// One that is awake goes first. `active` and `parked` are the caller's own threads.
    pub(super) fn most_led_by(
        &self,
        reactor: usize,
        (active, parked): (usize, usize),
        least: usize,
        age: Duration,
    ) -> Option<(usize, usize)> {
        let lead_over = |row: &Row| {
            let its_active = ActiveThreads(row.activity.load(Relaxed)).at(age);
            let its_parked = row.threads.load(Relaxed).saturating_sub(its_active);
            let its_work = row.load.load(Relaxed).saturating_sub(its_parked);
            let in_parked = parked as isize - its_parked as isize;
            let lead = in_parked.clamp(-MOST_PARKED_LEAD, MOST_PARKED_LEAD);
            usize::try_from(active as isize - its_work as isize + lead).ok()
        };
        [false, true].into_iter().find_map(|is_asleep| {
            let is_candidate =
                |&index: &usize| index != reactor && self.gauges[index].is_asleep() == is_asleep;
            let others = (0..self.rows.len()).rev().filter(is_candidate);
            let leads = others.filter_map(|index| Some((index, lead_over(&self.rows[index])?)));
            leads
                .max_by_key(|&(_, lead)| lead)
                .filter(|&(_, lead)| lead >= least)
        })
    }

    /// Takes the request of the least loaded asker, if its load is under `below`. The caller must
    /// send it a task. One that is asleep is taken only if the awake ones have no room.
    pub(super) fn answer(
        &self,
        giver: Option<usize>,
        below: usize,
        age: impl FnOnce() -> Duration,
    ) -> Option<usize> {
        let among = |kind: Asker| {
            self.lightest(|index, row| {
                Some(index) != giver && row.request.load(Relaxed) == kind as u64
            })
        };
        let askers = self.askers.load(Relaxed);
        let (any_awake, any_asleep) = (askers as u32 > 0, askers >= Asker::Asleep as u64);
        let (asker, load) = (any_awake.then(|| among(Asker::Awake)).flatten())
            .or_else(|| (any_asleep && self.is_full(age())).then(|| among(Asker::Asleep))?)?;
        (load < below && self.withdraw(asker)).then_some(asker)
    }

    fn is_full(&self, age: Duration) -> bool {
        let mut gauges = self.gauges.iter();
        gauges.all(|gauge| gauge.is_asleep() || gauge.is_full(age))
    }

    /// The reactor for a task from outside: one that asks, or else each awake one in turn.
    pub(crate) fn place_from_outside(&self, age: impl FnOnce() -> Duration) -> usize {
        let asker = self
            .has_askers()
            .then(|| self.answer(None, usize::MAX, age));
        asker.flatten().unwrap_or_else(|| {
            let awake = || (0..self.rows.len()).filter(|&index| !self.gauges[index].is_asleep());
            let turn = self.turn.fetch_add(1, Relaxed);
            awake().nth(turn % awake().count().max(1)).unwrap_or(0)
        })
    }
}
