//! Checking one request, and carrying it out.

use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use rmi_io::IoBuf;

use super::connection::Connection;
use super::ledger::{ALLOWANCE, Charge};
use super::outbox::Reply;
use super::shared::LONGEST_PAYLOAD;
use super::wire::error::{EINVAL, ENOSPC, EPERM, ESHUTDOWN};
use super::wire::{self, Command, Request};
use crate::block::{self, BlockDevice, Error, ErrorKind, Info, WriteOptions, ZeroOptions};

/// The error for a request that must not reach the device.
pub(super) fn refusal(request: &Request, info: &Info) -> Option<u32> {
    if !request.is_well_formed() || request.data_len() > LONGEST_PAYLOAD {
        return Some(EINVAL);
    }
    if info.read_only && (stores(request) || request.command == Command::Trim) {
        return Some(EPERM);
    }
    let error = info.check_range(request.offset, request.len.into()).err()?;
    Some(code_of(&error, request))
}

fn stores(request: &Request) -> bool {
    matches!(request.command, Command::Write | Command::WriteZeroes)
}

fn code_of(error: &Error, request: &Request) -> u32 {
    match error.kind() {
        ErrorKind::OutOfRange if stores(request) => ENOSPC,
        kind => kind.nbd_code(),
    }
}

/// A request that has been admitted. Dropping it sends its reply, so there is one whatever happens.
pub(super) struct Job {
    connection: Rc<Connection>,
    request: Request,
    charge: Charge,
    /// The payload, and then the reply's data.
    data: IoBuf,
    /// What is left of a read in pieces, after the first.
    rest: Option<Request>,
    error: u32,
}

impl Job {
    pub(super) fn new(
        connection: Rc<Connection>,
        request: Request,
        charge: Charge,
        payload: IoBuf,
    ) -> Self {
        connection.outbox.promise();
        let error = ErrorKind::Io.nbd_code();
        Self {
            connection,
            request,
            charge,
            data: payload,
            rest: None,
            error,
        }
    }

    pub(super) fn run(mut self) {
        let mut request = self.request;
        if self.charge.needs_pieces(request.data_len()) {
            (request, self.rest) = request.split(ALLOWANCE);
        }
        match perform(&self.connection, &request, std::mem::take(&mut self.data)) {
            Ok(data) => (self.data, self.error) = (data, 0),
            Err(error) => self.error = error,
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let data = Some(std::mem::take(&mut self.data)).filter(|_| self.error == 0);
        self.connection.outbox.fulfil(Reply {
            header: wire::reply(self.request.cookie, self.error),
            data: data.unwrap_or_default(),
            rest: self.rest.filter(|_| self.error == 0),
            charge: self.charge,
        });
    }
}

/// Calls the device, and returns the reply's data or its error.
pub(super) fn perform(
    connection: &Connection,
    request: &Request,
    payload: IoBuf,
) -> Result<IoBuf, u32> {
    // The devices may have had their last flush.
    if connection.abort.is_cancelled() {
        return Err(ESHUTDOWN);
    }
    let export = &connection.export;
    let call = AssertUnwindSafe(|| carry_out(&*export.device, &connection.info, request, payload));
    let panicked = |_| Err(Error::new(ErrorKind::Io, "the device panicked"));
    let outcome = panic::catch_unwind(call).unwrap_or_else(panicked);
    outcome.map_err(|error| {
        let (command, len, offset) = (request.command, request.len, request.offset);
        connection.server().warnings.warn(format_args!(
            "{command:?} of {len} bytes at {offset} on the export {export:?} failed: {error}"
        ));
        code_of(&error, request)
    })
}

/// Returns the reply's data.
fn carry_out(
    device: &dyn BlockDevice,
    info: &Info,
    request: &Request,
    payload: IoBuf,
) -> block::Result<IoBuf> {
    let (offset, len, fua) = (request.offset, request.len, request.has_fua());
    let step = info
        .max_transfer
        .unwrap_or(LONGEST_PAYLOAD)
        .min(LONGEST_PAYLOAD);
    let offsets = (offset..offset + u64::from(len)).step_by(step);
    match request.command {
        Command::Flush => device.flush()?,
        _ if len == 0 => {}
        Command::Read => {
            // Zeroed, so that a device that leaves bytes alone shows nobody else's data.
            let mut data = IoBuf::try_new(len as usize)?;
            for (at, part) in offsets.zip(data.bufs_mut().chunks(step)) {
                device.read(at, part)?;
            }
            return Ok(data);
        }
        Command::Write => {
            let is_split = payload.len() > step;
            for (at, part) in offsets.zip(payload.bufs().chunks(step)) {
                device.write(at, part, WriteOptions::new().with_fua(fua && !is_split))?;
            }
            if fua && is_split {
                device.flush()?;
            }
        }
        Command::Trim => {
            device.discard(offset, len.into())?;
            if fua {
                device.flush()?;
            }
        }
        Command::WriteZeroes => {
            let options = ZeroOptions::new().with_may_discard(!request.forbids_holes());
            device.write_zeroes(offset, len.into(), options.with_fua(fua))?;
        }
        Command::Disconnect | Command::Unknown => return Err(ErrorKind::InvalidInput.into()),
    }
    Ok(IoBuf::default())
}
