//! The wait for a request that a device, an adapter or the kernel has (invariant 6).

use std::cell::OnceCell;

use super::any::wait_any;
use super::latch::Latch;
use super::latch::Latched;
use super::local::LocalEvent;
use super::terms::Wait;
use super::token::CancelToken;
use crate::sys::abort_on_unwind;

/// The end of one request, which the reactor that made it reports. A wait with no deadline and no
/// token takes no lock, and none allocates.
#[derive(Default)]
pub struct Completion {
    /// For the wait that only the request's end can end.
    is_over: LocalEvent,
    /// For the wait before that, which a deadline or a cancellation can end too.
    is_over_in_time: OnceCell<Latch>,
}

impl Completion {
    /// Reports that nothing touches the request's memory any more. Never parks.
    #[inline(always)]
    pub fn complete(&self) {
        self.is_over.set();
        if let Some(latch) = self.is_over_in_time.get() {
            end_limited_wait(latch);
        }
    }

    /// Calls `start` in scheduler context once the thread has stopped, and parks until the request is
    /// complete. The wait's deadline is ignored.
    ///
    /// # Panics
    /// With `start`'s panic, or if the caller is not a thread.
    #[inline(always)]
    pub fn start_and_wait(&self, wait: &Wait, start: impl FnOnce()) {
        self.is_over.wait_after(wait, start);
    }

    /// Parks until a request that has been started is complete, and says whether that was in time.
    ///
    /// If the deadline or the cancellation comes first, it calls `abort`. That returns false if nothing
    /// can touch the request's memory any more, and otherwise the wait goes on. A panic aborts the
    /// process, since the memory is still lent.
    #[inline]
    pub fn wait_or_abort(
        &self,
        wait: &Wait,
        token: Option<&CancelToken>,
        abort: impl FnOnce() -> bool,
    ) -> bool {
        abort_on_unwind(|| {
            let has_limit = token.is_some() || wait.deadline.is_some();
            let is_in_time = !has_limit || self.comes_in_time(wait, token);
            if is_in_time || abort() {
                self.is_over.wait(wait);
            }
            is_in_time
        })
    }

    fn comes_in_time(&self, wait: &Wait, token: Option<&CancelToken>) -> bool {
        if !self.is_over.is_set() {
            let latch = self.is_over_in_time.get_or_init(|| Latch::new(()));
            wait_any(2, wait, |enrolment| {
                latch.enrol(enrolment, 0) && token.is_none_or(|token| token.enrol(enrolment, 1))
            });
        }
        self.is_over.is_set()
    }
}

#[inline(never)]
fn end_limited_wait(latch: &Latch) {
    latch.set();
}
