//! The registry of I/O memory.
//!
//! A device that reaches memory by itself must be told of it first: SPDK maps it for DMA, and an
//! RDMA adapter gives it a key. Each such user attaches a [`Domain`], and the registry then keeps
//! every [`Region`] registered in every domain, whichever came first. So one buffer serves them
//! all, and a request finds its key with one load.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::mm::{self, MapFlags, ProtFlags};

/// The alignment of the regions that are mapped here, and the unit of their sizes. SPDK registers
/// memory in such units.
pub(super) const UNIT: usize = 2 << 20;

const MOST_DOMAINS: usize = 32;
const NO_KEY: u64 = u64::MAX;

/// Tells one kind of device about memory.
///
/// It is called under the registry's lock, on any OS thread and in scheduler context. So it must
/// not park, and must neither make nor drop buffers, regions or domains.
pub trait Registrar: Send + 'static {
    /// Registers the memory, and returns any key but `u64::MAX`.
    fn register(&mut self, start: NonNull<u8>, len: usize) -> io::Result<u64>;

    /// Undoes one call of `register`. The memory is still mapped.
    fn unregister(&mut self, start: NonNull<u8>, len: usize, key: u64);
}

struct Record {
    start: NonNull<u8>,
    len: usize,
    /// By the domains' slots.
    keys: [AtomicU64; MOST_DOMAINS],
}

// SAFETY: a record never reads or writes the memory that it describes.
unsafe impl Send for Record {}
// SAFETY: a shared record gives only an address, a length and atomic keys.
unsafe impl Sync for Record {}

impl Record {
    fn register(&self, slot: usize, registrar: &mut dyn Registrar) -> io::Result<()> {
        let key = registrar.register(self.start, self.len)?;
        self.keys[slot].store(key, Release);
        Ok(())
    }

    fn unregister(&self, slot: usize, registrar: &mut dyn Registrar) {
        if let Some(key) = self.key(slot) {
            self.keys[slot].store(NO_KEY, Release);
            registrar.unregister(self.start, self.len, key);
        }
    }

    fn holds(&self, bytes: &[u8]) -> bool {
        let offset = bytes.as_ptr().addr().checked_sub(self.start.addr().get());
        offset.is_some_and(|offset| offset + bytes.len() <= self.len)
    }

    #[inline]
    fn key(&self, slot: usize) -> Option<u64> {
        Some(self.keys[slot % MOST_DOMAINS].load(Acquire)).filter(|&key| key != NO_KEY)
    }
}

struct Registry {
    registrars: BTreeMap<usize, Box<dyn Registrar>>,
    /// By whether they are foreign, and then by address. A source's regions lie inside foreign ones.
    records: BTreeMap<(bool, usize), Arc<Record>>,
}

/// Counts the regions that have left, which is when the caches below go stale.
static DEPARTURES: AtomicU64 = AtomicU64::new(0);
const MOST_CACHED: usize = 8;

/// How many regions have been dropped. While that stays the same, so do the pages of every region.
pub fn departures() -> u64 {
    DEPARTURES.load(Acquire)
}

std::thread_local! {
    /// The regions that `find_key` has found on this OS thread, and `DEPARTURES` at that time.
    static FOUND: RefCell<(Vec<Arc<Record>>, u64)> = const { RefCell::new((Vec::new(), 0)) };
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
        registrars: BTreeMap::new(),
        records: BTreeMap::new(),
    });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Memory for new regions that is better than an anonymous mapping, such as huge pages.
#[derive(Clone, Copy)]
pub struct Source {
    /// Takes the size and the alignment. After `None`, the region is an anonymous mapping.
    pub allocate: fn(usize, usize) -> Option<NonNull<u8>>,
    /// Takes what `allocate` returned.
    pub free: unsafe fn(NonNull<u8>),
}

static SOURCE: OnceLock<Source> = OnceLock::new();

impl Source {
    /// Serves all later regions, unless another source does already.
    ///
    /// # Safety
    /// `allocate` returns zeroes of that size and alignment, which are the caller's until `free`.
    pub unsafe fn install(self) {
        let _ = SOURCE.set(self);
    }
}

