//! One copy of the volume on its disk: the data, the label and the dirty-region map.

use std::ops::Range;

use fixedbitset::FixedBitSet;
use rmi::block::{
    BlockDevice, DeviceId, Error, ErrorKind, Info, Result, WriteOptions, ZeroOptions,
};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::sync::Mutex;
use serde::{Deserialize, Serialize};

use crate::label::{self, DATA_START, Flaw, LABEL_SIZE, SLOTS, Shape};
use crate::standing::{Generation, Standing, State};

/// The longest read or write.
pub const MAX_TRANSFER: usize = 1 << 20;
const DURABLE: WriteOptions = WriteOptions::new().with_fua(true);

/// What both copies must do. A write's data goes beside it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Change {
    Write {
        offset: u64,
        len: u64,
        fua: bool,
    },
    Zero {
        offset: u64,
        len: u64,
        fua: bool,
        may_discard: bool,
    },
    Flush,
}

impl Change {
    pub fn range(self) -> Range<u64> {
        match self {
            Self::Write { offset, len, .. } | Self::Zero { offset, len, .. } => {
                offset..offset + len
            }
            Self::Flush => 0..0,
        }
    }

    pub fn needs_flush(self) -> bool {
        matches!(
            self,
            Self::Write { fua: false, .. } | Self::Zero { fua: false, .. }
        )
    }

    pub fn durable(mut self) -> Self {
        if let Self::Write { fua, .. } | Self::Zero { fua, .. } = &mut self {
            *fua = true;
        }
        self
    }
}

/// One node's copy of a volume.
pub struct Replica {
    disk: Box<dyn BlockDevice>,
    pub(crate) info: Info,
    pub(crate) shape: Shape,
    /// As it is on the disk.
    standing: Mutex<Standing>,
    map: Mutex<Map>,
    /// Held while the label is written. After a failure it has the cause, and nothing is written.
    pen: Mutex<Option<String>>,
}

/// The regions in which the copies may differ.
struct Map {
    /// What the next label will say.
    dirty: FixedBitSet,
    /// Those of them that the disk has.
    stored: FixedBitSet,
    /// Those that have been changed since the last sweep.
    touched: FixedBitSet,
}

impl Replica {
    /// Labels a blank disk. The owner's bytes become the volume, and a follower's are overwritten.
    pub fn create(disk: impl BlockDevice, shape: Shape, is_owner: bool) -> Result<Self> {
        check_fit(&disk, &shape)?;
        for offset in (0..DATA_START).step_by(LABEL_SIZE) {
            if read_block(&disk, offset)?.iter().any(|&byte| byte != 0) {
                let problem = "it is in use; if its data is not needed, zero its first MiB";
                return Err(Error::new(ErrorKind::InvalidInput, problem));
            }
        }
        let map = shape.empty_map();
        let standing = Standing {
            shape,
            origin: is_owner.then(|| DeviceId::random().to_bytes()),
            state: if is_owner { State::Ahead } else { State::Stale },
            epoch: is_owner.into(),
            generation: Generation::default(),
            revision: 0,
        };
        let replica = Self::new(disk, standing, map);
        replica.update(|_| ())?;
        Ok(replica)
    }

