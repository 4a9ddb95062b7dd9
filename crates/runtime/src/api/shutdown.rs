//! Asking for a shutdown, and waiting for it.

use std::sync::PoisonError;
use std::time::Duration;

use crate::error::Error;
use crate::reactor::{Handle, Shared};
use crate::sys::{affinity, clock};
use crate::wait::{Summary, Wait, may_park, threads_of};

/// A thread that has been joined, or cancelled, still needs a moment to end.
const LEAST_TIMEOUT: Duration = Duration::from_millis(50);

/// Reactors that have nothing left to do are given at least this long to exit.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);

impl Handle {
    /// Stops the runtime, and waits up to `timeout` for that, or 50 ms if that is longer. Parks.
    ///
    /// It cancels every thread's [`CancelToken`](crate::CancelToken) and refuses tasks from
    /// outside. Tasks that were already submitted still run, and may spawn more. When the last has
    /// finished, the pollers are dropped and the reactors exit. Calling it again waits again.
    ///
    /// Called from inside this runtime, or in scheduler context, it cannot wait. It returns at
    /// once, and what is left at the deadline is [reported](crate::RuntimeBuilder::on_report).
    ///
    /// # Errors
    /// [`Error::ShutdownTimedOut`] names the threads that are left. They are never unwound or
    /// freed by force: their reactors stay behind, and exit if they ever finish.
    #[track_caller]
    pub fn shutdown(&self, timeout: Duration) -> Result<(), Error> {
        let wait = Wait::new(&"shutdown").until(clock::deadline_after(timeout.max(LEAST_TIMEOUT)));
        let shared = self.shared();
        let is_first = shared.begin_shutdown();
        let is_inside = Self::try_current().is_some_and(|current| current == *self);
        if !is_inside && may_park() {
            return shared.await_exit(&wait);
        }
        if is_first && !shared.is_simulated {
            let handle = self.clone();
            let watch = move || {
                let shared = handle.shared();
                drop(affinity::pin_to(&shared.allowed_cpus));
                if let Err(error) = shared.await_exit(&wait) {
                    shared.report(&error);
                }
            };
            // Without this thread the shutdown still completes, only unreported.
            let name = "rmi-shutdown".to_owned();
            drop(std::thread::Builder::new().name(name).spawn(watch));
        }
        Ok(())
    }
}

impl Shared {
    pub(crate) fn begin_shutdown(&self) -> bool {
        let is_first = self.life.begin_draining();
        if is_first {
            self.doors.iter().for_each(|door| door.token.cancel());
            // A thread that gets its token after this sees the phase, and cancels it itself.
            let mut threads = Vec::from_iter(threads_of(self.id));
            threads.sort_by_key(|thread| thread.serial);
            let tokens = threads
                .into_iter()
                .filter_map(|thread| thread.details.token);
            tokens.for_each(|token| token.cancel());
            self.control_loop.close();
            self.nudge_all();
        }
        is_first
    }

    fn await_exit(&self, wait: &Wait) -> Result<(), Error> {
        let exited = &self.life.exited;
        let has_exited = exited.wait(wait)
            || self.life.unfinished() == 0
                && exited.wait(&wait.until(clock::deadline_after(TIME_TO_EXIT)));
        if !has_exited {
            self.life.set_overdue();
            let threads = Summary::lines(threads_of(self.id));
            let unstarted = (self.life.unfinished() as usize).saturating_sub(threads.len());
            return Err(Error::ShutdownTimedOut { threads, unstarted });
        }
        let controller = self
            .control_loop
            .await_end(&wait.until(clock::deadline_after(TIME_TO_EXIT)));
        let watchdog = self
            .watchdog
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        let wait = wait.until(clock::deadline_after(TIME_TO_EXIT));
        let watchdog = watchdog.filter(|_| self.watchdog_ended.wait(&wait));
        let os_threads = self.os_threads.lock();
        let reactors = std::mem::take(&mut *os_threads.unwrap_or_else(PoisonError::into_inner));
        let others = self
            .helpers
            .take_os_threads()
            .into_iter()
            .chain(controller)
            .chain(watchdog);
        for os_thread in reactors.into_iter().chain(others) {
            // A thread-local's destructor can bring one of them here.
            if os_thread.thread().id() != std::thread::current().id() {
                drop(os_thread.join());
            }
        }
        Ok(())
    }
}
