//! Keys for SPDK's keyring that are held in memory, such as the secrets of NVMe-oF hosts.
//!
//! SPDK's own module reads a file at each use, and takes only one spelling of it. RPC replies and
//! saved configurations show these keys by name alone, and do not make them again.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::{LazyLock, Mutex};
use std::{io, ptr};

use crate::dispatch::on_app_thread;
use crate::lock::Locked;
use crate::{framework, sys};

/// Each key's bytes, by its name. Any reactor may ask for them.
static KEYS: Mutex<BTreeMap<CString, Vec<u8>>> = Mutex::new(BTreeMap::new());

struct Module(*mut sys::spdk_keyring_module);

// SAFETY: the module is leaked, and is not in SPDK's list of modules, so nothing writes to it.
unsafe impl Send for Module {}
// SAFETY: sharing it only hands out the pointer, for SPDK to read through.
unsafe impl Sync for Module {}

static MODULE: LazyLock<Module> = LazyLock::new(|| {
    Module(Box::leak(Box::new(sys::spdk_keyring_module {
        name: c"rmi".as_ptr(),
        add_key: Some(on_add),
        remove_key: Some(on_remove),
        get_key: Some(on_get),
        get_ctx_size: Some(context_size),
        ..Default::default()
    })))
});

extern "C" fn context_size() -> usize {
    0
}

/// # Safety
/// `key` is alive for `'a`.
unsafe fn name_of<'a>(key: *mut sys::spdk_key) -> &'a CStr {
    // SAFETY: a key keeps its name for as long as it lives.
    unsafe { CStr::from_ptr(sys::spdk_key_get_name(key)) }
}

unsafe extern "C" fn on_add(key: *mut sys::spdk_key, bytes: *mut c_void) -> c_int {
    // SAFETY: SPDK passes the new key, and the pointer to a slice that `add` gave it.
    let (name, bytes) = unsafe { (name_of(key), *bytes.cast::<&[u8]>()) };
    KEYS.locked().insert(name.to_owned(), bytes.to_vec());
    0
}

unsafe extern "C" fn on_remove(key: *mut sys::spdk_key) {
    // SAFETY: SPDK frees the key only after this call.
    if let Some(mut bytes) = KEYS.locked().remove(unsafe { name_of(key) }) {
        // SAFETY: the vector has this many bytes.
        unsafe { libc::explicit_bzero(bytes.as_mut_ptr().cast(), bytes.len()) };
    }
}

unsafe extern "C" fn on_get(key: *mut sys::spdk_key, into: *mut c_void, room: c_int) -> c_int {
    // SAFETY: the caller holds a reference to the key.
    match KEYS.locked().get(unsafe { name_of(key) }) {
        None => -libc::ENOKEY,
        Some(bytes) if bytes.len() > room.max(0) as usize => -libc::ENOBUFS,
        Some(bytes) => {
            // SAFETY: the caller's buffer has `room` bytes, which is enough.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), into.cast(), bytes.len()) };
            bytes.len() as c_int
        }
    }
}

/// Adds a key, for parameters such as `dhchap_key` and `psk` to name. Parks.
///
/// # Errors
/// If the name is taken or has a `:`, or SPDK is not running.
pub fn add(name: &str, mut bytes: &[u8]) -> io::Result<()> {
    change(name, move |name| {
        let options = sys::spdk_key_opts {
            size: size_of::<sys::spdk_key_opts>(),
            name: name.as_ptr(),
            module: MODULE.0,
            ctx: (&raw mut bytes).cast(),
        };
        // SAFETY: the keyring is running. It copies the name, and `on_add` the bytes, in this call.
        unsafe { sys::spdk_keyring_add_key(&options) }
    })
}

/// Removes and wipes a key that [`add`] made. Whatever still names it fails to use it. Parks.
///
/// # Errors
/// If there is no such key, or SPDK is not running.
pub fn remove(name: &str) -> io::Result<()> {
    // SAFETY: the keyring is running, and it only compares the name and the module.
    change(name, |name| unsafe {
        sys::spdk_keyring_remove_key(name.as_ptr(), MODULE.0)
    })
}

/// Calls `f` on the app thread, while the keyring is running. It returns 0 or a negated `errno`.
fn change(name: &str, f: impl FnOnce(&CStr) -> c_int + Send) -> io::Result<()> {
    let name = CString::new(name)?;
    match on_app_thread(|| framework::check_running().map(|()| f(&name)))?? {
        0 => Ok(()),
        status => Err(io::Error::from_raw_os_error(-status)),
    }
}
