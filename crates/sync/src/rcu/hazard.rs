//! Slots in which readers announce the versions that they are using (hazard pointers).
//!
//! Each OS thread owns whole cache lines of slots, and only it writes them. A slot belongs to a
//! guard and not to a reactor, so a reader that parks holds back one version and a reactor that
//! sleeps holds back none.

use std::cell::RefCell;
use std::collections::HashSet;
use std::panic::Location;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::{PoisonError, RwLock};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;
use rmi_runtime::raw::waiting::StaticRef;

const SLOTS_PER_BLOCK: usize = 8;

#[derive(Default)]
struct Entry {
    /// Of a version, or 0.
    address: AtomicUsize,
    /// Where its reader took it.
    taken_at: StaticRef<Location<'static>>,
}

/// Never freed, but passed on when its OS thread exits.
type Block = CachePadded<[Entry; SLOTS_PER_BLOCK]>;

static ALL: RwLock<Vec<&'static Block>> = RwLock::new(Vec::new());
static UNOWNED: SegQueue<&'static Block> = SegQueue::new();

#[derive(Default)]
struct Owned {
    blocks: Vec<&'static Block>,
    /// The slot last used, where the next search starts.
    cursor: usize,
}

impl Owned {
    #[inline]
    fn slot(&self, index: usize) -> Option<&'static Entry> {
        let block = self.blocks.get(index / SLOTS_PER_BLOCK)?;
        Some(&block[index % SLOTS_PER_BLOCK]).filter(|slot| slot.address.load(Relaxed) == 0)
    }

    #[inline]
    fn occupy(&mut self, address: usize) -> Slot {
        let slot = Slot(self.slot(self.cursor).unwrap_or_else(|| self.search()));
        slot.announce(address);
        slot
    }

    #[cold]
    fn search(&mut self) -> &'static Entry {
        loop {
            let slots = self.blocks.len() * SLOTS_PER_BLOCK;
            let mut order = (self.cursor..slots).chain(0..self.cursor);
            if let Some((index, slot)) = order.find_map(|at| Some((at, self.slot(at)?))) {
                self.cursor = index;
                return slot;
            }
            self.cursor = slots;
            let more = self.blocks.len().max(1);
            self.blocks.extend((0..more).map(|_| obtain_block()));
        }
    }
}

fn obtain_block() -> &'static Block {
    UNOWNED.pop().unwrap_or_else(|| {
        let block: &'static Block = Box::leak(Box::default());
        let mut all = ALL.write().unwrap_or_else(PoisonError::into_inner);
        all.push(block);
        block
    })
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.blocks.drain(..).for_each(|block| UNOWNED.push(block));
    }
}

/// An announcement, withdrawn on drop.
pub(super) struct Slot(&'static Entry);

impl Slot {
    #[inline]
    #[track_caller]
    pub(super) fn new(address: usize) -> Self {
        std::thread_local!(static OWNED: RefCell<Owned> = RefCell::default());
        let slot = OWNED
            .try_with(|owned| owned.borrow_mut().occupy(address))
            .unwrap_or_else(|_| Owned::default().occupy(address));
        slot.0.taken_at.set(Some(Location::caller()));
        slot
    }

    #[inline]
    pub(super) fn announce(&self, address: usize) {
        self.0.address.store(address, SeqCst);
    }
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        self.0.address.store(0, Release);
    }
}

/// Where a reader of the version at `address` took it.
pub(super) fn reader_of(address: usize) -> Option<&'static Location<'static>> {
    let all = ALL.read().unwrap_or_else(PoisonError::into_inner);
    let mut slots = all.iter().flat_map(|block| block.iter());
    let slot = slots.find(|slot| slot.address.load(SeqCst) == address)?;
    slot.taken_at.get()
}

/// Every address that is announced now.
pub(super) fn announced() -> HashSet<usize> {
    let all = ALL.read().unwrap_or_else(PoisonError::into_inner);
    let slots = all.iter().flat_map(|block| block.iter());
    let addresses = slots.map(|slot| slot.address.load(SeqCst));
    addresses.filter(|&address| address != 0).collect()
}
