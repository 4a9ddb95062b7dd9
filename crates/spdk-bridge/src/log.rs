//! SPDK's and DPDK's logs, as `tracing` events with the target `spdk`.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use crate::lock::Locked;
use crate::sys;

#[cfg(target_arch = "x86_64")]
type Arguments = *mut sys::__va_list_tag;
#[cfg(not(target_arch = "x86_64"))]
type Arguments = sys::va_list;

unsafe extern "C" {
    fn rte_openlog_stream(stream: *mut sys::FILE) -> c_int;
    safe fn rte_log_cur_msg_loglevel() -> c_int;
}

/// How many errors there have been, and the latest. SPDK often puts a failure's cause only here.
static ERRORS: Mutex<(usize, VecDeque<String>)> = Mutex::new((0, VecDeque::new()));

/// The level that an RPC call has chosen, if any has.
static CHOSEN_LEVEL: AtomicI32 = AtomicI32::new(UNCHOSEN);
const UNCHOSEN: c_int = c_int::MAX;

/// Drops messages that are finer than `level`, and shows the others at `info` or above.
pub(crate) fn choose_level(level: c_int) {
    CHOSEN_LEVEL.store(level, Relaxed);
}

std::thread_local!(static IS_MUTED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

/// A point in the log.
pub(crate) struct Mark(usize);

impl Mark {
    pub(crate) fn now() -> Self {
        Self(ERRORS.locked().0)
    }

    /// `cause`, and the errors that have been logged since.
    pub(crate) fn explain(&self, cause: impl std::fmt::Display) -> String {
        let (count, latest) = &*ERRORS.locked();
        let since = latest
            .iter()
            .skip(latest.len().saturating_sub(count - self.0));
        match Vec::from_iter(since.map(String::as_str)).join("; ") {
            logged if logged.is_empty() => cause.to_string(),
            logged => format!("{cause}; SPDK logged: {logged}"),
        }
    }
}

/// Drops what this OS thread logs during `f`.
pub(crate) fn muted<R>(f: impl FnOnce() -> R) -> R {
    IS_MUTED.set(true);
    let result = f();
    IS_MUTED.set(false);
    result
}

pub(crate) fn install() {
    let functions = sys::cookie_io_functions_t {
        write: Some(from_dpdk),
        ..Default::default()
    };
    // SAFETY: the callbacks have the forms that are asked for, and the stream is never closed.
    unsafe {
        sys::spdk_log_open(Some(from_spdk));
        sys::spdk_log_set_level(sys::SPDK_LOG_NOTICE);
        sys::spdk_log_set_print_level(sys::SPDK_LOG_NOTICE);
        let stream = sys::fopencookie(ptr::null_mut(), c"w".as_ptr(), functions);
        if !stream.is_null() {
            rte_openlog_stream(stream);
        }
    }
}

/// A subscriber's panic must not unwind into C.
fn emit(level: c_int, place: &str, text: &str) {
    drop(std::panic::catch_unwind(|| {
        emit_uncaught(level, place, text)
    }));
}

fn emit_uncaught(level: c_int, place: &str, text: &str) {
    let (text, chosen) = (text.trim(), CHOSEN_LEVEL.load(Relaxed));
    match level {
        _ if text.is_empty() || IS_MUTED.get() || level > chosen => {}
        sys::SPDK_LOG_ERROR => {
            tracing::error!(target: "spdk", "{place}{text}");
            let (count, latest) = &mut *ERRORS.locked();
            *count += 1;
            latest.push_back(text.trim_end_matches('.').to_owned());
            latest.drain(..latest.len().saturating_sub(4));
        }
        sys::SPDK_LOG_WARN => tracing::warn!(target: "spdk", "{place}{text}"),
        _ if level == sys::SPDK_LOG_NOTICE || chosen != UNCHOSEN => {
            tracing::info!(target: "spdk", "{place}{text}")
        }
        _ => tracing::debug!(target: "spdk", "{place}{text}"),
    }
}

unsafe extern "C" fn from_spdk(
    level: c_int,
    file: *const c_char,
    line: c_int,
    _function: *const c_char,
    format: *const c_char,
    arguments: Arguments,
) {
    let mut text = [0u8; 2048];
    // SAFETY: SPDK passes a format with its arguments, and a string or null as the file.
    let file = unsafe {
        sys::vsnprintf(text.as_mut_ptr().cast(), text.len() as _, format, arguments);
        (!file.is_null()).then(|| CStr::from_ptr(file).to_string_lossy())
    };
    let place = file.map(|file| format!("{}:{line}: ", file.rsplit('/').next().unwrap_or(&file)));
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    emit(level, &place.unwrap_or_default(), &text.to_string_lossy());
}

unsafe extern "C" fn from_dpdk(_: *mut c_void, text: *const c_char, len: usize) -> sys::__ssize_t {
    let level = match rte_log_cur_msg_loglevel() {
        ..=4 => sys::SPDK_LOG_ERROR,
        5 => sys::SPDK_LOG_WARN,
        _ => sys::SPDK_LOG_INFO,
    };
    // SAFETY: stdio passes this many bytes.
    let text = unsafe { slice::from_raw_parts(text.cast(), len) };
    emit(level, "", &String::from_utf8_lossy(text));
    len as _
}
