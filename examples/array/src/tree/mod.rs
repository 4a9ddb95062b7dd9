//! A table of keys and values: the recent changes in memory, over a copy-on-write B-tree in the log.

mod merge;
mod page;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use lru::LruCache;
pub use merge::{Pages, merge};
use page::ENTRY_OVERHEAD;
pub use page::Page;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
use crate::log::Pointer;

/// What an entry of a `BTreeMap` and its allocation take, beside the value's bytes.
const CHANGE_MEMORY: usize = 72;
/// What a cached page takes, if its entries are short.
const PAGE_MEMORY: usize = 6500;

/// New values by key. An empty one removes its key.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Changes {
    values: BTreeMap<u64, Box<[u8]>>,
    #[serde(skip)]
    value_bytes: usize,
}

impl Changes {
    pub fn insert(&mut self, key: u64, value: Box<[u8]>) {
        self.value_bytes += value.len();
        self.value_bytes -= self.values.insert(key, value).map_or(0, |old| old.len());
    }

    pub fn extend(&mut self, others: &Self) {
        others
            .iter()
            .for_each(|(key, value)| self.insert(key, value.into()));
    }

    pub fn get(&self, key: u64) -> Option<&[u8]> {
        self.values.get(&key).map(|it| &**it)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.values.iter().map(|(key, value)| (*key, &**value))
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// At least their length in a frame, or in pages.
    pub fn stored_bytes(&self) -> usize {
        4 + self.values.len() * ENTRY_OVERHEAD + self.value_bytes
    }

    pub fn memory(&self) -> usize {
        self.values.len() * CHANGE_MEMORY + self.value_bytes
    }
}

/// What keeps a lookup from going on.
pub enum Stop {
    /// This page is not in memory.
    Missing(Pointer),
    Failed(Failure),
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// Pages that one caller has loaded, and that it keeps whatever the cache does.
pub type Loaded = Vec<(Pointer, Arc<Page>)>;

/// No method waits.
pub struct Tree {
    /// Since the last checkpoint began.
    pub recent: Changes,
    /// Those that a checkpoint is merging, or has failed to.
    pub merging: Option<Arc<Changes>>,
    pub top: Option<Pointer>,
    cache: LruCache<(u64, u64), Arc<Page>>,
}

impl Tree {
    pub fn new(top: Option<Pointer>, cache_bytes: usize) -> Self {
        let mut cache = LruCache::unbounded();
        cache.resize(NonZeroUsize::new(cache_bytes / PAGE_MEMORY).unwrap_or(NonZeroUsize::MIN));
        Self {
            recent: Changes::default(),
            merging: None,
            top,
            cache,
        }
    }

    /// Calls `read` with the key's value, which is empty if it has none.
    pub fn get<R>(
        &mut self,
        key: u64,
        loaded: &Loaded,
        read: impl FnOnce(&[u8]) -> R,
    ) -> Result<R, Stop> {
        if let Some(value) = self
            .recent
            .get(key)
            .or_else(|| self.merging.as_ref()?.get(key))
        {
            return Ok(read(value));
        }
        let mut next = self.top;
        while let Some(pointer) = next {
            let own = || loaded.iter().find(|it| it.0 == pointer).map(|it| &it.1);
            let page = self
                .cache
                .get(&(pointer.segment, pointer.offset))
                .or_else(own);
            let page = page.ok_or(Stop::Missing(pointer))?;
            next = match page.floor(key) {
                Some(index) if page.level > 0 => Some(page.child(index)?),
                Some(index) if page.keys()[index] == key => return Ok(read(page.value(index))),
                _ => None,
            };
        }
        Ok(read(&[]))
    }

    pub fn cached(&mut self, pointer: &Pointer) -> Option<Arc<Page>> {
        self.cache.get(&(pointer.segment, pointer.offset)).cloned()
    }

    pub fn cache(&mut self, pointer: &Pointer, page: Arc<Page>) {
        self.cache.put((pointer.segment, pointer.offset), page);
    }

    /// Lets the cache drop a page first, since a newer one has replaced it.
    pub fn demote(&mut self, pointer: &Pointer) {
        self.cache.demote(&(pointer.segment, pointer.offset));
    }

    /// Some keys as they are now, for reading without the lock.
    pub fn view(&self, keys: Range<u64>) -> View {
        let mut changes = Changes::default();
        for layer in self.merging.as_deref().into_iter().chain([&self.recent]) {
            layer
                .values
                .range(keys.clone())
                .for_each(|(key, value)| changes.insert(*key, value.clone()));
        }
        View {
            top: self.top,
            changes,
            keys,
        }
    }
}

pub struct View {
    top: Option<Pointer>,
    changes: Changes,
    keys: Range<u64>,
}

impl View {
    /// Calls `visit` with each entry, in no particular order. No checkpoint may end meanwhile.
    pub fn for_each(
        &self,
        mut load: impl FnMut(&Pointer) -> Result<Arc<Page>>,
        mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut unvisited = Vec::from_iter(self.top);
        while let Some(pointer) = unvisited.pop() {
            let page = load(&pointer)?;
            let from_first = page
                .keys()
                .iter()
                .enumerate()
                .skip(page.floor(self.keys.start).unwrap_or(0));
            for (index, &key) in from_first.take_while(|(_, key)| **key < self.keys.end) {
                if page.level > 0 {
                    unvisited.push(page.child(index)?);
                } else if self.keys.contains(&key) && self.changes.get(key).is_none() {
                    visit(key, page.value(index))?;
                }
            }
        }
        self.changes
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .try_for_each(|(key, value)| visit(key, value))
    }
}
