//! The barrier.

use std::fmt;
use std::time::{Duration, Instant};

use rmi_runtime::const_fn;
use rmi_runtime::raw::waiting::{Monitor, Wait, assert_may_park, deadline_after, now, spend};

/// Lets a fixed number of threads wait for each other, round after round, as `std::sync::Barrier`.
///
/// ```
/// let barrier = rmi_sync::Barrier::new(2);
/// std::thread::scope(|s| {
///     let other = s.spawn(|| barrier.wait().is_leader());
///     assert_ne!(barrier.wait().is_leader(), other.join().unwrap());
/// });
/// ```
pub struct Barrier {
    parties: usize,
    round: Monitor<Round>,
}

struct Round {
    number: u64,
    arrived: usize,
}

/// What [`Barrier::wait`] returns.
#[derive(Debug)]
pub struct BarrierWaitResult(bool);

impl BarrierWaitResult {
    /// True for one thread of each round.
    pub fn is_leader(&self) -> bool {
        self.0
    }
}

impl Barrier {
    const_fn! {
        /// A barrier that opens each time that `parties` threads are waiting.
        pub fn new(parties: usize) -> Self {
            Self { parties, round: Monitor::new(Round { number: 0, arrived: 0 }) }
        }
    }

    /// Parks until all parties have arrived.
    #[track_caller]
    pub fn wait(&self) -> BarrierWaitResult {
        self.wait_until(None).expect("the wait has no deadline")
    }

    /// Parks like [`wait`](Self::wait), for at most `timeout`. A caller that times out no longer
    /// counts as having arrived.
    #[track_caller]
    pub fn wait_timeout(&self, timeout: Duration) -> Option<BarrierWaitResult> {
        self.wait_until(deadline_after(timeout))
    }

    /// Arrives only if that opens the barrier. Never parks.
    pub fn try_wait(&self) -> Option<BarrierWaitResult> {
        self.arrive(&Wait::new(&"Barrier::wait").until(Some(now())))
    }

    #[track_caller]
    fn wait_until(&self, deadline: Option<Instant>) -> Option<BarrierWaitResult> {
        let wait = Wait::new(&"Barrier::wait").until(deadline);
        assert_may_park(&wait);
        spend(1);
        self.arrive(&wait)
    }

    fn arrive(&self, wait: &Wait) -> Option<BarrierWaitResult> {
        let mut round = self.round.lock();
        let number = round.number;
        if round.arrived + 1 >= self.parties {
            (round.number, round.arrived) = (number + 1, 0);
            round.wake_all(0);
            return Some(BarrierWaitResult(true));
        }
        round.arrived += 1;
        if round.wait(0, 0, wait).is_none() {
            let mut round = self.round.lock();
            if round.number == number {
                round.arrived -= 1;
                return None;
            }
        }
        Some(BarrierWaitResult(false))
    }
}

impl fmt::Debug for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Barrier")
            .field("parties", &self.parties)
            .finish_non_exhaustive()
    }
}
