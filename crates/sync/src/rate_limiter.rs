//! The rate limiter.
//!
//! It keeps two running totals: the units that time has earned, and those that callers have claimed. A
//! caller adds its claim, and sleeps until the earnings have caught up with that total. So callers are
//! served in order, and one that wakes late costs the others nothing.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Monitor, note_failed_try, spend};
use rmi_runtime::{CancelToken, Error, now};

/// Totals are in billionths of a unit, so that a rate is what one nanosecond earns.
const SCALE: u128 = 1_000_000_000;

/// A sleeper looks this often whether the rate has changed, or one ahead of it has left.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

struct Account {
    per_second: u64,
    burst: Option<u64>,
    earned: u128,
    claimed: u128,
    /// Those who wait, oldest first: each one's ticket, and the total with its claim.
    line: VecDeque<(u64, u128)>,
    tickets: u64,
    /// The time up to which `earned` counts. Until the first use it is `None`, and the burst is whole.
    counted_at: Option<Instant>,
}

impl Account {
    fn burst(&self) -> u64 {
        self.burst.unwrap_or(self.per_second.div_ceil(10))
    }

    fn earn(&mut self, now: Instant) {
        let since = |then| now.saturating_duration_since(then).as_nanos();
        let gain = self.counted_at.map_or(u128::MAX, |then| {
            since(then).saturating_mul(self.per_second.into())
        });
        let most = self.claimed + u128::from(self.burst()) * SCALE;
        self.earned = self.earned.saturating_add(gain).min(most);
        self.counted_at = self.counted_at.max(Some(now));
    }

    /// Returns a ticket if the caller has to wait.
    fn claim(&mut self, claim: u128) -> Option<u64> {
        self.claimed += claim;
        (claim > 0 && self.claimed > self.earned).then(|| {
            self.tickets += 1;
            self.line.push_back((self.tickets, self.claimed));
            self.tickets
        })
    }

    fn place_of(&self, ticket: u64) -> usize {
        self.line.partition_point(|it| it.0 < ticket)
    }

    /// Leaves the line if the claim has been earned. The error is the time until then.
    fn redeem(&mut self, ticket: u64) -> Result<(), Duration> {
        let place = self.place_of(ticket);
        let missing = self.line[place].1.saturating_sub(self.earned);
        if missing == 0 {
            self.line.remove(place);
            return Ok(());
        }
        let nanos = missing.div_ceil(self.per_second.into());
        Err(Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
    }

    /// Takes back a claim that has not been earned. Of what it had earned, a burst passes to those behind.
    fn withdraw(&mut self, ticket: u64, claim: u128) {
        let place = self.place_of(ticket);
        self.line.range_mut(place..).for_each(|it| it.1 -= claim);
        self.claimed -= claim;
        let most = self.line[place].1 + u128::from(self.burst()) * SCALE;
        self.earned = self.earned.min(most);
        self.line.remove(place);
    }
}

/// Holds work to a rate, in any unit: requests, bytes or stripes. Callers are served in order.
///
/// While it is unused it saves up a *burst*, which is a tenth of a second's worth by default. Only
/// [`acquire`](Self::acquire) parks, and only that can take more than a burst at once.
///
/// ```
/// let rebuild = rmi_sync::RateLimiter::new(50 << 20); // 50 MiB a second
/// for _stripe in 0..8 {
///     rebuild.acquire(1 << 20)?;
/// }
/// # Ok::<(), rmi_runtime::Error>(())
/// ```
pub struct RateLimiter(Monitor<Account>);

#[track_caller]
fn checked(per_second: u64) -> u64 {
    assert!(per_second > 0, "a rate must be at least 1 a second");
    per_second
}

impl RateLimiter {
    /// A limiter with its burst saved up.
    ///
    /// # Panics
    /// If `per_second` is 0.
    #[track_caller]
    pub fn new(per_second: u64) -> Self {
        Self(Monitor::new(Account {
            per_second: checked(per_second),
            burst: None,
            earned: 0,
            claimed: 0,
            line: VecDeque::new(),
            tickets: 0,
            counted_at: None,
        }))
    }

    /// Sets the most units that it saves up.
    #[must_use]
    pub fn with_burst(self, units: u64) -> Self {
        self.0.lock().burst = Some(units);
        self
    }

    /// The units in a second.
    pub fn rate(&self) -> u64 {
        self.0.lock().per_second
    }

    /// Changes the rate. Callers that are parked notice within a tenth of a second.
    ///
    /// # Panics
    /// If `per_second` is 0.
    #[track_caller]
    pub fn set_rate(&self, per_second: u64) {
        let per_second = checked(per_second);
        self.update(|account| account.per_second = per_second);
    }

    /// Parks until `units` may be used.
    ///
    /// # Errors
    /// `Cancelled` if the caller's token is cancelled while it has to wait. It has then used nothing.
    #[track_caller]
    pub fn acquire(&self, units: u64) -> Result<(), Error> {
        spend(1);
        let claim = u128::from(units) * SCALE;
        let Some(ticket) = self.update(|account| account.claim(claim)) else {
            return Ok(());
        };
        let mut is_cancelled = false;
        loop {
            let outcome = self.update(|account| {
                let outcome = account.redeem(ticket);
                if is_cancelled && outcome.is_err() {
                    account.withdraw(ticket, claim);
                }
                outcome
            });
            match outcome {
                Ok(()) => return Ok(()),
                Err(_) if is_cancelled => return Err(Error::Cancelled),
                Err(left) => {
                    is_cancelled = CancelToken::current().wait_timeout(left.min(LONGEST_SLEEP))
                }
            }
        }
    }

    /// Takes `units` if they have been saved up, and says whether they had.
    pub fn try_acquire(&self, units: u64) -> bool {
        let is_taken = self.update(|account| {
            let total = account.claimed + u128::from(units) * SCALE;
            let is_earned = total <= account.earned;
            if is_earned {
                account.claimed = total;
            }
            is_earned || units == 0
        });
        if !is_taken {
            note_failed_try(self);
        }
        is_taken
    }

    fn update<T>(&self, change: impl FnOnce(&mut Account) -> T) -> T {
        let now = now();
        let mut account = self.0.lock();
        account.earn(now);
        change(&mut account)
    }
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, burst) = {
            let account = self.0.lock();
            (account.per_second, account.burst())
        };
        f.debug_struct("RateLimiter")
            .field("rate", &rate)
            .field("burst", &burst)
            .finish()
    }
}
