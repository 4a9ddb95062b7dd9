//! How many switches each step of a turn may make (invariant 8).
//!
//! A fixed number would suit either threads that run for nanoseconds or those that run for
//! milliseconds, and reading the clock costs several switches. So the clock is read after a turn
//! that ran out of credit, and the credit is scaled toward a turn of `TURN_NANOS`.

use std::cell::Cell;
use std::time::Instant;

use crate::sys::clock;

const MOST_CREDIT: u32 = 256;
const TURN_NANOS: u64 = 100_000;
const TELL_EVERY_NANOS: u64 = 1_000_000;

pub(super) struct Pace {
    credit: Cell<u32>,
    has_run_out: Cell<bool>,
    measured_from: Cell<Instant>,
    untold_nanos: Cell<u64>,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self {
            credit: Cell::new(1),
            has_run_out: Cell::new(false),
            measured_from: Cell::new(clock::now()),
            untold_nanos: Cell::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn credit(&self) -> u32 {
        self.credit.get()
    }

    #[inline(always)]
    pub(super) fn end_step(&self, has_credit_left: bool) {
        if !has_credit_left {
            self.has_run_out.set(true);
        }
    }

    /// Returns the time, about once in each millisecond of turns that have run out.
    #[inline(always)]
    pub(super) fn end_turn(&self) -> Option<Instant> {
        self.has_run_out.get().then_some(())?;
        self.has_run_out.set(false);
        let now = clock::now();
        let took = now - self.measured_from.replace(now);
        let took = took.as_secs().min(60) * 1_000_000_000 + u64::from(took.subsec_nanos());
        self.adjust(took);
        self.untold_nanos.update(|nanos| nanos + took);
        (self.untold_nanos.get() >= TELL_EVERY_NANOS).then(|| {
            self.untold_nanos.set(0);
            now
        })
    }

    #[inline(always)]
    fn adjust(&self, took: u64) {
        let credit = self.credit.get();
        if took < TURN_NANOS / 2 {
            self.credit.set(MOST_CREDIT.min(credit * 2));
        } else if took > TURN_NANOS {
            let scaled = u64::from(credit) * TURN_NANOS / took;
            self.credit.set((scaled as u32).max(1));
        }
    }

    pub(super) fn set_credit(&self, credit: u32) {
        self.credit.set(credit);
    }

    /// Idle time is no part of a turn.
    pub(super) fn note_idle(&self, now: Instant) {
        self.measured_from.set(now);
    }

    /// What comes after a sleep may be unlike what came before it.
    pub(super) fn start_over(&self, now: Instant) {
        self.credit.set(1);
        self.note_idle(now);
    }
}
