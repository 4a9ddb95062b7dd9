//! Letting a kernel worker have the reactor's core.
//!
//! io_uring hands most buffered writes and all syncs to worker threads. Recent kernels keep those
//! on the reactor's CPU, even after `IORING_REGISTER_IOWQ_AFF`, where they would wait while the
//! reactor polls for their results. So an idle reactor yields. If something else then keeps the
//! core for long, sleeping would have been better, and the reactor stops yielding for a while.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rmi_runtime::raw::hosting::has_other_work;
use rmi_runtime::raw::waiting::now;

const TOO_LONG: Duration = Duration::from_millis(1);
/// So a busy neighbour costs at most about one part in this.
const PENALTY: u32 = 20;

#[derive(Default)]
pub(super) struct WorkerYield {
    /// Calls in flight that a worker may have.
    calls: Cell<usize>,
    withheld_until: Cell<Option<Instant>>,
}

impl WorkerYield {
    pub(super) fn during<R>(&self, may_need_worker: bool, call: impl FnOnce() -> R) -> R {
        self.calls
            .update(|calls| calls + usize::from(may_need_worker));
        let result = call();
        self.calls
            .update(|calls| calls - usize::from(may_need_worker));
        result
    }

    /// Follows a poll that found nothing.
    pub(super) fn offer_core(&self) {
        if self.calls.get() == 0 || has_other_work() {
            return;
        }
        let before = now();
        if self
            .withheld_until
            .get()
            .is_none_or(|until| until <= before)
        {
            std::thread::yield_now();
            let away = now() - before;
            let penalty = (away * PENALTY).min(Duration::from_secs(1));
            self.withheld_until
                .set((away > TOO_LONG).then(|| before + penalty));
        }
    }
}