    /// Opens a labelled disk. One bad slot is repaired from the other, unless the disk is read-only.
    pub fn open(disk: impl BlockDevice) -> Result<Self> {
        let refuse = |flaw| match flaw {
            Flaw::Absent => Error::new(ErrorKind::InvalidInput, flaw),
            Flaw::Damaged => Error::new(ErrorKind::Corrupted, flaw),
            Flaw::Newer(_) => Error::new(ErrorKind::Unsupported, flaw),
        };
        if disk.info().size < DATA_START {
            return Err(refuse(Flaw::Absent));
        }
        let slots = [read_block(&disk, SLOTS[0])?, read_block(&disk, SLOTS[1])?];
        // The first slot is written first, so if it is whole it is the newer.
        let (good, (standing, map)) = match slots.each_ref().map(|slot| label::decode(slot)) {
            [Err(flaw @ Flaw::Newer(_)), _] | [_, Err(flaw @ Flaw::Newer(_))] => {
                return Err(refuse(flaw));
            }
            [Ok(label), _] => (0, label),
            [_, Ok(label)] => (1, label),
            [Err(Flaw::Absent), Err(Flaw::Absent)] => return Err(refuse(Flaw::Absent)),
            _ => return Err(refuse(Flaw::Damaged)),
        };
        check_fit(&disk, &standing.shape)?;
        if !disk.info().read_only {
            // After a kill, what was just read may still be only in a cache.
            disk.flush()?;
            if slots[0] != slots[1] {
                tracing::warn!(
                    "one label was unfinished or damaged, and is restored from the other"
                );
                disk.write(SLOTS[1 - good], slots[good].bufs(), DURABLE)?;
            }
        }
        Ok(Self::new(disk, standing, map))
    }

    fn new(disk: impl BlockDevice, standing: Standing, dirty: FixedBitSet) -> Self {
        let (shape, below) = (standing.shape.clone(), disk.info());
        let id = DeviceId::from_name("mirror").derive(&shape.name);
        let info = Info::new(id, shape.size, shape.block_size).with_max_transfer(MAX_TRANSFER);
        let (stored, touched) = (dirty.clone(), shape.empty_map());
        Self {
            disk: Box::new(disk),
            info: info.with_durability(below.durability),
            shape,
            standing: Mutex::new(standing),
            map: Mutex::new(Map {
                dirty,
                stored,
                touched,
            }),
            pen: Mutex::new(None),
        }
    }

