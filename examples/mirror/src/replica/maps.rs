//! What a copy records about each region. A bit is on the disk before its region changes.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use crate::shape::Shape;

#[derive(Clone, PartialEq, Eq)]
pub struct Maps {
    /// The copies may differ here.
    pub dirty: FixedBitSet,
    /// Changed lately, so a crash may leave a block that disagrees with its checksum.
    pub writing: FixedBitSet,
    /// The other regions hold only zeroes.
    pub used: FixedBitSet,
}

impl Maps {
    pub fn new(shape: &Shape, used: FixedBitSet) -> Self {
        Self {
            dirty: shape.empty_map(),
            writing: shape.empty_map(),
            used,
        }
    }

    /// In the label's order.
    pub fn each(&self) -> [&FixedBitSet; 3] {
        [&self.dirty, &self.writing, &self.used]
    }

    pub fn mark(&mut self, regions: Range<usize>, has_data: bool) {
        self.dirty.insert_range(regions.clone());
        self.writing.insert_range(regions.clone());
        if has_data {
            self.used.insert_range(regions);
        }
    }

    pub fn is_marked(&self, regions: Range<usize>, has_data: bool) -> bool {
        let needed = &self.each()[..2 + usize::from(has_data)];
        needed
            .iter()
            .all(|map| map.contains_all_in_range(regions.clone()))
    }

    pub fn intersect_with(&mut self, other: &Self) {
        self.dirty.intersect_with(&other.dirty);
        self.writing.intersect_with(&other.writing);
        self.used.intersect_with(&other.used);
    }
}

/// A union that keeps the length of `map`, whatever a peer has sent.
pub fn add(map: &mut FixedBitSet, regions: &FixedBitSet) {
    let count = map.len();
    map.extend(regions.ones().take_while(|&region| region < count));
}
