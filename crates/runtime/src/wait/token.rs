//! Cooperative cancellation.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::any::Enrolment;
use super::caller::spend;
use super::latch::{Latch, Latched};
use super::terms::Wait;
use crate::error::Error;
use crate::sys::clock;

/// A request to stop, which threads look for. Clones are the same token.
///
/// Nothing is interrupted. Calls that mirror `std`, `parking_lot` and `crossbeam-channel` ignore
/// cancellation, since they cannot report it; `select!` can wait for a token beside them.
///
/// Every thread has a [`current`](Self::current) token, which a shutdown cancels. No method parks
/// unless it says so.
///
/// ```
/// # use rmi_runtime as rmi;
/// use rmi::{Builder, CancelToken};
/// use std::time::Duration;
///
/// rmi::Runtime::new()?.block_on(|| {
///     let token = CancelToken::new();
///     let scrubber = Builder::new().cancel_token(&token).spawn(|| {
///         while !CancelToken::current().wait_timeout(Duration::from_secs(60)) {
///             // One round of scrubbing.
///         }
///     });
///     token.cancel();
///     scrubber.unwrap().join().unwrap();
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
#[derive(Clone)]
pub struct CancelToken(Arc<TokenNode>);

pub(super) type Cancellation = Latch<Vec<Weak<TokenNode>>>;

pub(super) struct TokenNode {
    /// Guards the children.
    cancelled: Cancellation,
    /// Keeps the path from the ancestors alive.
    parent: Option<Arc<TokenNode>>,
}

impl Drop for TokenNode {
    /// Without recursion, since chains can be long and stacks are small.
    fn drop(&mut self) {
        let mut parent = self.parent.take();
        while let Some(mut node) = parent.and_then(Arc::into_inner) {
            parent = node.parent.take();
        }
    }
}

impl CancelToken {
    /// A token that only [`cancel`](Self::cancel) cancels, until a thread is given it.
    pub fn new() -> Self {
        Self::below(None)
    }

    fn below(parent: Option<Arc<TokenNode>>) -> Self {
        let cancelled = Latch::new(Vec::new());
        Self(Arc::new(TokenNode { cancelled, parent }))
    }

    #[inline]
    pub(super) fn cancellation(&self) -> &Cancellation {
        &self.0.cancelled
    }

    /// This token for a thread of another runtime, whose shutdown must not reach back to it.
    pub(crate) fn lend(&self, is_foreign: bool) -> Self {
        if is_foreign {
            self.child()
        } else {
            self.clone()
        }
    }

    /// A token that is cancelled with this one, and can also be cancelled alone. Never parks.
    #[must_use]
    pub fn child(&self) -> Self {
        let child = Self::below(Some(Arc::clone(&self.0)));
        let mut children = self.0.cancelled.lock();
        if self.is_cancelled() {
            drop(children);
            child.cancel();
        } else {
            if children.len() == children.capacity() {
                children.retain(|child| child.strong_count() > 0);
                let alive = children.len();
                children.reserve(alive);
            }
            children.push(Arc::downgrade(&child.0));
        }
        child
    }

    /// Cancels this token and its descendants, and wakes those who wait for them. Never parks.
    pub fn cancel(&self) {
        let mut pending = self.0.cancel();
        while let Some(child) = pending.pop() {
            pending.extend(child.upgrade().iter().flat_map(|child| child.cancel()));
        }
    }

    /// Whether the token has been cancelled. Never parks.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.is_set()
    }

    /// [`is_cancelled`](Self::is_cancelled), for the `?` operator.
    ///
    /// # Errors
    /// [`Error::Cancelled`].
    pub fn check(&self) -> Result<(), Error> {
        match self.is_cancelled() {
            true => Err(Error::Cancelled),
            false => Ok(()),
        }
    }

    /// Parks until the token is cancelled.
    #[track_caller]
    pub fn wait(&self) {
        self.wait_until(None);
    }

    /// Parks until the token is cancelled or `timeout` has passed. Returns true if it is
    /// cancelled.
    #[track_caller]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.wait_until(clock::deadline_after(timeout))
    }

    /// Parks like [`wait_timeout`](Self::wait_timeout), until `deadline`.
    #[track_caller]
    pub fn wait_deadline(&self, deadline: Instant) -> bool {
        self.wait_until(Some(deadline))
    }

    #[track_caller]
    fn wait_until(&self, deadline: Option<Instant>) -> bool {
        spend(1);
        let wait = Wait::new(&"CancelToken::wait").until(deadline);
        self.0.cancelled.wait(&wait)
    }
}

impl TokenNode {
    /// Returns the children, which are still to be cancelled.
    fn cancel(&self) -> Vec<Weak<Self>> {
        let mut children = self.cancelled.lock();
        self.cancelled.set_with(&mut children);
        std::mem::take(&mut children)
    }
}

impl Default for CancelToken {
    fn default() -> Self {
        Self::new()
    }
}

impl Latched for CancelToken {
    fn has_happened(&self) -> bool {
        self.is_cancelled()
    }

    fn enrol<'a>(&'a self, enrolment: &mut Enrolment<'a>, key: usize) -> bool {
        self.0.cancelled.enrol(enrolment, key)
    }
}

impl fmt::Debug for CancelToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelToken")
            .field("is_cancelled", &self.is_cancelled())
            .finish()
    }
}
