//! Each bdev's own copy of its module's table of functions, with ours in front of some.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};

use rmi_block::block::Durability;

use super::allocation::Volume;
use super::file::Syncer;
use super::stack::Node;
use super::{Io, drain, fua, lvol, origin, raid, relay};
use crate::lock::Locked;
use crate::{export, sys};

type Table = sys::spdk_bdev_fn_table;
type Submit = unsafe extern "C" fn(*mut sys::spdk_io_channel, Io);

/// Where a bdev's flushes go.
enum Route {
    Module,
    /// To a module that cuts a length to 32 bits, and for which 0 means the whole disk.
    Scsi,
    File(Syncer),
    /// To an lvol store's base, through the descriptor that the store has claimed it with.
    Store(*mut sys::spdk_bdev_desc, Arc<Volume>),
    /// To the bdevs that are below it at the time, of which it can do without this many.
    Members {
        spare: usize,
    },
    /// The device has no cache.
    Nowhere,
}

/// The bdev points at it from its adoption until its destruction.
#[repr(C)]
struct Shim {
    /// It is first, so that the bdev's pointer to its table leads here.
    table: UnsafeCell<Table>,
    submit: Submit,
    route: Route,
    /// Whether flushes are needed, and work.
    is_durable_on_flush: bool,
    original: *const Table,
    bdev: *mut sys::spdk_bdev,
}

struct Adopted(*mut Shim);

// SAFETY: only a bdev's destruction frees its shim, and no thread has a request for it then.
unsafe impl Send for Adopted {}

/// By the addresses of the bdev's context, which is all that its destructor gets, and of the bdev.
static SHIMS: Mutex<BTreeMap<(usize, usize), Adopted>> = Mutex::new(BTreeMap::new());

/// # Safety
/// The bdev lives during `'a`.
#[inline]
unsafe fn table_slot<'a>(bdev: *mut sys::spdk_bdev) -> &'a AtomicPtr<Table> {
    // SAFETY: SPDK only reads the pointer, in one load, and either table serves it alike.
    unsafe { AtomicPtr::from_ptr((&raw mut (*bdev).fn_table).cast()) }
}

/// The request that a module above needs to be durable before it completes, if `io` is that or a part
/// of it.
///
/// # Safety
/// `io` is being submitted to its module, on this thread.
#[inline]
pub(crate) unsafe fn modules_own_request(io: Io) -> Option<Io> {
    // SAFETY: both ask what this function asks.
    unsafe { lvol::stores_own_request(io).or_else(|| raid::rebuilds_request(io)) }
}

unsafe extern "C" fn on_submit(channel: *mut sys::spdk_io_channel, io: Io) {
    // SAFETY: SPDK found this function in a shim, which outlives its bdev's requests. It passes a
    // request that is in flight, on that request's thread.
    unsafe {
        let shim = &*table_slot((*io).bdev).load(Acquire).cast::<Shim>();
        match u32::from((*io).type_) {
            sys::SPDK_BDEV_IO_TYPE_READ => {}
            sys::SPDK_BDEV_IO_TYPE_FLUSH => return flush(shim, channel, io),
            kind => {
                let modules = || shim.is_durable_on_flush.then(|| modules_own_request(io))?;
                if let Some(forced) = origin::forced_request(io).or_else(modules) {
                    fua::flush_after(forced);
                }
                if let Route::Store(_, volume) = &shim.route {
                    if volume.may_change_the_map(io) {
                        return volume.submit(channel, io);
                    }
                    if kind == sys::SPDK_BDEV_IO_TYPE_WRITE_ZEROES {
                        return lvol::passing_zeroes_on(|| (shim.submit)(channel, io));
                    }
                }
            }
        }
        (shim.submit)(channel, io);
    }
}

/// # Safety
/// The request is a flush that was submitted to the shim's bdev on this thread.
#[inline(never)]
unsafe fn flush(shim: &Shim, channel: *mut sys::spdk_io_channel, io: Io) {
    // SAFETY: the request is ours until it is completed or passed on. A base's descriptor is closed
    // only after the bdevs above it have gone.
    unsafe {
        match &shim.route {
            Route::Module | Route::Scsi => {
                // SPDK's SCSI layer cuts the length to 32 bits, and a raid flushes only the members
                // that the range touches.
                (*io).u.bdev.offset_blocks = 0;
                (*io).u.bdev.num_blocks = match shim.route {
                    Route::Scsi => 0,
                    _ => (*shim.bdev).blockcnt,
                };
                (shim.submit)(channel, io);
            }
            Route::File(syncer) => syncer.flush(io),
            &Route::Store(base, _) => {
                drain::after_earlier_writes(io, move || flush_store(io, base));
            }
            Route::Members { spare } => relay::flush_members(io, *spare),
            Route::Nowhere => sys::spdk_bdev_io_complete(io, sys::SPDK_BDEV_IO_STATUS_SUCCESS),
        }
    }
}

