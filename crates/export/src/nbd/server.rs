//! A running server, and its end.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rmi_io::IoBuf;
use rmi_runtime::CancelToken;
use rmi_sync::WaitGroup;

use super::shared::Shared;
use super::{Address, Listener, ServerBuilder, Stats, connection, inbox};
use crate::engine::{Engine, Running, could_not, never_ran};
use crate::socket::{Access, Stream, accept_until_stopped};

/// A running NBD server.
///
/// [`shutdown`](Self::shutdown) stops it. Dropping it, or shutting its runtime down, does the same
/// in the background, with errors going to the log. Only `shutdown` parks.
#[must_use = "dropping the server stops it"]
pub struct Server {
    shared: Arc<Shared>,
    address: Address,
    running: Running,
}

impl Server {
    /// Starts with no exports, and the default limits.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

    #[track_caller]
    pub(super) fn start(
        shared: Arc<Shared>,
        listener: Listener,
        access: Access,
    ) -> io::Result<Self> {
        prepare_reactors(&shared.engine)
            .map_err(|cause| could_not("start the NBD server", cause))?;
        let (address, server) = (listener.address().clone(), Arc::clone(&shared));
        let name = format!("nbd server on {address}");
        let running = Running::start(Arc::clone(&shared.engine), name, move |clients| {
            accept_until_stopped(&server.engine, listener, &access, |stream, client| {
                admit(&server, stream, client, clients)
            });
        })?;
        Ok(Self {
            shared,
            address,
            running,
        })
    }

    /// Where the server listens.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The URI of an export, as `qemu-img`, `nbdinfo` and `fio` take it.
    pub fn uri(&self, export: &str) -> String {
        self.address.uri(export, self.shared.tls.is_some())
    }

    /// The number of open connections.
    pub fn connections(&self) -> usize {
        self.shared.open_connections()
    }

    /// What the server has done so far.
    pub fn stats(&self) -> Stats {
        self.shared.engine.stats()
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
    pub fn shutdown(self, timeout: Duration) -> io::Result<()> {
        self.running.shutdown(timeout)
    }
}

fn admit(server: &Arc<Shared>, stream: Stream, client: &str, group: &WaitGroup) -> io::Result<()> {
    let (counted, client) = (server.count_client(group)?, client.to_owned());
    let thread = server.engine.connection_thread(&server.engine.stop.child());
    let thread = thread
        .name(format!("nbd requests from {client}"))
        .reactor(counted.reactor);
    thread
        .spawn(move || connection::serve(counted, stream, client))
        .map(drop)
}

/// Has each reactor take the stack and the buffers that a connection starts with. The pools keep
/// them, so a server that has started is not one that can only turn clients away.
fn prepare_reactors(engine: &Engine) -> io::Result<()> {
    let take_buffers = || {
        let sizes = [inbox::CAPACITY, IoBuf::ALIGNMENT].into_iter();
        sizes
            .map(IoBuf::try_unzeroed)
            .try_for_each(|it| it.map(drop))
    };
    let start = |reactor| {
        let builder = engine.connection_thread(&CancelToken::new());
        builder.reactor(reactor).spawn(take_buffers)
    };
    let threads = Vec::from_iter((0..engine.runtime.reactors()).map(start));
    let mut threads = threads.into_iter();
    threads.try_for_each(|thread| thread?.join().map_err(never_ran)?)
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .field("exports", &self.shared.engine.exports)
            .finish_non_exhaustive()
    }
}
