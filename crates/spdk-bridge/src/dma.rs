//! Which memory a device may be given, and copies of the rest.
//!
//! Memory is fit if SPDK has it registered, which a map of SPDK's tells without a lock. `IoBuf`s are
//! made so: with huge pages they come from SPDK's heap, whose physical addresses hold, and without
//! them their regions are registered. SPDK's own memory enters the registry in turn, so that an RDMA
//! adapter knows the buffers of its targets.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::{io, slice};

use libc::iovec;
use rmi_block::block::{self, ErrorKind};
use rmi_io::raw::{Domain, Region, Registrar, Source};
use rmi_io::{Bufs, BufsMut, IoBuf};
use smallvec::SmallVec;

use crate::lock::Locked;
use crate::{Error, sys};

const REGISTERED: u64 = 1;
/// What the bdev layer passes to a child request.
const MOST_SEGMENTS: usize = 32;

static MAP: AtomicPtr<sys::spdk_mem_map> = AtomicPtr::new(ptr::null_mut());

/// SPDK's own memory.
static HEAP: Mutex<Vec<Region>> = Mutex::new(Vec::new());
/// Without huge pages the heap never changes after the start, and later news is of our own regions,
/// which comes under the registry's lock.
static FOLLOWS_HEAP: AtomicBool = AtomicBool::new(true);

/// # Safety
/// The arguments are those of one of SPDK's notifications.
unsafe fn follow_heap(start: NonNull<u8>, len: usize, has_come: bool) {
    let mut heap = HEAP.locked();
    let (first, end) = (start.addr().get(), start.addr().get() + len);
    heap.retain(|it| {
        it.start().addr().get() + it.size() <= first || end <= it.start().addr().get()
    });
    // SAFETY: SPDK tells of the memory again before it unmaps it, and no overlap is left.
    match has_come.then(|| unsafe { Region::foreign(start, len) }) {
        Some(Ok(region)) => heap.push(region),
        Some(Err(error)) => tracing::warn!("RDMA will copy some of SPDK's buffers: {error}"),
        None => {}
    }
}

unsafe extern "C" fn on_change(
    _: *mut c_void,
    map: *mut sys::spdk_mem_map,
    action: sys::spdk_mem_map_notify_action,
    start: *mut c_void,
    len: usize,
) -> c_int {
    let mark = if action == sys::SPDK_MEM_MAP_NOTIFY_REGISTER {
        REGISTERED
    } else {
        0
    };
    if let Some(start) = NonNull::new(start.cast()).filter(|_| FOLLOWS_HEAP.load(Relaxed)) {
        // SAFETY: this is the notification.
        unsafe { follow_heap(start, len, mark == REGISTERED) };
    }
    // SAFETY: SPDK passes the map that it is updating.
    unsafe { sys::spdk_mem_map_set_translation(map, start.addr() as u64, len as u64, mark) }
}

extern "C" fn are_alike(one: u64, other: u64) -> c_int {
    (one == other).into()
}

struct WithSpdk {
    /// With huge pages only SPDK's own heap is fit, since other memory's physical addresses may change.
    takes_any_memory: bool,
}

/// The keys of memory that SPDK had already, that has been registered here, and that it does not have.
const SPDKS_OWN: u64 = 0;
const ADDED: u64 = 1;
const UNFIT: u64 = 2;

static DOMAIN: OnceLock<Domain> = OnceLock::new();

impl Registrar for WithSpdk {
    fn register(&mut self, start: NonNull<u8>, len: usize) -> io::Result<u64> {
        if is_registered(NonNull::slice_from_raw_parts(start, len).as_ptr()) {
            return Ok(SPDKS_OWN);
        } else if !self.takes_any_memory {
            return Ok(UNFIT);
        }
        // SAFETY: the memory stays mapped until `unregister`.
        match unsafe { sys::spdk_mem_register(start.as_ptr().cast(), len) } {
            0 => Ok(ADDED),
            status => Err(io::Error::from_raw_os_error(-status)),
        }
    }

    fn unregister(&mut self, start: NonNull<u8>, len: usize, key: u64) {
        if key == ADDED {
            // SAFETY: it was registered, and no buffer is left in it.
            unsafe { sys::spdk_mem_unregister(start.as_ptr().cast(), len) };
        }
    }
}

fn allocate(len: usize, alignment: usize) -> Option<NonNull<u8>> {
    // SAFETY: the environment has been set up, and is never taken down.
    NonNull::new(unsafe { sys::spdk_dma_zmalloc(len, alignment, ptr::null_mut()) }.cast())
}

/// # Safety
/// `allocate` returned this, and nothing uses it any more.
unsafe fn free(start: NonNull<u8>) {
    // SAFETY: passed on from the caller.
    unsafe { sys::spdk_dma_free(start.as_ptr().cast()) };
}

pub(crate) fn install(has_huge_pages: bool) -> Result<(), Error> {
    let action = "register memory with SPDK";
    let hooks = sys::spdk_mem_map_ops {
        notify_cb: Some(on_change),
        are_contiguous: Some(are_alike),
    };
    // SAFETY: SPDK copies the hooks.
    let map = unsafe { sys::spdk_mem_map_alloc(0, &hooks, ptr::null_mut()) };
    MAP.store(
        NonNull::new(map)
            .ok_or_else(|| Error::start(action, "no memory"))?
            .as_ptr(),
        Release,
    );
    if has_huge_pages {
        // SAFETY: SPDK's heap gives zeroes of the size and the alignment that are asked for.
        unsafe { Source { allocate, free }.install() };
    } else {
        FOLLOWS_HEAP.store(false, Relaxed);
    }
    let domain = Domain::attach(WithSpdk {
        takes_any_memory: !has_huge_pages,
    });
    drop(DOMAIN.set(domain.map_err(|error| Error::start(action, error))?));
    Ok(())
}

