//! Opening, describing and closing a bdev. SPDK's side of that happens on the app thread.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rmi_block::block::{DeviceId, Durability, Error, ErrorKind, Info, Result};
use rmi_sync::IVar;

use super::durable;
use crate::channels::Channels;
use crate::dispatch::on_app_thread;
use crate::dma::Needs;
use crate::host::host;
use crate::lock::Locked;
use crate::{export, framework, log, sys};

pub(crate) struct Descriptor {
    /// Valid until the channels have been released.
    pub(super) raw: *mut sys::spdk_bdev_desc,
    pub(crate) name: String,
    pub(super) info: Info,
    /// What SPDK counts in. It divides the block size of the info.
    pub(super) own_block_size: u32,
    /// An offset or a length with none of these bits is in whole blocks. They are all set if the block
    /// size is no power of two.
    pub(super) misaligned_bits: u64,
    pub(super) size: AtomicU64,
    pub(super) can_unmap: bool,
    pub(super) can_reset: bool,
    pub(super) can_flush: bool,
    pub(super) needs: Needs,
    pub(super) channels: Arc<Channels>,
    events: *mut Events,
    is_claimed: AtomicBool,
    pub(crate) is_closing: AtomicBool,
    pub(super) is_closed: IVar<()>,
    /// What to do on the app thread when the bdev is removed.
    pub(crate) on_removal: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

// SAFETY: SPDK lets any of its threads use a descriptor, and it is closed on the one that opened it.
unsafe impl Send for Descriptor {}
// SAFETY: the raw descriptor is only passed to SPDK, which locks what it changes in it.
unsafe impl Sync for Descriptor {}

/// The argument of the event callback. SPDK has it from the opening until the closing.
type Events = OnceLock<Arc<Descriptor>>;

unsafe extern "C" fn on_event(
    event: sys::spdk_bdev_event_type,
    bdev: *mut sys::spdk_bdev,
    events: *mut c_void,
) {
    // SAFETY: SPDK sends no event after the closing, which frees the argument.
    let Some(descriptor) = unsafe { &*events.cast::<Events>() }.get() else {
        return;
    };
    if event == sys::SPDK_BDEV_EVENT_RESIZE {
        // SAFETY: the bdev is open.
        let size = unsafe { whole_blocks(bdev, descriptor.info.block_size) };
        descriptor.size.store(size, Relaxed);
    } else if event == sys::SPDK_BDEV_EVENT_REMOVE {
        descriptor.close();
        let hooks = std::mem::take(&mut *descriptor.on_removal.locked());
        hooks.into_iter().for_each(|hook| hook());
    }
}

impl Descriptor {
    #[track_caller]
    pub(super) fn open(name: &str, writes: bool) -> Result<Arc<Self>> {
        let failed = |kind, cause: &str| {
            Error::new(kind, format!("could not open the bdev `{name}`: {cause}"))
        };
        let c_name =
            CString::new(name).map_err(|_| failed(ErrorKind::InvalidInput, "a name has no NUL"))?;
        let reactors = host()?.lcores.len();
        let attempt = || {
            framework::check_running()?;
            // SAFETY: this is the app thread, and the bdev layer is running.
            Ok(unsafe { Self::open_here(&c_name, writes, reactors) })
        };
        // A module may be about to claim this bdev, or to find it on another.
        framework::wait_for_examine()?;
        let opened = on_app_thread(attempt).flatten()?;
        opened.map_err(|(kind, cause)| failed(kind, &cause))
    }