enum Owner {
    Kernel,
    Source(&'static Source),
    Foreign,
}

/// Memory that is registered in every domain until this is dropped.
pub struct Region {
    record: Arc<Record>,
    owner: Owner,
}

impl Region {
    /// Maps at least `len` bytes of zeroes.
    pub(super) fn map(len: usize) -> io::Result<Self> {
        let len = len.checked_next_multiple_of(UNIT);
        let len = len.filter(|&len| len <= isize::MAX as usize - UNIT);
        let len = len.ok_or(io::ErrorKind::OutOfMemory)?;
        if let Some(source) = SOURCE.get()
            && let Some(start) = (source.allocate)(len, UNIT)
        {
            return Self::enter(start, len, Owner::Source(source));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and only its own two ends are unmapped, to align it.
        let start = unsafe {
            let mapped =
                mm::mmap_anonymous(ptr::null_mut(), len + UNIT, access, MapFlags::PRIVATE)?;
            let before = mapped.addr().wrapping_neg() % UNIT;
            let start = mapped.byte_add(before);
            // An empty end is refused, and any other failure only wastes address space.
            let _ = mm::munmap(mapped, before);
            let _ = mm::munmap(start.byte_add(len), UNIT - before);
            NonNull::new_unchecked(start.cast())
        };
        Self::enter(start, len, Owner::Kernel)
    }

    /// Enters memory that something else owns, such as SPDK's heap.
    ///
    /// # Safety
    /// The memory stays mapped until the region is dropped, and overlaps no other foreign region.
    pub unsafe fn foreign(start: NonNull<u8>, len: usize) -> io::Result<Self> {
        Self::enter(start, len, Owner::Foreign)
    }

    fn enter(start: NonNull<u8>, len: usize, owner: Owner) -> io::Result<Self> {
        let keys = [const { AtomicU64::new(NO_KEY) }; MOST_DOMAINS];
        let record = Arc::new(Record { start, len, keys });
        // On failure this is dropped after the lock, and undoes what was done.
        let region = Self { record, owner };
        let mut registry = registry();
        for (&slot, registrar) in &mut registry.registrars {
            region.record.register(slot, &mut **registrar)?;
        }
        let record = Arc::clone(&region.record);
        registry.records.insert(region.place(), record);
        Ok(region)
    }

    fn place(&self) -> (bool, usize) {
        (
            matches!(self.owner, Owner::Foreign),
            self.start().addr().get(),
        )
    }

    /// The first byte.
    pub fn start(&self) -> NonNull<u8> {
        self.record.start
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.record.len
    }

    /// The region's key in `domain`. Takes no lock.
    #[inline]
    pub fn key(&self, domain: &Domain) -> Option<u64> {
        self.record.key(domain.slot)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.records.remove(&self.place());
        DEPARTURES.fetch_add(1, Release);
        for (&slot, registrar) in &mut registry.registrars {
            self.record.unregister(slot, &mut **registrar);
        }
        drop(registry);
        // SAFETY: `map` got this from its owner, and whatever points into it keeps the region alive.
        unsafe {
            match self.owner {
                Owner::Kernel => drop(mm::munmap(self.start().as_ptr().cast(), self.size())),
                Owner::Source(source) => (source.free)(self.start()),
                Owner::Foreign => {}
            }
        }
    }
}

/// A [`Registrar`] that hears of every region until this is dropped.
#[derive(Debug)]
pub struct Domain {
    slot: usize,
}

impl Domain {
    /// Registers every region, or else none.
    pub fn attach(registrar: impl Registrar) -> io::Result<Self> {
        let mut registrar = Box::new(registrar);
        let mut registry = registry();
        let is_free = |slot: &usize| !registry.registrars.contains_key(slot);
        let slot = (0..MOST_DOMAINS).find(is_free).ok_or_else(|| {
            io::Error::other(format!(
                "I/O memory is already registered with {MOST_DOMAINS} devices, which is the most"
            ))
        })?;
        let records = || registry.records.values();
        if let Err(error) = records().try_for_each(|of| of.register(slot, &mut *registrar)) {
            records().for_each(|of| of.unregister(slot, &mut *registrar));
            return Err(error);
        }
        registry.registrars.insert(slot, registrar);
        Ok(Self { slot })
    }

    /// The key of a region that holds all of `bytes`, for memory of unknown origin. Takes no lock
    /// if that is one of the last few that this OS thread has found.
    pub fn find_key(&self, bytes: &[u8]) -> Option<u64> {
        let find = |found: &RefCell<(Vec<Arc<Record>>, u64)>| {
            let ((records, seen), departures) =
                (&mut *found.borrow_mut(), DEPARTURES.load(Acquire));
            if std::mem::replace(seen, departures) != departures {
                records.clear();
            }
            if let Some(record) = records.iter().find(|record| record.holds(bytes)) {
                return record.key(self.slot);
            }
            let (registry, address) = (registry(), bytes.as_ptr().addr());
            let nearest = |kind| {
                registry
                    .records
                    .range((kind, 0)..=(kind, address))
                    .next_back()
            };
            let (_, record) = [true, false]
                .into_iter()
                .filter_map(nearest)
                .find(|(_, it)| it.holds(bytes))?;
            records.truncate(MOST_CACHED - 1);
            records.insert(0, Arc::clone(record));
            record.key(self.slot)
        };
        FOUND.try_with(find).ok()?
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        let mut registry = registry();
        if let Some(mut registrar) = registry.registrars.remove(&self.slot) {
            let records = registry.records.values();
            records.for_each(|of| of.unregister(self.slot, &mut *registrar));
            drop(registry);
        }
    }
}
