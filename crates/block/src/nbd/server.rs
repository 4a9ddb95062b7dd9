//! A running server, and its end.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rmi_io::IoBuf;
use rmi_runtime::{Builder, CancelToken, Error, JoinHandle};
use rmi_sync::{WaitGroup, oneshot};

use super::accept::accept_until_stopped;
use super::shared::Shared;
use super::{Address, Listener, ServerBuilder, inbox};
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
        prepare_reactors(&shared).map_err(could_not_start)?;
        let (running, is_running) = oneshot();
        let (address, theirs) = (listener.address().clone(), Arc::clone(&shared));
        let thread = Builder::new()
            .name(format!("nbd server on {address}"))
            .class(&shared.connection_class)
            .cancel_token(&shared.stop)
            .spawn(move || {
                let _ = running.write(());
                run(&theirs, listener)
            })?;
        // A thread gets its stack only when it is about to run, and may then find none.
        if is_running.read().is_err() {
            let cause = thread
                .join()
                .map_or_else(never_ran, |_| Error::Cancelled.into());
            return Err(could_not_start(cause));
        }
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

/// Has each reactor take the stack and the buffers that a connection starts with. The pools keep
/// them, so a server that has started is not one that can only turn clients away.
fn prepare_reactors(shared: &Shared) -> io::Result<()> {
    let take_buffers = || {
        let sizes = [inbox::CAPACITY, IoBuf::ALIGNMENT].into_iter();
        sizes
            .map(IoBuf::try_unzeroed)
            .try_for_each(|it| it.map(drop))
    };
    let start = |reactor| {
        let builder = Builder::new().class(&shared.connection_class);
        builder.reactor(reactor).spawn(take_buffers)
    };
    let threads = Vec::from_iter((0..shared.connections.len()).map(start));
    let mut threads = threads.into_iter();
    threads.try_for_each(|thread| thread?.join().map_err(never_ran)?)
}

/// The error that a thread's join fails with if the thread could not be started.
fn never_ran(payload: Box<dyn Any + Send>) -> io::Error {
    match payload.downcast::<Error>() {
        Ok(error) => (*error).into(),
        Err(payload) => std::panic::resume_unwind(payload),
    }
}

fn could_not_start(cause: io::Error) -> io::Error {
    let message = format!("could not start the NBD server: {cause}");
    io::Error::new(cause.kind(), message)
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
