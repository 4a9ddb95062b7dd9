//! Unix stream sockets.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;
use std::time::Duration;

use rmi_runtime::CancelToken;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix};

use super::common::{
    BACKLOG, connection_methods, listener_methods, new_stream, socket_methods, stream_methods,
};
use crate::deadline::{Direction, check_cancellation};
use crate::readiness::Source;
use crate::simulated::Network;
use crate::simulated::socket::Socket;

/// A listening Unix socket, as `std::os::unix::net::UnixListener`. Only accepting parks.
pub struct UnixListener(Source<net::UnixListener>);

/// A Unix connection, as `std::os::unix::net::UnixStream`.
/// Only connecting, reading and writing park.
pub struct UnixStream(Source<net::UnixStream>);

socket_methods!(UnixListener, net::UnixListener, SocketAddr);
listener_methods!(UnixListener, UnixStream, SocketAddr);
socket_methods!(UnixStream, net::UnixStream, SocketAddr);
connection_methods!(UnixStream, SocketAddr);
stream_methods!(UnixStream);

impl UnixListener {
    /// Listens at `path`, which must not exist. Never parks.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::bind_addr(&SocketAddr::from_pathname(path)?)
    }

    /// Like [`bind`](Self::bind), for any address.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<Self> {
        if let Some(network) = Network::get() {
            return Source::simulated(AddressFamily::UNIX, Socket::listen_unix(&network, address)?)
                .map(Self);
        }
        let listener = net::UnixListener::bind_addr(address)?;
        rustix::net::listen(&listener, BACKLOG)?;
        Ok(Self(Source::new(listener)?))
    }
}

impl UnixStream {
    /// Connects to `path`. Parks while the listener's queue is full.
    #[track_caller]
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::connect_addr(&SocketAddr::from_pathname(path)?)
    }

    /// Like [`connect`](Self::connect), for any address.
    #[track_caller]
    pub fn connect_addr(address: &SocketAddr) -> io::Result<Self> {
        if let Some(network) = Network::get() {
            return Source::simulated(
                AddressFamily::UNIX,
                Socket::connect_unix(&network, address)?,
            )
            .map(Self);
        }
        let address = match (address.as_pathname(), address.as_abstract_name()) {
            (Some(path), _) => SocketAddrUnix::new(path)?,
            (_, Some(name)) => SocketAddrUnix::new_abstract_name(name)?,
            _ => SocketAddrUnix::new_unnamed(),
        };
        let socket = new_stream(AddressFamily::UNIX)?;
        // No event tells of room in the queue.
        let mut pause = Duration::from_micros(100);
        loop {
            check_cancellation()?;
            match rustix::net::connect(&socket, &address) {
                Ok(()) => return Ok(Self(Source::new(socket.into())?)),
                Err(Errno::AGAIN | Errno::INTR) => CancelToken::current().wait_timeout(pause),
                Err(errno) => return Err(errno.into()),
            };
            pause = Duration::from_millis(50).min(pause * 2);
        }
    }

    /// Two sockets that are connected to each other. Never parks.
    pub fn pair() -> io::Result<(Self, Self)> {
        if let Some(network) = Network::get() {
            let [one, other] =
                Socket::pair(&network).map(|it| Source::simulated(AddressFamily::UNIX, it));
            return Ok((Self(one?), Self(other?)));
        }
        let (one, other) = net::UnixStream::pair()?;
        Ok((Self(Source::new(one)?), Self(Source::new(other)?)))
    }
}
