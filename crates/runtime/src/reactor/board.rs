//! What reactors publish for balancing: their loads, and whether they are asking for tasks.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_utils::CachePadded;

struct Row {
    /// Threads and waiting tasks.
    load: AtomicUsize,
    is_asking: AtomicBool,
}

/// Everything here is advice: a stale reading costs balance, never a task.
pub(crate) struct Board {
    rows: Box<[CachePadded<Row>]>,
    /// At least the number of reactors that are asking, so that busy ones check one word.
    askers: CachePadded<AtomicUsize>,
    turn: CachePadded<AtomicUsize>,
}

impl Board {
    /// Every reactor starts out asking.
    pub(crate) fn new(reactors: usize) -> Self {
        let row = |_| Row {
            load: AtomicUsize::new(0),
            is_asking: AtomicBool::new(true),
        };
        Self {
            rows: (0..reactors).map(row).map(CachePadded::new).collect(),
            askers: CachePadded::new(AtomicUsize::new(reactors)),
            turn: CachePadded::default(),
        }
    }

    #[inline(always)]
    pub(super) fn publish(&self, reactor: usize, load: usize) {
        self.rows[reactor].load.store(load, Relaxed);
    }

    pub(super) fn ask(&self, reactor: usize) {
        self.askers.fetch_add(1, AcqRel);
        self.rows[reactor].is_asking.swap(true, AcqRel);
    }

    /// Ends a reactor's request, and says whether it had one.
    pub(super) fn take_request(&self, reactor: usize) -> bool {
        let is_asking = &self.rows[reactor].is_asking;
        let was_asking = is_asking.load(Relaxed) && is_asking.swap(false, AcqRel);
        if was_asking {
            self.askers.fetch_sub(1, AcqRel);
        }
        was_asking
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

    pub(super) fn lightest_besides(&self, reactor: usize) -> Option<(usize, usize)> {
        self.lightest(|index, _| index != reactor)
    }

    /// Takes the request of the least loaded asker, if its load is under `below`. The caller must
    /// send it a task.
    pub(super) fn answer(&self, giver: Option<usize>, below: usize) -> Option<usize> {
        let is_asking = |index, row: &Row| Some(index) != giver && row.is_asking.load(Relaxed);
        let (asker, load) = self.lightest(is_asking)?;
        (load < below && self.take_request(asker)).then_some(asker)
    }

    /// The reactor for a task from outside: one that asks, or else each in turn.
    pub(crate) fn place_from_outside(&self) -> usize {
        let asker = self.has_askers().then(|| self.answer(None, usize::MAX));
        let in_turn = || self.turn.fetch_add(1, Relaxed) % self.rows.len();
        asker.flatten().unwrap_or_else(in_turn)
    }
}
