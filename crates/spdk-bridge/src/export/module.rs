//! The bdev module `rmi`, and the life of each of its bdevs. All of it happens on the app thread.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{CString, c_int, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use rmi_block::block::{BlockDevice, Durability, Error, ErrorKind, Info, Result};
use rmi_runtime::raw::hosting::Requests;
use rmi_runtime::{Builder, CancelToken, Class};
use rmi_sync::IVar;

use super::queue::{self, Queues};
use super::{Shard, request, shown};
use crate::bdev::{self, Descriptor};
use crate::dispatch::{self, call, on_app_thread, send};
use crate::lock::Locked;
use crate::log::Mark;
use crate::status::Status;
use crate::{accel, framework, sys};

pub(super) struct Parts {
    pub(super) name: CString,
    pub(super) info: Info,
    pub(super) device: Box<dyn BlockDevice>,
    pub(super) class: Class,
    pub(super) requests: Arc<Requests>,
    pub(super) shard: Option<Box<Shard>>,
    pub(super) saved_as: Option<String>,
}

/// One bdev. SPDK owns it from the registration until the destruction, and its address is both the
/// bdev's context and its I/O device.
pub(super) struct Export {
    pub(super) parts: Parts,
    pub(super) queues: Queues,
    shell: Arc<Shell>,
}

/// What must outlive the device, since SPDK uses it until it has been told of the destruction.
struct Shell {
    bdev: UnsafeCell<sys::spdk_bdev>,
    name: CString,
    /// How the last flush went.
    flushed: IVar<Option<(ErrorKind, String)>>,
}

// SAFETY: the bdev is SPDK's to share.
unsafe impl Send for Shell {}
// SAFETY: only the app thread uses the cell, and the other fields are `Sync`.
unsafe impl Sync for Shell {}

static MODULE: AtomicPtr<sys::spdk_bdev_module> = AtomicPtr::new(ptr::null_mut());

static TABLE: sys::spdk_bdev_fn_table = sys::spdk_bdev_fn_table {
    destruct: Some(destruct),
    submit_request: Some(request::on_submit),
    io_type_supported: Some(supports),
    get_io_channel: Some(sys::spdk_get_io_channel),
    write_config_json: Some(write_config),
    // SAFETY: the other entries are optional functions.
    ..unsafe { std::mem::zeroed() }
};

/// The flushes that failed as devices were removed, for the shutdown to report.
pub(crate) static FAILED_FLUSHES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Our bdevs, from their registration until SPDK has been told of their destruction.
static ALIVE: AtomicUsize = AtomicUsize::new(0);

/// Whether any bdev is being removed. SPDK's own shutdown does not wait for that.
///
/// # Safety
/// The caller is the app thread, and the bdev layer is running.
pub(crate) unsafe fn is_removal_under_way() -> bool {
    // SAFETY: only the app thread changes the list.
    unsafe {
        let (mut bdev, mut ours) = (sys::spdk_bdev_first(), 0);
        while !bdev.is_null() && (*bdev).internal.status == sys::SPDK_BDEV_STATUS_READY {
            ours += usize::from(export_of(bdev).is_some());
            bdev = sys::spdk_bdev_next(bdev);
        }
        !bdev.is_null() || ours < ALIVE.load(Relaxed)
    }
}

pub(crate) fn module() -> *mut sys::spdk_bdev_module {
    MODULE.load(Relaxed)
}

/// Call it once, before the subsystems start.
pub(crate) fn add_module() {
    /// The accel framework has started, and no bdev has been made yet.
    extern "C" fn init() -> c_int {
        accel::open();
        0
    }
    /// The last bdev has gone, and the accel framework is next.
    extern "C" fn finish() {
        accel::close();
    }
    extern "C" fn context_size() -> c_int {
        size_of::<request::Context>() as c_int
    }
    let module = Box::into_raw(Box::new(sys::spdk_bdev_module {
        name: c"rmi".as_ptr(),
        module_init: Some(init),
        module_fini: Some(finish),
        get_ctx_size: Some(context_size),
        // SPDK puts such a module at the head of its list, so ours sees a bdev first.
        examine_config: Some(bdev::on_examine),
        ..Default::default()
    }));
    MODULE.store(module, Relaxed);
    bdev::keep_write_cache_on();
    // SAFETY: the module is never freed.
    unsafe { sys::spdk_bdev_module_list_add(module) };
}

/// # Safety
/// The bdev is registered, and stays so during `'a`.
unsafe fn export_of<'a>(bdev: *mut sys::spdk_bdev) -> Option<&'a Export> {
    // SAFETY: the context of our module's bdevs is their export.
    unsafe {
        (!bdev.is_null() && (*bdev).module == MODULE.load(Relaxed)).then(|| &*(*bdev).ctxt.cast())
    }
}

