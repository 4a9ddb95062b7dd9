//! The rate limiter.
//!
//! It keeps two running totals: the units that time has earned, and those that callers have claimed. A
//! caller adds its claim, and sleeps until the earnings have caught up with that total. So callers are
//! served in order, and one that wakes late costs the others nothing.

use std::fmt;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Monitor, note_failed_try, spend};
use rmi_runtime::{CancelToken, Error, now};

/// Totals are in billionths of a unit, so that a rate is what one nanosecond earns.
const SCALE: u128 = 1_000_000_000;

/// A sleeper looks this often whether the rate has changed.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

struct Account {
    per_second: u64,
    burst: Option<u64>,
    earned: u128,
    claimed: u128,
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

    fn time_until(&self, total: u128) -> Duration {
        let missing = total.saturating_sub(self.earned);
        let nanos = missing.div_ceil(self.per_second.into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

/// Holds work to a rate, in any unit: requests, bytes or stripes. Callers are served in order.
///
/// While it is unused it saves up a *burst*, which is a tenth of a second's worth by default. A request
/// may be larger than that. Only [`acquire`](Self::acquire) parks.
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
    /// `Cancelled` if the caller's token is cancelled while it has to wait. Its units come back only if
    /// nobody is in line behind it.
    #[track_caller]
    pub fn acquire(&self, units: u64) -> Result<(), Error> {
        spend(1);
        let claim = u128::from(units) * SCALE;
        let (total, mut left) = self.update(|account| {
            account.claimed += claim;
            (account.claimed, account.time_until(account.claimed))
        });
        while units > 0 && !left.is_zero() {
            if CancelToken::current().wait_timeout(left.min(LONGEST_SLEEP)) {
                let mut account = self.0.lock();
                if account.claimed == total {
                    account.claimed -= claim;
                }
                return Err(Error::Cancelled);
            }
            left = self.update(|account| account.time_until(total));
        }
        Ok(())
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
