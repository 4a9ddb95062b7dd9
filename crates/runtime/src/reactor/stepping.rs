//! A reactor's loop, one turn at a time, for the simulator.

use std::time::Instant;

use super::Reactor;
use crate::switch::context;
use crate::sys::clock;

/// How a turn ended.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Worked,
    /// It would sleep, at most until then.
    Sleeps(Option<Instant>),
    /// A poller would keep it awake. Its next timer is due then.
    Spins(Option<Instant>),
    Stopped,
}

impl Reactor {
    /// Takes a turn in which each part may switch `credit` times, and a thread yields at the blocking
    /// call after its first `calls`. A real turn can end at any of those points too.
    pub(crate) fn step(&self, credit: u32, calls: u32) -> Step {
        self.core.mailbox().end_doze();
        self.core.simulated_calls.set(Some(calls));
        self.pace.set_credit(credit);
        self.resume_idle();
        self.note_time(clock::now());
        let mut step = Step::Worked;
        self.enter_briefly(|| {
            step = match self.turn_and_rest() {
                None => Step::Stopped,
                Some(true) => Step::Worked,
                Some(false) => self
                    .idle
                    .doze
                    .get()
                    .map_or(Step::Spins(self.core.next_deadline()), Step::Sleeps),
            };
            if let Step::Spins(_) = step {
                self.doze();
            }
        });
        if let Step::Stopped = step {
            self.pollers.clear();
        }
        step
    }

    fn enter_briefly(&self, run: impl FnOnce()) {
        self.as_current(|| context::enter_unbiased(&self.core, run));
    }

    pub(super) fn doze(&self) {
        self.core
            .mailbox()
            .begin_doze(|| self.backlog.has_inbound());
    }

    /// Whether anyone has brought work since its last step, in which it had none.
    pub(crate) fn is_roused(&self) -> bool {
        !self.core.mailbox().is_asleep()
    }

    pub(crate) fn answer_inspections(&self) {
        self.enter_briefly(|| {
            while let Some(inspection) = self.shared().doors[self.index].inspections.pop() {
                self.inspect(inspection);
            }
        });
    }
}
