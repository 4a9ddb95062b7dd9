//! The methods that several kinds of socket have. Each kind wraps a `Source` of std's.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};

use rmi_runtime::raw::hosting::{Flow, IoKind, count_io};
use rustix::net::{AddressFamily, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType};

/// The kernel lowers this to `net.core.somaxconn`.
pub(super) const BACKLOG: i32 = 4096;

#[inline]
pub(super) fn count_read(bytes: &usize) {
    count_io(IoKind::Socket, Flow::Read, *bytes);
}

#[inline]
pub(super) fn count_written(bytes: &usize) {
    count_io(IoKind::Socket, Flow::Write, *bytes);
}

pub(crate) fn new_stream(family: AddressFamily) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(rustix::net::socket_with(
        family,
        SocketType::STREAM,
        flags,
        None,
    )?)
}

/// Unlike `writev`, this raises no `SIGPIPE`.
pub(super) fn send_vectored(socket: impl AsFd, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    let slices = &slices[..slices.len().min(libc::UIO_MAXIOV as usize)];
    let no_control = &mut SendAncillaryBuffer::default();
    Ok(rustix::net::sendmsg(
        socket,
        slices,
        no_control,
        SendFlags::NOSIGNAL,
    )?)
}

macro_rules! socket_methods {
    ($ours:ident, $std:ty, $address:ty) => {
        impl $ours {
            /// Takes over one of std's sockets with its timeouts, and makes its descriptor
            /// non-blocking. Never parks.
            pub fn from_std(socket: $std) -> std::io::Result<Self> {
                use rustix::net::sockopt::{Timeout, socket_timeout};
                use $crate::deadline::Direction;
                let source = $crate::readiness::Source::new(socket)?;
                let timeouts = &source.settings.timeouts;
                timeouts.set(Direction::Read, socket_timeout(&source.io, Timeout::Recv)?)?;
                timeouts.set(Direction::Write, socket_timeout(&source.io, Timeout::Send)?)?;
                Ok(Self(source))
            }

            /// Gives the socket back to std. It stays non-blocking, since clones share that mode.
            pub fn into_std(self) -> $std {
                self.0.io
            }

            /// Another handle to the same socket, with the same settings. Never parks.
            pub fn try_clone(&self) -> std::io::Result<Self> {
                Ok(Self(self.0.clone_with(self.0.io.try_clone()?)))
            }

            /// The address of this end. Never parks.
            pub fn local_addr(&self) -> std::io::Result<$address> {
                use $crate::simulated::socket::{Address, Side};
                match &self.0.simulated {
                    None => self.0.io.local_addr(),
                    Some(socket) => Address::of(socket, Side::Local),
                }
            }

            /// Takes the socket's pending error. Never parks.
            pub fn take_error(&self) -> std::io::Result<Option<std::io::Error>> {
                self.0.io.take_error()
            }

            /// Makes calls fail with `WouldBlock` where they would park, or park again.
            pub fn set_nonblocking(&self, nonblocking: bool) -> std::io::Result<()> {
                let never_parks = &self.0.settings.never_parks;
                never_parks.store(nonblocking, std::sync::atomic::Ordering::Relaxed);
                Ok(())
            }
        }

        impl std::os::fd::AsFd for $ours {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.0.io.as_fd()
            }
        }

        impl std::os::fd::AsRawFd for $ours {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                self.0.io.as_raw_fd()
            }
        }

        impl std::os::fd::IntoRawFd for $ours {
            fn into_raw_fd(self) -> std::os::fd::RawFd {
                self.into_std().into_raw_fd()
            }
        }

        impl From<$ours> for std::os::fd::OwnedFd {
            fn from(socket: $ours) -> Self {
                socket.into_std().into()
            }
        }

        impl std::fmt::Debug for $ours {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.io.fmt(f)
            }
        }
    };
}

macro_rules! connection_methods {
    ($ours:ident, $address:ty) => {
        impl $ours {
            /// The address of the other end. Never parks.
            pub fn peer_addr(&self) -> std::io::Result<$address> {
                use $crate::simulated::socket::{Address, Side};
                match &self.0.simulated {
                    None => self.0.io.peer_addr(),
                    Some(socket) => Address::of(socket, Side::Peer),
                }
            }

            /// Ends reading, writing or both, which wakes those who wait for that. Never parks.
            pub fn shutdown(&self, how: std::net::Shutdown) -> std::io::Result<()> {
                match &self.0.simulated {
                    None => self.0.io.shutdown(how),
                    Some(socket) => socket.shut_down(how),
                }
            }

            /// Limits how long each later read may wait. Zero is an error.
            pub fn set_read_timeout(&self, timeout: Option<Duration>) -> std::io::Result<()> {
                self.0.settings.timeouts.set(Direction::Read, timeout)
            }

            /// Limits how long each later write may wait. Zero is an error.
            pub fn set_write_timeout(&self, timeout: Option<Duration>) -> std::io::Result<()> {
                self.0.settings.timeouts.set(Direction::Write, timeout)
            }

            /// How long a read may wait.
            pub fn read_timeout(&self) -> std::io::Result<Option<Duration>> {
                Ok(self.0.settings.timeouts.get(Direction::Read))
            }

            /// How long a write may wait.
            pub fn write_timeout(&self) -> std::io::Result<Option<Duration>> {
                Ok(self.0.settings.timeouts.get(Direction::Write))
            }
        }
    };
}

