//! Merging changes into the B-tree, in one pass from left to right.
//!
//! The pass takes apart each page that has a change, and keeps the others as they are. What it takes out goes to a
//! [`Builder`], which cuts it into new pages.

use std::sync::Arc;

use super::Changes;
use super::page::{CAPACITY, ENTRY_OVERHEAD, Page};
use crate::failure::{Result, encode};
use crate::log::Pointer;

/// Where the tree's pages are kept.
pub trait Pages {
    fn load(&mut self, pointer: &Pointer) -> Result<Arc<Page>>;
    /// Says that these are about to be loaded.
    fn prefetch(&mut self, pointers: &[Pointer]);
    fn store(&mut self, bytes: &[u8]) -> Result<Pointer>;
    /// The new tree does not have this page.
    fn release(&mut self, pointer: &Pointer);
    /// Whether this page of this level must be rewritten even if it has no change.
    fn must_move(&self, pointer: &Pointer, level: u8) -> bool;
}

type Change<'a> = (u64, &'a [u8]);

/// Returns the new top page, or `None` for an empty tree.
pub fn merge(
    pages: &mut impl Pages,
    top: Option<Pointer>,
    changes: &Changes,
) -> Result<Option<Pointer>> {
    let (mut builder, changes) = (
        Builder {
            pages,
            levels: Vec::new(),
        },
        Vec::from_iter(changes.iter()),
    );
    match top {
        Some(top) => builder.take_apart(&top, &changes)?,
        None => changes
            .iter()
            .try_for_each(|&(key, value)| builder.push(0, key, value))?,
    }
    builder.finish()
}

/// The entries of one level that are not in a page yet.
#[derive(Default)]
struct Level {
    entries: Vec<(u64, Vec<u8>)>,
    bytes: usize,
}

struct Builder<'a, P> {
    pages: &'a mut P,
    levels: Vec<Level>,
}

