//! A page of the B-tree. It never changes once it has been written.

use serde::{Deserialize, Serialize};

use crate::failure::{Result, encode};
use crate::log::Pointer;
use crate::shape::PAGE;

/// The most bytes of a key and a length.
pub const ENTRY_OVERHEAD: usize = 12;
/// For the entries of a page, with their overhead.
pub const CAPACITY: usize = PAGE - 8;

pub struct Page {
    /// 0 for a leaf. Each value of any other page is a pointer to a page whose first key is that value's key.
    pub level: u8,
    keys: Box<[u64]>,
    /// Where each value ends.
    ends: Box<[u16]>,
    values: Box<[u8]>,
}

/// As it is stored: each key as its distance from the one before.
#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    level: u8,
    #[serde(borrow)]
    entries: Vec<(u64, &'a [u8])>,
}

impl Page {
    /// The entries are sorted, and fit.
    pub fn encode(level: u8, entries: &[(u64, Vec<u8>)]) -> Vec<u8> {
        let mut last = 0;
        let entries = entries
            .iter()
            .map(|(key, value)| (key - std::mem::replace(&mut last, *key), &value[..]));
        encode(&Stored {
            level,
            entries: entries.collect(),
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let Stored { level, entries } = postcard::from_bytes(bytes)?;
        let (mut key, mut values) = (0u64, Vec::with_capacity(bytes.len()));
        let add = |(distance, value): (u64, &[u8])| {
            key = key.wrapping_add(distance);
            values.extend_from_slice(value);
            (key, values.len() as u16)
        };
        let (keys, ends): (Vec<_>, Vec<_>) = entries.into_iter().map(add).unzip();
        Ok(Self {
            level,
            keys: keys.into(),
            ends: ends.into(),
            values: values.into(),
        })
    }

    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    pub fn value(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.values[start.into()..self.ends[index].into()]
    }

    pub fn child(&self, index: usize) -> Result<Pointer> {
        Ok(postcard::from_bytes(self.value(index))?)
    }

    /// The last entry whose key is at most `key`.
    pub fn floor(&self, key: u64) -> Option<usize> {
        self.keys.partition_point(|&it| it <= key).checked_sub(1)
    }
}
