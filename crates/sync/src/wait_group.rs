//! The wait group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Latch, Wait, deadline_after, note_failed_try, spend};

/// Waits until all of its clones have been dropped, as `crossbeam_utils::sync::WaitGroup`.
///
/// ```
/// let group = rmi_sync::WaitGroup::new();
/// for _ in 0..4 {
///     let member = group.clone();
///     std::thread::spawn(move || drop(member));
/// }
/// group.wait();
/// ```
#[derive(Clone)]
pub struct WaitGroup(Arc<Members>);

/// Sets the latch when the last member has gone.
struct Members(Arc<Latch>);

impl Drop for Members {
    fn drop(&mut self) {
        self.0.set();
    }
}

impl WaitGroup {
    /// A group whose only member is the returned value.
    pub fn new() -> Self {
        Self(Arc::new(Members(Arc::new(Latch::new(())))))
    }

    /// Leaves the group, and parks until all other members have left.
    #[track_caller]
    pub fn wait(self) {
        self.wait_until(None);
    }

    /// Parks like [`wait`](Self::wait), for at most `timeout`.
    ///
    /// # Errors
    /// Hands the membership back if other members remain.
    #[track_caller]
    pub fn wait_timeout(self, timeout: Duration) -> Result<(), Self> {
        let rejoined = self.wait_until(deadline_after(timeout));
        rejoined.map_or(Ok(()), Self::try_wait)
    }

    /// Leaves the group if this is its last member. Never parks.
    ///
    /// # Errors
    /// Hands the membership back if other members remain.
    pub fn try_wait(self) -> Result<(), Self> {
        let others = Arc::try_unwrap(self.0).map(drop);
        others
            .inspect_err(|it| note_failed_try(&**it))
            .map_err(Self)
    }

    /// Joins the group again if it still has members at the deadline.
    #[track_caller]
    fn wait_until(self, deadline: Option<Instant>) -> Option<Self> {
        let (members, is_empty) = (Arc::downgrade(&self.0), Arc::clone(&self.0.0));
        drop(self);
        spend(1);
        let wait = Wait::new(&"WaitGroup::wait");
        is_empty.wait(&wait.until(deadline));
        members.upgrade().map(Self).or_else(|| {
            // The latch is set, or about to be, and publishes what the members wrote.
            is_empty.wait(&wait);
            None
        })
    }
}

impl Default for WaitGroup {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for WaitGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WaitGroup")
            .field("members", &Arc::strong_count(&self.0))
            .finish()
    }
}