impl<P: Pages> Builder<'_, P> {
    fn take_apart(&mut self, pointer: &Pointer, changes: &[Change<'_>]) -> Result<()> {
        let page = self.pages.load(pointer)?;
        self.pages.release(pointer);
        match page.level {
            0 => self.merge_leaf(&page, changes),
            _ => self.merge_children(&page, changes),
        }
    }

    fn merge_leaf(&mut self, page: &Page, changes: &[Change<'_>]) -> Result<()> {
        let mut changes = changes.iter().peekable();
        for (index, &key) in page.keys().iter().enumerate() {
            while let Some(&(key, value)) = changes.next_if(|it| it.0 < key) {
                self.push(0, key, value)?;
            }
            self.push(
                0,
                key,
                changes
                    .next_if(|it| it.0 == key)
                    .map_or(page.value(index), |it| it.1),
            )?;
        }
        changes.try_for_each(|&(key, value)| self.push(0, key, value))
    }

    fn merge_children(&mut self, page: &Page, mut changes: &[Change<'_>]) -> Result<()> {
        let (level, mut children) = (usize::from(page.level), Vec::new());
        for index in 0..page.keys().len() {
            let (next, own) = (page.keys().get(index + 1), page.child(index)?);
            let its_changes;
            (its_changes, changes) = changes
                .split_at(changes.partition_point(|it| next.is_none_or(|next| it.0 < *next)));
            children.push((
                own,
                its_changes,
                !its_changes.is_empty() || self.pages.must_move(&own, page.level - 1),
            ));
        }
        self.pages.prefetch(&Vec::from_iter(
            children.iter().filter(|it| it.2).map(|it| it.0),
        ));
        for (index, (child, changes, has_changed)) in children.into_iter().enumerate() {
            // What would make a nearly empty page joins its neighbour.
            let is_scant = |it: &Level| (1..CAPACITY / 4).contains(&it.bytes);
            if has_changed || self.levels.get(level - 1).is_some_and(is_scant) {
                self.take_apart(&child, changes)?;
            } else {
                (0..level).try_for_each(|below| self.empty(below))?;
                self.push(level, page.keys()[index], page.value(index))?;
            }
        }
        Ok(())
    }

    /// An empty value is left out.
    fn push(&mut self, level: usize, key: u64, value: &[u8]) -> Result<()> {
        if value.is_empty() {
            return Ok(());
        }
        self.levels
            .resize_with(self.levels.len().max(level + 1), Level::default);
        self.levels[level].entries.push((key, value.to_vec()));
        self.levels[level].bytes += ENTRY_OVERHEAD + value.len();
        // A page's worth is held back, so that the last two pages can share evenly.
        match self.levels[level].bytes >= 2 * CAPACITY {
            true => self.write_page(level, CAPACITY),
            false => Ok(()),
        }
    }

    /// Writes all that a level has.
    fn empty(&mut self, level: usize) -> Result<()> {
        while let Some(bytes) = self
            .levels
            .get(level)
            .map(|it| it.bytes)
            .filter(|&it| it > 0)
        {
            self.write_page(level, bytes.div_ceil(bytes.div_ceil(CAPACITY)))?;
        }
        Ok(())
    }

    /// Makes a page of the level's first entries. It stops once it has `wanted` bytes, or before it would overflow.
    fn write_page(&mut self, level: usize, wanted: usize) -> Result<()> {
        let (Level { entries, bytes }, mut taken) = (&mut self.levels[level], 0);
        let fits = |(_, value): &&(u64, Vec<u8>)| {
            let is_taken = taken < wanted && taken + ENTRY_OVERHEAD + value.len() <= CAPACITY;
            taken += if is_taken {
                ENTRY_OVERHEAD + value.len()
            } else {
                0
            };
            is_taken
        };
        let count = entries.iter().take_while(fits).count();
        let (first_key, pointer) = (
            entries[0].0,
            self.pages
                .store(&Page::encode(level as u8, &entries[..count]))?,
        );
        entries.drain(..count);
        *bytes -= taken;
        self.push(level + 1, first_key, &encode(&pointer))
    }

    fn finish(mut self) -> Result<Option<Pointer>> {
        for level in 0.. {
            let is_top = level + 1 >= self.levels.len();
            match self.levels.get(level).map(|it| &it.entries[..]) {
                Some([(_, top)]) if is_top && level > 0 => {
                    return Ok(Some(postcard::from_bytes(top)?));
                }
                Some(_) => self.empty(level)?,
                None => break,
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::tree::{Stop, Tree};

    #[derive(Default)]
    struct Memory {
        pages: BTreeMap<u64, Arc<Page>>,
        stored: u64,
    }

    impl Pages for Memory {
        fn load(&mut self, pointer: &Pointer) -> Result<Arc<Page>> {
            Ok(Arc::clone(&self.pages[&pointer.offset]))
        }

        fn prefetch(&mut self, _: &[Pointer]) {}

        fn store(&mut self, bytes: &[u8]) -> Result<Pointer> {
            assert!(bytes.len() <= crate::shape::PAGE);
            self.stored += 1;
            self.pages
                .insert(self.stored, Arc::new(Page::decode(bytes)?));
            Ok(Pointer {
                segment: 0,
                offset: self.stored,
                len: 0,
                rows_into_frame: 0,
                checksum: [0; 4],
            })
        }

        fn release(&mut self, pointer: &Pointer) {
            self.pages.remove(&pointer.offset).unwrap();
        }

        fn must_move(&self, _: &Pointer, _: u8) -> bool {
            false
        }
    }

    #[test]
    fn a_tree_grows_and_shrinks_as_a_map_does_and_leaks_no_page() {
        let _limit = rmi_testkit::time_limit();
        let (mut random, mut memory) = (fastrand::Rng::with_seed(1), Memory::default());
        let (mut tree, mut model) = (Tree::new(None, 0), BTreeMap::<u64, Box<[u8]>>::new());
        for round in 0..=40 {
            let mut changes = Changes::default();
            for _ in 0..if round < 20 { [3, 2000][round % 2] } else { 0 } {
                changes.insert(
                    random.u64(..) >> random.u32(..64),
                    vec![round as u8; random.usize(1..340)].into(),
                );
            }
            let is_removed =
                |_: &&u64| round == 40 || random.u32(..100) < if round < 20 { 1 } else { 30 };
            model
                .keys()
                .filter(is_removed)
                .for_each(|key| changes.insert(*key, [].into()));
            tree.top = merge(&mut memory, tree.top, &changes).unwrap();
            model.extend(changes.values);
            model.retain(|_, value| !value.is_empty());

            let (mut found, mut visited) = (BTreeMap::new(), 0);
            let load = |pointer: &Pointer| memory.load(pointer).inspect(|_| visited += 1);
            tree.view(0..u64::MAX)
                .for_each(load, |key, value| {
                    found.insert(key, Box::from(value));
                    Ok(())
                })
                .unwrap();
            let bytes: usize = model.values().map(|it| it.len() + ENTRY_OVERHEAD).sum();
            assert!(
                found == model
                    && visited == memory.pages.len()
                    && visited <= 3 * bytes.div_ceil(CAPACITY)
            );
            for (key, value) in model.iter().step_by(97) {
                let mut loaded = Vec::new();
                while let Err(Stop::Missing(at)) =
                    tree.get(*key, &loaded, |it| assert_eq!(it, &**value))
                {
                    loaded.push((at, memory.load(&at).unwrap()));
                }
            }
        }
        assert_eq!(tree.top, None);
    }
}
