//! A sender's part of its peer's budget: what one channel has been granted, and has used.

use std::cell::Cell;
use std::rc::Rc;

use rmi_runtime::raw::waiting::{Monitor, Wait};

use super::gate::Gate;
use crate::types::packet::lead;
use crate::types::{Result, stand_in};

/// Both counts run from the start of the conversation, and wrap.
pub(super) struct Allowance {
    granted: Cell<u32>,
    used: Cell<u32>,
    is_gone: Cell<bool>,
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
            self.wake();
        }
    }

    /// Gives up what is left beyond `kept`, as after a long message that was withdrawn.
    pub(super) fn take_surplus(&self, kept: usize) -> Option<u32> {
        let surplus = self.left().saturating_sub(kept) as u32;
        (surplus > 0 && !self.turnstile.is_in_use()).then(|| {
            self.used.set(self.used.get().wrapping_add(surplus));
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