/// # Safety
/// The bdev is open.
pub(crate) unsafe fn info_of(bdev: *mut sys::spdk_bdev) -> Option<Info> {
    // SAFETY: passed on from the caller.
    Some(unsafe { export_of(bdev) }?.parts.info)
}

unsafe extern "C" fn supports(export: *mut c_void, kind: sys::spdk_bdev_io_type) -> bool {
    // SAFETY: SPDK passes the bdev's context.
    let info = unsafe { &*export.cast::<Export>() }.parts.info;
    match kind {
        sys::SPDK_BDEV_IO_TYPE_WRITE
        | sys::SPDK_BDEV_IO_TYPE_UNMAP
        | sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES => !info.read_only,
        // Even an unflushable device's, since SPDK's targets answer "done" for a bdev without it.
        sys::SPDK_BDEV_IO_TYPE_FLUSH => true,
        sys::SPDK_BDEV_IO_TYPE_READ
        | sys::SPDK_BDEV_IO_TYPE_RESET
        | sys::SPDK_BDEV_IO_TYPE_ABORT => true,
        _ => false,
    }
}

unsafe extern "C" fn write_config(
    bdev: *mut sys::spdk_bdev,
    writer: *mut sys::spdk_json_write_ctx,
) {
    // SAFETY: SPDK passes a registered bdev, and a writer that expects a value.
    unsafe {
        if let Some(call) = export_of(bdev).and_then(|export| export.parts.saved_as.as_ref()) {
            sys::spdk_json_write_val_raw(writer, call.as_ptr().cast(), call.len());
        }
    }
}

fn describe(name: &CString, info: &Info) -> sys::spdk_bdev {
    let blocks = |bytes: usize| (bytes / info.block_size as usize).min(u32::MAX as usize) as u32;
    let mut bdev = sys::spdk_bdev {
        name: name.as_ptr().cast_mut(),
        product_name: c"rmi device".as_ptr().cast_mut(),
        write_cache: (info.durability != Durability::OnWrite).into(),
        blocklen: info.block_size,
        blockcnt: info.size / u64::from(info.block_size),
        preferred_write_alignment: blocks(info.preferred_block_size as usize),
        preferred_write_granularity: blocks(info.preferred_block_size as usize),
        max_rw_size: info.max_transfer.map_or(0, blocks),
        module: MODULE.load(Relaxed),
        fn_table: &TABLE,
        ..Default::default()
    };
    bdev.uuid.u.raw = info.id.to_bytes();
    bdev
}

