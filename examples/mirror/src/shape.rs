//! A volume's name and sizes, and where its parts lie on a disk.

use std::fmt;
use std::ops::Range;

use fixedbitset::FixedBitSet;
use rmi::block::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// Where the volume's bytes start on a disk. The labels lie before it, and the checksums after them.
pub const DATA_START: u64 = 1 << 20;
/// Metadata is read and written in units of this size.
pub const PAGE: usize = 4096;
pub const NAME_SIZE: usize = 44;
/// A map has a bit for each region, and fills a page but for a header and a checksum.
const MOST_REGIONS: u64 = 8 * (PAGE as u64 - 128 - 4);

/// What both copies of a volume have in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) block_size: u32,
    pub(crate) region_size: u64,
}

impl Shape {
    /// A region is what one bit of a map stands for: by default 1 MiB, or more if the map needs it.
    pub fn new(name: &str, size: u64, block_size: u32, region_size: Option<u64>) -> Result<Self> {
        let least = size.div_ceil(MOST_REGIONS).max(4096).next_power_of_two();
        let region_size = region_size.unwrap_or(least.max(1 << 20));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let problem = if !(1..=NAME_SIZE).contains(&name.len()) || !name.chars().all(is_plain) {
            format!("the name {name:?} must be 1 to {NAME_SIZE} letters, digits, `-`, `_` or `.`")
        } else if ![512, 4096].contains(&block_size) {
            format!("the block size is {block_size}, but must be 512 or 4096")
        } else if !(1..1 << 62).contains(&size) || !size.is_multiple_of(block_size.into()) {
            format!("the size is {size}, but must be whole blocks of {block_size}, and under 4 EiB")
        } else if region_size < least || !region_size.is_power_of_two() {
            format!("the region size is {region_size}, but must be a power of two, from {least}")
        } else {
            let name = name.to_owned();
            return Ok(Self {
                name,
                size,
                block_size,
                region_size,
            });
        };
        Err(Error::new(ErrorKind::InvalidInput, problem))
    }

    /// The volume's size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The bytes that a disk needs for one copy: labels, data and checksums.
    pub fn disk_size(&self) -> u64 {
        self.seal_start() + PAGE as u64
    }

    pub(crate) fn checksums_start(&self) -> u64 {
        DATA_START + self.size.next_multiple_of(PAGE as u64)
    }

    pub(crate) fn seal_start(&self) -> u64 {
        let blocks = self.size / u64::from(self.block_size);
        self.checksums_start() + (4 * blocks).next_multiple_of(PAGE as u64)
    }

    pub(crate) fn empty_map(&self) -> FixedBitSet {
        FixedBitSet::with_capacity(self.size.div_ceil(self.region_size) as usize)
    }

    pub(crate) fn full_map(&self) -> FixedBitSet {
        let mut map = self.empty_map();
        map.insert_range(..);
        map
    }

    /// The regions that `bytes` touches.
    pub(crate) fn regions_of(&self, bytes: &Range<u64>) -> Range<usize> {
        (bytes.start / self.region_size) as usize..bytes.end.div_ceil(self.region_size) as usize
    }

    pub(crate) fn bytes_of(&self, region: usize) -> Range<u64> {
        let start = region as u64 * self.region_size;
        start..self.size.min(start + self.region_size)
    }

    /// The bytes of a run of blocks, which are numbered from the one at `offset`.
    pub(crate) fn bytes_of_blocks(&self, offset: u64, blocks: &Range<usize>) -> Range<u64> {
        let at = |block: usize| offset + block as u64 * u64::from(self.block_size);
        at(blocks.start)..at(blocks.end)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            size,
            block_size,
            region_size,
        } = self;
        write!(
            f,
            "`{name}` ({size} bytes, blocks of {block_size}, regions of {region_size})"
        )
    }
}

/// Cuts `range` wherever the offset is a multiple of `size`.
pub fn pieces(range: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    let Range { start, end } = range;
    let cuts = start / size..if start < end { end.div_ceil(size) } else { 0 };
    cuts.map(move |cut| start.max(cut * size)..end.min((cut + 1) * size))
}

/// The runs of neighbours among `0..count` for which `is_chosen` holds.
pub fn runs(count: usize, is_chosen: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    for index in (0..count).filter(|&index| is_chosen(index)) {
        match runs.last_mut() {
            Some(run) if run.end == index => run.end += 1,
            _ => runs.push(index..index + 1),
        }
    }
    runs
}