    /// # Safety
    /// The caller is the app thread, and the bdev layer is running.
    unsafe fn open_here(
        name: &CStr,
        writes: bool,
        reactors: usize,
    ) -> Result<Arc<Self>, (ErrorKind, String)> {
        let (events, mut raw) = (Box::into_raw(Box::new(Events::new())), ptr::null_mut());
        // SAFETY: the argument is freed only if there is no descriptor, and the bdev stays while
        // there is one.
        unsafe {
            durable::adopt_all();
            let status = sys::spdk_bdev_open_ext(
                name.as_ptr(),
                writes,
                Some(on_event),
                events.cast(),
                &mut raw,
            );
            let described = match status {
                0 => describe(sys::spdk_bdev_desc_get_bdev(raw), writes).map_err(|cause| {
                    sys::spdk_bdev_close(raw);
                    (ErrorKind::Unsupported, cause)
                }),
                _ => Err(refusal(status)),
            };
            let (info, own_block_size) = described.inspect_err(|_| drop(Box::from_raw(events)))?;
            let bdev = sys::spdk_bdev_desc_get_bdev(raw);
            let supports = |kind| sys::spdk_bdev_io_type_supported(bdev, kind);
            let descriptor = Arc::new(Self {
                raw,
                name: CStr::from_ptr(sys::spdk_bdev_get_name(bdev))
                    .to_string_lossy()
                    .into_owned(),
                info,
                own_block_size,
                misaligned_bits: match info.block_size {
                    block if block.is_power_of_two() => u64::from(block - 1),
                    _ => u64::MAX,
                },
                size: AtomicU64::new(info.size),
                can_unmap: supports(sys::SPDK_BDEV_IO_TYPE_UNMAP),
                can_reset: supports(sys::SPDK_BDEV_IO_TYPE_RESET),
                can_flush: supports(sys::SPDK_BDEV_IO_TYPE_FLUSH),
                // NVMe addresses words.
                needs: Needs::new(sys::spdk_bdev_get_buf_align(bdev).max(4)),
                channels: Channels::new(reactors),
                is_claimed: AtomicBool::new(false),
                is_closing: AtomicBool::new(false),
                is_closed: IVar::new(),
                on_removal: Mutex::default(),
                events,
            });
            (*events).get_or_init(|| Arc::clone(&descriptor));
            Ok(descriptor)
        }
    }

    /// Keeps others from writing to the bdev until it is closed. Parks.
    pub(crate) fn claim(&self) -> Result<()> {
        let kind = match self.info.read_only {
            true => sys::SPDK_BDEV_CLAIM_READ_MANY_WRITE_NONE,
            false => sys::SPDK_BDEV_CLAIM_READ_MANY_WRITE_ONE,
        };
        // SAFETY: only the app thread closes the descriptor.
        let attempt = || unsafe {
            let claim = || {
                sys::spdk_bdev_module_claim_bdev_desc(
                    self.raw,
                    kind,
                    ptr::null_mut(),
                    export::module(),
                )
            };
            let is_claimed = !self.is_closing.load(Relaxed)
                && (self.is_claimed.load(Relaxed) || log::muted(claim) == 0);
            self.is_claimed.store(is_claimed, Relaxed);
            is_claimed
        };
        // A module that has examined a new bdev closes it a few messages after it has said so.
        for pause in 0..8 {
            if on_app_thread(attempt)? {
                return Ok(());
            }
            rmi_runtime::sleep(Duration::from_millis(1 << pause));
        }
        let cause = "it has been removed, or something else has it open for writing";
        Err(Error::new(
            ErrorKind::Busy,
            format!("could not claim the bdev `{}`: {cause}", self.name),
        ))
    }

    /// Parks.
    #[track_caller]
    pub(super) fn omit_from_saved_config(&self) -> Result<()> {
        on_app_thread(|| {
            if self.is_closing.load(Relaxed) {
                let message = format!("the bdev `{}` has been deleted", self.name);
                return Err(Error::new(ErrorKind::Offline, message));
            }
            // SAFETY: the descriptor is open, and is closed only on this thread.
            unsafe { durable::omit_from_saved_config(sys::spdk_bdev_desc_get_bdev(self.raw)) };
            Ok(())
        })?
    }

