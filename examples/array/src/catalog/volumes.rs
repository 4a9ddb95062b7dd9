//! Volumes, snapshots and clones.

use std::ops::Range;

use rmi::block::ErrorKind;
use serde::{Deserialize, Serialize};

use super::map::span;
use super::{Id, NAMES, Step, Tx, VOLUMES, start_of};
use crate::failure::{Failure, Result};
use crate::shape::{PAGE, check_name};

const LARGEST: u64 = 1 << 50;
/// So that a list of them fits in one reply.
const MOST_VOLUMES: u64 = 50_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub id: Id,
    /// Its id as a device. Whoever asks for a new volume chooses it, so that asking again does no harm.
    pub uuid: [u8; 16],
    pub name: String,
    pub size: u64,
    pub is_snapshot: bool,
    pub(super) top: Id,
    pub(super) top_level: u8,
    /// Its places that have a block.
    pub mapped: u64,
}

/// A volume or a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeInfo {
    /// A random number, which no other volume of the pool has.
    pub id: u64,
    /// The id of its device.
    pub uuid: String,
    /// Its name.
    pub name: String,
    /// In bytes.
    pub size: u64,
    /// The bytes that are not zeroes, before deduplication and compression.
    pub used: u64,
    /// A snapshot is read-only.
    pub is_snapshot: bool,
}

impl Volume {
    pub fn info(&self) -> VolumeInfo {
        VolumeInfo {
            id: self.id,
            uuid: rmi::block::DeviceId::from_bytes(self.uuid).to_string(),
            name: self.name.clone(),
            size: self.size,
            used: self.mapped * PAGE as u64,
            is_snapshot: self.is_snapshot,
        }
    }
}

fn name_key(name: &str) -> u64 {
    start_of(blake3::hash(name.as_bytes()).as_bytes())
}

/// Nodes keep a volume's id across takeovers, which may drop a creation that was never acknowledged. A counter
/// would then give that id to another volume. It has 53 bits, which any reader of JSON can hold.
fn id_of(uuid: &[u8; 16]) -> Id {
    start_of(blake3::hash(uuid).as_bytes()) >> 11
}

fn check_size(size: u64) -> Result<()> {
    let is_valid = (1..=LARGEST).contains(&size) && size.is_multiple_of(PAGE as u64);
    let problem = || {
        Failure::invalid(format!(
            "a volume has a multiple of {PAGE} bytes, up to 1 PiB, and not {size}"
        ))
    };
    is_valid.then_some(()).ok_or_else(problem)
}

