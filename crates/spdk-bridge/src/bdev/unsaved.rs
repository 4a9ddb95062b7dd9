//! Leaving a bdev out of `save_config`. SPDK has no switch for that, so the bdev gets a twin of its
//! module's table of functions, without the one that saves it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use rmi_block::block::{Error, ErrorKind, Result};

use super::Descriptor;
use crate::dispatch::on_app_thread;
use crate::lock::Locked;
use crate::sys;

/// By the address of the original, which is a constant of its module.
static TWINS: Mutex<BTreeMap<usize, &sys::spdk_bdev_fn_table>> = Mutex::new(BTreeMap::new());

#[track_caller]
pub(super) fn omit(descriptor: &Descriptor) -> Result<()> {
    on_app_thread(|| {
        if descriptor.is_closing.load(Acquire) {
            let message = format!("the bdev `{}` has been deleted", descriptor.name);
            return Err(Error::new(ErrorKind::Offline, message));
        }
        // SAFETY: the descriptor is open, and is closed only on this thread. Other reactors only read
        // the pointer, and either table serves them alike.
        let (slot, table) = unsafe {
            let bdev = sys::spdk_bdev_desc_get_bdev(descriptor.raw);
            let slot =
                AtomicPtr::<sys::spdk_bdev_fn_table>::from_ptr((&raw mut (*bdev).fn_table).cast());
            (slot, slot.load(Acquire).read())
        };
        if table.write_config_json.is_some() {
            let twin = sys::spdk_bdev_fn_table {
                write_config_json: None,
                ..table
            };
            let mut twins = TWINS.locked();
            let twin = twins
                .entry(slot.load(Acquire).addr())
                .or_insert_with(|| Box::leak(Box::new(twin)));
            slot.store(std::ptr::from_ref(*twin).cast_mut(), Release);
        }
        Ok(())
    })?
}
