//! One link of the tcp transport.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use rustix::io::Errno;

use super::frame::{self, Frame, Unparsed};
use crate::types::{Error, Result};
use crate::wire::{LinkId, RemoteAddress, Sink, Socket, TRANSFER_BYTES, Transfer, Windows};

/// Our writes and the answers to the peer's reads, with room for packets. More means that the peer
/// asks and does not listen.
const MOST_UNSENT: usize = 3 * TRANSFER_BYTES;
/// Of each buffer, while the link is idle.
const KEPT_BYTES: usize = 16 << 10;

/// What a posted transfer waits for.
enum Awaited {
    /// Bytes, which go here.
    Read(*mut [u8]),
    Write,
    /// An answer that nobody wants any more.
    Forsaken,
}

#[derive(Default)]
pub(crate) struct Connection {
    /// From the end of the handshake until the link is closed.
    pub(crate) socket: Option<Socket>,
    /// The start of a frame.
    leftover: Vec<u8>,
    output: Vec<u8>,
    /// The bytes at the front of `output` that the kernel has.
    taken: usize,
    /// All that it has ever had.
    position: u64,
    /// The positions at which the posted packets end.
    packet_ends: VecDeque<u64>,
    awaited: VecDeque<Awaited>,
    was_used: bool,
    pub(crate) is_dirty: bool,
    pub(crate) waits_for_room: bool,
    /// The events that epoll has been asked for.
    pub(crate) interest: u32,
}

// SAFETY: the memory behind `awaited` is lent to the connection, wherever that is.
unsafe impl Send for Connection {}

impl Connection {
    pub(crate) fn unsent(&self) -> usize {
        self.output.len() - self.taken
    }

    pub(crate) fn post_packet(&mut self, header: &[u8], body: &[u8]) {
        frame::write_packet(&mut self.output, header, body);
        self.packet_ends
            .push_back(self.position + self.unsent() as u64);
    }

    /// # Safety
    /// As for `Wire::post_transfer`.
    pub(crate) unsafe fn post_transfer(
        &mut self,
        Transfer {
            is_read,
            local,
            address,
            key,
            ..
        }: Transfer,
    ) {
        let place = RemoteAddress { key, address };
        let frame = match is_read {
            true => Frame::Read(place, local.len()),
            // SAFETY: passed on from the caller.
            false => Frame::Write(place, unsafe { &*local }),
        };
        frame.write(&mut self.output);
        self.awaited.push_back(if is_read {
            Awaited::Read(local)
        } else {
            Awaited::Write
        });
    }

    /// A write's bytes were copied when it was posted, so only a read's memory is still in use.
    pub(crate) fn forsake(&mut self, index: usize) -> bool {
        self.awaited
            .get_mut(index)
            .map(|awaited| *awaited = Awaited::Forsaken)
            .is_some()
    }

    /// A failure is left for `receive` to find, after whatever the peer sent before it.
    pub(crate) fn flush(&mut self, link: LinkId, sink: &mut dyn Sink) {
        let Some(socket) = &self.socket else { return };
        let count = socket.send(&self.output[self.taken..]).unwrap_or(0);
        self.taken += count;
        self.position += count as u64;
        self.was_used = true;
        if self.taken >= self.unsent() {
            self.output.drain(..self.taken);
            self.taken = 0;
        }
        while self
            .packet_ends
            .pop_front_if(|end| *end <= self.position)
            .is_some()
        {
            sink.sent(link);
        }
    }

    /// Reads once, through `scratch`, which is longer than any frame. Says whether anything came.
    pub(crate) fn receive(
        &mut self,
        link: LinkId,
        scratch: &mut [u8],
        windows: &Windows,
        sink: &mut dyn Sink,
    ) -> Result<bool> {
        let Some(socket) = &self.socket else {
            return Ok(false);
        };
        let (front, room) = scratch.split_at_mut(self.leftover.len());
        let count = match socket.recv(room) {
            Ok(0) => return Err(Error::hung_up("it closed the connection")),
            Ok(count) => count,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Err(errno) => return Err(Error::hung_up(errno)),
        };
        front.copy_from_slice(&self.leftover);
        let mut input = &scratch[..self.leftover.len() + count];
        loop {
            match Frame::parse(input) {
                Ok((frame, rest)) => input = self.act(frame, link, windows, sink).map(|()| rest)?,
                Err(Unparsed::Incomplete) => break,
                Err(Unparsed::Malformed) => return Err(Error::breach("a malformed frame")),
            }
        }
        self.leftover.clear();
        self.leftover.extend_from_slice(input);
        self.was_used = true;
        Ok(true)
    }

    fn act(
        &mut self,
        frame: Frame<'_>,
        link: LinkId,
        windows: &Windows,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let output = &mut self.output;
        let allowed = match frame {
            Frame::Packet(packet) => {
                sink.received(link, packet);
                return Ok(());
            }
            Frame::Read(place, len) => {
                windows.read(place, len, |bytes| Frame::Done(bytes).write(output))
            }
            Frame::Write(place, bytes) => windows
                .write(place, bytes)
                .inspect(|()| Frame::Done(&[]).write(output)),
            Frame::Done(bytes) => {
                return self
                    .finish(Some(bytes))
                    .map(|()| sink.transferred(link, Ok(())));
            }
            Frame::Refused => {
                let refusal = Error::access_refused();
                return self
                    .finish(None)
                    .map(|()| sink.transferred(link, Err(refusal)));
            }
        };
        if allowed.is_none() {
            Frame::Refused.write(output);
        }
        match self.unsent() {
            ..=MOST_UNSENT => Ok(()),
            _ => Err(Error::breach("too many reads at once")),
        }
    }

    fn finish(&mut self, bytes: Option<&[u8]>) -> Result<()> {
        match (self.awaited.pop_front(), bytes) {
            (Some(_), None) | (Some(Awaited::Write), Some([])) | (Some(Awaited::Forsaken), _) => {
                Ok(())
            }
            (Some(Awaited::Read(local)), Some(bytes)) if local.len() == bytes.len() => {
                // SAFETY: the read was posted and not forsaken, and the sink has not yet heard of its end.
                unsafe { &mut *local }.copy_from_slice(bytes);
                Ok(())
            }
            _ => Err(Error::breach("an answer that fits no transfer")),
        }
    }

    pub(crate) fn shrink_if_idle(&mut self) {
        if !std::mem::take(&mut self.was_used) {
            self.output.shrink_to(KEPT_BYTES);
            self.leftover.shrink_to(KEPT_BYTES);
        }
    }
}
