//! A disk in memory.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;

use rmi_io::raw::VolatileBufs;
use rmi_io::{Bufs, BufsMut};
use rmi_sync::Mutex;

use super::info::invalid;
use super::{
    BlockDevice, DeviceId, Durability, Error, ErrorKind, Extent, ExtentKind, Info, Result,
    WriteOptions, ZeroOptions,
};

const CHUNK: usize = 64 << 10;
const SHARDS: usize = 64;

/// Chunks by their offsets. Each shard has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<BTreeMap<u64, Box<[u8]>>>);

/// A disk in memory, which starts as zeroes.
///
/// It is sparse: it takes memory in pieces of 64 KiB as they are written, and frees those that are
/// discarded. Zeroes never take memory. It works on OS threads too.
/// A request parks only while another uses the same lock.
pub struct MemoryDevice {
    info: Info,
    shards: Box<[Shard]>,
}

impl MemoryDevice {
    /// A disk of `size` bytes, with a random id. Never parks.
    ///
    /// # Errors
    /// Unless `size` is a whole number of blocks, and at least one.
    pub fn new(size: u64, block_size: u32) -> Result<Self> {
        let info = Info::new(DeviceId::random(), size, block_size);
        let info = info.with_durability(Durability::Volatile);
        info.validate()?;
        if size == 0 || i64::try_from(size).is_err() {
            return Err(invalid(format!(
                "the size is {size}, but must be at least one block, and under 8 EiB"
            )));
        }
        let shards = (0..SHARDS).map(|_| Shard::default()).collect();
        Ok(Self { info, shards })
    }

    /// Gives the disk a chosen id.
    #[must_use]
    pub fn with_id(mut self, id: DeviceId) -> Self {
        self.info.id = id;
        self
    }

    /// The shard and the offset of the chunk that holds `offset`, and the place in that chunk.
    fn locate(&self, offset: u64) -> (&Shard, u64, usize) {
        let (index, within) = (offset / CHUNK as u64, offset % CHUNK as u64);
        (
            &self.shards[index as usize % SHARDS],
            offset - within,
            within as usize,
        )
    }

    /// Gives `look` the bytes of a range within one chunk, unless that has never been written.
    #[inline]
    fn view(&self, offset: u64, len: usize, look: impl FnOnce(Option<&[u8]>)) {
        let (shard, chunk, within) = self.locate(offset);
        look(
            shard
                .0
                .lock()
                .get(&chunk)
                .map(|bytes| &bytes[within..][..len]),
        );
    }

    /// Gives `edit` the bytes of a range within one chunk.
    #[inline]
    fn change(&self, offset: u64, len: usize, edit: impl FnOnce(&mut [u8])) -> Result<()> {
        let (shard, chunk, within) = self.locate(offset);
        let mut chunks = shard.0.lock();
        let bytes = match chunks.entry(chunk) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(new_chunk()?),
        };
        edit(&mut bytes[within..][..len]);
        Ok(())
    }

    /// Visits the chunks that exist, and not the range, which may be vast.
    fn clear(&self, offset: u64, len: u64, may_free: bool) -> Result<()> {
        self.info.check_change(offset, len)?;
        let (end, first) = (offset + len, self.locate(offset).1);
        for chunk in (first..end).step_by(CHUNK).take(SHARDS) {
            let clear = |&start: &u64, bytes: &mut Box<[u8]>| {
                let part = offset.saturating_sub(start) as usize..CHUNK.min((end - start) as usize);
                let is_freed = may_free && part.len() == CHUNK;
                if !is_freed {
                    bytes[part].fill(0);
                }
                is_freed
            };
            let mut chunks = self.locate(chunk).0.0.lock();
            chunks.extract_if(first..end, clear).for_each(drop);
        }
        Ok(())
    }
}

/// Where each chunk's part of a request starts in it, and how long that is.
#[inline]
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (usize, usize)> {
    let piece_at = move |start: usize| {
        let room = CHUNK - ((offset + start as u64) % CHUNK as u64) as usize;
        (start < len).then(|| (start, room.min(len - start)))
    };
    std::iter::successors(piece_at(0), move |(start, len)| piece_at(start + len))
}

fn new_chunk() -> Result<Box<[u8]>> {
    let mut bytes = Vec::new();
    let reserved = bytes.try_reserve_exact(CHUNK);
    reserved.map_err(|_| Error::new(ErrorKind::NoSpace, "the memory device is out of memory"))?;
    bytes.extend_from_slice(&[0; CHUNK]);
    Ok(bytes.into())
}

impl BlockDevice for MemoryDevice {
    fn info(&self) -> Info {
        self.info
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.info.check_read(offset, into.len())?;
        for (at, mut piece) in into.chunks_at(offset, CHUNK) {
            self.view(at, piece.len(), |bytes| match bytes {
                Some(bytes) => piece.copy_from_slice(bytes),
                None => piece.fill(0),
            });
        }
        Ok(())
    }

    fn write(&self, offset: u64, from: Bufs<'_>, _: WriteOptions) -> Result<()> {
        self.info.check_write(offset, from.len())?;
        for (at, piece) in from.chunks_at(offset, CHUNK) {
            self.change(at, piece.len(), |bytes| piece.copy_to_slice(bytes))?;
        }
        Ok(())
    }

    fn try_read_volatile(&self, offset: u64, into: VolatileBufs<'_>) -> bool {
        let is_valid = self.info.check_read(offset, into.byte_len()).is_ok();
        if is_valid {
            for (start, len) in pieces(offset, into.byte_len()) {
                self.view(offset + start as u64, len, |bytes| match bytes {
                    Some(bytes) => into.store(start, bytes),
                    None => into.zero(start, len),
                });
            }
        }
        is_valid
    }

    fn try_write_volatile(&self, offset: u64, from: VolatileBufs<'_>) -> bool {
        let store =
            |(start, len)| self.change(offset + start as u64, len, |bytes| from.load(start, bytes));
        self.info.check_write(offset, from.byte_len()).is_ok()
            && pieces(offset, from.byte_len()).try_for_each(store).is_ok()
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.clear(offset, len, true)
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.clear(offset, len, options.may_discard)
    }

    fn write_zeroes_quickly(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.write_zeroes(offset, len, options)
    }

    fn extent_at(&self, offset: u64, len: u64) -> Result<Extent> {
        /// Bounds the time of one call.
        const MOST_CHUNKS: usize = 4096;
        self.info.check_range(offset, len)?;
        let (end, first) = (offset + len, self.locate(offset).1);
        let exists = |&chunk: &u64| self.locate(chunk).0.0.lock().contains_key(&chunk);
        let chunks = (first..end).step_by(CHUNK).take(MOST_CHUNKS);
        let extent = match chunks.take_while(exists).last() {
            Some(last) => Extent::new(ExtentKind::Data, last + CHUNK as u64 - offset),
            None => {
                let next_in = |shard: &Shard| Some(*shard.0.lock().range(first..).next()?.0);
                let next = self.shards.iter().filter_map(next_in).min();
                Extent::new(ExtentKind::Hole, next.unwrap_or(end).saturating_sub(offset))
            }
        };
        Ok(extent.in_blocks(self.info.block_size, len))
    }
}

impl fmt::Debug for MemoryDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryDevice").field(&self.info).finish()
    }
}
