//! A sender's part of its peer's budget: what one channel has been granted, and has used.

use std::cell::Cell;
use std::rc::Rc;

use rmi_runtime::raw::waiting::{Monitor, Wait};

use super::gate::Gate;
use crate::types::packet::lead;
use crate::types::{Result, stand_in};

const MOST_STALLED_TICKS: u32 = 10;

/// Both counts run from the start of the conversation, and wrap.
pub(super) struct Allowance {
    granted: Cell<u32>,
    used: Cell<u32>,
    is_gone: Cell<bool>,
    /// For how long a sender has waited with no grant.
    stalled_ticks: Cell<u32>,
    /// One sender at a time waits for a grant, so that short messages cannot starve a long one.
    turnstile: Rc<Gate>,
    line: Monitor<()>,
}

/// A part of an allowance, which comes back if this is dropped before its message has begun.
pub(super) struct Spent(Rc<Allowance>, u32);

impl Allowance {
    pub(super) fn new() -> Rc<Self> {
        Rc::new(Self {
            granted: Cell::new(0),
            used: Cell::new(0),
            is_gone: Cell::new(false),
            stalled_ticks: Cell::new(0),
            turnstile: Gate::new(1),
            line: Monitor::new(()),
        })
    }

    #[inline]
    fn left(&self) -> usize {
        self.granted.get().wrapping_sub(self.used.get()) as usize
    }

    /// The receiver counts it from now on.
    #[inline]
    pub(super) fn try_use(&self, cost: usize) -> bool {
        let may = cost <= self.left() && !self.turnstile.is_in_use();
        self.used.set(
            self.used
                .get()
                .wrapping_add(if may { cost as u32 } else { 0 }),
        );
        may
    }

    #[inline]
    pub(super) fn try_take(self: &Rc<Self>, cost: usize) -> Option<Spent> {
        self.try_use(cost)
            .then(|| Spent(Rc::clone(self), cost as u32))
    }

    /// Parks until enough has been granted, or the channel has gone. It has `ask` send the total it needs.
    pub(super) fn take(
        self: &Rc<Self>,
        cost: usize,
        wait: &Wait,
        ask: impl Fn(u32),
    ) -> Result<Spent> {
        let _turn = self.turnstile.pass(1, wait)?;
        let mut asked = None;
        while self.left() < cost && !self.is_gone.get() {
            let total = self.used.get().wrapping_add(cost as u32);
            if asked.replace(total) != Some(total) {
                ask(total);
            }
            stand_in(&self.line, wait, |()| true)?;
        }
        self.used.set(self.used.get().wrapping_add(cost as u32));
        Ok(Spent(Rc::clone(self), cost as u32))
    }

    /// A probe may repeat an older total.
    pub(super) fn note_grant(&self, total: u32) {
        if lead(total, self.granted.get()).is_some() {
            self.granted.set(total);
            self.stalled_ticks.set(0);
            self.wake();
        }
    }

    /// Gives up what is left beyond `kept`, as after a long message that was withdrawn. Call it on each tick.
    ///
    /// A sender that waits keeps it, unless no grant has come for a while: that surplus may be what fills the
    /// receiver's budget.
    pub(super) fn take_surplus(&self, kept: usize) -> Option<u32> {
        let is_awaited = self.turnstile.is_in_use();
        self.stalled_ticks.set(if is_awaited {
            self.stalled_ticks.get().saturating_add(1)
        } else {
            0
        });
        let surplus = self.left().saturating_sub(kept) as u32;
        (surplus > 0 && (!is_awaited || self.stalled_ticks.get() > MOST_STALLED_TICKS)).then(|| {
            self.used.set(self.used.get().wrapping_add(surplus));
            self.wake();
            surplus
        })
    }

    pub(super) fn remove(&self) {
        self.is_gone.set(true);
        self.wake();
    }

    fn wake(&self) {
        if self.turnstile.is_in_use() {
            self.line.lock().wake_all(0);
        }
    }
}

impl Spent {
    /// The receiver counts it from now on.
    #[inline]
    pub(super) fn hand_over(mut self) {
        self.1 = 0;
    }
}

impl Drop for Spent {
    #[inline]
    fn drop(&mut self) {
        if self.1 > 0 {
            self.0.used.set(self.0.used.get().wrapping_sub(self.1));
            self.0.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn a_sender_whose_own_unused_grant_fills_the_budget_gives_it_back_and_asks_for_all_it_needs() {
        let _limit = rmi_testkit::time_limit();
        rmi_runtime::Runtime::new().unwrap().block_on(|| {
            let (allowance, asked) = (Allowance::new(), Rc::new(RefCell::new(Vec::new())));
            allowance.note_grant(200);
            let (own, log) = (Rc::clone(&allowance), Rc::clone(&asked));
            let sender = rmi_runtime::spawn_local(move || {
                own.take(300, &Wait::new(&"a test"), |total| {
                    log.borrow_mut().push(total)
                })
                .unwrap()
                .hand_over();
            });
            let until_asked = |count: usize| {
                while asked.borrow().len() < count {
                    rmi_runtime::yield_now();
                }
            };
            until_asked(1);
            assert_eq!(
                (0..=MOST_STALLED_TICKS).find_map(|_| allowance.take_surplus(10)),
                Some(190)
            );
            until_asked(2);
            assert_eq!(*asked.borrow(), [300, 490]);
            allowance.note_grant(490);
            sender.join().unwrap();
        });
    }
}
