//! Tells a thread that spins on a `try_` call from one that merely fails many (invariant 7).
//!
//! A spinning thread fails on the same object again and again, with no switch in between. The first
//! time it must also keep that up for a while, since a burst of sends to a full queue looks the same.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::sys::clock;

/// Failures on one object, after which a thread may be spinning.
const REPEATS: u32 = 128;

/// For how much longer it must go on, unless it has been found spinning before.
const LONGEST_BURST: Duration = Duration::from_millis(5);

/// The failures of the thread that is running.
pub(crate) struct Failures {
    /// The address of an object that it has failed on, how often it has since, and the count at the
    /// latest time.
    suspect: Cell<(usize, u32, u32)>,
    repeating_since: Cell<Option<Instant>>,
}

impl Failures {
    pub(crate) const fn new() -> Self {
        Self {
            suspect: Cell::new((0, 0, 0)),
            repeating_since: Cell::new(None),
        }
    }

    /// Adds the `count`th failure since the last switch, and says whether the thread is spinning.
    pub(super) fn add(&self, count: u32, object: usize, has_spun: bool) -> bool {
        let (suspect, repeats, last_seen) = self.suspect.get();
        // As in Brent's search for a cycle, so that a loop over any number of objects is found.
        if count == 1 || count.is_power_of_two() && last_seen <= count / 2 && object != suspect {
            self.suspect.set((object, 0, count));
            self.repeating_since.set(None);
            return false;
        }
        if object != suspect {
            return false;
        }
        self.suspect
            .set((suspect, repeats.saturating_add(1), count));
        if repeats < REPEATS || !repeats.is_multiple_of(REPEATS) {
            return false;
        }
        let now = clock::now();
        let since = self.repeating_since.get().unwrap_or(now);
        self.repeating_since.set(Some(since));
        has_spun || clock::is_virtual() || now - since >= LONGEST_BURST
    }
}
