//! One client, from its handshake to its last reply.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use rmi_io::IoBuf;
use rmi_io::net::Shutdown;

use super::channel::Channel;
use super::handshake::{negotiate, violation};
use super::inbox::Inbox;
use super::ledger::{Charge, Ledger, Transfer};
use super::outbox::{Outbox, Reply, send_replies};
use super::request::{Job, bytes_needed, perform, refusal};
use super::shared::{ClientCount, Shared};
use super::wire::error::{ENOMEM, ESHUTDOWN};
use super::wire::{Command, Extensions, Header, Request};
use crate::engine::{Disk, LONGEST_PAYLOAD, PIECE};
use crate::socket::{Stream, is_hang_up};

/// After refusing a write, the server reads this much of it to stay in step with the client.
const LONGEST_SKIP: usize = 2 * LONGEST_PAYLOAD;

pub(super) struct Connection {
    pub(super) channel: Channel,
    pub(super) disk: Disk,
    pub(super) agreed: Extensions,
    pub(super) ledger: Ledger,
    pub(super) outbox: Outbox,
    client: String,
    hears_replies: Cell<bool>,
    is_broken: Cell<bool>,
    /// Last, so that the rest has gone when the server counts the connection as closed.
    counted: ClientCount,
}

pub(super) fn serve(counted: ClientCount, stream: Stream, client: String) {
    let mut channel = Channel::new(stream);
    let (export, info, agreed) = match negotiate(&counted.server, &mut channel) {
        Ok(Some(choice)) => choice,
        Ok(None) => return,
        Err(error) => return report(&counted.server, &client, &error),
    };
    tracing::debug!("the NBD client {client} uses the export {export:?}");
    let connection = Rc::new(Connection {
        channel,
        disk: Disk::new(&counted.server.engine, export, info),
        agreed,
        ledger: Ledger::new(),
        outbox: Outbox::new(),
        client,
        hears_replies: Cell::new(true),
        is_broken: Cell::new(false),
        counted,
    });
    if let Err(error) = transmit(&connection) {
        connection.break_off(&error);
    }
}

fn report(server: &Shared, client: &str, error: &io::Error) {
    if is_hang_up(error) {
        tracing::debug!("the NBD client {client} has vanished: {error}");
    } else if !rmi_io::is_cancellation(error) {
        server
            .engine
            .warnings
            .warn(format_args!("dropped the NBD client {client}: {error}"));
    }
}

fn transmit(connection: &Rc<Connection>) -> io::Result<()> {
    let mut inbox = Inbox::new(connection)?;
    let theirs = Rc::clone(connection);
    let sender = connection
        .disk
        .engine
        .connection_thread(&connection.disk.abort)
        .name(format!("nbd replies to {}", connection.client))
        .spawn_local(move || send_replies(&theirs))?;
    // Whatever ended the requests, the client may still read the replies to the earlier ones.
    if let Err(error) = receive_requests(connection, &mut inbox) {
        report(connection.server(), &connection.client, &error);
    }
    connection.outbox.close();
    drop(sender.join());
    connection.channel.end_output();
    // Closing with unread input would reset the connection, and take the last replies with it.
    if let Stream::Tcp(_) = connection.channel.stream {
        inbox.drain();
    }
    Ok(())
}

fn receive_requests(connection: &Rc<Connection>, inbox: &mut Inbox<'_>) -> io::Result<()> {
    while !connection.is_broken()
        && let Some((header, is_late)) = inbox.header()?
    {
        let request = Request::parse(header);
        let request = request.ok_or_else(|| violation("a request has the wrong magic number"))?;
        if request.command == Command::Disconnect {
            break;
        }
        if request.command == Command::Read && !connection.hears_replies() {
            continue;
        }
        match refusal(connection, &request).or(is_late.then_some(ESHUTDOWN)) {
            Some(error) => refuse(connection, inbox, &request, error, connection.admit(0))?,
            None => start(connection, inbox, request)?,
        }
    }
    Ok(())
}

