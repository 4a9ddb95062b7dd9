//! A server's settings, and its connections.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rmi_block::block::BlockDevice;
use rmi_runtime::Handle;
use rmi_sync::Semaphore;

use super::connection::connect;
use super::offer::Offer;
use super::session::Session;
use super::{Stats, User};
use crate::engine::{BYTES_IN_FLIGHT, Engine, Export, Running, chosen_runtime, invalid};
use crate::socket::{Access, Address, Listener, accept_until_stopped};

/// A VM that has just been restarted waits this long for the last one's requests.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(2);

/// The settings of a [`Server`]. Only [`start`](Self::start) parks.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    export: Export,
    serial: Option<String>,
    users: Vec<User>,
    max_connections: Option<usize>,
    runtime: Option<Handle>,
}

/// A running vhost-user-blk server.
///
/// [`shutdown`](Self::shutdown) stops it. Dropping it, or shutting its runtime down, does the same
/// in the background, with errors going to the log. Only `shutdown` parks.
#[must_use = "dropping the server stops it"]
pub struct Server {
    running: Running,
    path: PathBuf,
}

impl ServerBuilder {
    /// Keeps guests from changing the device.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.export.read_only = read_only;
        self
    }

    /// The serial number that a guest sees: up to 20 characters of ASCII. The default is the first 20
    /// digits of the device's id.
    pub fn serial(mut self, serial: impl Into<String>) -> Self {
        self.serial = Some(serial.into());
        self
    }

    /// Admits this user's processes too. By default only the server's own user and root may connect.
    pub fn allow_user(mut self, user: impl Into<User>) -> Self {
        self.users.push(user.into());
        self
    }

    /// How many VMs may have the disk at once. The default is 64 if it is read-only. Otherwise it is 1,
    /// since two guests would ruin a file system that both mount.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.max_connections = Some(connections);
        self
    }

    /// Runs the server on `runtime`, and not on the caller's.
    pub fn runtime(mut self, runtime: &Handle) -> Self {
        self.runtime = Some(runtime.clone());
        self
    }

    /// Listens on a Unix socket at `path`, and parks until the server runs. A socket that a dead server
    /// has left is replaced. Any other file there is left alone.
    ///
    /// # Errors
    /// If the socket cannot be made, a setting is invalid, or the caller is on no runtime and has named
    /// none. If the size is not whole sectors, or the block size is not a power of two.
    #[track_caller]
    pub fn start(self, path: impl AsRef<Path>) -> io::Result<Server> {
        let runtime = chosen_runtime(self.runtime)?;
        let offer = Arc::new(Offer::new(self.export.clone(), self.serial)?);
        let most = self
            .max_connections
            .unwrap_or(if offer.info.read_only { 64 } else { 1 });
        if most == 0 {
            return Err(invalid("max_connections is 0, but must be at least 1"));
        }
        let path =
            std::path::absolute(path.as_ref()).map(|absolute| (path.as_ref().to_owned(), absolute));
        let (given, path) = path.map_err(|_| invalid("the socket's path is empty"))?;
        let listener = Listener::bind_addr(&Address::Unix(given))?;
        let access = Access::new(&listener, &self.users, false)?;
        let engine = Engine::new("vhost-user", runtime, vec![self.export], BYTES_IN_FLIGHT)?;
        engine.requests[0].rename(&path.display().to_string());
        let name = format!("vhost-user server on {}", path.display());
        let running = Running::start(Arc::clone(&engine), name, move |clients| {
            let (room, mut count) = (
                Arc::new(Semaphore::new(most.min(Semaphore::MAX_PERMITS))),
                0,
            );
            accept_until_stopped(&engine, listener, &access, |stream, client| {
                let is_full = || {
                    io::Error::other(format!(
                        "{most} VM(s) have the disk already, which is the limit; stop one, or share a read-only disk"
                    ))
                };
                let seat = room
                    .acquire_timeout(WAIT_FOR_ROOM)
                    .ok_or_else(is_full)?
                    .into_owned(&room);
                count += 1;
                let session = Session::new(
                    Arc::clone(&engine),
                    Arc::clone(&offer),
                    client.to_owned(),
                    count,
                );
                connect(&engine, stream, client, session, (seat, clients.clone()))
            });
        })?;
        Ok(Server { running, path })
    }
}

impl Server {
    /// Starts from `device`. To keep using it, pass a clone of an `Arc` of it.
    pub fn builder(device: impl BlockDevice) -> ServerBuilder {
        ServerBuilder {
            export: Export::new(device),
            serial: None,
            users: Vec::new(),
            max_connections: None,
            runtime: None,
        }
    }

    /// Where the socket is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the server has done so far.
    pub fn stats(&self) -> Stats {
        self.running.engine.stats()
    }

    /// Removes the socket, finishes the requests that have begun, closes the connections and flushes the
    /// device. Parks until all that is done. A guest's other requests wait for the next server.
    ///
    /// Requests that are still running after `timeout` are cancelled, and the next server does them
    /// again. The device is flushed even then, and that has no time limit.
    ///
    /// # Errors
    /// If the flush fails, or else `TimedOut` if requests were left.
    #[track_caller]
    pub fn shutdown(self, timeout: Duration) -> io::Result<()> {
        self.running.shutdown(timeout)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}
