//! A listening socket of either family.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, path};

use rmi_io::net::{TcpListener, UnixListener};
use rmi_runtime::raw::simulation::is_simulated;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::Address;
use super::stream::Stream;

/// A socket for a [`Server`](crate::nbd::Server) to accept clients on.
/// No method parks unless it says so.
#[derive(Debug)]
pub struct Listener {
    /// Declared first, so that the name goes while the socket still keeps others from taking it.
    name: Option<SocketName>,
    socket: Socket,
    address: Address,
}

#[derive(Debug)]
enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A socket's entry in the file system, which is removed on drop unless it has been replaced.
#[derive(Debug)]
struct SocketName {
    path: PathBuf,
    inode: u64,
}

impl SocketName {
    fn is(&self, found: fs::Metadata) -> bool {
        found.ino() == self.inode && found.file_type().is_socket()
    }

    /// Whoever owns the folder may swap the name for a link at any time, so the file that has been
    /// checked is changed through its descriptor.
    fn set_mode(&self, mode: u32) -> io::Result<()> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = match rustix::fs::open(&self.path, flags, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(()),
            file => fs::File::from(file?),
        };
        if !self.is(file.metadata()?) {
            return Ok(());
        }
        let path = match Path::new("/proc/self/fd").exists() {
            true => &PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd())),
            false => &self.path,
        };
        fs::set_permissions(path, fs::Permissions::from_mode(mode))
    }
}

impl Drop for SocketName {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| self.is(found)) {
            drop(fs::remove_file(&self.path));
        }
    }
}

impl Listener {
    /// Listens on an [`Address`] that is given as text. Parks only to look up a name.
    ///
    /// A Unix socket that a dead server has left is replaced, and ours is removed when the listener
    /// is dropped. Any other file at that path is left alone.
    #[track_caller]
    pub fn bind(address: impl AsRef<str>) -> io::Result<Self> {
        Self::bind_addr(&address.as_ref().parse()?)
    }

    /// Like [`bind`](Self::bind).
    #[track_caller]
    pub fn bind_addr(address: &Address) -> io::Result<Self> {
        let listener = match address {
            Address::Tcp(host, port) => {
                TcpListener::bind((&**host, *port)).and_then(Self::try_from)
            }
            Address::Unix(path) => Self::bind_unix(path),
        };
        listener.map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("could not listen on {address}: {error}"),
            )
        })
    }

    fn bind_unix(given: &Path) -> io::Result<Self> {
        /// Without the final zero of `sun_path`.
        const LONGEST: usize = 107;
        let fits = |path: &Path| path.as_os_str().len() <= LONGEST;
        if !fits(given) {
            let message = format!("a socket's path has at most {LONGEST} bytes; use a shorter one");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // There it has no file.
        if is_simulated() {
            return UnixListener::bind(given)?.try_into();
        }
        let socket = UnixListener::bind(given).or_else(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                remove_if_stale(given).and_then(|()| UnixListener::bind(given))
            }
            _ => Err(error),
        })?;
        let (path, inode) = (path::absolute(given)?, fs::symlink_metadata(given)?.ino());
        Ok(Self {
            address: Address::Unix(if fits(&path) { &path } else { given }.to_owned()),
            socket: Socket::Unix(socket),
            name: Some(SocketName { path, inode }),
        })
    }

    /// Where it listens, with the port that it got.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Whether only this machine can reach it. Otherwise a server needs [TLS](crate::nbd::Tls), or
    /// [`allow_unauthenticated`](crate::nbd::ServerBuilder::allow_unauthenticated).
    pub fn is_local(&self) -> bool {
        let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
        match &self.address {
            Address::Unix(_) => true,
            Address::Tcp(bound, _) => bound.parse().is_ok_and(is_loopback),
        }
    }

    /// Sets the permissions of the socket's file, if this listener made one. Blocks.
    pub(crate) fn set_mode(&self, mode: u32) -> io::Result<()> {
        let Some(name) = &self.name else {
            return Ok(());
        };
        name.set_mode(mode).map_err(|error| {
            let message = format!("could not set the mode of {}: {error}", self.address);
            io::Error::new(error.kind(), message)
        })
    }

    /// Also returns a name for the client.
    pub(crate) fn accept(&self) -> io::Result<(Stream, String)> {
        match &self.socket {
            Socket::Tcp(listener) => {
                let (stream, peer) = listener.accept()?;
                stream.set_nodelay(true)?;
                // A client whose host has died is found in about two minutes.
                sockopt::set_socket_keepalive(&stream, true)?;
                sockopt::set_tcp_keepidle(&stream, Duration::from_secs(60))?;
                sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(7))?;
                Ok((Stream::Tcp(stream), peer.to_string()))
            }
            Socket::Unix(listener) => {
                let stream = listener.accept()?.0;
                let peer = (!is_simulated())
                    .then(|| sockopt::socket_peercred(&stream).ok())
                    .flatten();
                let name = peer.map(|peer| format!("process {}", peer.pid.as_raw_pid()));
                Ok((Stream::Unix(stream), name.unwrap_or_default()))
            }
        }
    }
}

fn remove_if_stale(path: &Path) -> io::Result<()> {
    let in_use = |message: &str| Err(io::Error::new(io::ErrorKind::AddrInUse, message));
    if !fs::symlink_metadata(path)?.file_type().is_socket() {
        return in_use("a file that is not a socket is there; choose another path");
    }
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let probe = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(probe, &SocketAddrUnix::new(path)?) {
        Err(Errno::CONNREFUSED) => fs::remove_file(path),
        Err(Errno::ACCESS) => Err(Errno::ACCESS.into()),
        _ => in_use("another server is listening there; stop it, or choose another path"),
    }
}

impl TryFrom<TcpListener> for Listener {
    type Error = io::Error;

    fn try_from(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(false)?;
        let address = listener.local_addr()?.into();
        Ok(Self {
            name: None,
            socket: Socket::Tcp(listener),
            address,
        })
    }
}

/// The socket must have a path, which is left in place with its permissions.
impl TryFrom<UnixListener> for Listener {
    type Error = io::Error;

    fn try_from(listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(false)?;
        let path = listener.local_addr()?.as_pathname().map(Path::to_owned);
        let nameless = || io::Error::new(io::ErrorKind::InvalidInput, "the socket has no path");
        let address = Address::Unix(path.ok_or_else(nameless)?);
        Ok(Self {
            name: None,
            socket: Socket::Unix(listener),
            address,
        })
    }
}