fn start(connection: &Rc<Connection>, inbox: &mut Inbox<'_>, request: Request) -> io::Result<()> {
    let (server, charge) = (
        connection.server(),
        connection.admit(bytes_needed(&request)),
    );
    if charge.needs_pieces(request.payload_len()) {
        let outcome = write_in_pieces(connection, inbox, &request);
        match outcome {
            Ok(error) => connection.answer(&request, error, charge),
            Err(_) => connection.ledger.release(server, charge),
        }
        return outcome.map(drop);
    }
    let Ok(mut payload) = IoBuf::try_unzeroed(request.payload_len()) else {
        return refuse(connection, inbox, &request, ENOMEM, charge);
    };
    let received = inbox.read_payload(&mut payload);
    if received.is_err() || connection.is_broken() {
        drop(payload);
        connection.ledger.release(server, charge);
        return received;
    }
    let job = Job::new(Rc::clone(connection), request, charge, payload);
    let thread = connection.disk.request_thread();
    thread.spawn_local(move || job.run()).map(drop)
}

/// Stores each piece of a write before it receives the next. Returns the reply's error.
fn write_in_pieces(
    connection: &Connection,
    inbox: &mut Inbox<'_>,
    request: &Request,
) -> io::Result<u32> {
    // This thread's own token is cancelled as soon as the server begins to stop.
    let call = |request: &Request, payload| {
        let outcome = connection
            .disk
            .abort
            .run(|| perform(&connection.disk, request, payload));
        outcome.err().unwrap_or(0)
    };
    let (mut rest, mut error) = (Some(*request), 0);
    while let Some(left) = rest {
        let piece;
        (piece, rest) = left.split(PIECE);
        let payload = (error == 0).then(|| IoBuf::try_unzeroed(piece.payload_len()));
        let Some(Ok(mut payload)) = payload else {
            inbox.skip_payload(left.payload_len())?;
            return Ok(if error == 0 { ENOMEM } else { error });
        };
        inbox.read_payload(&mut payload)?;
        if connection.is_broken() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        error = call(&piece, payload);
    }
    if error == 0 && request.has_fua() {
        error = call(&request.as_flush(), IoBuf::default());
    }
    Ok(error)
}

/// Some clients cannot take a reply before they have sent the whole request, so it comes last.
fn refuse(
    connection: &Connection,
    inbox: &mut Inbox<'_>,
    request: &Request,
    error: u32,
    charge: Charge,
) -> io::Result<()> {
    let len = request.payload_len();
    let is_in_step = if len <= LONGEST_SKIP {
        inbox.skip_payload(len)
    } else {
        Ok(false)
    };
    connection.answer(request, error, charge);
    match is_in_step? {
        true => Ok(()),
        false => Err(violation(format!(
            "its write of {len} bytes was refused, and not skipped"
        ))),
    }
}

impl Connection {
    pub(super) fn server(&self) -> &Shared {
        &self.counted.server
    }

    fn admit(&self, len: usize) -> Charge {
        self.ledger.admit(self.server(), len)
    }

    /// Queues a reply that has no data.
    fn answer(&self, request: &Request, error: u32, charge: Charge) {
        let outcome = if error == 0 { Ok(0) } else { Err(error) };
        self.outbox.push(Reply {
            header: Header::new(request, self.agreed, outcome, true),
            data: IoBuf::default(),
            rest: None,
            charge,
        });
    }

    /// Counts a call that moved part of a transfer, and fails if the client must be dropped.
    pub(super) fn check_pace(&self, transfer: &mut Transfer, moved: usize) -> io::Result<()> {
        transfer.advance(moved);
        self.ledger.check_pace(self.server(), transfer)
    }

    pub(super) fn hears_replies(&self) -> bool {
        self.hears_replies.get()
    }

    /// A client may close straight after its last request, and what it has sent is still done.
    pub(super) fn fail_to_send(&self, cause: &io::Error) {
        self.hears_replies.set(false);
        if !is_hang_up(cause) {
            self.break_off(cause);
        }
    }

    fn is_broken(&self) -> bool {
        self.is_broken.get()
    }

    /// Ends all talk with the client. Requests that are running go on.
    fn break_off(&self, cause: &io::Error) {
        if !self.is_broken.replace(true) {
            self.channel.stream.shut_down(Shutdown::Both);
            report(self.server(), &self.client, cause);
        }
    }
}
