//! A server's settings.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use rmi_runtime::{CancelToken, Class, Error, Handle};
use rmi_sync::{Mutex, Semaphore};

use super::access::Access;
use super::shared::{Export, LONGEST_PAYLOAD, Limits, Shared, Warnings};
use super::wire::LONGEST_NAME;
use super::{Listener, Server, User};
use crate::block::BlockDevice;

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
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

impl ServerBuilder {
    pub(super) fn new() -> Self {
        let limits = Limits {
            connections: 512,
            requests_per_connection: 128,
            bytes_in_flight: 256 << 20,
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
        }
    }

    /// Serves `device` as `name`. Clients that name no export get the one whose name is empty. To
    /// keep using the device, pass a clone of an `Arc` of it.
    pub fn export(self, name: impl Into<String>, device: impl BlockDevice) -> Self {
        self.add(name.into(), Arc::new(device), false)
    }

    /// Like [`export`](Self::export), but clients cannot change the device.
    pub fn export_read_only(self, name: impl Into<String>, device: impl BlockDevice) -> Self {
        self.add(name.into(), Arc::new(device), true)
    }

    fn add(mut self, name: String, device: Arc<dyn BlockDevice>, read_only: bool) -> Self {
        self.exports.push(Export {
            name,
            device,
            read_only,
        });
        self
    }

    /// Admits this user's processes too. By default only the server's own user and root may
    /// connect, on loopback TCP as on a Unix socket.
    pub fn allow_user(mut self, user: impl Into<User>) -> Self {
        self.users.push(user.into());
        self
    }

    /// Admits whoever can reach the listener, and lets it listen beyond loopback. Data is neither
    /// encrypted nor signed.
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
    /// the listener is not [local](Listener::is_local), and unauthenticated clients are not allowed.
    /// If a reactor has no memory for a connection.
    #[track_caller]
    pub fn start(self, listener: Listener) -> io::Result<Server> {
        let runtime = self.runtime.clone().or_else(Handle::try_current);
        let runtime = runtime.ok_or(Error::NotInRuntime)?;
        let threads = runtime.max_threads();
        let quarter = (threads / 4).max(1);
        let usual = self.limits.connections.min(quarter);
        let connections = self.max_connections.unwrap_or(usual);
        let limits = Limits {
            connections,
            ..self.limits
        };
        check_limits(&limits, threads)?;
        check_exports(&self.exports)?;
        // The cap leaves stacks for whatever the devices spawn.
        let requests = Class::builder("nbd requests")
            .cap(quarter)
            .reserve(16.min(threads / 16));
        let shared = Shared {
            exports: self.exports,
            access: Access::new(&listener, &self.users, self.allows_anyone)?,
            limits,
            connection_class: Class::builder("nbd connections").build(&runtime)?,
            request_class: requests.build(&runtime)?,
            connections: (0..runtime.reactors())
                .map(|_| AtomicUsize::new(0))
                .collect(),
            memory: Semaphore::new(limits.bytes_in_flight.min(Semaphore::MAX_PERMITS)),
            shortages: AtomicU64::new(0),
            stop: CancelToken::new(),
            abort: CancelToken::new(),
            grace: Mutex::new(None),
            warnings: Warnings::default(),
        };
        Server::start(Arc::new(shared), listener)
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
        let (name, info) = (&export.name, export.info());
        let block = info.block_size;
        let fault = if exports[..index].iter().any(|other| other.name == *name) {
            "there is another of that name".to_owned()
        } else if name.len() > LONGEST_NAME || name.contains('\0') {
            format!("a name has at most {LONGEST_NAME} bytes, and no NUL")
        } else if let Err(error) = info.validate() {
            error.to_string()
        } else if !block.is_power_of_two() || block > 1 << 16 {
            format!("NBD needs a block size that is a power of two up to 65536, not {block}")
        } else if i64::try_from(info.size).is_err() {
            "NBD clients need a size under 8 EiB".to_owned()
        } else {
            return Ok(());
        };
        Err(invalid(format!(
            "cannot serve the export {name:?}: {fault}"
        )))
    })
}
