//! Checking that the catalog's counts are right, in one pass and with little memory.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    BLOCKS, Block, FANOUT, GARBAGE, INDEX, Id, NODES, SHARES, TOTALS, Totals, USAGE, VOLUMES,
    Volume, start_of,
};
use crate::failure::Result;

/// What a check of the metadata has found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Audit {
    /// The distinct blocks.
    pub blocks: u64,
    /// The nodes of the volumes' maps.
    pub nodes: u64,
    /// Empty if the counts are right.
    pub problems: Vec<String>,
    /// Of the damage that reads and scrubs have found.
    pub losses: Vec<Loss>,
}

/// What cannot be recovered of one volume or snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    /// Its name.
    pub volume: String,
    /// Of the first byte that is lost.
    pub offset: u64,
    /// In all. They need not follow each other.
    pub bytes: u64,
}

/// It takes the entries in any order.
#[derive(Default)]
pub struct Auditor {
    stated: Totals,
    counted: Totals,
    /// Each id's hash, added for each reference to it, and taken away for each that it says it has.
    references: u64,
    /// The same for the index against the blocks, with the difference of their numbers.
    index: (u64, i64),
    /// By segment, the same for its bytes.
    usage: BTreeMap<u64, (i64, i64)>,
}

fn hash_of(words: [u64; 2]) -> u64 {
    start_of(blake3::hash(words.map(u64::to_le_bytes).as_flattened()).as_bytes())
}

impl Auditor {
    fn refer(&mut self, id: Id, times: i64) {
        if id != 0 {
            self.references = self
                .references
                .wrapping_add(hash_of([id, 0]).wrapping_mul(times as u64));
        }
    }

    fn index(&mut self, key: u64, id: Id, times: i64) {
        self.index = (
            self.index
                .0
                .wrapping_add(hash_of([key, id]).wrapping_mul(times as u64)),
            self.index.1 + times,
        );
    }

    pub fn visit(&mut self, key: u64, value: &[u8]) -> Result<()> {
        if let Some(id) = BLOCKS.number_of(key) {
            let block: Block = postcard::from_bytes(value)?;
            self.refer(id, -(block.references as i64));
            self.index(INDEX.key(start_of(&block.hash)), id, -1);
            self.usage.entry(block.pointer.segment).or_default().1 += block.usage();
            self.counted.blocks += 1;
            self.counted.block_bytes += u64::from(block.pointer.len);
        } else if INDEX.number_of(key).is_some() {
            self.index(key, postcard::from_bytes(value)?, 1);
        } else if let Some(id) = NODES.number_of(key) {
            postcard::from_bytes::<[Id; FANOUT]>(value)?
                .into_iter()
                .for_each(|child| self.refer(child, 1));
            self.refer(id, -1);
            self.counted.nodes += 1;
        } else if let Some(id) = SHARES.number_of(key) {
            self.refer(id, -(postcard::from_bytes::<u64>(value)? as i64));
        } else if let Some(segment) = USAGE.number_of(key) {
            self.usage.entry(segment).or_default().0 = postcard::from_bytes::<u64>(value)? as i64;
        } else if VOLUMES.number_of(key).is_some() {
            let volume: Volume = postcard::from_bytes(value)?;
            self.refer(volume.top, 1);
            self.counted.volumes += 1;
            self.counted.mapped += volume.mapped;
        } else if GARBAGE.number_of(key).is_some() {
            self.refer(postcard::from_bytes::<(Id, u8)>(value)?.0, 1);
            self.counted.garbage += 1;
        } else if TOTALS.number_of(key).is_some() {
            self.stated = postcard::from_bytes(value)?;
        }
        Ok(())
    }

    /// `has_segment` says whether the root has a segment of blocks.
    pub fn finish(self, has_segment: impl Fn(u64) -> bool) -> Audit {
        let (counted, mut problems) = (
            Totals {
                last_id: self.stated.last_id,
                ..self.counted
            },
            Vec::new(),
        );
        if counted != self.stated {
            problems.push(format!(
                "the catalog says {:?}, but has {counted:?}",
                self.stated
            ));
        }
        if self.references != 0 {
            problems
                .push("some block or node has another number of references than it says".into());
        }
        // Blocks whose hashes start alike share an entry, so the index may be the shorter.
        if self.index.1 > 0 || self.index.1 == 0 && self.index.0 != 0 {
            problems.push("the index of hashes does not match the blocks".into());
        }
        for (segment, (stated, counted)) in self.usage {
            if stated != counted {
                problems.push(format!(
                    "segment {segment} is said to have {stated} live bytes, but has {counted}"
                ));
            } else if !has_segment(segment) {
                problems.push(format!(
                    "segment {segment} has been freed with blocks in it"
                ));
            }
        }
        Audit {
            blocks: counted.blocks,
            nodes: counted.nodes,
            problems,
            losses: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{Content, Step, Tx};
    use crate::log::Pointer;
    use crate::tree::Tree;

    /// Audits a volume of one block, after `spoil`.
    fn problems(spoil: impl FnOnce(&mut Tx<'_>, Id) -> Step<()>) -> String {
        let (mut tree, loaded, mut auditor) = (Tree::new(None, 0), Vec::new(), Auditor::default());
        let place = Pointer {
            segment: 3,
            offset: 0,
            len: 9,
            rows_into_frame: 0,
            checksum: [0; 4],
        };
        let fill = |mut tx: Tx<'_>| {
            let id = tx.create_volume("one", [0; 16], 1 << 20)?.id;
            let block = tx.store_block(&Content::of(&[1; 4096]).unwrap(), |_| true)?;
            tx.change_volume(id, &(0..1), |tx, volume| tx.set(volume, 0..1, block))?;
            spoil(&mut tx, block).map(|()| tx.finish())
        };
        let changes = Tx::new(&mut tree, &loaded, Some(place))
            .and_then(fill)
            .ok()
            .unwrap();
        let mut entries = changes.iter().filter(|(_, value)| !value.is_empty());
        entries
            .try_for_each(|(key, value)| auditor.visit(key, value))
            .unwrap();
        auditor.finish(|_| true).problems.concat()
    }

    #[test]
    fn a_wrong_count_is_found() {
        assert_eq!(problems(|_, _| Ok(())), "");
        assert!(problems(|tx, block| tx.share_block(block)).contains("references"));
        assert!(problems(|tx, block| tx.release_block(block)).contains("references"));
        assert!(problems(|tx, _| tx.add(&USAGE, 3, 1)).contains("live bytes"));
    }
}
