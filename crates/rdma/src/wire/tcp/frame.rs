//! The frames of the tcp transport.
//!
//! Each starts with a kind byte and a 24-bit length. A read and a write go on with a 32-bit key and
//! a 64-bit address. All but a read then have that many bytes. Numbers are little-endian. Each read
//! and write is answered by one `Done` or `Refused`, in order.

use crate::wire::{PACKET_BYTES, RemoteAddress};

pub(crate) const LONGEST_TRANSFER: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    Packet(&'a [u8]),
    Read(RemoteAddress, usize),
    Write(RemoteAddress, &'a [u8]),
    /// With the bytes of a read.
    Done(&'a [u8]),
    Refused,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unparsed {
    Incomplete,
    Malformed,
}

const PACKET: u8 = 1;
const READ: u8 = 2;
const WRITE: u8 = 3;
const DONE: u8 = 4;
const REFUSED: u8 = 5;

fn begin(output: &mut Vec<u8>, kind: u8, len: usize) {
    output.extend_from_slice(&((len as u32) << 8 | u32::from(kind)).to_le_bytes());
}

pub(super) fn write_packet(output: &mut Vec<u8>, header: &[u8], body: &[u8]) {
    begin(output, PACKET, header.len() + body.len());
    output.extend_from_slice(header);
    output.extend_from_slice(body);
}

impl<'a> Frame<'a> {
    pub(crate) fn write(self, output: &mut Vec<u8>) {
        let (kind, len, place, bytes) = match self {
            Self::Packet(bytes) => (PACKET, bytes.len(), None, bytes),
            Self::Read(place, len) => (READ, len, Some(place), &[][..]),
            Self::Write(place, bytes) => (WRITE, bytes.len(), Some(place), bytes),
            Self::Done(bytes) => (DONE, bytes.len(), None, bytes),
            Self::Refused => (REFUSED, 0, None, &[][..]),
        };
        begin(output, kind, len);
        if let Some(RemoteAddress { key, address }) = place {
            output.extend_from_slice(&key.to_le_bytes());
            output.extend_from_slice(&address.to_le_bytes());
        }
        output.extend_from_slice(bytes);
    }

    /// The first frame, and what follows it.
    pub(crate) fn parse(input: &'a [u8]) -> Result<(Self, &'a [u8]), Unparsed> {
        let (start, rest) = input.split_first_chunk().ok_or(Unparsed::Incomplete)?;
        let (kind, len) = (start[0], u32::from_le_bytes(*start) as usize >> 8);
        let place = || {
            let (key, rest) = rest.split_first_chunk()?;
            let (address, rest) = rest.split_first_chunk()?;
            Some((
                RemoteAddress {
                    key: u32::from_le_bytes(*key),
                    address: u64::from_le_bytes(*address),
                },
                rest,
            ))
        };
        let with_bytes = |rest: &'a [u8], frame: &dyn Fn(&'a [u8]) -> Self| {
            rest.split_at_checked(len)
                .map(|(bytes, rest)| (frame(bytes), rest))
        };
        let parsed = match (kind, len) {
            (PACKET, ..=PACKET_BYTES) => with_bytes(rest, &Self::Packet),
            (READ, ..=LONGEST_TRANSFER) => {
                place().map(|(place, rest)| (Self::Read(place, len), rest))
            }
            (WRITE, ..=LONGEST_TRANSFER) => place()
                .and_then(|(place, rest)| with_bytes(rest, &|bytes| Self::Write(place, bytes))),
            (DONE, ..=LONGEST_TRANSFER) => with_bytes(rest, &Self::Done),
            (REFUSED, 0) => Some((Self::Refused, rest)),
            _ => return Err(Unparsed::Malformed),
        };
        parsed.ok_or(Unparsed::Incomplete)
    }
}
