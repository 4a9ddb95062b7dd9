//! One VMM's socket, and the OS thread that reads it.
//!
//! If a server is restarted before the guest has begun, QEMU 7.2 connects again but does not start over. So a
//! connection begins as if the features had been agreed.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::hosting::spawn_unpinned;
use rmi_sync::WaitGroup;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vhost::vhost_user::message::FrontendReq;
use vhost::vhost_user::{BackendReqHandler, Error, VhostUserVirtioFeatures};
use zerocopy::IntoBytes;

use super::offer::{PROTOCOL_FEATURES, QUEUES};
use super::session::Session;
use crate::engine::{Engine, invalid};
use crate::socket::Stream;

type Handler = BackendReqHandler<Mutex<Session>>;

/// How long a VMM may be silent while a queue lacks its memory.
const WAIT_FOR_MEMORY: Timespec = Timespec {
    tv_sec: 2,
    tv_nsec: 0,
};

/// A handler of `socket` that takes every feature of the protocol to have been agreed. The `vhost` crate learns
/// that only from messages, so it reads some from a stand-in socket first.
fn agreed_handler(socket: &UnixStream, session: &Arc<Mutex<Session>>) -> io::Result<Handler> {
    const VERSION: u32 = 1;
    let (mut stand_in, theirs) = UnixStream::pair()?;
    let mut handler = Handler::from_stream(theirs, Arc::clone(session));
    let control = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
    for (code, body) in [
        (FrontendReq::GET_FEATURES, &[][..]),
        (
            FrontendReq::SET_PROTOCOL_FEATURES,
            PROTOCOL_FEATURES.bits().as_bytes(),
        ),
        (FrontendReq::SET_FEATURES, control.as_bytes()),
    ] {
        let header = [code.into(), VERSION, body.len() as u32];
        stand_in.write_all(&[header.as_bytes(), body].concat())?;
        handler.handle_request().map_err(io::Error::other)?;
    }
    // SAFETY: the handler is this function's, and its descriptor stays open, as another Unix socket.
    match unsafe { libc::dup3(socket.as_raw_fd(), handler.as_raw_fd(), libc::O_CLOEXEC) } {
        0.. => Ok(handler),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Answers messages until the connection must end. Blocks.
fn answer(socket: &UnixStream, session: Session) -> io::Result<()> {
    let shared = Arc::new(Mutex::new(session));
    let session = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    let mut handler = agreed_handler(socket, &shared)?;
    let is_silent = || {
        poll(
            &mut [PollFd::new(socket, PollFlags::IN)],
            Some(&WAIT_FOR_MEMORY),
        ) == Ok(0)
    };
    loop {
        if session().lacks_memory() && is_silent() {
            return Err(invalid(match session().has_owner {
                true => {
                    "it has not shared its guest's memory; give QEMU `-object memory-backend-memfd,id=memory,\
                         size=SIZE,share=on -machine memory-backend=memory`"
                }
                false => {
                    "it shared its guest's memory with an earlier server only, as QEMU 7.2 does if the server is \
                     restarted while the guest is paused or has no driver; restart the VM"
                }
            }));
        }
        match handler.handle_request() {
            Ok(()) => {}
            Err(Error::Disconnected | Error::SocketBroken(_)) => return Ok(()),
            Err(Error::ReqHandlerError(error)) => return Err(error),
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}

/// Starts the session's OS thread, which keeps `held` until its requests have ended.
pub(super) fn connect(
    engine: &Arc<Engine>,
    stream: Stream,
    client: &str,
    session: Session,
    held: (impl Send + 'static, WaitGroup),
) -> io::Result<()> {
    let socket = Arc::new(UnixStream::from(OwnedFd::from(stream)));
    socket.set_nonblocking(false)?;
    let (ended, watched) = (engine.stop.child(), Arc::downgrade(&socket));
    let queue_permits = Arc::clone(&session.queue_permits);
    let watcher = engine
        .connection_thread(&ended)
        .name(format!("vhost-user connection of {client}"));
    watcher.spawn(move || {
        CancelToken::current().wait();
        // A VMM whose messages fail lets its guest use the requests' memory again.
        let _no_queue_runs = queue_permits.acquire_many(QUEUES.into());
        // The end of its input stops the thread.
        drop(
            watched
                .upgrade()
                .map(|socket| socket.shutdown(Shutdown::Read)),
        );
    })?;
    let (theirs, client, is_over) = (Arc::clone(engine), client.to_owned(), ended.clone());
    let thread = spawn_unpinned(&engine.runtime, "rmi-vhost-user", move || {
        if let Err(cause) = answer(&socket, session)
            && !is_over.is_cancelled()
        {
            theirs.warnings.warn(format_args!(
                "dropped the vhost-user client {client}: {cause}"
            ));
        }
        is_over.cancel();
        drop((socket, theirs));
        drop(held);
    });
    thread.map(drop).inspect_err(|_| ended.cancel())
}
