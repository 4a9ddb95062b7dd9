//! A server's settings.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use rmi_block::block::BlockDevice;
use rmi_runtime::Handle;

use super::shared::{Limits, Shared};
use super::wire::LONGEST_NAME;
use super::{Listener, Server, Tls, User};
use crate::engine::{
    BYTES_IN_FLIGHT, Engine, Export, LONGEST_PAYLOAD, chosen_runtime, invalid, most_requests,
};
use crate::socket::Access;

/// The settings of a [`Server`]. Only [`start`](Self::start) parks.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    exports: Vec<Export>,
    limits: Limits,
    max_connections: Option<usize>,
    runtime: Option<Handle>,
    users: Vec<User>,
    allows_anyone: bool,
    tls: Option<Tls>,
}

impl ServerBuilder {
    pub(super) fn new() -> Self {
        let limits = Limits {
            connections: 512,
            requests_per_connection: 128,
            bytes_in_flight: BYTES_IN_FLIGHT,
            handshake: Duration::from_secs(10),
            stall: Duration::from_secs(2),
        };
        Self {
            exports: Vec::new(),
            limits,
            max_connections: None,
            runtime: None,
            users: Vec::new(),
            allows_anyone: false,
            tls: None,
        }
    }

    /// Serves `device` as `name`. Clients that name no export get the one whose name is empty. To
    /// keep using the device, pass a clone of an `Arc` of it.
    pub fn export(self, name: impl Into<String>, device: impl BlockDevice) -> Self {
        self.add(name.into(), Export::new(device), false)
    }

    /// Like [`export`](Self::export), but clients cannot change the device.
    pub fn export_read_only(self, name: impl Into<String>, device: impl BlockDevice) -> Self {
        self.add(name.into(), Export::new(device), true)
    }

    fn add(mut self, name: String, mut export: Export, read_only: bool) -> Self {
        (export.name, export.read_only) = (name, read_only);
        self.exports.push(export);
        self
    }

    /// Makes every client use TLS, and show a certificate that the authority has signed. The server
    /// may then listen on any address.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Admits this user's processes too. By default only the server's own user and root may
    /// connect, on loopback TCP as on a Unix socket.
    pub fn allow_user(mut self, user: impl Into<User>) -> Self {
        self.users.push(user.into());
        self
    }

    /// Admits whoever can reach the listener, and lets it listen beyond loopback. With
    /// [`tls`](Self::tls) clients then need no certificate. Without, data is neither encrypted nor signed.
    pub fn allow_unauthenticated(mut self, allow: bool) -> Self {
        self.allows_anyone = allow;
        self
    }

    /// Runs the server on `runtime`, and not on the caller's.
    pub fn runtime(mut self, runtime: &Handle) -> Self {
        self.runtime = Some(runtime.clone());
        self
    }

    /// Further connections are closed at once. Each takes two threads. The default is 512, or a
    /// quarter of the runtime's threads if that is less.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.max_connections = Some(connections);
        self
    }

    /// With this many requests unanswered, a connection is not read from. The default is 128.
    pub fn max_requests_per_connection(mut self, requests: usize) -> Self {
        self.limits.requests_per_connection = requests;
        self
    }

    /// The memory for request data that all connections share, beyond 256 KiB that each has to
    /// itself. A request that finds none is served in pieces of that size. The default is 256 MiB,
    /// and the least is 32 MiB.
    pub fn max_bytes_in_flight(mut self, bytes: usize) -> Self {
        self.limits.bytes_in_flight = bytes;
        self
    }

    /// A client that has not chosen an export by then is dropped. The default is 10 seconds.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.limits.handshake = timeout;
        self
    }

    /// A client whose transfer falls this far behind a MiB a second is dropped, if others have
    /// been short of the memory that it holds, or the server is stopping. The default is 2 seconds.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.limits.stall = timeout;
        self
    }

    /// Starts serving on `listener`. Parks until the server runs.
    ///
    /// # Errors
    /// If a setting or an export is invalid, or the caller is on no runtime and has named none. If
    /// the listener is not [local](Listener::is_local), there is no TLS, and unauthenticated
    /// clients are not allowed.
    /// If a reactor has no memory for a connection.
    #[track_caller]
    pub fn start(self, listener: Listener) -> io::Result<Server> {
        let runtime = chosen_runtime(self.runtime)?;
        let threads = runtime.max_threads();
        let usual = self.limits.connections.min(most_requests(&runtime));
        let connections = self.max_connections.unwrap_or(usual);
        let limits = Limits {
            connections,
            ..self.limits
        };
        check_limits(&limits, threads)?;
        check_exports(&self.exports)?;
        let tls = self
            .tls
            .map(|tls| tls.config(!self.allows_anyone))
            .transpose()?;
        // A certificate is enough, unless users are named too.
        let is_open = self.allows_anyone || tls.is_some() && self.users.is_empty();
        let access = Access::new(&listener, &self.users, is_open)?;
        let shared = Shared {
            limits,
            tls,
            connections: (0..runtime.reactors())
                .map(|_| AtomicUsize::new(0))
                .collect(),
            shortages: AtomicU64::new(0),
            engine: Engine::new("NBD", runtime, self.exports, limits.bytes_in_flight)?,
        };
        Server::start(Arc::new(shared), listener, access)
    }
}

fn check_limits(limits: &Limits, threads: usize) -> io::Result<()> {
    let micros = |time: Duration| time.as_micros().try_into().unwrap_or(usize::MAX);
    // The listener, two threads for each connection, and one request.
    let needed_threads = limits.connections.saturating_mul(2).saturating_add(2);
    let least = [
        ("max_connections", limits.connections, 1),
        (
            "max_requests_per_connection",
            limits.requests_per_connection,
            1,
        ),
        (
            "max_bytes_in_flight",
            limits.bytes_in_flight,
            LONGEST_PAYLOAD,
        ),
        (
            "handshake_timeout, in microseconds,",
            micros(limits.handshake),
            1,
        ),
        ("stall_timeout, in microseconds,", micros(limits.stall), 1),
        (
            "for this many connections, the runtime's max_threads",
            threads,
            needed_threads,
        ),
    ];
    match least.into_iter().find(|(_, found, least)| found < least) {
        Some((name, found, least)) => Err(invalid(format!(
            "{name} is {found}, but must be at least {least}"
        ))),
        None => Ok(()),
    }
}

fn check_exports(exports: &[Export]) -> io::Result<()> {
    if exports.is_empty() {
        return Err(invalid(
            "the server has no export; add one with `export`".to_owned(),
        ));
    }
    exports.iter().enumerate().try_for_each(|(index, export)| {
        let name = &export.name;
        let fault = if exports[..index].iter().any(|other| other.name == *name) {
            "there is another of that name".to_owned()
        } else if name.len() > LONGEST_NAME || name.contains('\0') {
            format!("a name has at most {LONGEST_NAME} bytes, and no NUL")
        } else if let Err(error) = export.check("NBD", 1 << 16) {
            error.to_string()
        } else {
            return Ok(());
        };
        Err(invalid(format!(
            "cannot serve the export {name:?}: {fault}"
        )))
    })
}
