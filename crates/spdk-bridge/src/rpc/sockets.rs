//! The RPC sockets: the user's, and a private one for calls from inside the process.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{fs, io};

use rmi_runtime::poller::{self, Activity, PollerHandle};
use tempfile::TempDir;

use super::table::wait_for_running_methods;
use crate::dispatch::on_app_thread;
use crate::lock::Locked;
use crate::log::Mark;
use crate::{Error, sys};

/// As in `spdk_tgt`.
const PUBLIC_PERIOD: Duration = Duration::from_millis(4);
const PRIVATE_PERIOD: Duration = Duration::from_micros(100);

static PRIVATE_FOLDER: Mutex<Option<TempDir>> = Mutex::new(None);
static VISITS: AtomicUsize = AtomicUsize::new(0);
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
        // SAFETY: as in `poll`.
        unsafe { sys::spdk_rpc_server_close(self.0.as_ptr()) };
    }
}

std::thread_local! {
    /// Reactor 0's: the private server, and then the public one.
    static SERVERS: RefCell<Vec<Server>> = const { RefCell::new(Vec::new()) };
    static POLLERS: RefCell<[Option<PollerHandle>; 2]> = const { RefCell::new([None, None]) };
}

fn poll_every(period: Duration, server: usize) {
    let poll = move || {
        if server == 0 || !IS_PAUSED.load(SeqCst) {
            SERVERS.with_borrow(|servers| servers.get(server).into_iter().for_each(Server::poll));
        }
        match server == 0 && VISITS.load(SeqCst) == 0 {
            true => Activity::Done,
            false => Activity::Idle,
        }
    };
    POLLERS
        .with_borrow_mut(|pollers| pollers[server] = Some(poller::every(period, "spdk rpc", poll)));
}

/// A call on the private socket, which is polled only while there are any.
pub(super) struct Visit {
    pub(super) socket: PathBuf,
}

impl Visit {
    pub(super) fn begin() -> Result<Self, Error> {
        let folder = PRIVATE_FOLDER.locked();
        let socket = folder.as_ref().ok_or(Error::NotRunning)?.path().join("rpc");
        drop(folder);
        VISITS.fetch_add(1, SeqCst);
        let visit = Self { socket };
        on_app_thread(|| poll_every(PRIVATE_PERIOD, 0)).map(|()| visit)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS.fetch_sub(1, SeqCst);
    }
}

fn listen(path: &Path) -> Result<(), Error> {
    let (action, mark) = (format!("listen for RPC on {}", path.display()), Mark::now());
    // SPDK would remove it.
    if fs::symlink_metadata(path).is_ok_and(|found| !found.file_type().is_socket()) {
        return Err(Error::start(
            action,
            "a file that is not a socket is there; choose another path",
        ));
    }
    let c_path =
        CString::new(path.as_os_str().as_bytes()).map_err(|error| Error::start(&action, error))?;
    let is_open = on_app_thread(|| {
        // SAFETY: SPDK copies the path.
        let server = NonNull::new(unsafe { sys::spdk_rpc_server_listen(c_path.as_ptr()) });
        server.map(|server| SERVERS.with_borrow_mut(|servers| servers.push(Server(server))))
    })?;
    is_open.ok_or_else(|| Error::start(action, mark.explain("it was refused")))
}

pub(crate) fn open_private_socket() -> Result<(), Error> {
    let failed = |error: io::Error| Error::start("make a temporary folder for SPDK's RPC", error);
    let only_ours = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new()
        .prefix("rmi")
        .permissions(only_ours)
        .tempdir()
        .map_err(failed)?;
    listen(&folder.path().join("rpc"))?;
    *PRIVATE_FOLDER.locked() = Some(folder);
    Ok(())
}

pub(crate) fn open_public_socket(path: &Path) -> Result<(), Error> {
    listen(path)?;
    on_app_thread(|| poll_every(PUBLIC_PERIOD, 1))
}

/// SPDK's methods are not written to run while its subsystems start.
pub(crate) fn with_public_socket_paused<R>(f: impl FnOnce() -> R) -> R {
    IS_PAUSED.store(true, SeqCst);
    let result = f();
    IS_PAUSED.store(false, SeqCst);
    result
}

/// Takes no more calls from outside, and parks until our own methods have returned.
pub(crate) fn close_sockets() -> Result<(), Error> {
    on_app_thread(|| POLLERS.with_borrow_mut(|pollers| pollers[1] = None))?;
    wait_for_running_methods();
    let folder = PRIVATE_FOLDER.locked().take();
    on_app_thread(|| drop((POLLERS.take(), SERVERS.take(), folder)))
}
