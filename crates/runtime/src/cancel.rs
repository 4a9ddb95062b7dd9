//! Cooperative cancellation.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::park::{Enrolment, Latch, Wait, spend};
use crate::sched::Running;
use crate::thread::Latched;
use crate::{Error, Handle, clock, context};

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
pub struct CancelToken(Arc<Node>);

struct Node {
    /// Guards the children.
    cancelled: Latch<Vec<Weak<Node>>>,
    /// Keeps the path from the ancestors alive.
    parent: Option<Arc<Node>>,
}

impl Drop for Node {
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

    fn below(parent: Option<Arc<Node>>) -> Self {
        let cancelled = Latch::new(Vec::new());
        Self(Arc::new(Node { cancelled, parent }))
    }

    /// The caller's token: the one from [`run`](Self::run), from
    /// [`Builder::cancel_token`](crate::Builder::cancel_token) or of its scope, or else one of
    /// its own. Never parks.
    pub fn current() -> Self {
        let given = Running::caller().and_then(|me| me.parker().label.token());
        given.unwrap_or_else(|| {
            // A child, so that cancelling it cannot reach the reactor's other threads.
            let below =
                |runtime: &Handle, index: usize| runtime.shared().doors[index].token.child();
            let token = context::with_reactor(|r| r.map(|r| below(&r.handle, r.index)))
                .or_else(|| Some(below(&Handle::try_current()?, 0)))
                .unwrap_or_default();
            if let Some(me) = Running::caller() {
                me.parker().label.replace_token(Some(token.clone()));
            }
            token
        })
    }

    /// This token for a thread of another runtime, whose shutdown must not reach back to it.
    pub(crate) fn lend(&self, is_foreign: bool) -> Self {
        if is_foreign {
            self.child()
        } else {
            self.clone()
        }
    }

    /// A shutdown cancels the tokens that it finds on threads. This covers those that come later.
    pub(crate) fn cancel_if_stopping(&self) {
        let is_stopping = |handle: &Handle| handle.shared().life.is_stopping();
        let on_reactor = context::with_reactor(|reactor| Some(is_stopping(&reactor?.handle)));
        if on_reactor.unwrap_or_else(|| Handle::try_current().as_ref().is_some_and(is_stopping)) {
            self.cancel();
        }
    }

    /// Makes this the caller's [`current`](Self::current) token while `f` runs.
    ///
    /// # Panics
    /// In scheduler context, which has no token of its own.
    #[track_caller]
    pub fn run<R>(&self, f: impl FnOnce() -> R) -> R {
        struct Restore(Running, Option<CancelToken>);
        impl Drop for Restore {
            fn drop(&mut self) {
                self.0.parker().label.replace_token(self.1.take());
            }
        }
        let me = Running::caller().expect("CancelToken::run was called in scheduler context");
        let _restore = Restore(me, me.parker().label.replace_token(Some(self.clone())));
        f()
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

/// A token that is cancelled when the caller's is, if anything can cancel that. It is only to be
/// watched: unlike [`CancelToken::current`] this never allocates, and may be a shared one.
#[inline]
pub fn watched_token() -> Option<CancelToken> {
    let given = Running::caller().and_then(|me| me.parker().label.token());
    given.or_else(|| context::with_reactor(|r| Some(r?.shared().doors[r?.index].token.clone())))
}

/// Whether the caller's token has been cancelled.
#[inline]
pub fn is_cancelled() -> bool {
    let given = Running::caller().and_then(|me| me.parker().label.is_cancelled());
    given.unwrap_or_else(|| {
        context::with_reactor(|r| r.is_some_and(|r| r.shared().doors[r.index].token.is_cancelled()))
    })
}

impl Node {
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