    /// Whether the bdev is being removed. The event that says so comes after the first aborts.
    pub(super) fn is_going(&self) -> bool {
        // SAFETY: only the app thread closes the descriptor, and changes the bdev's status.
        let look = || unsafe {
            self.is_closing.load(Relaxed)
                || (*sys::spdk_bdev_desc_get_bdev(self.raw)).internal.status
                    != sys::SPDK_BDEV_STATUS_READY
        };
        on_app_thread(look).unwrap_or(true)
    }

    /// Lets the requests in flight finish, refuses others, and then closes. Never parks.
    pub(super) fn close(self: &Arc<Self>) {
        if !self.is_closing.swap(true, AcqRel) {
            let this = Arc::clone(self);
            self.channels.close(move || {
                // SAFETY: this runs once, on the app thread, and no reactor uses the descriptor.
                unsafe {
                    sys::spdk_bdev_close(this.raw);
                    drop(Box::from_raw(this.events));
                }
                let _ = this.is_closed.write(());
            });
        }
    }
}

/// Why SPDK did not open a bdev.
fn refusal(status: i32) -> (ErrorKind, String) {
    let (kind, cause) = match -status {
        libc::ENODEV => (
            ErrorKind::Offline,
            "there is none; `bdev_get_bdevs` lists them",
        ),
        libc::EPERM => (ErrorKind::Busy, "it has been claimed; open it read-only"),
        errno => {
            let cause = std::io::Error::from_raw_os_error(errno);
            return (ErrorKind::Io, cause.to_string());
        }
    };
    (kind, cause.to_owned())
}

/// The info and the size of the bdev's own blocks, or why it cannot be a `BlockDevice`.
///
/// # Safety
/// The caller is the app thread, and has the bdev open.
unsafe fn describe(bdev: *mut sys::spdk_bdev, writes: bool) -> Result<(Info, u32), String> {
    /// SPDK writes zeroes a unit at a time, from a buffer of this size less the alignment.
    const UNIT_LIMIT: u64 = 1 << 20;
    // SAFETY: the calls only read the bdev, which is open.
    unsafe {
        if sys::spdk_bdev_is_zoned(bdev) {
            return Err("it is zoned, and a block device can be written anywhere".to_owned());
        }
        // Without a buffer for separate metadata, a driver skips it, fails, or transfers it to 0.
        let metadata = sys::spdk_bdev_get_md_size(bdev);
        if metadata != 0 {
            let place = match sys::spdk_bdev_is_md_interleaved(bdev) {
                true => "interleaved",
                false => "separate",
            };
            return Err(format!(
                "it has {metadata} bytes of {place} metadata for each block; format it with none"
            ));
        }
        let writes = writes && sys::spdk_bdev_io_type_supported(bdev, sys::SPDK_BDEV_IO_TYPE_WRITE);
        let own_block = sys::spdk_bdev_get_block_size(bdev);
        let unit = if writes { durable::write_unit(bdev) } else { 1 };
        let block = u64::from(own_block) * u64::from(unit);
        if unit > 1 && block >= UNIT_LIMIT {
            return Err(format!(
                "it takes writes only in units of {block} bytes, and the unit must be under 1 MiB; \
                 use smaller strips, or open it read-only"
            ));
        }
        let id = DeviceId::from_bytes((*sys::spdk_bdev_get_uuid(bdev)).u.raw);
        let size = whole_blocks(bdev, block as u32);
        let info = Info::new(id, size, block as u32).with_read_only(!writes);
        let durability = durable::durability(bdev).unwrap_or(Durability::Unflushable);
        Ok((info.with_durability(durability), own_block))
    }
}

/// The bdev's size in bytes, rounded down to a multiple of `block`.
///
/// # Safety
/// The bdev is open.
unsafe fn whole_blocks(bdev: *mut sys::spdk_bdev, block: u32) -> u64 {
    // SAFETY: passed on from the caller.
    let size = unsafe {
        sys::spdk_bdev_get_num_blocks(bdev) * u64::from(sys::spdk_bdev_get_block_size(bdev))
    };
    size - size % u64::from(block)
}