/// A file is synced without a second request, of which SPDK may have none left.
///
/// # Safety
/// `io` is a flush of an lvol on this thread, and `base` is its store's descriptor.
unsafe fn flush_store(io: Io, base: *mut sys::spdk_bdev_desc) {
    // SAFETY: a base is adopted before the bdevs above it, and outlives their requests.
    unsafe {
        let shim = &*table_slot(sys::spdk_bdev_desc_get_bdev(base))
            .load(Acquire)
            .cast::<Shim>();
        match &shim.route {
            Route::File(syncer) => syncer.flush(io),
            _ => relay::flush_base(io, base),
        }
    }
}

/// Gives the bdev its own table back, since a raid registers the same structure again.
unsafe extern "C" fn on_destruct(context: *mut c_void) -> c_int {
    let mut shims = SHIMS.locked();
    let key = shims
        .range((context.addr(), 0)..=(context.addr(), usize::MAX))
        // SAFETY: a listed shim's bdev has not been destroyed.
        .find(|(_, it)| unsafe { (*(*it.0).bdev).internal.status } != sys::SPDK_BDEV_STATUS_READY)
        .map(|(key, _)| *key);
    let adopted = key.and_then(|key| shims.remove(&key));
    drop(shims);
    // SAFETY: the pointer is from `Box::into_raw`, the bdev's channels have gone, and SPDK does not
    // look at the table after this call. The original is a constant of the module.
    unsafe {
        let shim = Box::from_raw(adopted.expect("only a shim leads here").0);
        table_slot(shim.bdev).store(shim.original.cast_mut(), Release);
        (*shim.original).destruct.map_or(0, |it| it(context))
    }
}

/// The descriptor with which an lvol store has claimed `base`.
fn store_descriptor(base: Node) -> Option<*mut sys::spdk_bdev_desc> {
    // SAFETY: claims change on this thread, and this kind has exactly one entry.
    unsafe {
        let internal = &raw const (*base.raw()).internal;
        if (*internal).claim_type != sys::SPDK_BDEV_CLAIM_READ_MANY_WRITE_ONE {
            return None;
        }
        let descriptor = (*internal).claim.v2.claims.tqh_first.as_ref()?.desc;
        (!descriptor.is_null()).then_some(descriptor)
    }
}

/// `None` if the bdev's flushes cannot reach the medium.
fn route(node: Node, bases: &[Node], is_new: bool) -> Option<Route> {
    let own = node.takes_flushes().then_some(Route::Module);
    if !bases.iter().all(|base| base.takes_flushes()) {
        return None;
    }
    match node.module() {
        // The aio module does flush, but holds its reactor up meanwhile and forgets a failure.
        "aio" | "uring" => {
            let path = node.details()["filename"].as_str().map(str::to_owned)?;
            match Syncer::open(node.name(), &path, is_new) {
                Ok(syncer) => Some(Route::File(syncer)),
                Err(_) if own.is_some() => own,
                Err(error) => {
                    tracing::error!("the bdev `{}` cannot flush {path}: {error}", node.name());
                    None
                }
            }
        }
        "iscsi" => Some(Route::Scsi),
        _ if own.is_some() => own,
        "lvol" => store_descriptor(*bases.first()?).map(|it| Route::Store(it, Volume::new(it))),
        "raid" if node.details()["raid_level"] == "raid5f" => Some(Route::Members { spare: 1 }),
        "bdev_zoned_block" => Some(Route::Members { spare: 0 }),
        // These pass a flush on, but asked their bases before those took any.
        "crypto" | "delay" | "error" | "gpt" | "opal" | "passthru" | "raid" | "split" => {
            Some(Route::Module)
        }
        // Virtio defines a disk that offers no flush as writing through.
        "virtio_blk" => Some(Route::Nowhere),
        _ => None,
    }
}

