//! Replies on their way to the client.
//!
//! One thread sends them all. So a client that does not read holds no request's stack, and the
//! replies of one turn share a system call.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice};

use rmi_io::IoBuf;
use rmi_runtime::raw::waiting::{Monitor, Wait};

use super::connection::Connection;
use super::ledger::{Charge, GLANCE, Transfer};
use super::request::perform;
use super::wire::{Header, Request};
use crate::engine::PIECE;
use crate::socket::is_our_timeout;

/// A batch holds its memory until all of it has gone, so it ends with the reply that passes this.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_REPLIES: usize = 64;

pub(super) struct Reply {
    pub(super) header: Header,
    pub(super) data: IoBuf,
    /// The part of a read in pieces that follows `data`, and has not been read yet. With it,
    /// whether each piece gets a header.
    pub(super) rest: Option<(Request, bool)>,
    pub(super) charge: Charge,
}

pub(super) struct Outbox {
    replies: RefCell<VecDeque<Reply>>,
    /// Requests that are running.
    promised: Cell<usize>,
    is_closed: Cell<bool>,
    changed: Monitor<()>,
}

impl Outbox {
    pub(super) fn new() -> Self {
        Self {
            replies: RefCell::default(),
            promised: Cell::new(0),
            is_closed: Cell::new(false),
            changed: Monitor::new(()),
        }
    }

    pub(super) fn push(&self, reply: Reply) {
        self.replies.borrow_mut().push_back(reply);
        self.changed.lock().wake_all(0);
    }

    /// Announces a reply that [`fulfil`](Self::fulfil) will bring.
    pub(super) fn promise(&self) {
        self.promised.update(|promised| promised + 1);
    }

    pub(super) fn fulfil(&self, reply: Reply) {
        self.promised.update(|promised| promised - 1);
        self.push(reply);
    }

    pub(super) fn expects_more(&self) -> bool {
        self.promised.get() > 0
    }

    /// Only the promised replies are still to come.
    pub(super) fn close(&self) {
        self.is_closed.set(true);
        self.changed.lock().wake_all(0);
    }

    /// Parks until there are replies, and moves some to `batch`. Says false at the end.
    fn take_batch(&self, batch: &mut Vec<Reply>) -> bool {
        while self.replies.borrow().is_empty() {
            if self.is_closed.get() && !self.expects_more() {
                return false;
            }
            self.changed
                .lock()
                .wait(0, 0, &Wait::new(&"an NBD reply to send"));
        }
        let (mut replies, mut bytes) = (self.replies.borrow_mut(), 0);
        while bytes < BATCH_BYTES
            && batch.len() < BATCH_REPLIES
            && batch.last().is_none_or(|reply| reply.rest.is_none())
            && let Some(reply) = replies.pop_front()
        {
            bytes += reply.data.len();
            batch.push(reply);
        }
        true
    }
}

/// Sends replies until the outbox is closed and empty. After a failure it only releases them.
pub(super) fn send_replies(connection: &Connection) {
    let mut batch = Vec::with_capacity(BATCH_REPLIES);
    // All replies until the client has caught up are one transfer.
    let mut transfer = Transfer::default();
    while connection.outbox.take_batch(&mut batch) {
        if connection.hears_replies()
            && let Err(error) = send(connection, &batch, &mut transfer)
                .and_then(|()| send_pieces(connection, &mut batch, &mut transfer))
        {
            connection.fail_to_send(&error);
        }
        if connection.outbox.replies.borrow().is_empty() {
            transfer = Transfer::default();
        }
        for Reply { data, charge, .. } in batch.drain(..) {
            drop(data);
            connection.ledger.release(connection.server(), charge);
        }
    }
}

fn send(connection: &Connection, batch: &[Reply], transfer: &mut Transfer) -> io::Result<()> {
    let (mut slices, mut count) = ([IoSlice::new(&[]); 2 * BATCH_REPLIES], 0);
    let parts = batch
        .iter()
        .flat_map(|reply| [reply.header.as_bytes(), &reply.data]);
    for part in parts.filter(|part| !part.is_empty()) {
        slices[count] = IoSlice::new(part);
        count += 1;
    }
    send_slices(connection, &mut slices[..count], transfer)
}

/// Reads and sends the rest of the batch's last reply, if that is a read in pieces.
fn send_pieces(
    connection: &Connection,
    batch: &mut [Reply],
    transfer: &mut Transfer,
) -> io::Result<()> {
    while let Some(reply) = batch.last_mut()
        && let Some((left, in_chunks)) = reply.rest
    {
        let (piece, rest) = left.split(PIECE);
        reply.data = IoBuf::default();
        let outcome = perform(&connection.disk, &piece, IoBuf::default());
        reply.rest = rest
            .filter(|_| outcome.is_ok())
            .map(|rest| (rest, in_chunks));
        let len = outcome.as_ref().map(|_| piece.len).map_err(|&error| error);
        reply.header = match len {
            _ if in_chunks => Header::new(&piece, connection.agreed, len, reply.rest.is_none()),
            Ok(_) => Header::default(),
            // The header has promised success. The protocol then leaves only a disconnection.
            Err(_) => return Err(io::Error::other("a read failed after its reply had begun")),
        };
        reply.data = outcome.unwrap_or_default();
        // The device's time is not held against the client.
        *transfer = Transfer::default();
        send(connection, std::slice::from_ref(reply), transfer)?;
    }
    Ok(())
}

fn send_slices(
    connection: &Connection,
    mut left: &mut [IoSlice<'_>],
    transfer: &mut Transfer,
) -> io::Result<()> {
    loop {
        let moved = match connection.channel.write(left, GLANCE) {
            Err(error) if is_our_timeout(&error) => 0,
            outcome => outcome?,
        };
        IoSlice::advance_slices(&mut left, moved);
        if left.is_empty() {
            transfer.finish_part(moved);
            return Ok(());
        }
        connection.check_pace(transfer, moved)?;
    }
}
