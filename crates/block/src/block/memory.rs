//! A disk in memory.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;

use rmi_io::{Bufs, BufsMut};
use rmi_sync::Mutex;

use super::info::invalid;
use super::{
    BlockDevice, DeviceId, Durability, Error, ErrorKind, Info, Result, WriteOptions, ZeroOptions,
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
            let (shard, chunk, within) = self.locate(at);
            match shard.0.lock().get(&chunk) {
                Some(bytes) => piece.copy_from_slice(&bytes[within..][..piece.len()]),
                None => piece.fill(0),
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, from: Bufs<'_>, _: WriteOptions) -> Result<()> {
        self.info.check_write(offset, from.len())?;
        for (at, piece) in from.chunks_at(offset, CHUNK) {
            let (shard, chunk, within) = self.locate(at);
            let mut chunks = shard.0.lock();
            let bytes = match chunks.entry(chunk) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(new_chunk()?),
            };
            piece.copy_to_slice(&mut bytes[within..][..piece.len()]);
        }
        Ok(())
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
}

impl fmt::Debug for MemoryDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryDevice").field(&self.info).finish()
    }
}
