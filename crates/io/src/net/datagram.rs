//! Unix datagram sockets.

use std::io;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rmi_runtime::CancelToken;
use rmi_runtime::raw::waiting::spend;

use super::common::{connection_methods, socket_methods, unless_shut_down};
use crate::deadline::{Direction, check_cancellation, check_deadline};
use crate::readiness::Source;

/// A Unix datagram socket, as `std::os::unix::net::UnixDatagram`. Only sending and receiving park.
pub struct UnixDatagram(Source<net::UnixDatagram>);

socket_methods!(UnixDatagram, net::UnixDatagram, SocketAddr);
connection_methods!(UnixDatagram, SocketAddr);

/// A real one would reach the host's sockets, and leave its file there.
fn refuse_in_a_simulation() -> io::Result<()> {
    match rmi_runtime::raw::simulation::is_simulated() {
        true => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "a simulation has no datagrams",
        )),
        false => Ok(()),
    }
}

impl UnixDatagram {
    /// A socket at `path`, which must not exist. Never parks.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        refuse_in_a_simulation()?;
        Ok(Self(Source::new(net::UnixDatagram::bind(path)?)?))
    }

    /// A socket without an address. Never parks.
    pub fn unbound() -> io::Result<Self> {
        refuse_in_a_simulation()?;
        Ok(Self(Source::new(net::UnixDatagram::unbound()?)?))
    }

    /// Two sockets that are connected to each other. Never parks.
    pub fn pair() -> io::Result<(Self, Self)> {
        refuse_in_a_simulation()?;
        let (one, other) = net::UnixDatagram::pair()?;
        Ok((Self(Source::new(one)?), Self(Source::new(other)?)))
    }

    /// Sets the peer for [`send`](Self::send) and [`recv`](Self::recv). Never parks.
    pub fn connect(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.0.io.connect(path)
    }

    /// Parks until a datagram comes. What does not fit `buf` is dropped.
    #[track_caller]
    pub fn recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.0.read(&"UnixDatagram::recv", |io| {
            unless_shut_down(io, io.recv(buf), || io.recv(buf).or(Ok(0)))
        })
    }

    /// Like [`recv`](Self::recv), with the sender's address.
    #[track_caller]
    pub fn recv_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.0.read(&"UnixDatagram::recv", |io| {
            let nobody = |_| Ok((0, net::UnixDatagram::unbound()?.local_addr()?));
            unless_shut_down(io, io.recv_from(buf), || io.recv_from(buf).or_else(nobody))
        })
    }

    /// Sends a datagram to the peer. Parks while its queue is full.
    #[track_caller]
    pub fn send(&self, buf: &[u8]) -> io::Result<usize> {
        self.0.write(&"UnixDatagram::send", |io| io.send(buf))
    }

    /// Like [`send`](Self::send), to `path`.
    #[track_caller]
    pub fn send_to(&self, buf: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        let settings = &self.0.settings;
        let deadline = settings.timeouts.deadline(Direction::Write);
        let parks = !settings.never_parks.load(Relaxed);
        spend(if parks { 8 } else { 0 });
        // No event tells of room in the queue of a socket that is not the peer.
        loop {
            match self.0.io.send_to(buf, path.as_ref()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && parks => {
                    check_cancellation().and(check_deadline(deadline))?;
                    CancelToken::current().wait_timeout(Duration::from_millis(1));
                }
                outcome => return outcome,
            }
        }
    }
}
