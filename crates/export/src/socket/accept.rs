//! Accepting connections, and refusing strangers.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::{Access, Listener, Stream, is_hang_up};
use crate::engine::Engine;

fn spare_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Gives `admit` each client that may connect, and a name for it. Its errors go to the log.
pub(crate) fn accept_until_stopped(
    engine: &Engine,
    listener: Listener,
    access: &Access,
    mut admit: impl FnMut(Stream, &str) -> io::Result<()>,
) {
    let protocol = engine.protocol;
    // Without descriptors a client cannot even be accepted, and would wait in the queue for ever.
    // Giving this one up makes room to accept and close it.
    let mut spare = spare_descriptor();
    while !engine.stop.is_cancelled() {
        match listener.accept() {
            Ok((stream, client)) => {
                spare = spare.or_else(spare_descriptor);
                let admitted = match spare {
                    Some(_) => access.check(&stream).and_then(|()| admit(stream, &client)),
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
                    engine.warnings.warn(format_args!(
                        "refused the {protocol} client {client}: {error}"
                    ));
                }
            }
            Err(error) if is_out_of_descriptors(&error) && spare.is_some() => spare = None,
            Err(error) if rmi_io::is_cancellation(&error) => {}
            Err(error) => {
                engine.warnings.warn(format_args!(
                    "could not accept a client of {protocol}: {error}"
                ));
                engine.stop.wait_timeout(Duration::from_millis(20));
            }
        }
    }
}