#[inline]
fn is_registered(bytes: *const [u8]) -> bool {
    let (map, mut len) = (MAP.load(Acquire), bytes.len() as u64);
    // SAFETY: the map is never freed, and the address is only looked up.
    let look_up = |len| unsafe { sys::spdk_mem_map_translate(map, bytes.addr() as u64, len) };
    !map.is_null() && look_up(&mut len) == REGISTERED && len == bytes.len() as u64
}

/// What one device needs of memory, and how often it has not had it.
#[derive(Debug)]
pub(crate) struct Needs {
    /// Of each segment's address. It is a power of two.
    alignment: usize,
    bounces: AtomicU64,
}

pub(crate) type Segments = SmallVec<[iovec; 2]>;

/// Aligned, registered zeroes.
enum Bounce {
    Pooled(IoBuf),
    Heap(NonNull<u8>, usize),
}

impl Bounce {
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Pooled(buffer) => buffer,
            // SAFETY: the allocation has this many initialised bytes, and is ours.
            Self::Heap(start, len) => unsafe { slice::from_raw_parts_mut(start.as_ptr(), *len) },
        }
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        if let Self::Heap(start, _) = *self {
            // SAFETY: it came from `allocate`.
            unsafe { free(start) };
        }
    }
}

#[inline]
fn segment(bytes: *mut [u8]) -> iovec {
    iovec {
        iov_base: bytes.cast(),
        iov_len: bytes.len(),
    }
}

impl Needs {
    pub(crate) const fn new(alignment: usize) -> Self {
        Self {
            alignment,
            bounces: AtomicU64::new(0),
        }
    }

    pub(crate) fn bounces(&self) -> u64 {
        self.bounces.load(Relaxed)
    }

    #[inline]
    fn is_met_by(&self, bytes: &[u8]) -> bool {
        self.is_met_within(None, bytes)
    }

    /// Like [`is_met_by`](Self::is_met_by), and quicker for bytes whose `origin` is known.
    #[inline(always)]
    pub(crate) fn is_met_within(&self, origin: Option<&Region>, bytes: &[u8]) -> bool {
        let key = origin
            .zip(DOMAIN.get())
            .and_then(|(region, domain)| region.key(domain));
        bytes.as_ptr().addr() & (self.alignment - 1) == 0
            && (matches!(key, Some(SPDKS_OWN | ADDED)) || is_registered(bytes))
    }

    /// The length of `bufs` is a multiple of `unit`, and each segment's must be too.
    #[inline]
    fn are_met_by(&self, bufs: Bufs<'_>, unit: usize) -> bool {
        match bufs.as_slice() {
            Some(only) => self.is_met_by(only),
            None => bufs.iter().enumerate().all(|(index, bytes)| {
                index < MOST_SEGMENTS && bytes.len().is_multiple_of(unit) && self.is_met_by(bytes)
            }),
        }
    }

    #[cold]
    fn bounce(&self, len: usize) -> block::Result<Bounce> {
        self.bounces.fetch_add(1, Relaxed);
        // The pool may hold memory from before SPDK's start.
        let pooled = IoBuf::try_new(len)
            .ok()
            .filter(|buffer| self.is_met_by(buffer));
        let from_heap = || Some(Bounce::Heap(allocate(len, self.alignment.max(4096))?, len));
        pooled
            .map(Bounce::Pooled)
            .or_else(from_heap)
            .ok_or_else(|| {
                block::Error::new(
                    ErrorKind::Busy,
                    format!("SPDK has no {len} bytes for a bounce buffer"),
                )
            })
    }

    /// Gives `call` fit segments, each of whole `unit`s, that hold the bytes of `from`. They must
    /// only be read. `from` is not empty.
    #[inline]
    pub(crate) fn lend<R>(
        &self,
        from: Bufs<'_>,
        unit: usize,
        call: impl FnOnce(&mut [iovec]) -> block::Result<R>,
    ) -> block::Result<R> {
        if self.are_met_by(from, unit) {
            let mut segments = Segments::new();
            from.iter()
                .for_each(|bytes| segments.push(segment(ptr::from_ref(bytes).cast_mut())));
            return call(&mut segments);
        }
        let mut copy = self.bounce(from.len())?;
        from.copy_to_slice(copy.bytes());
        call(&mut [segment(copy.bytes())])
    }

    /// Like [`lend`](Self::lend), for segments to be filled.
    #[inline]
    pub(crate) fn lend_mut<R>(
        &self,
        mut into: BufsMut<'_>,
        unit: usize,
        call: impl FnOnce(&mut [iovec]) -> block::Result<R>,
    ) -> block::Result<R> {
        if self.are_met_by(into.as_bufs(), unit) {
            let mut segments = Segments::new();
            into.iter_mut()
                .for_each(|bytes| segments.push(segment(bytes)));
            return call(&mut segments);
        }
        let mut copy = self.bounce(into.len())?;
        call(&mut [segment(copy.bytes())]).inspect(|_| into.copy_from_slice(copy.bytes()))
    }
}
