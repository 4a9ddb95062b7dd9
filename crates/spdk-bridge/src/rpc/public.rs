//! The user's RPC socket. SPDK's JSON-RPC library serves it, but its calls come to us, and reach
//! their methods through the [hooks](super::hooks).
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{io, mem};

use rmi_runtime::poller::{self, Activity, PollerHandle};
use rmi_runtime::{Builder, CancelToken, Handle};
use rmi_sync::Mutex;
use rmi_sync::oneshot::{Reader, Writer, oneshot};

use super::hooks::{Call, Fault, Reply, is_guarded};
use super::methods::{INTERNAL_ERROR, INVALID_PARAMS};
use super::socket_file::SocketFile;
use super::sockets::{Route, Visit, is_paused};
use super::table::{Request, to_json};
use crate::dispatch::on_app_thread;
use crate::log::Mark;
use crate::{Error, sys};

/// As in `spdk_tgt`.
const PERIOD: Duration = Duration::from_millis(4);

static UNANSWERED: AtomicUsize = AtomicUsize::new(0);
static IS_CLOSING: AtomicBool = AtomicBool::new(false);

struct Server(NonNull<sys::spdk_jsonrpc_server>);

impl Server {
    fn bind(path: &str) -> io::Result<Self> {
        let mut address = libc::sockaddr_un {
            sun_family: libc::AF_UNIX as _,
            sun_path: [0; _],
        };
        let bytes = address.sun_path.iter_mut().zip(path.bytes());
        bytes.for_each(|(slot, byte)| *slot = byte as c_char);
        let (mark, len) = (Mark::now(), mem::size_of_val(&address) as _);
        // SAFETY: SPDK reads that many bytes of the address, and does not keep it.
        let server = unsafe {
            let address = (&raw mut address).cast();
            sys::spdk_jsonrpc_server_listen(libc::AF_UNIX, 0, address, len, Some(on_request))
        };
        let refused = || io::Error::other(mark.explain("it was refused"));
        NonNull::new(server).map(Self).ok_or_else(refused)
    }

    fn poll(&self) {
        // SAFETY: the server is open, and only reactor 0 has it.
        unsafe { sys::spdk_jsonrpc_server_poll(self.0.as_ptr()) };
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Sends the last replies.
        self.poll();
        // SAFETY: the server is open, and this is its last use.
        unsafe { sys::spdk_jsonrpc_server_shutdown(self.0.as_ptr()) };
    }
}

std::thread_local! {
    /// Reactor 0's.
    static OPEN: RefCell<Option<(PollerHandle, Server, SocketFile)>> = const { RefCell::new(None) };
    /// The turn of each connection's latest call. SPDK has a fixed array of connections.
    static TURNS: RefCell<BTreeMap<usize, Reader<()>>> = const { RefCell::new(BTreeMap::new()) };
}

unsafe extern "C" fn on_request(
    request: *mut sys::spdk_jsonrpc_request,
    method: *const sys::spdk_json_val,
    params: *const sys::spdk_json_val,
) {
    // SAFETY: SPDK passes a request, its method, and its parameters or null.
    let (connection, method, params) = unsafe {
        let connection = sys::spdk_jsonrpc_get_conn(request);
        (connection.addr(), to_json(method), to_json(params))
    };
    let request = Request(request);
    if IS_CLOSING.load(SeqCst) {
        return request.answer(Err(Fault::shutting_down()));
    }
    // Each call has a thread, and the calls must leave enough of those for their own methods.
    let limit = Handle::current().max_threads().div_ceil(4);
    if UNANSWERED.load(SeqCst) >= limit {
        let message = format!("{limit} calls are in progress already; wait for their replies");
        return request.answer(Err(Fault::new(-libc::EBUSY, message)));
    }
    // The calls of one connection, as those of a batch, begin in the order that they came.
    let (turn, is_over) = oneshot();
    let previous = TURNS.with_borrow_mut(|turns| turns.insert(connection, is_over));
    let run = move || {
        let _ = previous.map(Reader::read);
        let panicked = |_| Err(Fault::new(INTERNAL_ERROR, "the call's check panicked"));
        let reply = panic::catch_unwind(AssertUnwindSafe(|| forward(&method, params, turn)));
        drop(on_app_thread(|| {
            request.answer(reply.unwrap_or_else(panicked));
        }));
        UNANSWERED.fetch_sub(1, SeqCst);
    };
    let builder = Builder::new().name("rpc call".to_owned()).reactor(0);
    if builder.cancel_token(&CancelToken::new()).spawn(run).is_ok() {
        UNANSWERED.fetch_add(1, SeqCst);
    }
}

fn forward(method: &[u8], params: Vec<u8>, turn: Writer<()>) -> Reply {
    let invalid = |error| Fault::new(INVALID_PARAMS, error);
    let written = String::from_utf8(params).map_err(|error| Fault::new(INVALID_PARAMS, error))?;
    let written = Some(written).filter(|it| !it.is_empty());
    let mut call = Call::new(
        serde_json::from_slice(method).map_err(invalid)?,
        serde_json::from_str(written.as_deref().unwrap_or("null")).map_err(invalid)?,
        Visit::begin(Route::Forwarded)?,
    );
    (call.written, call.turn) = (written, Some(turn));
    // What a guard has checked must still hold when its call is carried out.
    static GUARDED: Mutex<()> = Mutex::new(());
    let _alone = is_guarded(&call.method).then(|| GUARDED.lock());
    call.run()
}

fn poll() -> Activity {
    if !is_paused() {
        OPEN.with_borrow(|open| open.iter().for_each(|(_, server, _)| server.poll()));
    }
    Activity::Idle
}

pub(crate) fn open_public_socket(path: &Path) -> Result<(), Error> {
    let open = || {
        let (file, server) = SocketFile::create(path, Server::bind)?;
        OPEN.set(Some((
            poller::every(PERIOD, "spdk rpc", poll),
            server,
            file,
        )));
        io::Result::Ok(())
    };
    let action = format!("listen for RPC on {}", path.display());
    on_app_thread(open)?.map_err(|error| Error::start(action, error))
}

pub(super) fn refuse_calls() {
    IS_CLOSING.store(true, SeqCst);
}

/// Parks until the calls that were taken have been answered.
pub(super) fn close() -> Result<(), Error> {
    // On the app thread, since a call that is being taken there is not counted yet.
    while on_app_thread(|| UNANSWERED.load(SeqCst))? > 0 {
        rmi_runtime::sleep(Duration::from_millis(1));
    }
    on_app_thread(|| drop((OPEN.take(), TURNS.take())))
}
