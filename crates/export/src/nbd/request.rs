//! One request: what it asks of the engine, and its reply.

use std::rc::Rc;

use rmi_block::block::{Durability, ErrorKind, ExtentKind, ZeroOptions};
use rmi_io::IoBuf;

use super::connection::Connection;
use super::ledger::Charge;
use super::outbox::Reply;
use super::wire::error::{EINVAL, ENOMEM, ENOSPC, ENOTSUP};
use super::wire::{self, Command, Header, Request};
use crate::engine::{Disk, LONGEST_PAYLOAD, Operation, PIECE};

/// In one reply. The client asks again for the rest.
const MOST_EXTENTS: usize = 512;

/// The error for a request that must not reach the device.
pub(super) fn refusal(connection: &Connection, request: &Request) -> Option<u32> {
    if !request.is_well_formed(connection.agreed) || request.data_len() > LONGEST_PAYLOAD {
        return Some(EINVAL);
    }
    let operation = match request.command {
        Command::Write | Command::WriteZeroes | Command::Trim => Operation::Write,
        _ => Operation::Read,
    };
    let checked = connection
        .disk
        .check(operation, request.offset, request.len.into());
    checked.err().map(|kind| code_of(kind, request))
}

/// The memory that a request takes, if it is not served in pieces.
pub(super) fn bytes_needed(request: &Request) -> usize {
    match request.command {
        Command::Cache => PIECE.min(request.len as usize),
        Command::BlockStatus => 8 * MOST_EXTENTS,
        _ => request.data_len(),
    }
}

fn code_of(kind: ErrorKind, request: &Request) -> u32 {
    match (kind, request.command) {
        (ErrorKind::OutOfRange, Command::Write | Command::WriteZeroes) => ENOSPC,
        _ => kind.nbd_code(),
    }
}

/// A request that has been admitted. Dropping it sends its reply, so there is one whatever happens.
pub(super) struct Job {
    connection: Rc<Connection>,
    request: Request,
    charge: Charge,
    payload: IoBuf,
    /// The reply's data, or its error.
    outcome: Result<IoBuf, u32>,
    /// What is left of a read in pieces, after the first.
    rest: Option<Request>,
}

impl Job {
    pub(super) fn new(
        connection: Rc<Connection>,
        request: Request,
        charge: Charge,
        payload: IoBuf,
    ) -> Self {
        connection.outbox.promise();
        Self {
            connection,
            request,
            charge,
            payload,
            outcome: Err(ErrorKind::Io.nbd_code()),
            rest: None,
        }
    }

    pub(super) fn run(mut self) {
        let mut request = self.request;
        if self.charge.needs_pieces(request.data_len()) {
            (request, self.rest) = request.split(PIECE);
        }
        self.outcome = perform(
            &self.connection.disk,
            &request,
            std::mem::take(&mut self.payload),
        );
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let (request, agreed) = (&self.request, self.connection.agreed);
        let outcome = std::mem::replace(&mut self.outcome, Err(0));
        let rest = self.rest.filter(|_| outcome.is_ok());
        let len = outcome
            .as_ref()
            .map(|data| data.len() as u32)
            .map_err(|&error| error);
        let in_chunks = request.allows_chunks(agreed);
        let header = match rest {
            Some(_) if !in_chunks => Header::new(request, agreed, Ok(request.len), true),
            _ => Header::new(request, agreed, len, rest.is_none()),
        };
        let (data, rest) = (
            outcome.unwrap_or_default(),
            rest.map(|rest| (rest, in_chunks)),
        );
        self.connection.outbox.fulfil(Reply {
            header,
            data,
            rest,
            charge: self.charge,
        });
    }
}

/// Returns the reply's data, or its error.
pub(super) fn perform(disk: &Disk, request: &Request, payload: IoBuf) -> Result<IoBuf, u32> {
    let (offset, len, fua) = (request.offset, u64::from(request.len), request.has_fua());
    let code = |kind| code_of(kind, request);
    let zeroes = ZeroOptions::new()
        .with_may_discard(!request.forbids_holes())
        .with_fua(fua);
    let outcome = match request.command {
        Command::Read => {
            let mut data = buffer(disk, len as usize)?;
            return disk
                .read(offset, data.bufs_mut())
                .map(|()| data)
                .map_err(code);
        }
        Command::BlockStatus => return map(disk, request),
        Command::Cache => return prefetch(disk, request).map(|()| IoBuf::default()),
        Command::Write => disk.write(offset, payload.bufs(), fua),
        Command::Flush => disk.flush(),
        Command::Trim => disk.discard(offset, len, fua),
        Command::WriteZeroes if request.wants_fast_zero() => {
            match disk.write_zeroes_quickly(offset, len, zeroes) {
                Ok(false) => return Err(ENOTSUP),
                outcome => outcome.map(drop),
            }
        }
        Command::WriteZeroes => disk.write_zeroes(offset, len, zeroes),
        Command::Disconnect | Command::Unknown => Err(ErrorKind::InvalidInput),
    };
    outcome.map(|()| IoBuf::default()).map_err(code)
}

fn buffer(disk: &Disk, len: usize) -> Result<IoBuf, u32> {
    IoBuf::try_new(len).map_err(|error| {
        disk.engine.warnings.warn(format_args!("{error}"));
        ENOMEM
    })
}

/// The extents from the request's offset on, with neighbours of one kind joined.
fn map(disk: &Disk, request: &Request) -> Result<IoBuf, u32> {
    let most = if request.wants_one_extent() {
        1
    } else {
        MOST_EXTENTS
    };
    let (mut at, end) = (request.offset, request.offset + u64::from(request.len));
    let mut runs: Vec<(ExtentKind, u32)> = Vec::new();
    for _ in 0..most {
        let extent = disk.extent_at(at, end - at).map_err(ErrorKind::nbd_code)?;
        match runs.last_mut() {
            Some((kind, len)) if *kind == extent.kind => *len += extent.len as u32,
            _ => runs.push((extent.kind, extent.len as u32)),
        }
        at += extent.len;
        if at == end {
            break;
        }
    }
    let mut data = buffer(disk, 8 * runs.len())?;
    for (entry, (kind, len)) in data.as_chunks_mut().0.iter_mut().zip(runs) {
        let is_zero = matches!(kind, ExtentKind::Hole | ExtentKind::Zeroes);
        *entry = wire::extent(len, kind == ExtentKind::Hole, is_zero);
    }
    Ok(data)
}

/// Reads the range, which fills whatever caches there are. It is only a hint, so a stop cuts it short, and
/// it costs no more than a read could.
fn prefetch(disk: &Disk, request: &Request) -> Result<(), u32> {
    let is_in_memory = disk.info.durability == Durability::Volatile;
    let mut rest = Some(request.split(LONGEST_PAYLOAD).0).filter(|_| !is_in_memory);
    let mut data = buffer(disk, rest.as_ref().map_or(0, bytes_needed))?;
    while let Some(left) = rest.filter(|_| !disk.engine.stop.is_cancelled()) {
        let piece;
        (piece, rest) = left.split(PIECE);
        data.truncate(piece.len as usize);
        disk.read(piece.offset, data.bufs_mut())
            .map_err(ErrorKind::nbd_code)?;
        rmi_runtime::yield_now();
    }
    Ok(())
}
