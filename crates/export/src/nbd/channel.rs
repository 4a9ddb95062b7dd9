//! A client's socket, with or without TLS.
//!
//! One thread reads and another writes, on one reactor. Neither parks while it has the TLS state.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use rmi_io::net::Shutdown;
use rmi_io::raw::off_reactor;
use rustls::{ServerConfig, ServerConnection};

use crate::socket::Stream;

/// The most that is received at once, which is about one record.
const RECEIVED_AT_ONCE: usize = 17 << 10;

pub(super) struct Channel {
    pub(super) stream: Stream,
    tls: Option<Box<Session>>,
}

struct Session {
    state: RefCell<ServerConnection>,
    /// The reader's: room for encrypted bytes, and plain ones that have not been asked for yet.
    inbound: RefCell<(Vec<u8>, VecDeque<u8>)>,
    /// The client has said that it sends no more.
    has_ended: Cell<bool>,
    /// The writer's: encrypted bytes that have not gone yet, and how many plain ones they stand for.
    outbound: RefCell<(VecDeque<u8>, usize)>,
}

fn refused(error: rustls::Error) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("TLS failed: {}", super::tls::explain(&error)),
    )
}

/// Adds the plain bytes of `encrypted` to `plain`, and says whether the client has ended.
fn decrypt(
    state: &mut ServerConnection,
    mut encrypted: &[u8],
    plain: &mut VecDeque<u8>,
) -> io::Result<bool> {
    while !encrypted.is_empty() {
        state.read_tls(&mut encrypted)?;
        let found = state.process_new_packets().map_err(refused)?;
        let ready = found.plaintext_bytes_to_read() as u64;
        io::copy(&mut state.reader().take(ready), plain)?;
        if found.peer_has_closed() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn take_encrypted(state: &mut ServerConnection, unsent: &mut VecDeque<u8>) -> io::Result<()> {
    while state.wants_write() {
        state.write_tls(unsent)?;
    }
    Ok(())
}

impl Channel {
    pub(super) fn new(stream: Stream) -> Self {
        Self { stream, tls: None }
    }

    pub(super) fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Parks until the TLS handshake is over, or `time_left` fails.
    pub(super) fn start_tls(
        &mut self,
        config: &Arc<ServerConfig>,
        time_left: impl Fn() -> io::Result<Duration>,
    ) -> io::Result<()> {
        let mut state = ServerConnection::new(Arc::clone(config)).map_err(refused)?;
        let (mut room, mut plain) = (vec![0; RECEIVED_AT_ONCE], VecDeque::new());
        let (mut unsent, mut has_ended) = (VecDeque::new(), false);
        while state.is_handshaking() {
            let len = self.stream.read(&mut room, Some(time_left()?))?;
            if len == 0 || has_ended {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // Signatures take milliseconds.
            let outcome = off_reactor(|| decrypt(&mut state, &room[..len], &mut plain));
            // After a failure, this tells the client why.
            take_encrypted(&mut state, &mut unsent)?;
            let sent = self.send_all(&mut unsent, &time_left);
            has_ended = outcome?;
            sent?;
        }
        self.tls = Some(Box::new(Session {
            state: RefCell::new(state),
            inbound: RefCell::new((room, plain)),
            has_ended: Cell::new(has_ended),
            outbound: RefCell::default(),
        }));
        Ok(())
    }

    fn send_all(
        &self,
        unsent: &mut VecDeque<u8>,
        time_left: impl Fn() -> io::Result<Duration>,
    ) -> io::Result<()> {
        while !unsent.is_empty() {
            let (front, back) = unsent.as_slices();
            let moved = self
                .stream
                .write(&[front, back].map(IoSlice::new), time_left()?)?;
            unsent.drain(..moved);
        }
        Ok(())
    }

    /// Bytes that complete no record give `TimedOut` at once, so that a client cannot gain time by
    /// sending them slowly. So callers must try again until their own deadline.
    #[track_caller]
    pub(super) fn read(&self, into: &mut [u8], timeout: Option<Duration>) -> io::Result<usize> {
        let Some(session) = &self.tls else {
            return self.stream.read(into, timeout);
        };
        let (room, plain) = &mut *session.inbound.borrow_mut();
        if plain.is_empty() && !session.has_ended.get() {
            let len = self.stream.read(room, timeout)?;
            let has_ended =
                len == 0 || decrypt(&mut session.state.borrow_mut(), &room[..len], plain)?;
            session.has_ended.set(has_ended);
            if plain.is_empty() && !has_ended {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        plain.read(into)
    }

    /// How many bytes can be read without waiting for the client. Never parks.
    pub(super) fn arrived(&self) -> io::Result<u64> {
        let mut waiting = rustix::io::ioctl_fionread(&self.stream)?;
        let Some(session) = &self.tls else {
            return Ok(waiting);
        };
        let (room, plain) = &mut *session.inbound.borrow_mut();
        while waiting > 0 && !session.has_ended.get() {
            let len = rustix::io::read(&self.stream, &mut room[..])?;
            waiting = waiting.saturating_sub(len as u64);
            let has_ended =
                len == 0 || decrypt(&mut session.state.borrow_mut(), &room[..len], plain)?;
            session.has_ended.set(has_ended);
        }
        Ok(plain.len() as u64)
    }

    /// After a timeout, the next call must be for the same bytes.
    #[track_caller]
    pub(super) fn write(&self, slices: &[IoSlice<'_>], timeout: Duration) -> io::Result<usize> {
        let Some(session) = &self.tls else {
            return self.stream.write(slices, timeout);
        };
        let (unsent, taken) = &mut *session.outbound.borrow_mut();
        if unsent.is_empty() {
            let state = &mut *session.state.borrow_mut();
            // It takes at most 64 KiB.
            *taken = state.writer().write_vectored(slices)?;
            take_encrypted(state, unsent)?;
        }
        self.send_all(unsent, || Ok(timeout))?;
        Ok(*taken)
    }

    /// Says that all has been sent, if the socket has room for that. Never parks.
    pub(super) fn end_output(&self) {
        if let Some(session) = &self.tls {
            let (unsent, state) = (
                &mut session.outbound.borrow_mut().0,
                &mut session.state.borrow_mut(),
            );
            state.send_close_notify();
            let _ = take_encrypted(state, unsent);
            let _ = rustix::net::send(
                &self.stream,
                unsent.make_contiguous(),
                rustix::net::SendFlags::NOSIGNAL,
            );
        }
        self.stream.shut_down(Shutdown::Write);
    }
}
