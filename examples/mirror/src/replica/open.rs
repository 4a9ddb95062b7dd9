//! Creating, opening and migrating a copy.

use rmi::block::{BlockDevice, DeviceId, Error, ErrorKind, Info, Result};
use rmi::io::IoBuf;
use rmi::sync::Mutex;

use super::checksums::{Table, is_zero};
use super::disk::Disk;
use super::label::{self, COMMIT_RECORD, Flaw, LABEL_SIZE, Label, SLOTS};
use super::{Ledger, MAX_TRANSFER, Maps, Replica};
use crate::shape::{DATA_START, PAGE, Shape};
use crate::standing::{Generation, Standing, State};

const TRUNCATED: &str = "so it has been truncated; promote the other node, delete this copy, and \
    create it again without `--owner`";

impl Replica {
    /// Labels a disk whose first MiB is blank. The owner's bytes become the volume, and a follower's
    /// are overwritten.
    pub fn create(disk: impl BlockDevice, shape: Shape, is_owner: bool) -> Result<Self> {
        Self::label(Disk::new(disk), shape, is_owner, false)
    }

    /// Like [`create`](Self::create), for a disk that holds only zeroes, such as a new file. Nothing
    /// then needs to read it, or to copy it.
    pub fn create_on_zeroes(disk: impl BlockDevice, shape: Shape, is_owner: bool) -> Result<Self> {
        Self::label(Disk::new(disk), shape, is_owner, true)
    }

    fn label(disk: Disk, shape: Shape, is_owner: bool, is_zeroed: bool) -> Result<Self> {
        if !is_zero(&disk.load(0, DATA_START.min(disk.device.info().size) as usize)?) {
            let problem = "it is in use, or holds data; if that is not needed, zero its first MiB";
            return Err(Error::new(ErrorKind::InvalidInput, problem));
        }
        check_fit(&disk, &shape, shape.disk_size())?;
        let used = match is_zeroed {
            true => shape.empty_map(),
            false => shape.full_map(),
        };
        let label = Label {
            maps: Maps::new(&shape, used),
            // A follower's first catch-up writes its checksums.
            summed: Some(if is_zeroed || !is_owner {
                shape.size
            } else {
                0
            }),
            standing: Standing {
                shape,
                origin: is_owner.then(|| DeviceId::random().to_bytes()),
                state: if is_owner { State::Ahead } else { State::Stale },
                epoch: is_owner.into(),
                generation: Generation::default(),
                commits: 0,
                map_from: 0,
                forked_at: None,
                revision: 0,
            },
        };
        let mut replica = Self::new(disk, label)?;
        replica.renew_seal()?;
        replica.update(|_| ())?;
        Ok(replica)
    }

    /// Opens a labelled disk. Unless it is read-only, one bad label is repaired from the other, and a
    /// copy without checksums gets them if the disk has [room](Shape::disk_size).
    pub fn open(disk: impl BlockDevice) -> Result<Self> {
        let disk = Disk::new(disk);
        let (mut label, below) = (read_label(&disk)?, disk.device.info());
        let shape = &label.standing.shape;
        let has_checksums = label.summed.is_some();
        let needed = match has_checksums {
            true => shape.disk_size(),
            false => DATA_START + shape.size,
        };
        if below.size < needed {
            let size = below.size;
            let problem = format!("it has {size} bytes, and {shape} needs {needed}, {TRUNCATED}");
            return Err(Error::new(ErrorKind::Corrupted, problem));
        }
        check_fit(&disk, shape, needed)?;
        let gets_checksums = !has_checksums && !below.read_only && below.size >= shape.disk_size();
        if gets_checksums {
            label.summed = Some(0);
        }
        let mut replica = Self::new(disk, label)?;
        if gets_checksums {
            replica.renew_seal()?;
            replica.store_maps()?;
        } else if replica.table.as_ref().is_some_and(|it| !it.is_sealed()) {
            let problem = format!("its last page is missing, {TRUNCATED}");
            return Err(Error::new(ErrorKind::Corrupted, problem));
        }
        Ok(replica)
    }

    /// Makes the disk differ from every image that was taken of it before.
    pub(crate) fn renew_seal(&mut self) -> Result<()> {
        (self.table.iter_mut()).try_for_each(|table| table.renew_seal(&self.disk))
    }

