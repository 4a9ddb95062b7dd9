//! A socket with one deadline for all of its calls, so that a trickle cannot keep it open.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rmi_io::net::TcpStream;
use rmi_runtime::raw::now;

use crate::{Error, Result};

pub(crate) struct Timed {
    socket: TcpStream,
    deadline: Instant,
}

impl Timed {
    pub(super) fn new(socket: TcpStream, timeout: Duration) -> Self {
        // Without it the link is only slower.
        drop(socket.set_nodelay(true));
        Self {
            socket,
            deadline: now() + timeout,
        }
    }

    pub(crate) fn connect(address: SocketAddr, timeout: Duration) -> Result<Self> {
        match TcpStream::connect_timeout(&address, timeout) {
            Ok(socket) => Ok(Self::new(socket, timeout)),
            Err(error) if rmi_io::is_cancellation(&error) => Err(Error::cancelled()),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                Err(Error::unavailable(format!("{error}; raise `ulimit -n`")))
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

    pub(crate) fn into_std(self) -> std::net::TcpStream {
        self.socket.into_std()
    }

    fn time_left(&self) -> io::Result<Option<Duration>> {
        let left = self
            .deadline
            .checked_duration_since(now())
            .filter(|left| !left.is_zero());
        left.map(Some).ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.set_read_timeout(self.time_left()?)?;
        self.socket.read(buffer)
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.set_write_timeout(self.time_left()?)?;
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
