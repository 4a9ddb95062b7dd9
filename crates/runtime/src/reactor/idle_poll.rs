//! How long an idle reactor polls before it sleeps.
//!
//! A sleeping reactor's virtual CPU halts, and a hypervisor that is short of CPUs may then take
//! milliseconds to run it again. Reactors that feed one another would pay that at every pause. So a
//! reactor whose wake has come late polls for longer, until it finds that the polling is wasted.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A wake that takes longer than this has waited for a CPU.
const LATE: Duration = Duration::from_micros(500);
const LONGEST: Duration = Duration::from_millis(10);

/// A sleep is worth avoiding if the reactor would poll for at most this many times what it cost.
const WORTH: u32 = 4;

#[derive(Default)]
pub(super) struct ExtraPolling(Cell<Duration>);

impl ExtraPolling {
    pub(super) fn get(&self) -> Duration {
        self.0.get()
    }

    /// Follows a sleep of a reactor that has had no work since `idle_since`.
    pub(super) fn note_sleep(&self, idle_since: Instant, rung_at: Option<Instant>, now: Instant) {
        let would_help = rung_at.and_then(|rung_at| {
            let lateness = now.saturating_duration_since(rung_at);
            let worth = LONGEST.min(lateness * WORTH);
            (lateness > LATE && rung_at > idle_since && rung_at - idle_since < worth)
                .then_some(worth)
        });
        let halved = self.get() / 2;
        self.0
            .set(would_help.map_or(halved, |worth| worth.max(self.get())));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_a_late_wake_after_a_short_pause_lengthens_the_polling() {
        let _limit = rmi_testkit::time_limit();
        let (start, micros) = (Instant::now(), Duration::from_micros);
        let after = |pause, lateness| {
            let (extra, rung_at) = (ExtraPolling::default(), start + micros(pause));
            extra.note_sleep(start, Some(rung_at), rung_at + micros(lateness));
            extra.get()
        };
        assert_eq!(after(100, 1000), micros(4000));
        assert_eq!(after(100, 1_000_000), LONGEST);
        assert_eq!(after(100, 80), Duration::ZERO);
        assert_eq!(after(100_000, 1000), Duration::ZERO);
    }

    #[test]
    fn polling_that_ends_in_sleep_dies_away() {
        let _limit = rmi_testkit::time_limit();
        let (extra, now) = (ExtraPolling(Cell::new(LONGEST)), Instant::now());
        let wasted = (0..100).map(|_| (extra.get(), extra.note_sleep(now, None, now)).0);
        assert!(wasted.sum::<Duration>() <= 2 * LONGEST);
        assert_eq!(extra.get(), Duration::ZERO);
    }
}
