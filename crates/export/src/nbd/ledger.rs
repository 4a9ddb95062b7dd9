//! What one connection has in flight, and when it must wait.
//!
//! A connection has a small allowance of its own, and borrows from the server for more. It never
//! waits for what other connections hold: when it cannot borrow, a long request passes through the
//! allowance in pieces. A client that sits on borrowed memory while others are short is dropped.

use std::cell::Cell;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rmi_io::IoBuf;
use rmi_runtime::raw::waiting::{Monitor, Wait, deadline_after, now};

use super::shared::Shared;
use crate::engine::{LONGEST_PAYLOAD, PIECE};

const ALLOWANCE: usize = PIECE;
const MOST_BORROWED: usize = 2 * LONGEST_PAYLOAD;

/// How often a transfer that is not moving is looked at.
pub(super) const GLANCE: Duration = Duration::from_millis(50);

/// One request's share, to be given back with [`Ledger::release`].
#[derive(Clone, Copy)]
#[must_use]
pub(super) enum Charge {
    Own(usize),
    Borrowed(usize),
}

impl Charge {
    /// Whether a request with `len` bytes of data has been given too little to hold them at once.
    pub(super) fn needs_pieces(self, len: usize) -> bool {
        matches!(self, Self::Own(bytes) if bytes < len)
    }
}

pub(super) struct Ledger {
    requests: Cell<usize>,
    own: Cell<usize>,
    borrowed: Cell<usize>,
    /// The server's shortages that this connection is not to blame for: its own, and those from
    /// before it began to borrow or last gave something back.
    excused_shortages: Cell<u64>,
    released: Monitor<()>,
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self {
            requests: Cell::new(0),
            own: Cell::new(0),
            borrowed: Cell::new(0),
            excused_shortages: Cell::new(0),
            released: Monitor::new(()),
        }
    }

    /// Parks until there is room for a request with `len` bytes of data.
    pub(super) fn admit(&self, server: &Shared, len: usize) -> Charge {
        // What an `IoBuf` takes.
        let bytes = if len == 0 {
            0
        } else {
            len.next_power_of_two().max(IoBuf::ALIGNMENT)
        };
        loop {
            let mut deadline = None;
            if self.requests.get() < server.limits.requests_per_connection {
                if let Some(charge) = self.find_memory(server, bytes) {
                    self.requests.update(|requests| requests + 1);
                    return charge;
                }
                // Other connections do not say when they give memory back.
                if self.may_borrow(bytes) {
                    deadline = deadline_after(GLANCE);
                }
            }
            let wait = Wait::new(&"the replies to earlier NBD requests").until(deadline);
            self.released.lock().wait(0, 0, &wait);
        }
    }

    /// `None` if the connection has to give something back first.
    fn find_memory(&self, server: &Shared, bytes: usize) -> Option<Charge> {
        if self.own.get() + bytes <= ALLOWANCE {
            self.own.update(|own| own + bytes);
            return Some(Charge::Own(bytes));
        }
        if !self.may_borrow(bytes) {
            return None;
        }
        if self.borrow(server, bytes) {
            return Some(Charge::Borrowed(bytes));
        }
        server.shortages.fetch_add(1, Relaxed);
        self.excused_shortages.update(|excused| excused + 1);
        // Pieces are the last resort, for a connection that has nothing to give back.
        (self.own.get() + self.borrowed.get() == 0).then(|| {
            self.own.set(ALLOWANCE);
            Charge::Own(ALLOWANCE)
        })
    }

    fn may_borrow(&self, bytes: usize) -> bool {
        self.borrowed.get() + bytes <= MOST_BORROWED
    }

    /// The last quarter of the server's memory is for connections that have borrowed nothing yet.
    fn borrow(&self, server: &Shared, bytes: usize) -> bool {
        if self.borrowed.get() == 0 {
            self.excuse_shortages(server);
        } else if server.engine.memory.available_permits()
            < bytes + server.limits.bytes_in_flight / 4
        {
            return false;
        }
        let Some(permits) = server.engine.memory.try_acquire_many(bytes) else {
            return false;
        };
        permits.forget();
        self.borrowed.update(|borrowed| borrowed + bytes);
        true
    }

    fn excuse_shortages(&self, server: &Shared) {
        self.excused_shortages.set(server.shortages.load(Relaxed));
    }

    pub(super) fn release(&self, server: &Shared, charge: Charge) {
        match charge {
            Charge::Own(bytes) => self.own.update(|own| own - bytes),
            Charge::Borrowed(bytes) => {
                self.borrowed.update(|borrowed| borrowed - bytes);
                server.engine.memory.add_permits(bytes);
                self.excuse_shortages(server);
            }
        }
        self.requests.update(|requests| requests - 1);
        self.released.lock().wake_all(0);
    }

    /// Fails if `transfer` is too slow, and that is at the cost of others.
    pub(super) fn check_pace(&self, server: &Shared, transfer: &Transfer) -> io::Result<()> {
        let is_wanted = self.borrowed.get() > 0
            && server.shortages.load(Relaxed) > self.excused_shortages.get();
        let cause = match server.engine.stop.is_cancelled() {
            true => "the server was stopping",
            false if is_wanted => "others were short of its memory",
            false => return Ok(()),
        };
        match transfer.lag() > server.limits.stall {
            true => Err(io::Error::other(format!(
                "it held up a transfer while {cause}"
            ))),
            false => Ok(()),
        }
    }
}

/// The progress of one request's payload, or of a run of replies.
#[derive(Default)]
pub(super) struct Transfer {
    /// A client that moves a MiB a second keeps this at the present.
    paid_until: Option<Instant>,
}

impl Transfer {
    /// Counts a call that has not finished the transfer. Speed earns no credit for a later stall.
    pub(super) fn advance(&mut self, bytes: usize) {
        let (now, earned) = (
            now(),
            Duration::from_micros((bytes as u64 * 1_000_000) >> 20),
        );
        self.paid_until = Some(self.paid_until.map_or(now, |until| now.min(until + earned)));
    }

    /// Counts a call that had no need to wait.
    pub(super) fn finish_part(&mut self, bytes: usize) {
        if self.paid_until.is_some() {
            self.advance(bytes);
        }
    }

    pub(super) fn lag(&self) -> Duration {
        self.paid_until
            .map_or(Duration::ZERO, |until| now() - until)
    }
}
