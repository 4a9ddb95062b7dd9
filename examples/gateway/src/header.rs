//! The first block of an image. `docs/gateway.md` has the layout.

use std::io;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut};
use rmi::block::{BlockDevice, DeviceId};
use rmi::io::IoBuf;

use crate::Secret;

/// Where the encrypted blocks start in an image.
pub const DATA_START: u64 = 1 << 20;

const MAGIC: &[u8; 8] = b"RMIGATEW";
const VERSION: u32 = 1;
const SIZE: usize = 4096;
const BLOCK_SIZES: [u32; 2] = [512, 4096];
/// The most that Ceph 16 compares and writes in one step.
pub const SECTOR: usize = 512;

/// What formatting needs of an image.
pub trait RawImage {
    /// In bytes.
    fn size(&self) -> io::Result<u64>;
    /// Fills `into`.
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
    /// The parts of `within` that may hold anything but zeroes.
    fn allocated(&self, within: Range<u64>) -> io::Result<Vec<Range<u64>>>;
    /// Writes the first sector, durably, if it holds only zeroes, and says whether it did. For all
    /// users of the image that is one step.
    fn write_first_if_blank(&self, sector: &[u8; SECTOR]) -> io::Result<bool>;
}

/// What a volume's header says.
#[derive(Debug)]
pub struct Header {
    /// Hosts see it as the namespace's UUID, through every gateway.
    pub id: DeviceId,
    /// The unit of encryption, and of requests.
    pub block_size: u32,
}

impl Header {
    /// Makes a blank image into a volume. Blocks.
    ///
    /// Its only change is one compare-and-write. So a gateway that dies here leaves the image blank
    /// or whole, and one that was paused cannot write over another's header.
    pub fn write(image: &impl RawImage, secret: &Secret, block_size: u32) -> Result<Self> {
        ensure!(
            BLOCK_SIZES.contains(&block_size),
            "the block size is {block_size}, but must be 512 or 4096"
        );
        let size = image.size()?;
        check_size(size)?;
        if let Some(offset) = first_data(image, size)? {
            let mut front = [0; SECTOR];
            image.read_at(0, &mut front)?;
            ensure!(
                !front.starts_with(MAGIC),
                "it is a volume already; add it without `format`"
            );
            bail!("it holds other data, at byte {offset}; only a new image is formatted");
        }

        let (id, mut sector) = (DeviceId::random(), [0; SECTOR]);
        let (body, filler) = sector.split_at_mut(SECTOR - 4);
        let mut out = &mut *body;
        out.put_slice(MAGIC);
        out.put_u32_le(VERSION);
        out.put_u32_le(block_size);
        out.put_slice(&id.to_bytes());
        out.put_slice(&secret.fingerprint(id));
        filler.copy_from_slice(&filler_after(body).to_le_bytes());
        let is_first = image.write_first_if_blank(&sector).context(
            "its header may not have been written; try again, and leave out `format` if it was",
        )?;
        ensure!(
            is_first,
            "another gateway has just formatted it; add it without `format`"
        );
        Ok(Self { id, block_size })
    }

    /// Reads a volume's header, and checks that `secret` is its own.
    pub fn read(image: &impl BlockDevice, secret: &Secret) -> Result<Self> {
        check_size(image.info().size)?;
        let mut block = IoBuf::try_new(SIZE)?;
        image.read(0, block.bufs_mut())?;
        let (body, checksum) = block.split_at(SIZE - 4);
        let fields = body.strip_prefix(MAGIC);
        let mut fields =
            fields.context("it has no gateway's header; `format` gives a new image one, but would lose an old volume's data")?;
        let damaged =
            "its header is damaged; restore the first 4096 bytes from a snapshot or a backup";
        ensure!(checksum == crc32c::crc32c(body).to_le_bytes(), damaged);
        let (version, block_size) = (fields.get_u32_le(), fields.get_u32_le());
        ensure!(
            version <= VERSION,
            "its header has format {version}, and this program knows only {VERSION}; use a newer one"
        );
        ensure!(
            version == VERSION && BLOCK_SIZES.contains(&block_size),
            damaged
        );
        let id = DeviceId::from_bytes(fields.get_u128().to_be_bytes());
        ensure!(
            fields.starts_with(&secret.fingerprint(id)),
            "the key is wrong: it was formatted with another"
        );
        Ok(Self { id, block_size })
    }
}

/// The word that, after `front` and before zeroes, gives the header a checksum of 0.
///
/// The checksum ends the header, out of a compare-and-write's reach, and a blank image has 0 there.
fn filler_after(front: &[u8]) -> u32 {
    const POLYNOMIAL: u32 = 0x82f6_3b78;
    // A CRC is its register, inverted. This runs the register back from there over the zeroes.
    let needed =
        (0..8 * (SIZE - 4 - front.len())).fold(!0, |register: u32, _| match register >> 31 {
            0 => register << 1,
            _ => ((register ^ POLYNOMIAL) << 1) | 1,
        });
    needed ^ !crc32c::crc32c(front)
}

/// The offset of some byte that is not zero. Only what is allocated is read.
fn first_data(image: &impl RawImage, size: u64) -> io::Result<Option<u64>> {
    const WINDOW: u64 = 16 << 30;
    const PART: usize = 1 << 20;
    let (mut buffer, zeroes) = (vec![0; PART], vec![0; PART]);
    for start in (0..size).step_by(WINDOW as usize) {
        for extent in image.allocated(start..size.min(start + WINDOW))? {
            for offset in extent.clone().step_by(PART) {
                let part = &mut buffer[..PART.min((extent.end - offset) as usize)];
                image.read_at(offset, part)?;
                if *part != zeroes[..part.len()] {
                    let blank = part.iter().take_while(|&&byte| byte == 0).count();
                    return Ok(Some(offset + blank as u64));
                }
            }
        }
    }
    Ok(None)
}

fn check_size(size: u64) -> Result<()> {
    ensure!(
        size >= DATA_START + 4096,
        "it has {size} bytes, and needs more than the header's 1 MiB"
    );
    Ok(())
}