#[track_caller]
pub(super) fn register(parts: Parts, bases: &[Arc<Descriptor>]) -> Result<()> {
    bases.iter().try_for_each(|base| base.claim())?;
    let (name, mark) = (parts.name.clone(), Mark::now());
    let bdev = UnsafeCell::new(describe(&name, &parts.info));
    let shell = Arc::new(Shell {
        bdev,
        name,
        flushed: IVar::new(),
    });
    // If SPDK does not take it, it is dropped here, where a device may park.
    let mut export = Some(Box::new(Export {
        parts,
        queues: Queues::default(),
        shell: Arc::clone(&shell),
    }));
    // SAFETY: this is the app thread. The export is given up only once nothing can fail.
    on_app_thread(|| unsafe {
        framework::check_running()?;
        let mut uuid = [0; sys::SPDK_UUID_STRING_LEN as usize];
        sys::spdk_uuid_fmt_lower(
            uuid.as_mut_ptr(),
            uuid.len(),
            &raw const (*shell.bdev.get()).uuid,
        );
        for (what, name) in [("name", shell.name.as_ptr()), ("id", uuid.as_ptr())] {
            if !sys::spdk_bdev_get_by_name(name).is_null() {
                let message = format!(
                    "could not register the bdev {:?}: another has its {what}",
                    shell.name
                );
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        }
        if let Some(base) = bases.iter().find(|base| base.is_closing.load(Relaxed)) {
            return Err(Error::new(
                ErrorKind::Offline,
                format!("the base `{}` has been removed", base.name),
            ));
        }
        let raw = Box::into_raw(export.take().expect("this runs once"));
        (*shell.bdev.get()).ctxt = raw.cast();
        queue::register_device(raw.cast(), &shell.name);
        // It fails now only for lack of memory, and may have begun to remove the bdev. That leaks.
        Status(sys::spdk_bdev_register(shell.bdev.get()))
            .check()
            .map_err(|error| Error::new(error.kind(), mark.explain(error)))?;
        ALIVE.fetch_add(1, Relaxed);
        for base in bases {
            let shell = Arc::downgrade(&shell);
            let mut hooks = base.on_removal.locked();
            hooks.push(Box::new(move || follow_base(&shell)));
        }
        Ok(())
    })??;
    Ok(framework::wait_for_examine()?)
}

fn follow_base(shell: &Weak<Shell>) {
    // SAFETY: this is the app thread, and a bdev that is found by its name is registered.
    unsafe {
        if let Some(shell) = shell.upgrade()
            && sys::spdk_bdev_get_by_name(shell.name.as_ptr()) == shell.bdev.get()
        {
            sys::spdk_bdev_unregister(shell.bdev.get(), None, ptr::null_mut());
        }
    }
}

/// The caller is the app thread, and uses the export only until it returns to SPDK.
fn find<'a>(name: &str) -> Result<&'a Export> {
    framework::check_running()?;
    let c_name = CString::new(name).unwrap_or_default();
    // SAFETY: only the app thread removes bdevs.
    let export = unsafe { export_of(sys::spdk_bdev_get_by_name(c_name.as_ptr())) };
    export.ok_or_else(|| {
        Error::new(
            ErrorKind::Offline,
            format!("no registered device is called `{name}`"),
        )
    })
}

#[track_caller]
pub(super) fn unregister(name: &str) -> Result<()> {
    let mut found = None;
    let status =
        call(
            |done| match found.insert(find(name).map(|export| Arc::clone(&export.shell))) {
                // SAFETY: the bdev is registered, and the callback takes the argument.
                Ok(shell) => unsafe {
                    sys::spdk_bdev_unregister(
                        shell.bdev.get(),
                        Some(dispatch::finish_with_status),
                        done.into_raw(),
                    );
                },
                Err(_) => done.finish(0),
            },
        )?;
    let shell = found.expect("the call has run")?;
    Status(status).check()?;
    shell
        .flushed
        .read()
        .clone()
        .map_or(Ok(()), |(kind, message)| Err(Error::new(kind, message)))
}

#[track_caller]
pub(super) fn resize(name: &str) -> Result<()> {
    on_app_thread(|| {
        let export = find(name)?;
        let blocks =
            shown(export.parts.device.info())?.size / u64::from(export.parts.info.block_size);
        // SAFETY: the bdev is registered.
        match unsafe { sys::spdk_bdev_notify_blockcnt_change(export.shell.bdev.get(), blocks) } {
            0 => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Busy,
                format!("the bdev `{name}` cannot shrink while it is open"),
            )),
        }
    })?
}

unsafe extern "C" fn destruct(export: *mut c_void) -> c_int {
    const LATER: c_int = 1;
    // SAFETY: the export is a registered I/O device.
    unsafe { sys::spdk_io_device_unregister(export, Some(on_channels_gone)) };
    LATER
}

unsafe extern "C" fn on_channels_gone(export: *mut c_void) {
    // SAFETY: no channel is left, and so no request. SPDK does not use the context again.
    let Export { parts, shell, .. } = *unsafe { Box::from_raw(export.cast::<Export>()) };
    let Parts {
        device,
        class,
        info,
        ..
    } = parts;
    let builder = Builder::new()
        .class(&class)
        .cancel_token(&CancelToken::new());
    let retire = move || {
        let needs_flush = !info.read_only && info.durability != Durability::Unflushable;
        // Asked before the device is dropped, since its owner may take that as the cue to shut down.
        let is_stopping = || framework::check_running().is_err();
        let last_use = AssertUnwindSafe(move || {
            let flushed = if needs_flush { device.flush() } else { Ok(()) };
            (flushed, is_stopping())
        });
        let (outcome, fails_shutdown) = panic::catch_unwind(last_use)
            .unwrap_or_else(|_| (Err(Error::new(ErrorKind::Io, "it panicked")), is_stopping()));
        let failure = outcome.err().map(|error| {
            let message = format!(
                "could not flush the bdev {:?} as it was removed: {error}",
                shell.name
            );
            tracing::error!("{message}");
            if fails_shutdown {
                FAILED_FLUSHES.locked().push(message.clone());
            }
            (error.kind(), message)
        });
        let _ = shell.flushed.write(failure);
        // SAFETY: SPDK is waiting for this, and the shell lives until it returns.
        drop(send(0, move || unsafe {
            ALIVE.fetch_sub(1, Relaxed);
            sys::spdk_bdev_destruct_done(shell.bdev.get(), 0)
        }));
    };
    drop(builder.spawn(retire));
}
