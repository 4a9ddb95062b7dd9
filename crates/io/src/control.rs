//! Dumps and figures for whoever is outside the process: a control socket, and SIGQUIT.
//!
//! A client sends one line, `dump` or `stats`, and gets one JSON object. Both are served by OS
//! threads, so they answer while the reactors are stuck.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, process};

use rmi_runtime::Handle;
use rmi_runtime::raw::hosting::spawn_unpinned;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;

use crate::acceptor::Acceptor;

/// For a client to send its line, and to take each part of the reply.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

/// Lets `rmi dump` and `rmi top` reach a runtime, until it is dropped. Only the process's user and
/// root are answered, and they can only look. No method parks.
///
/// ```no_run
/// # use rmi_io::ControlSocket;
/// # use rmi_runtime as rmi;
/// let runtime = rmi::Runtime::new()?;
/// let _control = ControlSocket::open(runtime.handle())?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it closes the socket"]
pub struct ControlSocket {
    path: PathBuf,
    acceptor: Option<Acceptor>,
}

fn explain(path: &Path, error: io::Error) -> io::Error {
    let message = format!(
        "could not open the control socket {}: {error}",
        path.display()
    );
    io::Error::new(error.kind(), message)
}

/// Removes a socket that a killed process has left. Anything else is left alone.
fn remove_if_stale(path: &Path) {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
    {
        drop(fs::remove_file(path));
    }
}

impl ControlSocket {
    /// The folder in which a user's processes have their sockets, each as `PID.sock`. It is
    /// `$RMI_CONTROL_DIR`, or else `/tmp/rmi-UID`.
    pub fn folder(user: u32) -> PathBuf {
        let chosen = env::var_os("RMI_CONTROL_DIR").filter(|it| !it.is_empty());
        chosen.map_or_else(|| format!("/tmp/rmi-{user}").into(), PathBuf::from)
    }

    /// Opens it where the commands find it by the process's id. Makes a few system calls.
    ///
    /// # Errors
    /// If the [folder](Self::folder) is not this user's alone, or the process has one open already.
    pub fn open(runtime: &Handle) -> io::Result<Self> {
        let user = geteuid().as_raw();
        let folder = Self::folder(user);
        let path = folder.join(format!("{}.sock", process::id()));
        let prepare = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&folder)?;
            let found = fs::symlink_metadata(&folder)?;
            if !found.is_dir() || found.uid() != user || found.mode() & 0o022 != 0 {
                let fix = "its folder must be this user's, and closed to others' writes; remove it, or set RMI_CONTROL_DIR";
                return Err(io::Error::new(ErrorKind::PermissionDenied, fix));
            }
            for entry in fs::read_dir(&folder)?.flatten() {
                let name = entry.file_name();
                let id = name
                    .to_str()
                    .and_then(|it| it.strip_suffix(".sock")?.parse::<u32>().ok());
                if id.is_some_and(|id| !Path::new(&format!("/proc/{id}")).exists()) {
                    remove_if_stale(&entry.path());
                }
            }
            Ok(())
        };
        prepare().map_err(|error| explain(&path, error))?;
        Self::open_at(runtime, path)
    }

    /// Opens it at `path`, which the commands then need to be given.
    ///
    /// # Errors
    /// If something other than a stale socket is there, or the socket cannot be made.
    pub fn open_at(runtime: &Handle, path: impl AsRef<Path>) -> io::Result<Self> {
        let open = || {
            let path = std::path::absolute(&path)?;
            remove_if_stale(&path);
            let listener = UnixListener::bind(&path)?;
            let mut socket = Self {
                path,
                acceptor: None,
            };
            fs::set_permissions(&socket.path, Permissions::from_mode(0o600))?;
            listener.set_nonblocking(true)?;
            let served = runtime.clone();
            let accept = move |listener: &UnixListener| {
                drop(answer(&served, &listener.accept()?.0));
                Ok(())
            };
            socket.acceptor = Some(Acceptor::start(runtime, "rmi-control", listener, accept)?);
            Ok(socket)
        };
        open().map_err(|error| explain(path.as_ref(), error))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}

fn answer(runtime: &Handle, client: &UnixStream) -> io::Result<()> {
    // The file's mode was set only after it was made.
    let user = socket_peercred(client)?.uid;
    if user != geteuid() && !user.is_root() {
        return Ok(());
    }
    client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let (mut request, mut reply) = (String::new(), BufWriter::new(client));
    BufReader::new(client.take(64)).read_line(&mut request)?;
    match request.trim() {
        "dump" => serde_json::to_writer(&mut reply, &runtime.dump()?),
        "stats" => serde_json::to_writer(&mut reply, &runtime.stats()),
        _ => serde_json::to_writer(
            &mut reply,
            &serde_json::json!({ "error": "send `dump` or `stats`" }),
        ),
    }?;
    reply.write_all(b"\n")?;
    reply.flush()
}

/// From now on, has SIGQUIT (Ctrl-\) write a dump of `runtime` to stderr. The process goes on.
/// Never parks.
///
/// # Errors
/// If the handler or its OS thread cannot be set up.
pub fn dump_on_sigquit(runtime: &Handle) -> io::Result<()> {
    let ((mut signalled, signal), dumped) = (UnixStream::pair()?, runtime.clone());
    spawn_unpinned(runtime, "rmi-sigquit", move || {
        while signalled.read_exact(&mut [0]).is_ok() {
            if let Ok(dump) = dumped.dump() {
                drop(io::stderr().write_all(format!("{dump}\n").as_bytes()));
            }
        }
    })?;
    signal_hook::low_level::pipe::register(libc::SIGQUIT, signal).map(drop)
}

/// What the `rmi` commands that serve have: a control socket, and dumps on SIGQUIT. A service does
/// not fail for want of them.
pub fn open_diagnostics(runtime: &Handle) -> Option<ControlSocket> {
    let socket = dump_on_sigquit(runtime).and_then(|()| ControlSocket::open(runtime));
    socket
        .inspect_err(|error| tracing::warn!("`rmi dump` and `rmi top` will not work: {error}"))
        .ok()
}