/// Returns the bdev's shim, which it makes if there is none. `is_new` says that the bdev is being
/// registered.
fn adopt(node: Node, is_new: bool) -> *mut Shim {
    let bdev = node.raw();
    // SAFETY: the bdev is registered, and its context is constant.
    let key = (unsafe { (*bdev).ctxt }.addr(), bdev.addr());
    if let Some(adopted) = SHIMS.locked().get(&key) {
        return adopted.0;
    }
    let bases = node.bases();
    for &base in &bases {
        adopt(base, false);
    }
    let route = route(node, &bases, is_new);
    let takes_flushes = route.is_some();
    let durability = node.durability_if(takes_flushes);
    // Our own devices take FUA as it is, and the others here have nothing to flush.
    let is_left_alone = match node.module() {
        "rmi" | "malloc" | "null" => true,
        "nvme" => !node.has_write_cache(),
        _ => !takes_flushes && durability == Ok(Durability::Volatile),
    };
    // A SCSI initiator sends no flush unless the disk reports a cache. A raid can get new members.
    let has_cache = !node.is_stacked()
        || node.module() == "raid"
        || bases.iter().any(|base| base.has_write_cache());
    let is_durable_on_flush = durability == Ok(Durability::OnFlush);
    // SAFETY: the table is a constant of the module. Other threads read the bdev's fields in single
    // loads, and the shim is in place before the bit that lets flushes reach it.
    unsafe {
        let original = table_slot(bdev).load(Relaxed).cast_const();
        let submit = (*original).submit_request.expect("every bdev has this");
        let shim = Box::into_raw(Box::new(Shim {
            table: UnsafeCell::new(Table {
                destruct: Some(on_destruct),
                submit_request: Some(if is_left_alone { submit } else { on_submit }),
                ..*original
            }),
            submit,
            route: route.unwrap_or(Route::Module),
            is_durable_on_flush,
            original,
            bdev,
        }));
        SHIMS.locked().insert(key, Adopted(shim));
        table_slot(bdev).store(shim.cast(), Release);
        if takes_flushes && !is_left_alone {
            AtomicU32::from_ptr(&raw mut (*bdev).io_type_supported)
                .fetch_or(1 << sys::SPDK_BDEV_IO_TYPE_FLUSH, Release);
            AtomicU32::from_ptr((&raw mut (*bdev).write_cache).cast())
                .fetch_or(has_cache.into(), Relaxed);
        }
        shim
    }
}

/// `None` unless the bdev is an lvol.
pub(super) fn volume_of(node: Node) -> Option<Arc<Volume>> {
    // SAFETY: a node's bdev is registered, and so is not being destroyed.
    match unsafe { &(*adopt(node, false)).route } {
        Route::Store(_, volume) => Some(Arc::clone(volume)),
        _ => None,
    }
}

/// Our module's `examine_config`. It runs before any other module sees a new bdev.
pub(crate) unsafe extern "C" fn on_examine(bdev: *mut sys::spdk_bdev) {
    // SAFETY: SPDK calls this on the app thread, with a bdev that it has open.
    unsafe {
        // Without automatic examination, this is a `bdev_examine` at some later time.
        let mut options = sys::spdk_bdev_opts::default();
        sys::spdk_bdev_get_opts(&mut options, size_of::<sys::spdk_bdev_opts>());
        adopt(Node::new(bdev), options.bdev_auto_examine);
        sys::spdk_bdev_module_examine_done(export::module());
    }
}

/// Adopts the bdevs that SPDK has not had examined, as with `bdev_auto_examine` off.
///
/// # Safety
/// The caller is the app thread, and the bdev layer is running.
pub(crate) unsafe fn adopt_all() {
    // SAFETY: only the app thread adds bdevs to the list, and removes them.
    unsafe {
        let mut bdev = sys::spdk_bdev_first();
        while !bdev.is_null() {
            if (*bdev).internal.status == sys::SPDK_BDEV_STATUS_READY {
                adopt(Node::new(bdev), false);
            }
            bdev = sys::spdk_bdev_next(bdev);
        }
    }
}

/// SPDK has no switch for this, so the bdev's table loses the function that saves it.
///
/// # Safety
/// The caller is the app thread, and has the bdev open.
pub(crate) unsafe fn omit_from_saved_config(bdev: *mut sys::spdk_bdev) {
    // SAFETY: only the app thread reads this entry.
    unsafe { (*(*adopt(Node::new(bdev), false)).table.get()).write_config_json = None };
}
