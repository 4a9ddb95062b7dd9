//! The simulated part of one of `net`'s listeners or streams.
//!
//! The socket keeps a descriptor that is connected to nothing, which holds its options. A Unix socket is a
//! connection over loopback, with names in place of addresses.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::SocketAddr as UnixAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rmi_runtime::raw::simulation::machine;
use rmi_runtime::raw::waiting::{Wait, deadline_after};

use super::connection::Attempt;
use super::{Listener, Network, Stream, lock};
use crate::deadline::Direction;

/// Linux gives up on a silent host after about this long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(127);

/// The most that one vectored write gathers.
const LONGEST_WRITE: usize = 256 << 10;

enum Role {
    Listener(Listener),
    Stream(Stream),
}

pub(crate) struct Socket {
    role: Role,
    /// A Unix socket's own name and its peer's, where they have one.
    names: [Option<UnixAddr>; 2],
    /// By direction: when the attempt that has just failed is worth making again.
    retry_at: Mutex<[Option<Instant>; 2]>,
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Local,
    Peer,
}

/// The address of either family.
pub(crate) trait Address: Sized {
    fn of(socket: &Socket, side: Side) -> io::Result<Self>;
}

impl Address for SocketAddr {
    fn of(socket: &Socket, side: Side) -> io::Result<Self> {
        Ok(match (&socket.role, side) {
            (Role::Listener(listener), _) => listener.address,
            (Role::Stream(stream), Side::Local) => stream.local,
            (Role::Stream(stream), Side::Peer) => stream.peer,
        })
    }
}

impl Address for UnixAddr {
    fn of(socket: &Socket, side: Side) -> io::Result<Self> {
        // An empty path is the address of a socket without a name.
        (socket.names[side as usize].clone()).map_or_else(|| Self::from_pathname(""), Ok)
    }
}

fn standing_for(network: &Network, name: &UnixAddr) -> SocketAddr {
    let path = name.as_pathname().map(super::files::normalised);
    let path = path.as_ref().map(|it| it.as_os_str().as_bytes());
    let abstract_name = [b"\0", name.as_abstract_name().unwrap_or_default()].concat();
    network.address_named(path.unwrap_or(&abstract_name))
}

impl Socket {
    fn new(role: Role, names: [Option<UnixAddr>; 2]) -> Self {
        let retry_at = Mutex::default();
        Self {
            role,
            names,
            retry_at,
        }
    }

    pub(crate) fn listen(network: &Network, address: SocketAddr) -> io::Result<Self> {
        Ok(Self::new(
            Role::Listener(network.listen(address)?),
            [None, None],
        ))
    }

    pub(crate) fn listen_unix(network: &Network, name: &UnixAddr) -> io::Result<Self> {
        let names = [Some(name.clone()), None];
        Ok(Self {
            names,
            ..Self::listen(network, standing_for(network, name))?
        })
    }

    pub(crate) fn connect(
        network: &Network,
        address: SocketAddr,
        timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let deadline =
            deadline_after(timeout.map_or(CONNECT_TIMEOUT, |it| it.min(CONNECT_TIMEOUT)));
        let stream = network.connect(address, deadline.ok_or(io::ErrorKind::InvalidInput)?)?;
        Ok(Self::new(Role::Stream(stream), [None, None]))
    }

    pub(crate) fn connect_unix(network: &Network, name: &UnixAddr) -> io::Result<Self> {
        let names = [None, Some(name.clone())];
        Ok(Self {
            names,
            ..Self::connect(network, standing_for(network, name), None)?
        })
    }

    pub(crate) fn pair(network: &Network) -> [Self; 2] {
        let streams = network.join(machine(), (Ipv4Addr::LOCALHOST, 0).into());
        streams.map(|it| Self::new(Role::Stream(it), [None, None]))
    }

    pub(crate) fn accept(&self) -> io::Result<Self> {
        let Role::Listener(listener) = &self.role else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let stream = listener.try_accept().ok_or(io::ErrorKind::WouldBlock)?;
        Ok(Self::new(Role::Stream(stream), self.names.clone()))
    }

    fn stream(&self) -> io::Result<&Stream> {
        match &self.role {
            Role::Stream(stream) => Ok(stream),
            Role::Listener(_) => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn outcome(&self, direction: Direction, attempt: Attempt) -> io::Result<usize> {
        attempt.unwrap_or_else(|due| {
            lock(&self.retry_at)[direction as usize] = due;
            Err(io::ErrorKind::WouldBlock.into())
        })
    }

    pub(crate) fn read(&self, slices: &mut [IoSliceMut<'_>], consumes: bool) -> io::Result<usize> {
        let Some(into) = slices.iter_mut().find(|it| !it.is_empty()) else {
            return Ok(0);
        };
        self.outcome(Direction::Read, self.stream()?.try_read(into, consumes))
    }

    pub(crate) fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut bytes = Vec::new();
        for slice in slices {
            bytes.extend_from_slice(&slice[..slice.len().min(LONGEST_WRITE - bytes.len())]);
        }
        self.outcome(Direction::Write, self.stream()?.try_write(&bytes))
    }

    pub(crate) fn shut_down(&self, how: Shutdown) -> io::Result<()> {
        self.stream().map(|it| it.shut_down(how))
    }

    /// Follows an attempt that would block, with no switch in between.
    pub(crate) fn wait(&self, direction: Direction, wait: &Wait) {
        let due = lock(&self.retry_at)[direction as usize];
        match &self.role {
            Role::Listener(listener) => listener.door.bell.wait(None, wait),
            Role::Stream(stream) => stream.bell().wait(due, wait),
        }
    }
}