    /// The size to which the disk must grow for its copy to get checksums, if it has none.
    pub fn room_needed(&self) -> Option<u64> {
        self.summed().is_none().then(|| self.shape.disk_size())
    }

    /// Sets what errors call the disk.
    #[must_use]
    pub fn named(mut self, name: impl std::fmt::Display) -> Self {
        self.disk.name = format!("the disk {name}");
        self
    }

    fn new(disk: Disk, mut label: Label) -> Result<Self> {
        let (shape, below) = (label.standing.shape.clone(), disk.device.info());
        let (standing, record) = (&mut label.standing, read_commit_record(&disk)?);
        let commits = label::decode_commit(&record, standing.revision);
        standing.commits = standing.commits.max(commits.unwrap_or(0));
        *disk.pen.lock() = record;

        let table = label.summed.map(|_| Table::open(&disk, &shape));
        let table = table.transpose()?;
        if !below.read_only {
            // After a kill, what was just read may still be only in a cache.
            disk.flush()?;
        }
        let id = DeviceId::from_name("mirror").derive(&shape.name);
        let info = Info::new(id, shape.size, shape.block_size).with_max_transfer(MAX_TRANSFER);
        let ledger = Ledger {
            stored: label.maps.clone(),
            has_shrunk: false,
            touched: shape.empty_map(),
            interrupted: label.maps.writing.clone(),
            summed: label.summed.unwrap_or(0),
            next: label,
        };
        Ok(Self {
            disk,
            table,
            info: info.with_durability(below.durability),
            shape,
            ledger: Mutex::new(ledger),
        })
    }
}

/// Without its record, an owner may look like a restored backup, but never like a newer copy.
fn read_commit_record(disk: &Disk) -> Result<IoBuf> {
    disk.load(COMMIT_RECORD, PAGE).or_else(|error| {
        let blank = IoBuf::try_new(PAGE)?;
        disk.write(COMMIT_RECORD, blank.bufs()).map_err(|_| error)?;
        Ok(blank)
    })
}

fn read_label(disk: &Disk) -> Result<Label> {
    let refuse = |flaw| match flaw {
        Flaw::Absent => Error::new(ErrorKind::InvalidInput, flaw),
        Flaw::Damaged => Error::new(ErrorKind::Corrupted, flaw),
        Flaw::Newer(_) => Error::new(ErrorKind::Unsupported, flaw),
    };
    let below = disk.device.info();
    if below.size < DATA_START {
        return Err(refuse(Flaw::Absent));
    }
    let slots = match SLOTS.map(|slot| disk.load(slot, LABEL_SIZE)) {
        [Err(error), Err(_)] => return Err(error),
        slots => slots.map(|slot| slot.unwrap_or_else(|_| IoBuf::new(LABEL_SIZE))),
    };
    // The first slot is written first, so if it is whole it is the newer.
    let (good, label) = match slots.each_ref().map(|slot| label::decode(slot)) {
        [Err(flaw @ Flaw::Newer(_)), _] | [_, Err(flaw @ Flaw::Newer(_))] => {
            return Err(refuse(flaw));
        }
        [Ok(label), _] => (0, label),
        [_, Ok(label)] => (1, label),
        [Err(Flaw::Absent), Err(Flaw::Absent)] => return Err(refuse(Flaw::Absent)),
        _ => return Err(refuse(Flaw::Damaged)),
    };
    if !below.read_only && slots[0] != slots[1] {
        tracing::warn!("one label was unfinished or damaged, and is restored from the other");
        // The good one must be durable before the other is touched.
        disk.flush()?;
        disk.write(SLOTS[1 - good], slots[good].bufs())?;
    }
    Ok(label)
}

fn check_fit(disk: &Disk, shape: &Shape, needed: u64) -> Result<()> {
    let disk = disk.device.info();
    let problem = if disk.size < needed {
        format!("it has {} bytes, and {shape} needs {needed}", disk.size)
    } else if !shape.block_size.is_multiple_of(disk.block_size) {
        format!(
            "its blocks of {} are too large for {shape}; see `--block-size`",
            disk.block_size
        )
    } else if disk.max_transfer.is_some_and(|most| most < MAX_TRANSFER) {
        format!("it cannot move {MAX_TRANSFER} bytes in one request")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::InvalidInput, problem))
}
