//! TCP.

use std::io;
use std::net::{self, SocketAddr};
use std::time::Duration;

use rmi_runtime::raw::waiting::Wait;
use rustix::io::Errno;
use rustix::net::AddressFamily;

use super::ToSocketAddrs;
use super::common::{
    BACKLOG, connection_methods, listener_methods, new_stream, socket_methods, stream_methods,
};
use crate::deadline::{Direction, check_cancellation, check_timeout};
use crate::readiness::Source;
use crate::simulated::Network;
use crate::simulated::socket::Socket;

/// A listening TCP socket, as `std::net::TcpListener`.
/// Only accepting, and looking up a name, can park.
pub struct TcpListener(Source<net::TcpListener>);

/// A TCP connection, as `std::net::TcpStream`. Only connecting, reading and writing park.
pub struct TcpStream(Source<net::TcpStream>);

socket_methods!(TcpListener, net::TcpListener, SocketAddr);
listener_methods!(TcpListener, TcpStream, SocketAddr);
socket_methods!(TcpStream, net::TcpStream, SocketAddr);
connection_methods!(TcpStream, SocketAddr);
stream_methods!(TcpStream);

impl TcpListener {
    /// Listens on the first of the addresses that works. Parks only to look up a name.
    #[track_caller]
    pub fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        let addresses = addresses.to_socket_addrs()?;
        if let Some((network, &address)) = Network::get().zip(addresses.as_slice().first()) {
            return Source::simulated(AddressFamily::INET, Socket::listen(&network, address)?)
                .map(Self);
        }
        let listener = net::TcpListener::bind(addresses.as_slice())?;
        rustix::net::listen(&listener, BACKLOG)?;
        Ok(Self(Source::new(listener)?))
    }

    /// Sets the time to live of outgoing packets.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.0.io.set_ttl(ttl)
    }

    /// The time to live of outgoing packets.
    pub fn ttl(&self) -> io::Result<u32> {
        self.0.io.ttl()
    }
}

impl TcpStream {
    /// Parks until it has connected to the first of the addresses that answers.
    #[track_caller]
    pub fn connect(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        let mut last_error = None;
        for address in addresses.to_socket_addrs()? {
            match Self::connect_within(&address, None) {
                Ok(stream) => return Ok(stream),
                Err(error) => last_error = Some(error),
            }
        }
        let none = || io::Error::new(io::ErrorKind::InvalidInput, "no address to connect to");
        Err(last_error.unwrap_or_else(none))
    }

    /// Like [`connect`](Self::connect), for at most `timeout`. Zero is an error.
    #[track_caller]
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        check_timeout(Some(timeout))?;
        Self::connect_within(address, Some(timeout))
    }

    #[track_caller]
    fn connect_within(address: &SocketAddr, timeout: Option<Duration>) -> io::Result<Self> {
        check_cancellation()?;
        if let Some(network) = Network::get() {
            return Source::simulated(
                AddressFamily::INET,
                Socket::connect(&network, *address, timeout)?,
            )
            .map(Self);
        }
        let socket = new_stream(match address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        })?;
        let source = Source::new(net::TcpStream::from(socket))?;
        // On Linux, calling `connect` again gives the outcome of the first call.
        let attempt = |io: &net::TcpStream| match rustix::net::connect(io, address) {
            Ok(()) | Err(Errno::ISCONN) => Ok(()),
            Err(Errno::INPROGRESS | Errno::ALREADY) => Err(io::ErrorKind::WouldBlock.into()),
            Err(errno) => Err(errno.into()),
        };
        source.repeat(
            Direction::Write,
            timeout,
            Wait::new(&"TcpStream::connect"),
            attempt,
        )?;
        Ok(Self(source))
    }

    /// Sends small writes at once, or lets the kernel gather them.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        self.0.io.set_nodelay(nodelay)
    }

    /// Whether small writes are sent at once.
    pub fn nodelay(&self) -> io::Result<bool> {
        self.0.io.nodelay()
    }

    /// Sets the time to live of outgoing packets.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.0.io.set_ttl(ttl)
    }

    /// The time to live of outgoing packets.
    pub fn ttl(&self) -> io::Result<u32> {
        self.0.io.ttl()
    }
}
