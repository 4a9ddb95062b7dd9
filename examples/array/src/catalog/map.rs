//! A volume's map from places to blocks. It is a radix tree, whose nodes the volume may share with others.

use std::ops::Range;

use super::{GARBAGE, Id, NODES, SHARES, Step, Tx, Volume};

pub const FANOUT: usize = 32;
const FANOUT_BITS: u8 = 5;

/// The places under one child of a node of this level. The children of level 0 are blocks.
pub(super) fn span(level: u8) -> u64 {
    1 << (FANOUT_BITS * level)
}

fn slot(place: u64, level: u8) -> usize {
    (place / span(level)) as usize % FANOUT
}

/// What a map has at one place, and after it.
pub enum Found {
    /// No block, up to this place.
    Hole { end: u64 },
    /// The blocks of the bottom node, from that place on.
    Blocks(Vec<Id>),
}

impl Tx<'_> {
    pub fn find(&mut self, volume: &Volume, place: u64) -> Step<Found> {
        let (mut id, mut level) = (volume.top, volume.top_level);
        while id != 0 {
            let children = self.follow(&NODES, id)?;
            if level == 0 {
                return Ok(Found::Blocks(children[slot(place, 0)..].to_vec()));
            }
            (id, level) = (children[slot(place, level)], level - 1);
        }
        Ok(Found::Hole {
            end: (place + 1).next_multiple_of(span(level + 1)),
        })
    }

    /// The block at a place, or 0.
    pub fn block_at(&mut self, volume: &Volume, place: u64) -> Step<Id> {
        Ok(match self.find(volume, place)? {
            Found::Hole { .. } => 0,
            Found::Blocks(ids) => ids[0],
        })
    }

    /// Gives a reference to `block` to one place, or empties some places of one bottom node if that is 0.
    pub fn set(&mut self, volume: &mut Volume, places: Range<u64>, block: Id) -> Step<()> {
        debug_assert!(places.start / FANOUT as u64 == (places.end - 1) / FANOUT as u64);
        let mut released = Vec::new();
        let mut edit = |children: &mut [Id; FANOUT]| {
            let old = places
                .clone()
                .map(|place| std::mem::replace(&mut children[slot(place, 0)], block));
            released.extend(old.filter(|&id| id != 0));
        };
        volume.top = self.edit(volume.top, volume.top_level, places.start, &mut edit)?;
        let change = i64::from(block != 0) - released.len() as i64;
        volume.mapped = volume.mapped.wrapping_add_signed(change);
        self.totals.mapped = self.totals.mapped.wrapping_add_signed(change);
        released
            .into_iter()
            .try_for_each(|id| self.release_block(id))
    }

    /// Changes the bottom node of `place` under the node `id`, and returns the node that now stands for that.
    fn edit(
        &mut self,
        id: Id,
        level: u8,
        place: u64,
        change: &mut dyn FnMut(&mut [Id; FANOUT]),
    ) -> Step<Id> {
        let (own, before) = self.make_own(id, level)?;
        let mut children = before;
        match level {
            0 => change(&mut children),
            _ => {
                children[slot(place, level)] =
                    self.edit(children[slot(place, level)], level - 1, place, change)?
            }
        }
        if children == [0; FANOUT] {
            self.remove_node(own);
            return Ok(0);
        } else if own != id || children != before {
            self.put(&NODES, own, &children);
        }
        Ok(own)
    }

    /// Trades the caller's reference to a node, if any, for a node with the same children that nobody else has.
    fn make_own(&mut self, id: Id, level: u8) -> Step<(Id, [Id; FANOUT])> {
        let children = if id == 0 {
            [0; FANOUT]
        } else {
            self.follow(&NODES, id)?
        };
        if id != 0 {
            if self.get(&SHARES, id)?.is_none() {
                return Ok((id, children));
            }
            self.add(&SHARES, id, -1)?;
        }
        for child in children.into_iter().filter(|&it| it != 0) {
            match level {
                0 => self.share_block(child)?,
                _ => self.share_node(child)?,
            }
        }
        self.totals.nodes += 1;
        Ok((self.new_id(), children))
    }

    /// Puts a new top node over the map, so that it covers 32 times as much.
    pub(super) fn raise(&mut self, volume: &mut Volume) {
        volume.top_level += 1;
        if volume.top != 0 {
            let mut children = [0; FANOUT];
            (children[0], volume.top) = (volume.top, self.new_id());
            self.put(&NODES, volume.top, &children);
            self.totals.nodes += 1;
        }
    }

    pub(super) fn share_node(&mut self, id: Id) -> Step<()> {
        self.add(&SHARES, id, 1)
    }

    fn remove_node(&mut self, id: Id) {
        self.remove(&NODES, id);
        self.totals.nodes -= 1;
    }

    /// Leaves a reference for [`collect_garbage`](Self::collect_garbage) to release.
    pub(super) fn throw_away(&mut self, id: Id, level: u8) {
        self.put(&GARBAGE, self.totals.garbage, &(id, level));
        self.totals.garbage += 1;
    }

    /// Releases one reference of the garbage, and says whether there was any.
    pub fn collect_garbage(&mut self) -> Step<bool> {
        let Some(top) = self.totals.garbage.checked_sub(1) else {
            return Ok(false);
        };
        let (id, level) = self.follow(&GARBAGE, top)?;
        self.remove(&GARBAGE, top);
        self.totals.garbage = top;
        if self.get(&SHARES, id)?.is_some() {
            return self.add(&SHARES, id, -1).map(|()| true);
        }
        for child in self.follow(&NODES, id)?.into_iter().filter(|&it| it != 0) {
            match level {
                0 => self.release_block(child)?,
                _ => self.throw_away(child, level - 1),
            }
        }
        self.remove_node(id);
        Ok(true)
    }
}
