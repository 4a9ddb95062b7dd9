//! What a bdev is built on, and so what it can promise. All of it happens on the app thread.
//!
//! Modules keep their bases to themselves, but name them in `bdev_get_bdevs`. That is read here.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::slice;

use rmi_block::block::Durability;
use serde_json::Value;

use crate::{export, framework, sys};

/// A registered bdev, while the app thread has not returned to SPDK.
#[derive(Clone, Copy)]
pub(super) struct Node(*mut sys::spdk_bdev);

/// The modules that stack on other bdevs.
const STACKING: &[&str] = &[
    "bdev_zoned_block",
    "crypto",
    "delay",
    "error",
    "ftl",
    "gpt",
    "lvol",
    "ocf",
    "opal",
    "passthru",
    "raid",
    "split",
];

/// The keys under which they name a base. A raid has a list instead.
const BASE_KEYS: &[&str] = &[
    "base_bdev",
    "base_bdev_name",
    "cache",
    "cache_device",
    "core_device",
];

unsafe extern "C" fn append(json: *mut c_void, bytes: *const c_void, len: usize) -> c_int {
    // SAFETY: the writer passes the vector that it was given, and `len` bytes.
    unsafe { (*json.cast::<Vec<u8>>()).extend(slice::from_raw_parts(bytes.cast::<u8>(), len)) };
    0
}

impl Node {
    /// # Safety
    /// The caller is the app thread, the bdev is registered, and the node is dropped before the
    /// caller returns to SPDK.
    pub(super) unsafe fn new(bdev: *mut sys::spdk_bdev) -> Self {
        Self(bdev)
    }

    /// # Safety
    /// As for [`new`](Self::new), and the bdev layer is running.
    pub(super) unsafe fn find(name: &str) -> Option<Self> {
        let name = CString::new(name).ok()?;
        // SAFETY: SPDK only reads the name.
        let bdev = unsafe { sys::spdk_bdev_get_by_name(name.as_ptr()) };
        (!bdev.is_null()).then_some(Self(bdev))
    }

    pub(super) fn raw(self) -> *mut sys::spdk_bdev {
        self.0
    }

    pub(super) fn name(self) -> String {
        // SAFETY: a registered bdev has a name.
        let name = unsafe { CStr::from_ptr((*self.0).name) };
        name.to_string_lossy().into_owned()
    }

    pub(super) fn module(self) -> &'static str {
        // SAFETY: a module and its name are constants.
        let name = unsafe { CStr::from_ptr((*(*self.0).module).name) };
        name.to_str().unwrap_or_default()
    }

    pub(super) fn supports(self, kind: sys::spdk_bdev_io_type) -> bool {
        // SAFETY: the call reads a field of the bdev, which is registered.
        unsafe { sys::spdk_bdev_io_type_supported(self.0, kind) }
    }

    pub(super) fn takes_flushes(self) -> bool {
        self.supports(sys::SPDK_BDEV_IO_TYPE_FLUSH)
    }

    pub(super) fn has_write_cache(self) -> bool {
        // SAFETY: the bdev is registered, and only this thread changes the flag.
        unsafe { sys::spdk_bdev_has_write_cache(self.0) }
    }

    pub(super) fn is_stacked(self) -> bool {
        STACKING.contains(&self.module())
    }

    /// The one object that the module lists as `driver_specific`, or null.
    pub(super) fn details(self) -> Value {
        let mut json = Vec::<u8>::new();
        // SAFETY: the vector outlives the writer, and this is the thread that lists bdevs.
        unsafe {
            let writer = sys::spdk_json_write_begin(Some(append), (&raw mut json).cast(), 0);
            if !writer.is_null() {
                sys::spdk_json_write_object_begin(writer);
                sys::spdk_bdev_dump_info_json(self.0, writer);
                sys::spdk_json_write_object_end(writer);
                sys::spdk_json_write_end(writer);
            }
        }
        match serde_json::from_slice(&json) {
            Ok(Value::Object(all)) if all.values().all(Value::is_object) => {
                all.into_iter().next().map_or(Value::Null, |(_, only)| only)
            }
            Ok(all) => all,
            Err(_) => Value::Null,
        }
    }

    /// A place for each bdev directly below. A raid's missing member is `None`.
    pub(super) fn members(self) -> Vec<Option<Self>> {
        if !self.is_stacked() {
            return Vec::new();
        }
        let details = self.details();
        let listed = details["base_bdevs_list"].as_array().into_iter().flatten();
        let names = BASE_KEYS.iter().filter_map(|&key| details.get(key));
        names
            .chain(listed.map(|member| &member["name"]))
            // SAFETY: this node shows that the caller is the app thread.
            .map(|name| unsafe { Self::find(name.as_str()?) })
            .collect()
    }

    pub(super) fn bases(self) -> Vec<Self> {
        self.members().into_iter().flatten().collect()
    }

    /// The error says why the bdev cannot make its writes durable.
    pub(super) fn durability(self) -> Result<Durability, String> {
        self.durability_if(self.takes_flushes())
    }

    /// The same, for a bdev that may be about to take flushes.
    pub(super) fn durability_if(self, takes_flushes: bool) -> Result<Durability, String> {
        let (name, module) = (self.name(), self.module());
        // SAFETY: the bdev stays until the caller returns to SPDK.
        if let Some(info) = unsafe { export::info_of(self.0) } {
            return match info.durability {
                Durability::Unflushable => {
                    Err(format!("the device of `{name}` says that it cannot flush"))
                }
                durability => Ok(durability),
            };
        }
        let bases = self.bases();
        let below: Result<Vec<_>, _> = bases.iter().map(|base| base.durability()).collect();
        let is_volatile = below?.contains(&Durability::Volatile);
        match module {
            "malloc" | "null" => Ok(Durability::Volatile),
            _ if is_volatile => Ok(Durability::Volatile),
            _ if !takes_flushes => Err(format!(
                "`{name}` is of the module `{module}`, and takes no flush"
            )),
            "nvme" if self.has_write_cache() && !framework::sends_nvme_flushes() => Err(format!(
                "`{name}` has a write cache, and the NVMe option `enable_flush` is off"
            )),
            "ftl" if bases.iter().any(|base| base.has_write_cache()) => Err(format!(
                "`{name}` is an FTL bdev, which passes no flush on, over a volatile write cache"
            )),
            _ => Ok(Durability::OnFlush),
        }
    }

    fn write_unit(self) -> u32 {
        // SAFETY: the call reads a constant field of the bdev, which is registered.
        let own = unsafe { sys::spdk_bdev_get_write_unit_size(self.0) };
        match self.module() {
            // They have their base's blocks, and do not pass its unit on.
            "crypto" | "delay" | "passthru" => {
                let below = self.bases().into_iter().map(Self::write_unit);
                below.fold(own, u32::max)
            }
            _ => own,
        }
    }
}

/// What the bdev promises, or why it cannot flush.
///
/// # Safety
/// The caller is the app thread, and has the bdev open.
pub(crate) unsafe fn durability(bdev: *mut sys::spdk_bdev) -> Result<Durability, String> {
    Node(bdev).durability()
}

/// The blocks of which every write must be a multiple, in offset and length.
///
/// # Safety
/// The caller is the app thread, and has the bdev open.
pub(crate) unsafe fn write_unit(bdev: *mut sys::spdk_bdev) -> u32 {
    Node(bdev).write_unit()
}
