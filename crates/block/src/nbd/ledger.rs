//! What one connection has in flight, and when it must wait.
//!
//! A connection has a small allowance of its own, so its small requests advance whatever other
//! clients do. For more it borrows from the server. A client that sits on borrowed memory while
//! others wait for it is dropped.

use std::cell::Cell;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rmi_io::IoBuf;
use rmi_runtime::raw::{Monitor, Wait, now};

use super::shared::{LONGEST_PAYLOAD, Shared};

const ALLOWANCE: usize = 256 << 10;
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

pub(super) struct Ledger {
    requests: Cell<usize>,
    own: Cell<usize>,
    borrowed: Cell<usize>,
    is_waiting_to_borrow: Cell<bool>,
    released: Monitor<()>,
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self {
            requests: Cell::new(0),
            own: Cell::new(0),
            borrowed: Cell::new(0),
            is_waiting_to_borrow: Cell::new(false),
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
            if self.requests.get() < server.limits.requests_per_connection
                && let Some(charge) = self.find_memory(server, bytes)
            {
                self.requests.update(|requests| requests + 1);
                return charge;
            }
            self.released
                .lock()
                .wait(0, 0, &Wait::new(&"the replies to earlier NBD requests"));
        }
    }

    /// `None` if the connection has to give something back first.
    fn find_memory(&self, server: &Shared, bytes: usize) -> Option<Charge> {
        if self.own.get() + bytes <= ALLOWANCE {
            self.own.update(|own| own + bytes);
            return Some(Charge::Own(bytes));
        }
        if self.borrowed.get() + bytes > MOST_BORROWED {
            return None;
        }
        match server.memory.try_acquire_many(bytes) {
            Some(permits) => permits.forget(),
            None if bytes <= ALLOWANCE => return None,
            None => {
                server.waiting_for_memory.fetch_add(1, Relaxed);
                self.is_waiting_to_borrow.set(true);
                server.memory.acquire_many(bytes).forget();
                self.is_waiting_to_borrow.set(false);
                server.waiting_for_memory.fetch_sub(1, Relaxed);
            }
        }
        self.borrowed.update(|borrowed| borrowed + bytes);
        Some(Charge::Borrowed(bytes))
    }

    pub(super) fn release(&self, server: &Shared, charge: Charge) {
        match charge {
            Charge::Own(bytes) => self.own.update(|own| own - bytes),
            Charge::Borrowed(bytes) => {
                self.borrowed.update(|borrowed| borrowed - bytes);
                server.memory.add_permits(bytes);
            }
        }
        self.requests.update(|requests| requests - 1);
        self.released.lock().wake_all(0);
    }

    /// Fails if `transfer` is too slow, and somebody is waiting for this connection.
    pub(super) fn check_pace(&self, server: &Shared, transfer: &Transfer) -> io::Result<()> {
        let own_wait = usize::from(self.is_waiting_to_borrow.get());
        let is_wanted =
            self.borrowed.get() > 0 && server.waiting_for_memory.load(Relaxed) > own_wait;
        let cause = match server.stop.is_cancelled() {
            true => "the server was stopping",
            false if is_wanted => "others waited for its memory",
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
