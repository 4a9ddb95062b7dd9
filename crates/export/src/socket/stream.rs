//! A connected socket of either family.

use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rmi_io::net::{Shutdown, TcpStream, UnixStream};

/// Whether the client has gone.
pub(crate) fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// Whether a call's own timeout has passed. The kernel's, of a dead peer, has a number.
pub(crate) fn is_our_timeout(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::TimedOut && error.raw_os_error().is_none()
}

pub(crate) enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
}

macro_rules! either {
    ($stream:expr, $inner:pat => $call:expr) => {
        match $stream {
            Stream::Tcp(inner) => {
                let $inner = inner;
                $call
            }
            Stream::Unix(inner) => {
                let $inner = inner;
                $call
            }
        }
    };
}

impl Stream {
    #[track_caller]
    pub(crate) fn read(&self, buf: &mut [u8], timeout: Option<Duration>) -> io::Result<usize> {
        either!(self, mut stream => {
            stream.set_read_timeout(timeout)?;
            stream.read(buf)
        })
    }

    #[track_caller]
    pub(crate) fn write(&self, slices: &[IoSlice<'_>], timeout: Duration) -> io::Result<usize> {
        either!(self, mut stream => {
            stream.set_write_timeout(Some(timeout))?;
            stream.write_vectored(slices)
        })
    }

    /// That fails only if the connection is gone already.
    pub(crate) fn shut_down(&self, how: Shutdown) {
        drop(either!(self, stream => stream.shutdown(how)));
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        either!(self, stream => stream.as_fd())
    }
}

impl From<Stream> for OwnedFd {
    fn from(stream: Stream) -> Self {
        either!(stream, stream => stream.into())
    }
}
