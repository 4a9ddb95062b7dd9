//! The label and the commit record, as bytes. `docs/mirror.md` has the layout.

use bytes::{Buf, BufMut};
use rmi::block::Result;
use rmi::io::IoBuf;

use super::maps::Maps;
use crate::shape::{DATA_START, NAME_SIZE, PAGE, Shape};
use crate::standing::{Generation, Standing, State};

/// The label is kept twice, so that it survives a torn write.
pub const SLOTS: [u64; 2] = [0, DATA_START / 2];
pub const LABEL_SIZE: usize = 3 * PAGE;
pub const COMMIT_RECORD: u64 = 64 << 10;

const MAGIC: &[u8; 8] = b"RMIMIROR";
const VERSION: u32 = 2;
const MAP_START: usize = 128;
const CHECKSUM_START: usize = PAGE - 4;
const NONE: u64 = u64::MAX;

#[derive(Clone)]
pub struct Label {
    pub standing: Standing,
    pub maps: Maps,
    /// The bytes before this have checksums. `None` if the disk has no room for any.
    pub summed: Option<u64>,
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

pub fn encode(label: &Label) -> Result<IoBuf> {
    let Label { standing, maps, .. } = label;
    let mut bytes = IoBuf::try_new(LABEL_SIZE)?;
    let mut out = &mut bytes[..];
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

    let mut out = &mut bytes[PAGE..];
    out.put_u64_le(standing.commits);
    out.put_u64_le(standing.map_from);
    out.put_u64_le(standing.forked_at.unwrap_or(NONE));
    out.put_u64_le(label.summed.unwrap_or(NONE));

    let mut checksum = 0;
    for (page, map) in bytes.chunks_mut(PAGE).zip(maps.each()) {
        for region in map.ones() {
            page[MAP_START + region / 8] |= 1 << (region % 8);
        }
        let (body, end) = page.split_at_mut(CHECKSUM_START);
        checksum = crc32c::crc32c_append(checksum, body);
        end.copy_from_slice(&checksum.to_le_bytes());
    }
    Ok(bytes)
}

pub fn decode(bytes: &[u8]) -> Result<Label, Flaw> {
    let mut fields = bytes.strip_prefix(MAGIC).ok_or(Flaw::Absent)?;
    let mut checksum = 0;
    let whole_pages = bytes.chunks(PAGE).take_while(|page| {
        let (body, end) = page.split_at(CHECKSUM_START);
        checksum = crc32c::crc32c_append(checksum, body);
        end == checksum.to_le_bytes()
    });
    let label = match (fields.get_u32_le(), whole_pages.count()) {
        (1, 1..) => decode_first_page(bytes),
        (VERSION, 3) => decode_first_page(bytes).and_then(|label| decode_rest(label, bytes)),
        (version @ 3.., 1..) => return Err(Flaw::Newer(version)),
        _ => None,
    };
    label.ok_or(Flaw::Damaged)
}

/// That is all of format 1, which counted no commits, and had no checksums and no record of use.
fn decode_first_page(page: &[u8]) -> Option<Label> {
    let mut fields = &page[MAGIC.len() + 4..];
    let (state, origin) = (fields.get_u32_le(), fields.get_u128_le());
    let [epoch, shared_epoch, count, revision, size, region_size] =
        [(); 6].map(|()| fields.get_u64_le());
    let block_size = fields.get_u32_le();
    let name = str::from_utf8(&fields[..NAME_SIZE]).ok()?;
    let name = name.trim_end_matches('\0');
    let shape = Shape::new(name, size, block_size, Some(region_size)).ok()?;
    let mut maps = Maps::new(&shape, shape.full_map());
    decode_map(page, &mut maps.dirty);
    let standing = Standing {
        shape,
        origin: (origin != 0).then_some(origin.to_le_bytes()),
        state: State::ALL.into_iter().find(|&it| it as u32 == state)?,
        epoch,
        generation: Generation {
            epoch: shared_epoch,
            count,
        },
        commits: 0,
        map_from: 0,
        forked_at: (epoch > shared_epoch).then_some(0),
        revision,
    };
    let summed = None;
    Some(Label {
        standing,
        maps,
        summed,
    })
}

fn decode_rest(mut label: Label, bytes: &[u8]) -> Option<Label> {
    let (standing, mut fields) = (&mut label.standing, &bytes[PAGE..]);
    (standing.commits, standing.map_from) = (fields.get_u64_le(), fields.get_u64_le());
    [standing.forked_at, label.summed] =
        [(); 2].map(|()| Some(fields.get_u64_le()).filter(|&it| it != NONE));
    decode_map(&bytes[PAGE..], &mut label.maps.writing);
    decode_map(&bytes[2 * PAGE..], &mut label.maps.used);
    let (shape, summed) = (&standing.shape, label.summed.unwrap_or(0));
    (summed <= shape.size && summed.is_multiple_of(shape.block_size.into())).then_some(label)
}

fn decode_map(page: &[u8], map: &mut fixedbitset::FixedBitSet) {
    for region in 0..map.len() {
        let bit = page[MAP_START + region / 8] & 1 << (region % 8);
        map.set(region, bit != 0);
    }
}

/// The record fits one sector, so it cannot be torn. It goes with one revision of the label.
pub fn encode_commit(revision: u64, commits: u64) -> Result<IoBuf> {
    let mut page = IoBuf::try_new(PAGE)?;
    let (mut fields, mut end) = page.split_at_mut(16);
    let body = [revision, commits].map(u64::to_le_bytes);
    fields.put_slice(body.as_flattened());
    end.put_u32_le(crc32c::crc32c(body.as_flattened()));
    Ok(page)
}

pub fn decode_commit(mut page: &[u8], revision: u64) -> Option<u64> {
    let checksum = crc32c::crc32c(&page[..16]);
    let (of, commits) = (page.get_u64_le(), page.get_u64_le());
    (of == revision && page.get_u32_le() == checksum).then_some(commits)
}
