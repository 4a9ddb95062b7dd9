//! Accepting connections, and refusing strangers and those that there is no room for.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rmi_runtime::Builder;
use rmi_sync::WaitGroup;
use rustix::event::{EventfdFlags, eventfd};

use super::shared::Shared;
use super::stream::{Stream, is_hang_up};
use super::{Listener, connection};

/// Counts one connection until it is dropped.
pub(super) struct Seat {
    pub(super) server: Arc<Shared>,
    reactor: usize,
    /// Last, so that a shutdown that has waited for it finds the devices released.
    _member: WaitGroup,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.server.connections[self.reactor].fetch_sub(1, Relaxed);
    }
}

fn spare_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

pub(super) fn accept_until_stopped(server: &Arc<Shared>, listener: &Listener, group: &WaitGroup) {
    // Without descriptors a client cannot even be accepted, and would wait in the queue for ever.
    // Giving this one up makes room to accept and close it.
    let mut spare = spare_descriptor();
    while !server.stop.is_cancelled() {
        match listener.accept() {
            Ok((stream, client)) => {
                spare = spare.or_else(spare_descriptor);
                let admitted = match spare {
                    Some(_) => admit(server, stream, &client, group),
                    None => {
                        drop(stream);
                        spare = spare_descriptor();
                        Err(io::Error::other(
                            "no file descriptors are left; raise `ulimit -n`",
                        ))
                    }
                };
                if let Err(error) = admitted
                    && !is_hang_up(&error)
                    && !rmi_io::is_cancellation(&error)
                {
                    server
                        .warnings
                        .warn(format_args!("refused the NBD client {client}: {error}"));
                }
            }
            Err(error) if is_out_of_descriptors(&error) && spare.is_some() => spare = None,
            Err(error) if rmi_io::is_cancellation(&error) => {}
            Err(error) => {
                server
                    .warnings
                    .warn(format_args!("could not accept an NBD client: {error}"));
                server.stop.wait_timeout(Duration::from_millis(20));
            }
        }
    }
}

/// Starts the connection on the reactor that has the fewest.
fn admit(server: &Arc<Shared>, stream: Stream, client: &str, group: &WaitGroup) -> io::Result<()> {
    // First, so that strangers take up no room.
    server.access.check(&stream)?;
    let most = server.limits.connections;
    if server.open_connections() >= most {
        return Err(io::Error::other(format!(
            "the limit of {most} connections has been reached"
        )));
    }
    let load = |&reactor: &usize| server.connections[reactor].load(Relaxed);
    let reactor = (0..server.connections.len()).min_by_key(load).unwrap_or(0);
    server.connections[reactor].fetch_add(1, Relaxed);
    let seat = Seat {
        server: Arc::clone(server),
        reactor,
        _member: group.clone(),
    };
    let client = client.to_owned();
    let builder = Builder::new()
        .name(format!("nbd requests from {client}"))
        .class(&server.connection_class)
        .cancel_token(&server.stop.child())
        .reactor(reactor);
    builder
        .spawn(move || connection::serve(seat, stream, client))
        .map(drop)
}
