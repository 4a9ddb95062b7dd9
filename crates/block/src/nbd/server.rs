//! A running server, and its end.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rmi_runtime::{Builder, CancelToken, JoinHandle};
use rmi_sync::WaitGroup;

use super::accept::accept_until_stopped;
use super::shared::Shared;
use super::{Address, Listener, ServerBuilder};
use crate::block::Durability;

/// A running NBD server.
///
/// [`shutdown`](Self::shutdown) stops it. Dropping it, or shutting its runtime down, does the same
/// in the background, with errors going to the log. Only `shutdown` parks.
#[must_use = "dropping the server stops it"]
pub struct Server {
    shared: Arc<Shared>,
    address: Address,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Server {
    /// Starts with no exports, and the default limits.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

    #[track_caller]
    pub(super) fn start(shared: Arc<Shared>, listener: Listener) -> io::Result<Self> {
        let (address, theirs) = (listener.address().clone(), Arc::clone(&shared));
        let thread = Builder::new()
            .name(format!("nbd server on {address}"))
            .class(&shared.connection_class)
            .cancel_token(&shared.stop)
            .spawn(move || run(&theirs, listener))?;
        Ok(Self {
            shared,
            address,
            thread: Some(thread),
        })
    }

    /// Where the server listens.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The URI of an export, as `qemu-img`, `nbdinfo` and `fio` take it.
    pub fn uri(&self, export: &str) -> String {
        self.address.uri(export)
    }

    /// The number of open connections.
    pub fn connections(&self) -> usize {
        self.shared.open_connections()
    }

    /// Stops listening, serves the requests that have already arrived, closes the connections and
    /// flushes the devices. Parks until all that is done.
    ///
    /// Requests that are still running after `timeout` are cancelled, and left to end by themselves.
    /// The devices are flushed even then, and that has no time limit.
    ///
    /// # Errors
    /// If a flush fails, or else `TimedOut` if requests were left.
    #[track_caller]
    pub fn shutdown(mut self, timeout: Duration) -> io::Result<()> {
        *self.shared.grace.lock() = Some(timeout);
        self.shared.stop.cancel();
        let outcome = self.thread.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.unwrap_or_else(|_| Err(io::Error::other("a device panicked while it was flushed")))
    }
}

fn run(shared: &Arc<Shared>, listener: Listener) -> io::Result<()> {
    let connections = WaitGroup::new();
    accept_until_stopped(shared, &listener, &connections);
    drop(listener);
    let grace = *shared.grace.lock();
    let drained = connections
        .wait_timeout(grace.unwrap_or(Duration::MAX))
        .map_err(|_| {
            let left = shared.open_connections();
            shared.abort.cancel();
            let message =
                format!("{left} connection(s) still had requests at the shutdown's deadline");
            io::Error::new(io::ErrorKind::TimedOut, message)
        });
    // This thread's own token has been cancelled.
    let outcome = CancelToken::new().run(|| flush_all(shared)).and(drained);
    if let (Err(error), None) = (&outcome, grace) {
        tracing::error!("{error}");
    }
    outcome
}

/// Tries every device, and returns the first error.
fn flush_all(shared: &Shared) -> io::Result<()> {
    let mut outcome = Ok(());
    for export in &shared.exports {
        let info = export.info();
        if !info.read_only
            && info.durability != Durability::Unflushable
            && let Err(error) = export.device.flush()
        {
            let message = format!("could not flush the export {export:?}: {error}");
            outcome = outcome.and(Err(io::Error::new(io::Error::from(error).kind(), message)));
        }
    }
    outcome
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.stop.cancel();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .field("exports", &self.shared.exports)
            .finish_non_exhaustive()
    }
}
