//! The table with a checksum for each block. It follows the data, and is cached a page at a time.

use std::ops::Range;

use rmi::block::{DeviceId, Result};
use rmi::io::{Bufs, IoBuf};
use rmi::sync::Mutex;

use super::disk::Disk;
use super::label::COMMIT_RECORD;
use crate::shape::{PAGE, Shape, pieces};

/// A block of zeroes has 0, so a hole in the table describes a hole in the data.
pub type Checksum = u32;
/// No block has this.
pub const UNKNOWN: Checksum = Checksum::MAX;

const PER_PAGE: u64 = PAGE as u64 / 4;
const MOST_CACHED_PAGES: u64 = 16_384;
const SEAL_MAGIC: &[u8; 8] = b"RMIMSEAL";
static ZEROES: [u8; PAGE] = [0; PAGE];

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE).all(|it| *it == ZEROES[..it.len()])
}

pub fn checksums_of(data: Bufs<'_>, block_size: u32) -> Vec<Checksum> {
    let block_size = block_size as usize;
    if data.iter().all(is_zero) {
        return vec![0; data.len() / block_size];
    }
    let of = |block: Bufs<'_>| match block.iter().all(is_zero) {
        true => 0,
        false => (block.iter().fold(0, crc32c::crc32c_append)).clamp(1, UNKNOWN - 1),
    };
    data.chunks(block_size).map(of).collect()
}

struct Page {
    index: u64,
    bytes: IoBuf,
    /// Whether it may take no space on the disk yet.
    may_be_hole: bool,
}

/// Offsets and ranges are the volume's. Every change is written through to the disk.
pub struct Table {
    start: u64,
    block_size: u64,
    /// The disk's last page, which is new at each start. Truncating the disk, or copying an older
    /// image over it, leaves data and checksums that agree with each other. Only the seal tells.
    seal: IoBuf,
    seal_start: u64,
    /// Page `n` can be only in slot `n % len`, which is locked while the page is read or written.
    cache: Box<[Mutex<Option<Page>>]>,
}

impl Table {
    /// Reads the seal, and nothing else.
    pub fn open(disk: &Disk, shape: &Shape) -> Result<Self> {
        let (start, seal_start) = (shape.checksums_start(), shape.seal_start());
        let pages = MOST_CACHED_PAGES.min((seal_start - start) / PAGE as u64);
        Ok(Self {
            start,
            block_size: shape.block_size.into(),
            seal: disk.load(seal_start, PAGE)?,
            seal_start,
            cache: (0..pages).map(|_| Mutex::default()).collect(),
        })
    }

    pub fn is_sealed(&self) -> bool {
        self.seal.starts_with(SEAL_MAGIC)
    }

    pub fn renew_seal(&mut self, disk: &Disk) -> Result<()> {
        self.seal.fill(0);
        self.seal[..8].copy_from_slice(SEAL_MAGIC);
        self.seal[8..24].copy_from_slice(&DeviceId::random().to_bytes());
        disk.write(self.seal_start, self.seal.bufs())?;
        disk.flush()
    }

    pub fn check_seal(&self, disk: &Disk) -> Result<()> {
        disk.expect(self.seal_start, &self.seal)
    }

    pub fn get(&self, disk: &Disk, range: Range<u64>) -> Result<Vec<Checksum>> {
        let mut checksums = Vec::new();
        for (index, part) in self.parts(range) {
            let mut slot = self.slot(index).lock();
            let (entries, _) = self.load(disk, index, &mut slot)?.bytes[part].as_chunks();
            checksums.extend(entries.iter().copied().map(Checksum::from_le_bytes));
        }
        Ok(checksums)
    }

