//! The pool's metadata: what the tree's keys mean, and the transaction that reads and changes them.

mod audit;
mod blocks;
mod map;
mod volumes;

use std::marker::PhantomData;

pub use audit::{Audit, Auditor, Loss};
pub use blocks::{Block, Content, blocks_among};
pub use map::{FANOUT, Found};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use volumes::{Volume, VolumeInfo};

use crate::failure::{Failure, encode};
use crate::log::Pointer;
use crate::tree::{Changes, Loaded, Stop, Tree};

/// Names a volume, a node or a block. Nodes and blocks are counted from 1, and 0 is none.
pub type Id = u64;

/// The result of a part of a transaction.
pub type Step<T> = Result<T, Stop>;

/// The keys that have one number in their top four bits, and values of type `V`.
pub struct Table<V>(u64, PhantomData<V>);

const TABLE_SHIFT: u32 = 60;

const TOTALS: Table<Totals> = Table(0, PhantomData);
/// By segment: the bytes that moving its blocks would take.
pub const USAGE: Table<u64> = Table(1, PhantomData);
pub const VOLUMES: Table<Volume> = Table(2, PhantomData);
/// By the hash of a volume's name.
const NAMES: Table<Id> = Table(3, PhantomData);
const NODES: Table<[Id; FANOUT]> = Table(4, PhantomData);
/// For a node that has several references: how many more than one.
const SHARES: Table<u64> = Table(5, PhantomData);
pub const BLOCKS: Table<Block> = Table(6, PhantomData);
/// By the start of a block's hash.
const INDEX: Table<Id> = Table(7, PhantomData);
/// A stack of references that are to be released: a node, and its level.
const GARBAGE: Table<(Id, u8)> = Table(8, PhantomData);

impl<V> Table<V> {
    fn key(&self, number: u64) -> u64 {
        self.0 << TABLE_SHIFT | number & ((1 << TABLE_SHIFT) - 1)
    }

    /// The number of `key`, if it is one of this table's.
    pub fn number_of(&self, key: u64) -> Option<u64> {
        self.keys().contains(&key).then(|| key - self.keys().start)
    }

    pub fn keys(&self) -> std::ops::Range<u64> {
        self.key(0)..(self.0 + 1) << TABLE_SHIFT
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    last_id: Id,
    pub volumes: u64,
    pub nodes: u64,
    pub blocks: u64,
    /// Of those blocks, as they are stored.
    pub block_bytes: u64,
    /// The blocks that volumes refer to, counted once for each place in each volume.
    pub mapped: u64,
    /// The height of the stack.
    pub garbage: u64,
}

impl Totals {
    /// What all this counts for against the pool's capacity. The tree needs room for a second copy, and for garbage.
    pub fn charge(&self) -> u64 {
        self.block_bytes + self.blocks * 256 + (self.nodes + self.volumes) * 512
    }
}

/// A transaction. It never waits, and nothing else sees its changes unless it is applied.
pub struct Tx<'a> {
    tree: &'a mut Tree,
    loaded: &'a Loaded,
    changes: Changes,
    before: Totals,
    pub totals: Totals,
    /// Where the transaction's item will be, if it is stored.
    place: Option<Pointer>,
    pub stores_item: bool,
}

impl<'a> Tx<'a> {
    pub fn new(tree: &'a mut Tree, loaded: &'a Loaded, place: Option<Pointer>) -> Step<Self> {
        let (changes, totals) = Default::default();
        let mut tx = Self {
            tree,
            loaded,
            changes,
            before: totals,
            totals,
            place,
            stores_item: false,
        };
        tx.totals = tx.get(&TOTALS, 0)?.unwrap_or_default();
        tx.before = tx.totals;
        Ok(tx)
    }

    /// Whether it leaves less space.
    pub fn grows(&self) -> bool {
        self.totals.charge() > self.before.charge()
    }

    pub fn finish(mut self) -> Changes {
        if self.totals != self.before {
            let totals = self.totals;
            self.put(&TOTALS, 0, &totals);
        }
        self.changes
    }

    pub fn get<V: DeserializeOwned>(&mut self, table: &Table<V>, number: u64) -> Step<Option<V>> {
        let decode = |bytes: &[u8]| {
            (!bytes.is_empty())
                .then(|| postcard::from_bytes(bytes))
                .transpose()
        };
        Ok(match self.changes.get(table.key(number)) {
            Some(bytes) => decode(bytes)?,
            None => self.tree.get(table.key(number), self.loaded, decode)??,
        })
    }

    /// Records an entry again, with the value that it has.
    pub fn repeat(&mut self, key: u64, value: &[u8]) -> Step<()> {
        self.changes.insert(key, value.into());
        Ok(())
    }

    /// For an entry that another refers to.
    fn follow<V: DeserializeOwned>(&mut self, table: &Table<V>, number: u64) -> Step<V> {
        let missing = || {
            Failure::corrupted(format!(
                "entry {number} of the catalog's table {} is missing",
                table.0
            ))
        };
        Ok(self.get(table, number)?.ok_or_else(missing)?)
    }

    fn put<V: Serialize>(&mut self, table: &Table<V>, number: u64, value: &V) {
        self.changes.insert(table.key(number), encode(value).into());
    }

    fn remove<V>(&mut self, table: &Table<V>, number: u64) {
        self.changes.insert(table.key(number), [].into());
    }

    /// Adds to a count, which has no entry while it is 0.
    fn add(&mut self, table: &Table<u64>, number: u64, amount: i64) -> Step<()> {
        match self
            .get(table, number)?
            .unwrap_or(0)
            .checked_add_signed(amount)
        {
            None => return Err(Failure::corrupted("a count in the catalog is too low").into()),
            Some(0) => self.remove(table, number),
            Some(count) => self.put(table, number, &count),
        }
        Ok(())
    }

    fn new_id(&mut self) -> Id {
        self.totals.last_id += 1;
        self.totals.last_id
    }
}

/// A key's number, from a hash.
fn start_of(hash: &[u8; 32]) -> u64 {
    u64::from_le_bytes(*hash.first_chunk().expect("a hash is longer"))
}
