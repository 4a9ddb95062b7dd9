//! The owner of a set of reactors.

use std::time::Duration;

use crate::error::Error;
use crate::reactor::{Handle, RuntimeBuilder};
use crate::thread::{JoinHandle, Scope};

/// How long dropping a [`Runtime`] waits for its threads.
const DROP_DEADLINE: Duration = Duration::from_secs(5);

/// A set of reactors and their thread pool. A process may have several.
///
/// Dropping a runtime that has not been shut down does so with a deadline of five seconds, which
/// parks, and [reports](RuntimeBuilder::on_report) what is left. No method parks unless it says so.
///
/// ```
/// # use rmi_runtime as rmi;
/// let runtime = rmi::Runtime::builder().max_threads(1000).build()?;
/// let sum = runtime.block_on(|| {
///     let half = rmi::spawn(|| (1..=50).sum::<u32>());
///     (51..=100).sum::<u32>() + half.join().unwrap()
/// });
/// assert_eq!(sum, 5050);
/// runtime.shutdown(std::time::Duration::from_secs(5))
/// # ?; Ok::<(), rmi::Error>(())
/// ```
#[derive(Debug)]
pub struct Runtime {
    pub(super) handle: Handle,
}

impl Runtime {
    /// Starts a runtime with the default settings. Blocks the calling OS thread until it runs.
    ///
    /// # Errors
    /// As for [`RuntimeBuilder::build`].
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// The default settings, to be changed.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// A way to reach this runtime from anywhere.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// See [`Handle::block_on`]. Parks.
    #[track_caller]
    pub fn block_on<F, T>(&self, f: F) -> T
    where
        F: FnOnce() -> T + Send,
        T: Send,
    {
        self.handle.block_on(f)
    }

    /// See [`Handle::spawn`].
    #[track_caller]
    pub fn spawn<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.handle.spawn(f)
    }

    /// See [`Handle::spawn_on`].
    #[track_caller]
    pub fn spawn_on<F, T>(&self, reactor: usize, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.handle.spawn_on(reactor, f)
    }

    /// See [`Handle::scope`]. Parks.
    #[track_caller]
    pub fn scope<'env, F, T>(&self, f: F) -> T
    where
        F: for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T,
    {
        self.handle.scope(f)
    }

    /// See [`Handle::shutdown`]. Parks.
    ///
    /// # Errors
    /// [`Error::ShutdownTimedOut`], which names what is left.
    #[track_caller]
    pub fn shutdown(&self, timeout: Duration) -> Result<(), Error> {
        self.handle.shutdown(timeout)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // A shutdown that has passed its deadline is not waited for again.
        if !self.handle.shared().life.is_overdue()
            && let Err(error) = self.shutdown(DROP_DEADLINE)
        {
            self.handle.shared().report(&error);
        }
    }
}
