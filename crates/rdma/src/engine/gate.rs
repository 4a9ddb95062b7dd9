//! The window of one tag on one channel, where senders park.

use std::cell::Cell;
use std::rc::Rc;

use rmi_runtime::raw::waiting::{Monitor, Wait};

use crate::types::{Result, stand_in};

pub(super) struct Gate {
    window: usize,
    /// Any message may pass while this is below the window, so that one longer than it can too.
    charged: Cell<usize>,
    is_gone: Cell<bool>,
    waiters: Cell<usize>,
    line: Monitor<()>,
}

/// A part of a window, which is refunded when this is dropped.
pub(super) struct Charge(Rc<Gate>, usize);

impl Gate {
    pub(super) fn new(window: usize) -> Rc<Self> {
        Rc::new(Self {
            window,
            charged: Cell::new(0),
            is_gone: Cell::new(false),
            waiters: Cell::new(0),
            line: Monitor::new(()),
        })
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.charged.get() > 0 || self.waiters.get() > 0
    }

    pub(super) fn is_charged(&self) -> bool {
        self.charged.get() > 0
    }

    fn is_shut(&self) -> bool {
        self.charged.get() >= self.window && !self.is_gone.get()
    }

    pub(super) fn would_park(&self) -> bool {
        self.is_shut() || self.waiters.get() > 0
    }

    /// The receiver refunds it.
    #[inline]
    pub(super) fn charge(&self, cost: usize) {
        self.charged.set(self.charged.get() + cost);
    }

    /// Parks until there is room, or the channel has gone.
    #[inline]
    pub(super) fn pass(self: &Rc<Self>, cost: usize, wait: &Wait) -> Result<Charge> {
        // A newcomer stands behind those who wait, so that none waits for ever.
        let mut is_behind = self.waiters.get() > 0;
        while self.is_shut() || is_behind {
            self.waiters.set(self.waiters.get() + 1);
            let waited = stand_in(&self.line, wait, |()| true);
            self.waiters.set(self.waiters.get() - 1);
            waited.inspect_err(|_| self.call_next())?;
            is_behind = false;
        }
        self.charge(cost);
        self.call_next();
        Ok(Charge(Rc::clone(self), cost))
    }

    /// Each waiter that passes calls the next.
    fn call_next(&self) {
        if self.waiters.get() > 0 && !self.is_shut() {
            self.line.lock().wake_one(0, 0);
        }
    }

    /// `None` means that more is refunded than was charged.
    pub(super) fn refund(&self, cost: usize) -> Option<()> {
        self.charged.set(self.charged.get().checked_sub(cost)?);
        self.call_next();
        Some(())
    }

    pub(super) fn remove(&self) {
        self.is_gone.set(true);
        self.call_next();
    }
}

impl Charge {
    /// Leaves the refund to the receiver.
    pub(super) fn hand_over(mut self) {
        self.1 = 0;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.1 > 0 {
            self.0.refund(self.1);
        }
    }
}
