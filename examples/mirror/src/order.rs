//! Overlapping changes take turns, so that both copies see them in one order.

use std::ops::Range;

use rmi::sync::{Condvar, Mutex};

#[derive(Default)]
pub struct Order {
    line: Mutex<Line>,
    moved: Condvar,
}

/// The ranges that have a turn or wait for one, by ticket.
#[derive(Default)]
struct Line {
    ranges: Vec<(u64, Range<u64>)>,
    tickets: u64,
}

/// The turn lasts until this is dropped.
pub struct Turn<'a>(&'a Order, u64);

impl Order {
    /// Parks until every earlier turn that overlaps `range` has ended.
    pub fn wait_for_turn(&self, range: Range<u64>) -> Turn<'_> {
        let mut line = self.line.lock();
        line.tickets += 1;
        let ticket = line.tickets;
        line.ranges.push((ticket, range.clone()));
        self.moved.wait_while(&mut line, |line| {
            let mut earlier = line.ranges.iter().take_while(|(it, _)| *it < ticket);
            earlier.any(|(_, other)| other.start < range.end && range.start < other.end)
        });
        Turn(self, ticket)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0
            .line
            .lock()
            .ranges
            .retain(|(ticket, _)| *ticket != self.1);
        self.0.moved.notify_all();
    }
}