    pub fn put(
        &self,
        disk: &Disk,
        range: Range<u64>,
        checksums: impl IntoIterator<Item = Checksum>,
    ) -> Result<()> {
        let mut checksums = checksums.into_iter();
        for (index, part) in self.parts(range) {
            let mut slot = self.slot(index).lock();
            let page = self.load(disk, index, &mut slot)?;
            for (entry, checksum) in page.bytes[part]
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(&mut checksums)
            {
                *entry = checksum.to_le_bytes();
            }
            if !page.may_be_hole || !is_zero(&page.bytes) {
                self.store(disk, page).inspect_err(|_| *slot = None)?;
            }
        }
        Ok(())
    }

    /// Takes the space for the checksums of `range`, so that its data cannot fill the disk first.
    pub fn reserve(&self, disk: &Disk, range: Range<u64>) -> Result<()> {
        for (index, _) in self.parts(range) {
            let mut slot = self.slot(index).lock();
            let page = self.load(disk, index, &mut slot)?;
            if page.may_be_hole {
                self.store(disk, page)?;
            }
        }
        Ok(())
    }

    fn store(&self, disk: &Disk, page: &mut Page) -> Result<()> {
        disk.write(self.place_of(page.index), page.bytes.bufs())?;
        page.may_be_hole = false;
        Ok(())
    }

    /// Records that `range`, which may be long, holds zeroes.
    pub fn clear(&self, disk: &Disk, range: Range<u64>) -> Result<()> {
        let span = PER_PAGE * self.block_size;
        let (whole, zeroes) = (
            range.start.div_ceil(span)..range.end / span,
            std::iter::repeat(0),
        );
        if whole.is_empty() {
            return self.put(disk, range, zeroes);
        }
        self.put(disk, range.start..whole.start * span, zeroes.clone())?;
        self.put(disk, whole.end * span..range.end, zeroes)?;
        let cleared = disk.zero(self.place_of(whole.start)..self.place_of(whole.end), true);
        for index in whole.clone().take(self.cache.len()) {
            let mut slot = self.slot(index).lock();
            slot.take_if(|page| whole.contains(&page.index));
        }
        cleared
    }

    /// Gives up the pages for `range` that cannot be read, so that they can be written again.
    pub fn abandon_unreadable(&self, disk: &Disk, range: Range<u64>) -> Result<()> {
        for (index, _) in self.parts(range) {
            let mut slot = self.slot(index).lock();
            if self.load(disk, index, &mut slot).is_err() {
                let mut bytes = IoBuf::try_unzeroed(PAGE)?;
                bytes.as_chunks_mut().0.fill(UNKNOWN.to_le_bytes());
                let may_be_hole = true;
                *slot = Some(Page {
                    index,
                    bytes,
                    may_be_hole,
                });
            }
        }
        Ok(())
    }

    /// The pages that have the checksums of `range`, and where in each they are.
    fn parts(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
        let blocks = range.start / self.block_size..range.end / self.block_size;
        pieces(blocks, PER_PAGE).map(|Range { start, end }| {
            let first = 4 * (start % PER_PAGE) as usize;
            (start / PER_PAGE, first..first + 4 * (end - start) as usize)
        })
    }

    fn place_of(&self, index: u64) -> u64 {
        self.start + index * PAGE as u64
    }

    fn slot(&self, index: u64) -> &Mutex<Option<Page>> {
        &self.cache[(index % self.cache.len() as u64) as usize]
    }

    fn load<'a>(
        &self,
        disk: &Disk,
        index: u64,
        slot: &'a mut Option<Page>,
    ) -> Result<&'a mut Page> {
        let page = match slot.take_if(|page| page.index == index) {
            Some(page) => page,
            None => {
                let bytes = disk.load(self.place_of(index), PAGE)?;
                self.check_seal(disk)?;
                // An image from this run has the same seal. Whoever has the pen looks for itself.
                if let Some(record) = disk.pen.try_lock() {
                    disk.expect(COMMIT_RECORD, &record)?;
                }
                let may_be_hole = is_zero(&bytes);
                Page {
                    index,
                    bytes,
                    may_be_hole,
                }
            }
        };
        Ok(slot.insert(page))
    }
}
