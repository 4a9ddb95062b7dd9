//! Buffered reading of requests, which also knows what had arrived when the server began to stop.

use std::io;
use std::ops::Range;
use std::time::Duration;

use rmi_io::IoBuf;

use super::connection::Connection;
use super::ledger::{GLANCE, Transfer};
use super::wire::Request;
use crate::engine::LONGEST_PAYLOAD;
use crate::socket::{is_our_timeout, unsent_bytes};

pub(super) const CAPACITY: usize = 128 << 10;

pub(super) struct Inbox<'a> {
    connection: &'a Connection,
    buffer: IoBuf,
    unread: Range<usize>,
    /// All bytes that have been taken from the socket.
    received: u64,
    /// Once the server is stopping, all bytes that had arrived by then.
    cutoff: Option<u64>,
}

impl<'a> Inbox<'a> {
    pub(super) fn new(connection: &'a Connection) -> io::Result<Self> {
        let buffer = IoBuf::try_unzeroed(CAPACITY)?;
        Ok(Self {
            connection,
            buffer,
            unread: 0..0,
            received: 0,
            cutoff: None,
        })
    }

    /// Whether the next byte came after the server had begun to stop.
    pub(super) fn is_late(&self) -> bool {
        let consumed = self.received - self.unread.len() as u64;
        self.cutoff.is_some_and(|cutoff| consumed >= cutoff)
    }

    /// The next header, and whether it is late. `None` if the client has closed its end, or if the
    /// server is stopping and has nothing left to do for it.
    pub(super) fn header(&mut self) -> io::Result<Option<([u8; Request::SIZE], bool)>> {
        let mut transfer = Transfer::default();
        loop {
            if self.is_late() && !self.connection.outbox.expects_more() {
                return Ok(None);
            }
            if let Some(&header) = self.buffer[self.unread.clone()].first_chunk() {
                let is_late = self.is_late();
                self.unread.start += header.len();
                return Ok(Some((header, is_late)));
            }
            if !self.unread.is_empty() {
                self.connection.check_pace(&mut transfer, 0)?;
            }
            match self.refill(None) {
                Err(error)
                    if error.kind() == io::ErrorKind::UnexpectedEof && self.unread.is_empty() =>
                {
                    return Ok(None);
                }
                outcome => outcome?,
            };
        }
    }

    pub(super) fn read_payload(&mut self, mut into: &mut [u8]) -> io::Result<()> {
        let mut transfer = Transfer::default();
        loop {
            let taken = self.take(into.len());
            let (front, rest) = into.split_at_mut(taken.len());
            front.copy_from_slice(&self.buffer[taken]);
            into = rest;
            // A long payload goes straight to its place.
            let moved = match into.len() {
                0 => return Ok(()),
                len if len < CAPACITY / 4 => self.refill(Some(GLANCE))?,
                _ => {
                    let moved = self.receive(into, Some(GLANCE))?;
                    into = &mut into[moved..];
                    moved
                }
            };
            if into.len() > self.unread.len() {
                self.connection.check_pace(&mut transfer, moved)?;
            }
        }
    }

    /// Drops a payload. Says false if it is over the limit, and the client stalls meanwhile.
    pub(super) fn skip_payload(&mut self, whole: usize) -> io::Result<bool> {
        let (mut left, mut transfer) = (whole, Transfer::default());
        loop {
            left -= self.take(left).len();
            if left == 0 || whole > LONGEST_PAYLOAD && self.is_stalled(&transfer) {
                return Ok(left == 0);
            }
            let moved = self.refill(Some(GLANCE))?;
            self.connection.check_pace(&mut transfer, moved)?;
        }
    }

    /// Drops what comes until the client closes its end, stalls, or has all replies and is silent.
    pub(super) fn drain(&mut self) {
        self.cutoff = Some(0);
        let (mut unsent, mut transfer) = (0usize, Transfer::default());
        while !self.is_stalled(&transfer) {
            let before =
                std::mem::replace(&mut unsent, unsent_bytes(&self.connection.channel.stream));
            transfer.advance(before.saturating_sub(unsent));
            self.unread = 0..0;
            if !self
                .refill(Some(GLANCE))
                .is_ok_and(|moved| moved > 0 || unsent > 0)
            {
                break;
            }
        }
    }

    fn is_stalled(&self, transfer: &Transfer) -> bool {
        transfer.lag() > self.connection.server().limits.stall
    }

    fn take(&mut self, most: usize) -> Range<usize> {
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len());
        start..self.unread.start
    }

    fn refill(&mut self, timeout: Option<Duration>) -> io::Result<usize> {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let moved = self.receive(&mut buffer[self.unread.end..], timeout);
        self.buffer = buffer;
        moved.inspect(|moved| self.unread.end += moved)
    }

    /// Reads once. A timeout, and the start of the server's stop, give 0.
    fn receive(&mut self, into: &mut [u8], timeout: Option<Duration>) -> io::Result<usize> {
        let Connection { channel, disk, .. } = self.connection;
        let outcome = match self.cutoff {
            None => channel.read(into, timeout),
            Some(_) => disk.abort.run(|| channel.read(into, Some(GLANCE))),
        };
        match outcome {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => {
                self.received += moved as u64;
                Ok(moved)
            }
            Err(error) if is_our_timeout(&error) => Ok(0),
            Err(error) if rmi_io::is_cancellation(&error) && self.cutoff.is_none() => {
                self.cutoff = Some(self.received + channel.arrived()?);
                Ok(0)
            }
            Err(error) => Err(error),
        }
    }
}
