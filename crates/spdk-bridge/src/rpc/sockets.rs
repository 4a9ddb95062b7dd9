//! The sockets on which SPDK itself takes calls. They are in a private folder, and only the
//! [hooks](super::hooks) connect to them.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{fs, io};

use rmi_runtime::poller::{self, Activity, PollerHandle};
use tempfile::TempDir;

use super::public;
use super::table::wait_for_running_methods;
use crate::dispatch::on_app_thread;
use crate::lock::Locked;
use crate::log::Mark;
use crate::{Error, sys};

const PERIOD: Duration = Duration::from_micros(100);

/// Each has a socket. SPDK serves only 64 connections on one, and a method that was called from
/// outside may itself call another.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Inside,
    /// From the user's socket.
    Forwarded,
}

impl Route {
    fn socket_in(self, folder: &TempDir) -> PathBuf {
        folder.path().join(["rpc", "fwd"][self as usize])
    }
}

static FOLDER: Mutex<Option<TempDir>> = Mutex::new(None);
static VISITS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static IS_PAUSED: AtomicBool = AtomicBool::new(false);

struct Server(NonNull<sys::spdk_rpc_server>);

impl Server {
    fn poll(&self) {
        // SAFETY: the server is open, and this is reactor 0, whose current thread is the app thread.
        unsafe { sys::spdk_rpc_server_accept(self.0.as_ptr()) };
        crate::framework::turn_nvme_flushes_on();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Sends the last replies.
        self.poll();
        // SAFETY: the server is open, and this is its last use.
        unsafe { sys::spdk_rpc_server_close(self.0.as_ptr()) };
    }
}

std::thread_local! {
    /// Reactor 0's, by route.
    static SERVERS: RefCell<Vec<Server>> = const { RefCell::new(Vec::new()) };
    static POLLERS: RefCell<[Option<PollerHandle>; 2]> = const { RefCell::new([None, None]) };
}

fn poll_while_visited(route: Route) {
    let index = route as usize;
    let poll = move || {
        if route == Route::Inside || !is_paused() {
            SERVERS.with_borrow(|servers| servers.get(index).into_iter().for_each(Server::poll));
        }
        match VISITS[index].load(SeqCst) {
            0 => Activity::Done,
            _ => Activity::Idle,
        }
    };
    POLLERS
        .with_borrow_mut(|pollers| pollers[index] = Some(poller::every(PERIOD, "spdk rpc", poll)));
}

/// A call on one of the sockets, which is polled only while it has any.
pub(super) struct Visit {
    pub(super) socket: PathBuf,
    route: Route,
}

impl Visit {
    pub(super) fn begin(route: Route) -> Result<Self, Error> {
        let socket = route.socket_in(FOLDER.locked().as_ref().ok_or(Error::NotRunning)?);
        VISITS[route as usize].fetch_add(1, SeqCst);
        let visit = Self { socket, route };
        on_app_thread(|| poll_while_visited(route)).map(|()| visit)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS[self.route as usize].fetch_sub(1, SeqCst);
    }
}

fn listen(path: &Path) -> Result<(), Error> {
    let (action, mark) = (format!("listen for RPC on {}", path.display()), Mark::now());
    let c_path =
        CString::new(path.as_os_str().as_bytes()).map_err(|error| Error::start(&action, error))?;
    let is_open = on_app_thread(|| {
        // SAFETY: SPDK copies the path.
        let server = NonNull::new(unsafe { sys::spdk_rpc_server_listen(c_path.as_ptr()) });
        server.map(|server| SERVERS.with_borrow_mut(|servers| servers.push(Server(server))))
    })?;
    is_open.ok_or_else(|| Error::start(action, mark.explain("it was refused")))
}

pub(crate) fn open_private_sockets() -> Result<(), Error> {
    let failed = |error: io::Error| Error::start("make a temporary folder for SPDK's RPC", error);
    let only_ours = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new()
        .prefix("rmi")
        .permissions(only_ours)
        .tempdir()
        .map_err(failed)?;
    listen(&Route::Inside.socket_in(&folder))?;
    listen(&Route::Forwarded.socket_in(&folder))?;
    *FOLDER.locked() = Some(folder);
    Ok(())
}

/// SPDK's methods are not written to run while its subsystems start.
pub(crate) fn with_public_socket_paused<R>(f: impl FnOnce() -> R) -> R {
    IS_PAUSED.store(true, SeqCst);
    let result = f();
    IS_PAUSED.store(false, SeqCst);
    result
}

pub(super) fn is_paused() -> bool {
    IS_PAUSED.load(SeqCst)
}

/// Takes no more calls from outside, and parks until our own methods have returned. A call that
/// waits for one of SPDK's fails.
pub(crate) fn close_sockets() -> Result<(), Error> {
    public::refuse_calls();
    wait_for_running_methods();
    let folder = FOLDER.locked().take();
    on_app_thread(|| drop((POLLERS.take(), SERVERS.take(), folder)))?;
    public::close()
}