    pub(crate) fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.info.check_read(offset, into.len())?;
        self.disk.read(DATA_START + offset, into)
    }

    pub(crate) fn check(&self, change: Change, data: Bufs<'_>) -> Result<()> {
        match change {
            Change::Write { offset, len, .. } if len == data.len() as u64 => {
                self.info.check_write(offset, data.len())
            }
            Change::Write { .. } => Err(ErrorKind::InvalidInput.into()),
            Change::Zero { offset, len, .. } => self.info.check_change(offset, len),
            Change::Flush => Ok(()),
        }
    }

    pub(crate) fn apply(&self, change: Change, data: Bufs<'_>) -> Result<()> {
        match change {
            Change::Write { offset, fua, .. } => {
                self.disk
                    .write(DATA_START + offset, data, WriteOptions::new().with_fua(fua))
            }
            Change::Zero {
                offset,
                len,
                fua,
                may_discard,
            } => {
                let options = ZeroOptions::new()
                    .with_fua(fua)
                    .with_may_discard(may_discard);
                self.disk.write_zeroes(DATA_START + offset, len, options)
            }
            Change::Flush => self.disk.flush(),
        }
    }

    pub(crate) fn flush(&self) -> Result<()> {
        self.disk.flush()
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing.lock().clone()
    }

    pub(crate) fn state(&self) -> State {
        self.standing.lock().state
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.standing.lock().epoch
    }

    /// Changes the standing durably, and returns the new one.
    pub(crate) fn update(&self, change: impl FnOnce(&mut Standing)) -> Result<Standing> {
        let mut pen = self.pen.lock();
        let mut standing = self.standing();
        change(&mut standing);
        standing.revision += 1;
        self.store(&mut pen, &standing)?;
        *self.standing.lock() = standing.clone();
        Ok(standing)
    }

    /// Changes the state durably, if it is one of `from`.
    pub(crate) fn shift(&self, from: &[State], to: State) -> Result<()> {
        let mut pen = self.pen.lock();
        let mut standing = self.standing();
        if from.contains(&standing.state) {
            (standing.state, standing.revision) = (to, standing.revision + 1);
            self.store(&mut pen, &standing)?;
            *self.standing.lock() = standing;
        }
        Ok(())
    }

    pub(crate) fn dirty(&self) -> FixedBitSet {
        self.map.lock().dirty.clone()
    }

    /// Returns once the disk's map has `range`. Threads that wait together share one label.
    pub(crate) fn mark(&self, range: Range<u64>) -> Result<()> {
        let size = self.shape.region_size;
        let regions = (range.start / size) as usize..range.end.div_ceil(size) as usize;
        let is_stored = |map: &Map| map.stored.contains_all_in_range(regions.clone());
        let mut map = self.map.lock();
        map.touched.insert_range(regions.clone());
        if is_stored(&map) {
            return Ok(());
        }
        map.dirty.insert_range(regions.clone());
        drop(map);
        let mut pen = self.pen.lock();
        if is_stored(&self.map.lock()) {
            return Ok(());
        }
        self.store(&mut pen, &self.standing())
    }

    /// Adds to the map, for the next label.
    pub(crate) fn add_dirty(&self, regions: &FixedBitSet) {
        let mut map = self.map.lock();
        let count = map.dirty.len();
        map.dirty
            .extend(regions.ones().take_while(|&region| region < count));
    }

    /// Empties the map, for the next label.
    pub(crate) fn clear_dirty(&self) {
        let mut map = self.map.lock();
        map.dirty.clear();
        map.stored.clear();
    }

    /// Keeps only `pending`, and what was marked since the last call. Says whether that is less.
    pub(crate) fn sweep(&self, pending: &FixedBitSet) -> bool {
        let Map {
            dirty,
            stored,
            touched,
        } = &mut *self.map.lock();
        let before = dirty.count_ones(..);
        touched.union_with(pending);
        dirty.intersect_with(touched);
        stored.intersect_with(touched);
        touched.clear();
        dirty.count_ones(..) < before
    }

    /// Why the label cannot be written, if it cannot. It does not wait for a write.
    pub(crate) fn failure(&self) -> Option<String> {
        self.pen.try_lock()?.clone()
    }

    pub(crate) fn store_map(&self) -> Result<()> {
        self.store(&mut self.pen.lock(), &self.standing())
    }

    fn store(&self, failure: &mut Option<String>, standing: &Standing) -> Result<()> {
        let mut dirty = self.dirty();
        let label = label::encode(standing, &dirty)?;
        if failure.is_none() {
            let write = |&slot| self.disk.write(slot, label.bufs(), DURABLE);
            // A write that was given up could leave the only good slot to be torn by the next.
            let written = rmi::CancelToken::new().run(|| SLOTS.iter().try_for_each(write));
            *failure = written.err().map(|cause| {
                format!("could not write the label: {cause}; mend the disk, and restart")
            });
        }
        if let Some(problem) = failure {
            return Err(Error::new(ErrorKind::Io, problem.clone()));
        }
        let mut map = self.map.lock();
        dirty.intersect_with(&map.dirty);
        map.stored = dirty;
        Ok(())
    }
}

fn read_block(disk: &impl BlockDevice, offset: u64) -> Result<IoBuf> {
    let mut block = IoBuf::try_new(LABEL_SIZE)?;
    disk.read(offset, block.bufs_mut())?;
    Ok(block)
}

fn check_fit(disk: &impl BlockDevice, shape: &Shape) -> Result<()> {
    let (disk, needed) = (disk.info(), DATA_START + shape.size);
    let problem = if disk.size < needed {
        format!("it has {} bytes, and {shape} needs {needed}", disk.size)
    } else if !shape.block_size.is_multiple_of(disk.block_size) {
        format!(
            "its blocks of {} are too large for {shape}",
            disk.block_size
        )
    } else if disk.max_transfer.is_some_and(|most| most < MAX_TRANSFER) {
        format!("it cannot move {MAX_TRANSFER} bytes in one request")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::InvalidInput, problem))
}