impl Tx<'_> {
    /// The volume of a request for these places.
    pub fn volume(&mut self, id: Id, places: &Range<u64>) -> Step<Volume> {
        let deleted = || Failure::new(ErrorKind::Offline, "the volume has been deleted");
        match self.get(&VOLUMES, id)?.ok_or_else(deleted)? {
            volume if places.end <= volume.size / PAGE as u64 => Ok(volume),
            _ => Err(Failure::Final(ErrorKind::OutOfRange.into()).into()),
        }
    }

    /// Calls `change` with a volume that may be written, and stores what it makes of that.
    pub fn change_volume<R>(
        &mut self,
        id: Id,
        places: &Range<u64>,
        change: impl FnOnce(&mut Self, &mut Volume) -> Step<R>,
    ) -> Step<R> {
        let mut volume = self.volume(id, places)?;
        if volume.is_snapshot {
            let message = format!(
                "`{}` is a snapshot, which cannot be changed; make a clone of it",
                volume.name
            );
            return Err(Failure::new(ErrorKind::ReadOnly, message).into());
        }
        let before = (volume.top, volume.mapped, volume.size);
        let result = change(self, &mut volume)?;
        if (volume.top, volume.mapped, volume.size) != before {
            self.put(&VOLUMES, id, &volume);
        }
        Ok(result)
    }

    fn namesake(&mut self, name: &str) -> Step<Option<Volume>> {
        self.get(&NAMES, name_key(name))?
            .map(|id| self.follow(&VOLUMES, id))
            .transpose()
    }

    pub fn volume_named(&mut self, name: &str) -> Step<Volume> {
        let absent = || {
            Failure::invalid(format!(
                "there is no volume {name:?}; `array list` shows those that there are"
            ))
        };
        Ok(self
            .namesake(name)?
            .filter(|it| it.name == name)
            .ok_or_else(absent)?)
    }

    pub fn create_volume(&mut self, name: &str, uuid: [u8; 16], size: u64) -> Step<Volume> {
        check_size(size)?;
        let mut volume = Volume {
            id: 0,
            uuid,
            name: name.to_owned(),
            size: 0,
            is_snapshot: false,
            top: 0,
            top_level: 0,
            mapped: 0,
        };
        self.extend(&mut volume, size);
        self.add_volume(volume)
    }

    /// Makes a snapshot or a clone.
    pub fn copy_volume(
        &mut self,
        source: &str,
        name: &str,
        uuid: [u8; 16],
        is_snapshot: bool,
    ) -> Step<Volume> {
        let source = self.volume_named(source)?;
        self.add_volume(Volume {
            uuid,
            name: name.to_owned(),
            is_snapshot,
            ..source
        })
    }

    fn add_volume(&mut self, mut volume: Volume) -> Step<Volume> {
        check_name(&volume.name).map_err(|problem| Failure::invalid(problem.to_string()))?;
        match self.namesake(&volume.name)? {
            Some(made) if made.uuid == volume.uuid => return Ok(made),
            Some(other) => {
                return Err(Failure::invalid(format!(
                    "there is a volume `{}` already",
                    other.name
                ))
                .into());
            }
            None if self.totals.volumes == MOST_VOLUMES => {
                return Err(Failure::invalid(format!(
                    "a pool has at most {MOST_VOLUMES} volumes and snapshots"
                ))
                .into());
            }
            None => volume.id = id_of(&volume.uuid),
        }
        if self.get(&VOLUMES, volume.id)?.is_some() {
            return Err(Failure::invalid("the volume's random id is taken; try again").into());
        }
        if volume.top != 0 {
            self.share_node(volume.top)?;
        }
        self.put(&VOLUMES, volume.id, &volume);
        self.put(&NAMES, name_key(&volume.name), &volume.id);
        self.totals.volumes += 1;
        self.totals.mapped += volume.mapped;
        Ok(volume)
    }

    pub fn grow_volume(&mut self, name: &str, size: u64) -> Step<Volume> {
        check_size(size)?;
        let id = self.volume_named(name)?.id;
        self.change_volume(id, &(0..0), |tx, volume| {
            if size < volume.size {
                return Err(Failure::invalid(format!(
                    "`{name}` has {} bytes, and a volume cannot shrink",
                    volume.size
                ))
                .into());
            }
            tx.extend(volume, size);
            Ok(volume.clone())
        })
    }

    fn extend(&mut self, volume: &mut Volume, size: u64) {
        volume.size = size;
        while span(volume.top_level + 1) < size / PAGE as u64 {
            self.raise(volume);
        }
    }

    /// It does nothing if the volume is gone already.
    pub fn delete_volume(&mut self, id: Id) -> Step<()> {
        if let Some(volume) = self.get(&VOLUMES, id)? {
            self.remove(&VOLUMES, id);
            self.remove(&NAMES, name_key(&volume.name));
            self.totals.volumes -= 1;
            self.totals.mapped -= volume.mapped;
            if volume.top != 0 {
                self.throw_away(volume.top, volume.top_level);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::Tree;

    #[test]
    fn a_creation_that_is_dropped_does_not_leave_its_id_to_the_next() {
        let first_id = |uuid| {
            let (mut tree, loaded) = (Tree::new(None, 0), Vec::new());
            let made = Tx::new(&mut tree, &loaded, None)
                .and_then(|mut tx| tx.create_volume("one", uuid, 4096));
            made.ok().unwrap().id
        };
        assert_ne!(first_id([1; 16]), first_id([2; 16]));
    }
}
