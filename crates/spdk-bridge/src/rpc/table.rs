//! Our methods in SPDK's table, and the thread that each call runs on.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::slice;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use rmi_runtime::{Builder, CancelToken};

use super::hooks::{Fault, Reply};
use super::methods::{INTERNAL_ERROR, Method};
use crate::dispatch::send;
use crate::lock::Locked;
use crate::{Error, sys};

static METHODS: Mutex<Vec<Method>> = Mutex::new(Vec::new());
static RUNNING: AtomicUsize = AtomicUsize::new(0);
static IS_CLOSED: AtomicBool = AtomicBool::new(false);

type Entry = unsafe extern "C" fn(*mut sys::spdk_jsonrpc_request, *const sys::spdk_json_val);

/// SPDK tells a handler nothing of its method, so each needs a function of its own.
unsafe extern "C" fn entry<const ROW: usize, const COLUMN: usize>(
    request: *mut sys::spdk_jsonrpc_request,
    params: *const sys::spdk_json_val,
) {
    // SAFETY: SPDK passes a request, and its parameters or null.
    start(ROW * 16 + COLUMN, Request(request), unsafe {
        to_json(params)
    });
}

macro_rules! entries {
    ($($index:literal)+) => { entries!(@rows [$($index)+] $($index)+) };
    (@rows $columns:tt $($row:literal)+) => { [$(entries!(@row $row $columns)),+] };
    (@row $row:literal [$($column:literal)+]) => { [$(entry::<$row, $column> as Entry),+] };
}

static ENTRIES: [[Entry; 16]; 16] = entries!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// Whether a method is to be called before the subsystems start. `None` if there is no such method.
pub(crate) fn is_for_the_start(name: &str) -> Option<bool> {
    let (name, mut states) = (CString::new(name).ok()?, 0);
    // SAFETY: the list of methods changes only in `register`, on the thread that starts SPDK.
    let status = unsafe { sys::spdk_rpc_get_method_state_mask(name.as_ptr(), &mut states) };
    (status == 0).then_some(states & sys::SPDK_RPC_STARTUP != 0)
}

/// Call it before SPDK runs.
pub(crate) fn register(new: Vec<Method>) -> Result<(), Error> {
    let mut methods = METHODS.locked();
    for method in new {
        let failed = |cause| Error::start(format!("add the RPC method `{}`", method.name), cause);
        let entry = ENTRIES
            .as_flattened()
            .get(methods.len())
            .ok_or_else(|| failed("there are 256 already"))?;
        let name = CString::new(&*method.name).map_err(|_| failed("a name has no NUL"))?;
        if is_for_the_start(&method.name).is_some() {
            return Err(failed("there is one of that name already"));
        }
        // SAFETY: SPDK copies the name, and nothing else uses the list yet.
        unsafe { sys::spdk_rpc_register_method(name.as_ptr(), Some(*entry), method.state) };
        methods.push(method);
    }
    Ok(())
}

/// # Safety
/// `value` is null, or one that SPDK has parsed.
pub(super) unsafe fn to_json(value: *const sys::spdk_json_val) -> Vec<u8> {
    unsafe extern "C" fn append(json: *mut c_void, bytes: *const c_void, len: usize) -> c_int {
        // SAFETY: the writer passes its argument, and `len` bytes.
        unsafe { (*json.cast::<Vec<u8>>()).extend(slice::from_raw_parts(bytes.cast::<u8>(), len)) };
        0
    }
    let mut json = Vec::<u8>::new();
    // SAFETY: the vector outlives the writer.
    unsafe {
        let writer = sys::spdk_json_write_begin(Some(append), (&raw mut json).cast(), 0);
        if !writer.is_null() && !value.is_null() {
            sys::spdk_json_write_val(writer, value);
        }
        sys::spdk_json_write_end(writer);
    }
    json
}

pub(super) struct Request(pub(super) *mut sys::spdk_jsonrpc_request);

// SAFETY: it is used only on the app thread.
unsafe impl Send for Request {}

impl Request {
    /// The caller is the app thread.
    pub(super) fn answer(self, outcome: Reply) {
        // SAFETY: a request lives until it is answered, also after its connection has closed.
        unsafe {
            match outcome {
                Ok(json) => {
                    let writer = sys::spdk_jsonrpc_begin_result(self.0);
                    sys::spdk_json_write_val_raw(writer, json.as_ptr().cast(), json.len());
                    sys::spdk_jsonrpc_end_result(self.0, writer);
                }
                Err(Fault { code, message }) => {
                    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
                    sys::spdk_jsonrpc_send_error_response(self.0, code, message.as_ptr());
                }
            }
        }
    }
}

fn start(index: usize, request: Request, params: Vec<u8>) {
    RUNNING.fetch_add(1, SeqCst);
    let finish = |request: Request, outcome| {
        request.answer(outcome);
        RUNNING.fetch_sub(1, SeqCst);
    };
    if IS_CLOSED.load(SeqCst) {
        return finish(request, Err(Fault::shutting_down()));
    }
    let Method { name, handler, .. } = METHODS.locked()[index].clone();
    let run = move || {
        let panicked = |_| Err(Fault::new(INTERNAL_ERROR, "the method panicked"));
        let outcome =
            panic::catch_unwind(AssertUnwindSafe(|| handler(&params))).unwrap_or_else(panicked);
        drop(send(0, move || finish(request, outcome)));
    };
    drop(
        Builder::new()
            .name(format!("rpc {name}"))
            .cancel_token(&CancelToken::new())
            .spawn(run),
    );
}

/// Whether a shutdown waits for the methods that are running.
pub(super) fn is_closed() -> bool {
    IS_CLOSED.load(SeqCst)
}

/// Refuses further calls of our methods. Parks.
pub(super) fn wait_for_running_methods() {
    IS_CLOSED.store(true, SeqCst);
    while RUNNING.load(SeqCst) > 0 {
        rmi_runtime::sleep(Duration::from_millis(1));
    }
}