macro_rules! stream_methods {
    ($ours:ident) => {
        impl $ours {
            /// Like `read`, but leaves the bytes to be read again. Parks.
            #[track_caller]
            pub fn peek(&self, buf: &mut [u8]) -> std::io::Result<usize> {
                self.0.read(&concat!(stringify!($ours), "::peek"), |io| match &self.0.simulated {
                    None => Ok(rustix::net::recv(io, &mut *buf, rustix::net::RecvFlags::PEEK)?.0),
                    Some(socket) => socket.read(&mut [std::io::IoSliceMut::new(buf)], false),
                })
            }
        }

        $crate::net::common::stream_methods!(@traits $ours, $ours);
        $crate::net::common::stream_methods!(@traits $ours, &$ours);
    };
    (@traits $ours:ident, $implementer:ty) => {
        impl std::io::Read for $implementer {
            #[track_caller]
            fn read(&mut self, buf: &mut [u8]) -> std::io::Result<usize> {
                if buf.is_empty() {
                    return Ok(0);
                }
                self.0.read(&concat!(stringify!($ours), "::read"), |mut io| match &self.0.simulated {
                    None => io.read(buf),
                    Some(socket) => socket.read(&mut [std::io::IoSliceMut::new(buf)], true),
                })
                .inspect($crate::net::common::count_read)
            }

            #[track_caller]
            fn read_vectored(
                &mut self,
                bufs: &mut [std::io::IoSliceMut<'_>],
            ) -> std::io::Result<usize> {
                let reason = &concat!(stringify!($ours), "::read");
                self.0.read(reason, |mut io| match &self.0.simulated {
                    None => io.read_vectored(bufs),
                    Some(socket) => socket.read(bufs, true),
                })
                .inspect($crate::net::common::count_read)
            }
        }

        impl std::io::Write for $implementer {
            #[track_caller]
            fn write(&mut self, buf: &[u8]) -> std::io::Result<usize> {
                self.0.write(&concat!(stringify!($ours), "::write"), |io| match &self.0.simulated {
                    None => Ok(rustix::net::send(io, buf, rustix::net::SendFlags::NOSIGNAL)?),
                    Some(socket) => socket.write(&[std::io::IoSlice::new(buf)]),
                })
                .inspect($crate::net::common::count_written)
            }

            #[track_caller]
            fn write_vectored(&mut self, bufs: &[std::io::IoSlice<'_>]) -> std::io::Result<usize> {
                let reason = &concat!(stringify!($ours), "::write");
                self.0.write(reason, |io| match &self.0.simulated {
                    None => $crate::net::common::send_vectored(io, bufs),
                    Some(socket) => socket.write(bufs),
                })
                .inspect($crate::net::common::count_written)
            }

            fn flush(&mut self) -> std::io::Result<()> {
                Ok(())
            }
        }
    };
}

/// After `shutdown(2)`, a blocking call on a Unix listener or datagram socket returns, while one that
/// must not block goes on saying that it would. `closed` gives the blocking call's result.
pub(super) fn unless_shut_down<R>(
    socket: &impl std::os::fd::AsFd,
    outcome: std::io::Result<R>,
    closed: impl FnOnce() -> std::io::Result<R>,
) -> std::io::Result<R> {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    if outcome
        .as_ref()
        .is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock)
    {
        let mut watched = [PollFd::new(socket, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default()))?;
        if watched[0].revents().contains(PollFlags::RDHUP) {
            return closed();
        }
    }
    outcome
}

macro_rules! listener_methods {
    ($ours:ident, $stream:ident, $address:ty) => {
        impl $ours {
            /// Parks until a client connects.
            #[track_caller]
            pub fn accept(&self) -> std::io::Result<($stream, $address)> {
                self.accept_within(None)
            }

            /// Like [`accept`](Self::accept), for at most `timeout`.
            #[track_caller]
            pub fn accept_timeout(
                &self,
                timeout: Duration,
            ) -> std::io::Result<($stream, $address)> {
                self.accept_within(Some(timeout))
            }

            #[track_caller]
            fn accept_within(
                &self,
                timeout: Option<Duration>,
            ) -> std::io::Result<($stream, $address)> {
                let reason = &concat!(stringify!($ours), "::accept");
                if let Some(listener) = &self.0.simulated {
                    let family = rustix::net::sockopt::socket_domain(self)?;
                    let socket = self.0.read_within(timeout, reason, |_| listener.accept())?;
                    let stream = $stream(Source::simulated(family, socket)?);
                    return stream.peer_addr().map(|address| (stream, address));
                }
                let (stream, address) = self.0.read_within(timeout, reason, |io| {
                    // A client may have come just before the shutdown.
                    let closed = || io.accept().or(Err(rustix::io::Errno::INVAL.into()));
                    $crate::net::common::unless_shut_down(io, io.accept(), closed)
                })?;
                Ok(($stream(Source::new(stream)?), address))
            }

            /// Calls [`accept`](Self::accept) for ever. A cancellation is an error like any other,
            /// and repeats, so leave the loop on it.
            pub fn incoming(&self) -> impl Iterator<Item = std::io::Result<$stream>> + Send + '_ {
                std::iter::repeat_with(|| Ok(self.accept()?.0))
            }
        }
    };
}

pub(super) use {connection_methods, listener_methods, socket_methods, stream_methods};
