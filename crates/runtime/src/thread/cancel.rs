//! The caller's own cancellation token.

use crate::reactor::{Handle, cancel_if_stopping, with_reactor};
use crate::switch::Running;
use crate::wait::CancelToken;

impl CancelToken {
    /// The caller's token: the one from [`run`](Self::run), from
    /// [`Builder::cancel_token`](crate::Builder::cancel_token) or of its scope, or else one of
    /// its own. Never parks.
    pub fn current() -> Self {
        let given = Running::caller().and_then(Running::token);
        given.unwrap_or_else(|| {
            // A child, so that cancelling it cannot reach the reactor's other threads.
            let below =
                |runtime: &Handle, index: usize| runtime.shared().doors[index].token.child();
            let token = with_reactor(|r| r.map(|r| below(&r.handle, r.index)))
                .or_else(|| Some(below(&Handle::try_current()?, 0)))
                .unwrap_or_default();
            if let Some(me) = Running::caller() {
                give_token(me, Some(token.clone()));
            }
            token
        })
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
                give_token(self.0, self.1.take());
            }
        }
        let me = Running::caller().expect("CancelToken::run was called in scheduler context");
        let _restore = Restore(me, give_token(me, Some(self.clone())));
        f()
    }
}

/// Returns the token that the caller had.
fn give_token(me: Running, token: Option<CancelToken>) -> Option<CancelToken> {
    let before = me.replace_token(token);
    cancel_if_stopping(me);
    before
}

/// A token that is cancelled when the caller's is, if anything can cancel that. It is only to be
/// watched: unlike [`CancelToken::current`] this never allocates, and may be a shared one.
#[inline]
pub fn watched_token() -> Option<CancelToken> {
    let given = Running::caller().and_then(Running::token);
    given.or_else(|| with_reactor(|reactor| Some(reactor?.token.clone())))
}

/// Whether the caller's token has been cancelled.
#[inline]
pub fn is_cancelled() -> bool {
    let given = Running::caller().and_then(Running::is_cancelled);
    given.unwrap_or_else(|| {
        with_reactor(|reactor| reactor.is_some_and(|it| it.token.is_cancelled()))
    })
}
