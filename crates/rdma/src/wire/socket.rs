//! The handshake's connection, once a link has it.

use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use rmi_io::raw::simulated as network;

/// No call waits.
pub(crate) enum Socket {
    Real(TcpStream),
    Simulated(network::Stream),
}

impl Socket {
    #[inline]
    pub(super) fn send(&self, bytes: &[u8]) -> Result<usize, Errno> {
        match self {
            Self::Real(socket) => rustix::net::send(socket, bytes, SendFlags::NOSIGNAL),
            Self::Simulated(stream) => Ok(stream.send_some(bytes)),
        }
    }

    #[inline]
    pub(super) fn recv(&self, into: &mut [u8]) -> Result<usize, Errno> {
        match self {
            Self::Real(socket) => Ok(rustix::net::recv(socket, into, RecvFlags::empty())?.0),
            Self::Simulated(stream) => stream.try_recv(into).map_err(|_| Errno::AGAIN),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Real(socket) => socket.as_fd(),
            Self::Simulated(_) => unreachable!("only the simulator's wire gets its streams"),
        }
    }
}
