//! A disk's label, which says what the disk is, whom it obeys, and what it knows of the pool.

use std::sync::Arc;

use crc32c::crc32c;
use rmi::block::{self, BlockDevice, ErrorKind};
use rmi::io::IoBuf;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result, encode};
use crate::shape::{LABEL_BYTES, PAGE, Shape};

const MAGIC: [u8; 8] = *b"RMIARRAY";
const VERSION: u32 = 1;
/// The magic, the checksum of all that follows it, the version, and the length of the rest.
const HEAD_BYTES: usize = 20;

/// Of two owners, the stores obey the one with the higher epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    pub count: u64,
    pub owner: usize,
}

/// Tells pools of one name apart.
pub type PoolId = [u8; 16];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub shape: Shape,
    pub node: usize,
    /// Counts the label's writes.
    pub revision: u64,
    pub promised: Epoch,
    /// A blank disk has none. The root means nothing to the store.
    pub root: Option<(PoolId, Arc<[u8]>)>,
}

enum Found {
    Nothing,
    Damaged(String),
    Version(u32),
    Label(Label),
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("a page holds the head"))
}

fn read_copy(device: &dyn BlockDevice, copy: u64) -> block::Result<Found> {
    let mut bytes = IoBuf::try_new(PAGE)?;
    super::read_all(device, copy * LABEL_BYTES, &mut bytes)?;
    let len = HEAD_BYTES + word(&bytes, 16) as usize;
    if !bytes.starts_with(&MAGIC) {
        return Ok(Found::Nothing);
    } else if len as u64 > LABEL_BYTES {
        return Ok(Found::Damaged("its length is wrong".into()));
    } else if len > PAGE {
        bytes = IoBuf::try_new(len.next_multiple_of(PAGE))?;
        super::read_all(device, copy * LABEL_BYTES, &mut bytes)?;
    }
    Ok(
        match (
            word(&bytes, 12),
            postcard::from_bytes(&bytes[HEAD_BYTES..len]),
        ) {
            _ if crc32c(&bytes[12..len]) != word(&bytes, 8) => {
                Found::Damaged("its checksum is wrong".into())
            }
            (VERSION, Ok(label)) => Found::Label(label),
            (VERSION, Err(error)) => Found::Damaged(error.to_string()),
            (version, _) => Found::Version(version),
        },
    )
}

impl Label {
    /// The newer of the copies that are whole, and which copies it is. `None` if the disk has no label.
    pub fn read(device: &dyn BlockDevice) -> Result<Option<(Self, [bool; 2])>> {
        let read = |copy| {
            read_copy(device, copy).unwrap_or_else(|error| Found::Damaged(error.to_string()))
        };
        let newest = match [0, 1].map(read) {
            [Found::Version(version), _] | [_, Found::Version(version)] => {
                let message = format!(
                    "it has format {version}, and this program knows only {VERSION}; use a newer one"
                );
                return Err(Failure::new(ErrorKind::Unsupported, message));
            }
            [Found::Label(first), Found::Label(second)] => {
                let are_newest = [
                    first.revision >= second.revision,
                    second.revision >= first.revision,
                ];
                (if are_newest[0] { first } else { second }, are_newest)
            }
            [Found::Label(label), _] => (label, [true, false]),
            [_, Found::Label(label)] => (label, [false, true]),
            [Found::Damaged(cause), _] | [_, Found::Damaged(cause)] => {
                return Err(Failure::corrupted(format!(
                    "neither copy of its label is whole ({cause}); `array format --force` makes it a blank disk, \
                     which the other nodes then rebuild"
                )));
            }
            [Found::Nothing, Found::Nothing] => return Ok(None),
        };
        Ok(Some(newest))
    }

    /// Makes one copy durable after another, so that a crash leaves one whole.
    pub fn write(
        &self,
        device: &dyn BlockDevice,
        copies: impl IntoIterator<Item = u64>,
    ) -> block::Result<()> {
        let body = encode(self);
        let covered = [
            &VERSION.to_le_bytes()[..],
            &(body.len() as u32).to_le_bytes(),
            &body,
        ]
        .concat();
        let whole = [&MAGIC[..], &crc32c(&covered).to_le_bytes(), &covered].concat();
        if whole.len() as u64 > LABEL_BYTES {
            return Err(block::Error::new(
                ErrorKind::InvalidInput,
                "the root does not fit in the label",
            ));
        }
        let mut pages = IoBuf::try_new(whole.len().next_multiple_of(PAGE))?;
        pages[..whole.len()].copy_from_slice(&whole);
        let write = |copy: u64| super::write_all(device, copy * LABEL_BYTES, &pages);
        copies.into_iter().try_for_each(write)
    }
}
