//! Blocks: their hashes, their compression, and their references.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{BLOCKS, INDEX, Id, Step, Tx, USAGE, start_of};
use crate::failure::{Failure, Result};
use crate::log::Pointer;
use crate::shape::PAGE;
use crate::tree::Changes;

/// About what a block's own entry takes in a frame.
const RECORD_BYTES: i64 = 64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Block {
    pub references: u64,
    pub hash: [u8; 32],
    /// Its bytes are compressed unless they are a whole page.
    pub pointer: Pointer,
}

/// A block that a client has written, and that is not all zeroes.
pub struct Content<'a> {
    hash: [u8; 32],
    pub stored: Cow<'a, [u8]>,
}

impl<'a> Content<'a> {
    /// `None` for zeroes.
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        (*bytes != [0; PAGE]).then(|| {
            // A block that fills a page is read from one node, so a small saving is not worth it.
            let compressed =
                Some(lz4_flex::block::compress(bytes)).filter(|it| it.len() <= PAGE / 8 * 7);
            let stored = compressed.map_or(Cow::Borrowed(bytes), Cow::Owned);
            Self {
                hash: blake3::hash(bytes).into(),
                stored,
            }
        })
    }
}

impl Block {
    /// Turns its stored bytes into its 4 KiB.
    pub fn unpack(&self, stored: &[u8], into: &mut [u8]) -> Result<()> {
        let len = match stored.len() {
            PAGE => {
                into.copy_from_slice(stored);
                Some(PAGE)
            }
            _ => lz4_flex::block::decompress_into(stored, into).ok(),
        };
        let is_right = len == Some(PAGE) && blake3::hash(into) == self.hash;
        is_right
            .then_some(())
            .ok_or_else(|| Failure::corrupted("a block does not match its hash"))
    }

    pub(super) fn usage(&self) -> i64 {
        i64::from(self.pointer.len) + RECORD_BYTES
    }
}

/// The blocks that a frame's records have stored or changed.
pub fn blocks_among(records: &Changes) -> impl Iterator<Item = (Id, Block)> {
    records.iter().filter_map(|(key, value)| {
        Some((BLOCKS.number_of(key)?, postcard::from_bytes(value).ok()?))
    })
}

impl Tx<'_> {
    pub fn block(&mut self, id: Id) -> Step<Block> {
        self.follow(&BLOCKS, id)
    }

    /// The block that has this content already, if any.
    pub fn twin_of(&mut self, content: &Content<'_>) -> Step<Option<(Id, Block)>> {
        let id = self.get(&INDEX, start_of(&content.hash))?;
        let block = id.map(|id| self.block(id)).transpose()?;
        Ok(id
            .zip(block)
            .filter(|(_, block)| block.hash == content.hash))
    }

    /// Returns a new reference to a block with this content, which is the transaction's item. `is_sound` says
    /// whether a segment has all of its shards.
    pub fn store_block(
        &mut self,
        content: &Content<'_>,
        is_sound: impl Fn(u64) -> bool,
    ) -> Step<Id> {
        if let Some((id, block)) = self.twin_of(content)? {
            self.share_block(id)?;
            if !is_sound(block.pointer.segment) {
                self.move_block(id, &block.pointer)?;
            }
            return Ok(id);
        }
        let (id, block) = (
            self.new_id(),
            Block {
                references: 1,
                hash: content.hash,
                pointer: self.take_place(),
            },
        );
        self.put(&BLOCKS, id, &block);
        self.put(&INDEX, start_of(&block.hash), &id);
        self.count(&block, 1)?;
        Ok(id)
    }

    pub fn is_block_at(&mut self, id: Id, place: &Pointer) -> Step<bool> {
        Ok(self
            .get(&BLOCKS, id)?
            .is_some_and(|it| it.pointer == *place))
    }

    /// Has the block point to the transaction's item, if it still exists and points to `from`.
    pub fn move_block(&mut self, id: Id, from: &Pointer) -> Step<()> {
        if let Some(block) = self.get(&BLOCKS, id)?.filter(|it| it.pointer == *from) {
            let moved = Block {
                pointer: self.take_place(),
                ..block
            };
            self.put(&BLOCKS, id, &moved);
            self.count(&block, -1)?;
            self.count(&moved, 1)?;
        }
        Ok(())
    }

    pub(super) fn share_block(&mut self, id: Id) -> Step<()> {
        let block = self.block(id)?;
        self.put(
            &BLOCKS,
            id,
            &Block {
                references: block.references + 1,
                ..block
            },
        );
        Ok(())
    }

    pub(super) fn release_block(&mut self, id: Id) -> Step<()> {
        let block = self.block(id)?;
        if block.references > 1 {
            self.put(
                &BLOCKS,
                id,
                &Block {
                    references: block.references - 1,
                    ..block
                },
            );
            return Ok(());
        }
        self.remove(&BLOCKS, id);
        // A later block whose hash starts alike may have taken its place in the index.
        if self.get(&INDEX, start_of(&block.hash))? == Some(id) {
            self.remove(&INDEX, start_of(&block.hash));
        }
        self.count(&block, -1)
    }

    fn take_place(&mut self) -> Pointer {
        self.stores_item = true;
        self.place
            .expect("a transaction that stores a block has an item")
    }

    /// `sign` is 1 for a block that comes, and -1 for one that goes.
    fn count(&mut self, block: &Block, sign: i64) -> Step<()> {
        let totals = &mut self.totals;
        totals.blocks = totals.blocks.wrapping_add_signed(sign);
        totals.block_bytes = totals
            .block_bytes
            .wrapping_add_signed(sign * i64::from(block.pointer.len));
        self.add(&USAGE, block.pointer.segment, sign * block.usage())
    }
}
