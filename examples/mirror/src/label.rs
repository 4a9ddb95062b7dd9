//! The metadata on each disk. `docs/mirror.md` has the layout.

use std::fmt;

use bytes::{Buf, BufMut};
use fixedbitset::FixedBitSet;
use rmi::block::{Error, ErrorKind, Result};
use rmi::io::IoBuf;
use serde::{Deserialize, Serialize};

use crate::standing::{Generation, Standing, State};

/// Where the volume's bytes start on a disk. The labels lie before it.
pub const DATA_START: u64 = 1 << 20;
/// The label is kept twice, so that it survives a torn write.
pub const SLOTS: [u64; 2] = [0, DATA_START / 2];
pub const LABEL_SIZE: usize = 4096;

const MAGIC: &[u8; 8] = b"RMIMIROR";
const VERSION: u32 = 1;
const NAME_SIZE: usize = 44;
const MAP_START: usize = 128;
const CHECKSUM_START: usize = LABEL_SIZE - 4;
const MOST_REGIONS: u64 = 8 * (CHECKSUM_START - MAP_START) as u64;

/// What both copies of a volume have in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) block_size: u32,
    pub(crate) region_size: u64,
}

impl Shape {
    /// A region is what one bit of the map stands for: by default 1 MiB, or more if the map needs it.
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

    pub(crate) fn empty_map(&self) -> FixedBitSet {
        FixedBitSet::with_capacity(self.size.div_ceil(self.region_size) as usize)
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

/// Why a slot cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("it has no mirror's label; `mirror create` makes one")]
    Absent,
    #[error("both of its labels are damaged; promote the other node, and replace this copy")]
    Damaged,
    #[error("its label has format {0}, and this program knows only {VERSION}; use a newer one")]
    Newer(u32),
}

pub fn encode(standing: &Standing, map: &FixedBitSet) -> Result<IoBuf> {
    let mut label = IoBuf::try_new(LABEL_SIZE)?;
    let mut out = &mut label[..];
    out.put_slice(MAGIC);
    out.put_u32_le(VERSION);
    out.put_u32_le(standing.state as u32);
    out.put_slice(&standing.origin.unwrap_or_default());
    out.put_u64_le(standing.epoch);
    out.put_u64_le(standing.generation.epoch);
    out.put_u64_le(standing.generation.count);
    out.put_u64_le(standing.revision);
    out.put_u64_le(standing.shape.size);
    out.put_u64_le(standing.shape.region_size);
    out.put_u32_le(standing.shape.block_size);
    out.put_slice(standing.shape.name.as_bytes());
    for region in map.ones() {
        label[MAP_START + region / 8] |= 1 << (region % 8);
    }
    let (body, checksum) = label.split_at_mut(CHECKSUM_START);
    checksum.copy_from_slice(&crc32c::crc32c(body).to_le_bytes());
    Ok(label)
}

pub fn decode(label: &[u8]) -> Result<(Standing, FixedBitSet), Flaw> {
    let (body, checksum) = label.split_at(CHECKSUM_START);
    let mut fields = body.strip_prefix(MAGIC).ok_or(Flaw::Absent)?;
    if checksum != crc32c::crc32c(body).to_le_bytes() {
        return Err(Flaw::Damaged);
    }
    let standing = match fields.get_u32_le() {
        VERSION => decode_fields(fields).ok_or(Flaw::Damaged)?,
        0 => return Err(Flaw::Damaged),
        version => return Err(Flaw::Newer(version)),
    };
    let mut map = standing.shape.empty_map();
    for region in 0..map.len() {
        map.set(
            region,
            label[MAP_START + region / 8] & 1 << (region % 8) != 0,
        );
    }
    Ok((standing, map))
}

fn decode_fields(mut fields: &[u8]) -> Option<Standing> {
    let (state, origin) = (fields.get_u32_le(), fields.get_u128_le());
    let [epoch, shared_epoch, count, revision, size, region_size] =
        [(); 6].map(|()| fields.get_u64_le());
    let block_size = fields.get_u32_le();
    let name = str::from_utf8(&fields[..NAME_SIZE])
        .ok()?
        .trim_end_matches('\0');
    Some(Standing {
        shape: Shape::new(name, size, block_size, Some(region_size)).ok()?,
        origin: (origin != 0).then_some(origin.to_le_bytes()),
        state: State::ALL.into_iter().find(|&it| it as u32 == state)?,
        epoch,
        generation: Generation {
            epoch: shared_epoch,
            count,
        },
        revision,
    })
}
