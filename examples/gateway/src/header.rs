//! The first block of an image. `docs/gateway.md` has the layout.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut};
use rmi::block::{BlockDevice, DeviceId, WriteOptions};
use rmi::io::IoBuf;

use crate::Secret;

/// Where the encrypted blocks start in an image.
pub const DATA_START: u64 = 1 << 20;

const MAGIC: &[u8; 8] = b"RMIGATEW";
const VERSION: u32 = 1;
const SIZE: usize = 4096;
const BLOCK_SIZES: [u32; 2] = [512, 4096];
const SETTLING_TIME: Duration = Duration::from_millis(250);

/// What a volume's header says.
#[derive(Debug)]
pub struct Header {
    /// Hosts see it as the namespace's UUID, through every gateway.
    pub id: DeviceId,
    /// The unit of encryption, and of requests.
    pub block_size: u32,
}

impl Header {
    /// Makes a blank image into a volume.
    pub fn write(image: &impl BlockDevice, secret: &Secret, block_size: u32) -> Result<Self> {
        ensure!(
            BLOCK_SIZES.contains(&block_size),
            "the block size is {block_size}, but must be 512 or 4096"
        );
        let front = read_front(image, DATA_START as usize)?;
        ensure!(
            !front.starts_with(MAGIC),
            "it is a volume already; add it without `format`"
        );
        ensure!(
            is_blank(&front) && looks_new(image)?,
            "it holds other data; only a new image is formatted"
        );

        let (id, mut block) = (DeviceId::random(), IoBuf::try_new(SIZE)?);
        let (body, checksum) = block.split_at_mut(SIZE - 4);
        let mut out = &mut *body;
        out.put_slice(MAGIC);
        out.put_u32_le(VERSION);
        out.put_u32_le(block_size);
        out.put_slice(&id.to_bytes());
        out.put_slice(&secret.fingerprint(id));
        checksum.copy_from_slice(&crc32c::crc32c(body).to_le_bytes());
        image.write(0, block.bufs(), WriteOptions::new().with_fua(true))?;
        // There is no lock across gateways. Of two that format together, this leaves the last.
        rmi::sleep(SETTLING_TIME);
        ensure!(
            *read_front(image, SIZE)? == *block,
            "another gateway has just formatted it too; add it without `format`"
        );
        Ok(Self { id, block_size })
    }

    /// Reads a volume's header, and checks that `secret` is its own.
    pub fn read(image: &impl BlockDevice, secret: &Secret) -> Result<Self> {
        let block = read_front(image, SIZE)?;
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

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// Whether the 16 MiB after the header are blank. Partition tables and file systems start there.
fn looks_new(image: &impl BlockDevice) -> Result<bool> {
    let end = image.info().size.min(17 * DATA_START);
    for offset in (DATA_START..end).step_by(DATA_START as usize) {
        let mut part = IoBuf::try_new(DATA_START.min(end - offset) as usize)?;
        image.read(offset, part.bufs_mut())?;
        if !is_blank(&part) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn read_front(image: &impl BlockDevice, len: usize) -> Result<IoBuf> {
    let size = image.info().size;
    ensure!(
        size >= DATA_START + 4096,
        "it has {size} bytes, and needs more than the header's 1 MiB"
    );
    let mut front = IoBuf::try_new(len)?;
    image.read(0, front.bufs_mut())?;
    Ok(front)
}
