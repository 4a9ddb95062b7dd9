//! A socket with one deadline for all of its calls, so that a trickle cannot keep it open.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rmi_io::net::TcpStream;
use rmi_runtime::raw::waiting::now;

use super::net::Stream;
use crate::types::{Error, Result, Severity};
use crate::wire::Socket;

pub(crate) struct Timed {
    socket: Stream,
    deadline: Instant,
}

impl Timed {
    pub(super) fn new(socket: Stream, timeout: Duration) -> Self {
        Self {
            socket,
            deadline: now() + timeout,
        }
    }

    pub(crate) fn connect(address: SocketAddr, timeout: Duration) -> Result<Self> {
        match Stream::connect(address, timeout) {
            Ok(socket) => Ok(Self::new(socket, timeout)),
            Err(error) if rmi_io::is_cancellation(&error) => Err(Error::cancelled()),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                Err(Error::unavailable(format!("{error}; raise `ulimit -n`")))
            }
            // Nothing listens there, so the process has ended.
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Err(Error::down(error).of(Severity::LastLink))
            }
            Err(error) => Err(Error::down(error)),
        }
    }

    pub(crate) fn local_ip(&self) -> Result<IpAddr> {
        Ok(self
            .socket
            .local_addr()
            .map_err(Error::down)?
            .ip()
            .to_canonical())
    }

    /// `None` in a simulation.
    pub(super) fn real_socket(&self) -> Option<&TcpStream> {
        match &self.socket {
            Stream::Real(socket) => Some(socket),
            Stream::Simulated(_) => None,
        }
    }

    pub(crate) fn into_socket(self) -> Socket {
        self.socket.into_socket()
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.read(buffer, self.deadline)
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(bytes, self.deadline)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
