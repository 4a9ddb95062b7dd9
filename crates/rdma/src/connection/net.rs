//! The sockets of the handshake: the kernel's, or in a simulation its network's.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use rmi_io::net::{TcpListener, TcpStream, ToSocketAddrs};
use rmi_io::raw::simulated::{self as network, Network};
use rmi_runtime::raw::waiting::now;

use crate::wire::Socket;

pub(super) fn resolve(text: &str) -> io::Result<Vec<SocketAddr>> {
    match Network::get() {
        Some(network) => Ok(vec![network.resolve(text)?]),
        None => text.to_socket_addrs().map(Vec::from_iter),
    }
}

/// Whether this machine has the address.
pub(super) fn is_own(address: IpAddr) -> bool {
    match Network::get() {
        Some(network) => network.is_own(address),
        None => UdpSocket::bind((address, 0)).is_ok(),
    }
}

pub(crate) enum Listener {
    Real(TcpListener),
    Simulated(network::Listener),
}

impl Listener {
    pub(super) fn bind(addresses: &[SocketAddr]) -> io::Result<(Self, SocketAddr)> {
        if let Some((network, &address)) = Network::get().zip(addresses.first()) {
            let listener = network.listen(address)?;
            let address = listener.address;
            return Ok((Self::Simulated(listener), address));
        }
        let listener = TcpListener::bind(addresses)?;
        listener
            .local_addr()
            .map(|address| (Self::Real(listener), address))
    }

    pub(super) fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        match self {
            Self::Real(listener) => listener
                .accept()
                .map(|(socket, from)| (Stream::real(socket), from)),
            Self::Simulated(listener) => listener
                .accept()
                .map(|(stream, from)| (Stream::Simulated(stream), from)),
        }
    }

    pub(super) fn close(self) {
        // A forked child may hold the descriptor for a while, and would keep the address.
        if let Self::Real(listener) = self {
            let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Read);
        }
    }
}

pub(super) enum Stream {
    Real(TcpStream),
    Simulated(network::Stream),
}

fn time_until(deadline: Instant) -> io::Result<Option<Duration>> {
    let left = deadline
        .checked_duration_since(now())
        .filter(|left| !left.is_zero());
    left.map(Some).ok_or(io::ErrorKind::TimedOut.into())
}

impl Stream {
    fn real(socket: TcpStream) -> Self {
        // Without it the link is only slower.
        drop(socket.set_nodelay(true));
        Self::Real(socket)
    }

    pub(super) fn connect(address: SocketAddr, timeout: Duration) -> io::Result<Self> {
        match Network::get() {
            Some(network) => network
                .connect(address, now() + timeout)
                .map(Self::Simulated),
            None => TcpStream::connect_timeout(&address, timeout).map(Self::real),
        }
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Real(socket) => socket.local_addr(),
            Self::Simulated(stream) => Ok(stream.local),
        }
    }

    pub(super) fn read(&mut self, into: &mut [u8], deadline: Instant) -> io::Result<usize> {
        match self {
            Self::Real(socket) => socket
                .set_read_timeout(time_until(deadline)?)
                .and_then(|()| socket.read(into)),
            Self::Simulated(stream) => stream.recv(into, deadline),
        }
    }

    pub(super) fn write(&mut self, bytes: &[u8], deadline: Instant) -> io::Result<usize> {
        let left = time_until(deadline)?;
        match self {
            Self::Real(socket) => socket
                .set_write_timeout(left)
                .and_then(|()| socket.write(bytes)),
            Self::Simulated(stream) => Ok(stream.send(bytes)),
        }
    }

    pub(super) fn into_socket(self) -> Socket {
        match self {
            Self::Real(socket) => Socket::Real(socket.into_std()),
            Self::Simulated(stream) => Socket::Simulated(stream),
        }
    }
}
