//! How a task is to be started, and what its thread shows of that.

use super::current::with_reactor;
use super::handle::Handle;
use super::pool::HeldPermits;
use super::pool::class::Class;
use crate::switch::Running;
use crate::task::{Finished, Task};
use crate::wait::{CancelToken, Details};

/// How a task is to be started.
#[derive(Default)]
pub(crate) struct Terms {
    pub(crate) class: Option<Class>,
    pub(crate) token: Option<CancelToken>,
    /// The least stack size in bytes, or 0.
    pub(crate) stack_size: usize,
    /// Whether balancing must leave the task where it is.
    pub(crate) is_pinned: bool,
    pub(crate) held: HeldPermits,
    /// Balancing has moved it once.
    pub(crate) has_moved: bool,
    /// It has no name, and the fields above but `has_moved` were empty when it joined its queue.
    pub(crate) is_plain: bool,
}

impl Task {
    /// Runs the task as `me`, with its name, class and token. Returns the class too.
    #[inline(always)]
    pub(super) fn run_on_terms(mut self, me: Running) -> (Finished, Option<Class>) {
        let class = (!self.terms().is_plain).then(|| self.show_details(me));
        (self.run(me), class.flatten())
    }

    /// Returns the class.
    #[inline(never)]
    fn show_details(&mut self, me: Running) -> Option<Class> {
        let named = self.identity().cloned();
        let terms = self.terms_mut();
        let (class, token) = (terms.class.take(), terms.token.take());
        if named.is_some() || class.is_some() || token.is_some() {
            me.set_details(Details {
                named,
                class: class.as_ref().map_or(0, Class::id),
                is_on_reserve: terms.held.is_on_reserve(),
                token,
            });
            cancel_if_stopping(me);
        }
        class
    }
}

/// Follows a change of the caller's token. A shutdown cancels the tokens that it finds on threads, and
/// this covers those that come later.
pub(crate) fn cancel_if_stopping(me: Running) {
    let is_stopping = |handle: &Handle| handle.shared().life.is_stopping();
    let on_reactor = with_reactor(|reactor| Some(is_stopping(&reactor?.handle)));
    if on_reactor.unwrap_or_else(|| Handle::try_current().as_ref().is_some_and(is_stopping)) {
        me.token().iter().for_each(CancelToken::cancel);
    }
}
