//! Blocks of registered memory, in sizes that are powers of two.
//!
//! A region is cut into blocks of one size. A reactor keeps some free blocks to itself, and needs
//! no lock for those. The rest wait on shelves that all share, by region, so that a region whose
//! blocks have all come back can be unmapped.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::registry::{Region, UNIT};

pub(super) const SMALLEST: usize = 4096;
/// A larger block has a region of its own, which is not kept.
const LARGEST: usize = 32 << 20;
const SIZES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;

/// Of each size that is smaller than this.
const CACHED_BYTES: usize = UNIT;
/// In regions that are wholly free.
const MOST_SPARE_BYTES: usize = 64 << 20;

/// The sole right to some bytes of a region.
pub(super) struct Block {
    pub(super) region: Arc<Region>,
    pub(super) offset: usize,
    pub(super) size: usize,
}

fn index_of(size: usize) -> usize {
    (size / SMALLEST).ilog2() as usize
}

#[derive(Default)]
struct Cache([Vec<Block>; SIZES]);

impl Drop for Cache {
    fn drop(&mut self) {
        let blocks = self.0.iter_mut().flat_map(std::mem::take);
        blocks.for_each(shelve);
    }
}

std::thread_local!(static CACHE: RefCell<Cache> = RefCell::default());

/// Other OS threads have no cache, since there may be hundreds of them.
#[inline]
fn with_cache<R>(size: usize, f: impl FnOnce(&mut Vec<Block>) -> Option<R>) -> Option<R> {
    if size >= CACHED_BYTES || rmi_runtime::raw::waiting::is_os_thread() {
        return None;
    }
    let with = |cache: &RefCell<Cache>| f(&mut cache.borrow_mut().0[index_of(size)]);
    CACHE.try_with(with).ok()?
}

struct Shelves {
    /// By size, and then by the region's address. No list is empty.
    free: [BTreeMap<usize, Vec<Block>>; SIZES],
    spare_bytes: usize,
}

fn shelves() -> MutexGuard<'static, Shelves> {
    static SHELVES: Mutex<Shelves> = Mutex::new(Shelves {
        free: [const { BTreeMap::new() }; SIZES],
        spare_bytes: 0,
    });
    SHELVES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A block of at least `len` bytes, and whether it is known to hold only zeroes.
#[inline]
pub(super) fn take(len: usize) -> io::Result<(Block, bool)> {
    if len > LARGEST {
        let region = Arc::new(Region::map(len)?);
        let (offset, size) = (0, region.size());
        return Ok((
            Block {
                region,
                offset,
                size,
            },
            true,
        ));
    }
    let size = len.next_power_of_two().max(SMALLEST);
    match with_cache(size, Vec::pop).or_else(|| unshelve(size)) {
        Some(block) => Ok((block, false)),
        None => Ok((cut_new_region(size)?, true)),
    }
}

#[inline]
pub(super) fn give(block: Block) {
    let size = block.size;
    let mut block = Some(block).filter(|_| size <= LARGEST);
    with_cache(size, |cached| {
        (cached.len() * size < CACHED_BYTES).then(|| cached.extend(block.take()))
    });
    block.into_iter().for_each(shelve);
}

fn unshelve(size: usize) -> Option<Block> {
    let Shelves { free, spare_bytes } = &mut *shelves();
    let mut of_region = free[index_of(size)].first_entry()?;
    let free_bytes = of_region.get().len() * size;
    let block = of_region.get_mut().pop()?;
    if free_bytes == block.region.size() {
        *spare_bytes -= free_bytes;
    }
    if of_region.get().is_empty() {
        of_region.remove();
    }
    Some(block)
}

fn shelve(block: Block) {
    let (size, whole) = (block.size, block.region.size());
    let address = block.region.start().addr().get();
    let mut shelves = shelves();
    let of_region = shelves.free[index_of(size)].entry(address).or_default();
    of_region.push(block);
    if of_region.len() * size < whole {
        return;
    }
    if shelves.spare_bytes + whole <= MOST_SPARE_BYTES {
        shelves.spare_bytes += whole;
    } else {
        let unwanted = shelves.free[index_of(size)].remove(&address);
        drop(shelves);
        drop(unwanted);
    }
}

#[cold]
fn cut_new_region(size: usize) -> io::Result<Block> {
    let region = Arc::new(Region::map(size)?);
    let block = |offset| {
        let region = Arc::clone(&region);
        Block {
            region,
            offset,
            size,
        }
    };
    let offsets = (size..region.size()).step_by(size);
    let others: Vec<Block> = offsets.rev().map(block).collect();
    if !others.is_empty() {
        shelves().free[index_of(size)].insert(region.start().addr().get(), others);
    }
    Ok(block(0))
}
