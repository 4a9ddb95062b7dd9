//! How many switches each step of a turn may make (invariant 8).
//!
//! A fixed number would suit either threads that run for nanoseconds or those that run for
//! milliseconds, and reading the clock costs several switches. So the clock is read after a turn
//! that ran out of credit, and the credit is scaled toward a turn of `TURN`.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::clock;

const MOST_CREDIT: u32 = 256;
const TURN: Duration = Duration::from_micros(100);

pub(super) struct Pace {
    credit: Cell<u32>,
    has_run_out: Cell<bool>,
    measured_from: Cell<Instant>,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self {
            credit: Cell::new(1),
            has_run_out: Cell::new(false),
            measured_from: Cell::new(clock::now()),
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

    /// Returns the time, if it has read the clock.
    #[inline(always)]
    pub(super) fn end_turn(&self) -> Option<Instant> {
        self.has_run_out.get().then(|| {
            self.has_run_out.set(false);
            let now = clock::now();
            self.adjust(now);
            now
        })
    }

    fn adjust(&self, now: Instant) {
        let took = now - self.measured_from.replace(now);
        let credit = self.credit.get();
        if took < TURN / 2 {
            self.credit.set(MOST_CREDIT.min(credit * 2));
        } else if took > TURN {
            let scaled = u128::from(credit) * TURN.as_nanos() / took.as_nanos();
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
