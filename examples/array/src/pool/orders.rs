//! The operator's orders, as the owner carries them out.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::room::Priority;
use super::transact::Author;
use super::{Pool, Ticket};
use crate::catalog::{Audit, Id, Step, Tx, VOLUMES, Volume, VolumeInfo};
use crate::failure::Result;
use crate::log::Segment;
use crate::shape::PAGE;
use crate::status::{Progress, Space};

/// An order in a form that does no harm if it is carried out twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Create {
        name: String,
        uuid: [u8; 16],
        size: u64,
    },
    Copy {
        source: String,
        name: String,
        uuid: [u8; 16],
        is_snapshot: bool,
    },
    Grow {
        name: String,
        size: u64,
    },
    Delete(Id),
    Find(String),
    List,
    Scrub,
    Audit,
}

/// The result of an order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// There is nothing to tell.
    Done,
    /// The volume that was made, grown or asked for.
    Volume(VolumeInfo),
    /// All volumes and snapshots, by name.
    Volumes(Vec<VolumeInfo>),
    /// What a check has found.
    Audit(Audit),
}

/// The owner's part of the pool's status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub space: Space,
    /// By node: why it is out of use, if it is; and its segments that wait for repair.
    pub nodes: Vec<(Option<String>, u64)>,
    pub rebuild: Option<Progress>,
    pub scrub: Option<Progress>,
    pub damaged_segments: u64,
    pub repaired: u64,
    pub is_full: bool,
}

impl Pool {
    pub fn command(&self, ticket: Ticket, command: &Command) -> Result<Outcome> {
        let priority = if let Command::Delete(_) = command {
            Priority::Deleting
        } else {
            Priority::Storing
        };
        self.serve(ticket, priority, |author| {
            let info = |volume: Volume| Outcome::Volume(volume.info());
            let read = |outcome: Outcome| self.acknowledge(false).map(|()| outcome);
            match command {
                Command::Create { name, uuid, size } => {
                    self.carry_out(author, |tx| tx.create_volume(name, *uuid, *size).map(info))
                }
                Command::Copy {
                    source,
                    name,
                    uuid,
                    is_snapshot,
                } => self.carry_out(author, |tx| {
                    tx.copy_volume(source, name, *uuid, *is_snapshot).map(info)
                }),
                Command::Grow { name, size } => {
                    self.carry_out(author, |tx| tx.grow_volume(name, *size).map(info))
                }
                Command::Delete(id) => {
                    self.carry_out(author, |tx| tx.delete_volume(*id).map(|()| Outcome::Done))
                }
                Command::Find(name) => read(self.look(|tx| tx.volume_named(name).map(info))?),
                Command::List => read(Outcome::Volumes(self.volumes()?)),
                Command::Audit => read(Outcome::Audit(self.check()?)),
                Command::Scrub => {
                    self.start_scrub();
                    read(Outcome::Done)
                }
            }
        })
    }

    fn carry_out(
        &self,
        author: &Author<'_>,
        change: impl FnMut(&mut Tx<'_>) -> Step<Outcome>,
    ) -> Result<Outcome> {
        let applied = self.change(author, &[], change)?;
        self.acknowledge(applied.has_changed)?;
        self.cleaner.ring();
        Ok(applied.result)
    }

    pub(super) fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        let (view, mut volumes) = (self.state.lock().tree.view(VOLUMES.keys()), Vec::new());
        let visit = |_, value: &[u8]| {
            Ok(postcard::from_bytes(value).map(|it: Volume| volumes.push(it.info()))?)
        };
        view.for_each(|pointer| self.load(pointer), visit)?;
        volumes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(volumes)
    }

    pub fn report(&self, ticket: Ticket) -> Result<Report> {
        self.serve(ticket, Priority::Freeing, |_| {
            let (totals, members, shape) = (
                self.look(|tx| Ok(tx.totals))?,
                &self.log.members,
                self.log.shape(),
            );
            members.confirm(Default::default())?;
            let (root, attached) = (self.log.root().clone(), members.attached());
            let count = |is_it: &dyn Fn(&Segment) -> bool| {
                root.segments.values().filter(|it| is_it(it)).count() as u64
            };
            let trouble = |node| match attached.has(node) {
                true => members
                    .full()
                    .has(node)
                    .then(|| "its disk is full".to_owned()),
                false => Some(
                    members
                        .trouble(node)
                        .unwrap_or_else(|| "it has not answered yet".into()),
                ),
            };
            let left = count(&|it| {
                it.suspects != it.suspects.without(attached) || self.is_needlessly_narrow(it)
            });
            let total = self
                .most_to_mend
                .update(
                    Relaxed,
                    Relaxed,
                    |most| if left == 0 { 0 } else { most.max(left) },
                )
                .max(left);
            let is_full =
                totals.charge() + 2 * PAGE as u64 > self.capacity() || self.is_out_of_segments();
            Ok(Report {
                space: Space {
                    capacity: self.capacity(),
                    used: totals.charge(),
                    logical: totals.mapped * PAGE as u64,
                    unique: totals.blocks * PAGE as u64,
                    compressed: totals.block_bytes,
                    metadata: root.tree_bytes(),
                    raw_capacity: shape.nodes as u64 * shape.slots * shape.slot_bytes,
                    raw_used: root
                        .segments
                        .values()
                        .map(|it| it.stripe.places.len() as u64 * shape.slot_bytes)
                        .sum(),
                    is_releasing: totals.garbage > 0,
                    client_writes: self.written.load(Relaxed),
                    disk_writes: self.log.written.load(Relaxed),
                },
                nodes: (0..shape.nodes)
                    .map(|node| (trouble(node), count(&|it| it.suspects.has(node))))
                    .collect(),
                rebuild: (left > 0).then(|| Progress {
                    done: total - left,
                    total,
                }),
                scrub: *self.scrub.lock(),
                damaged_segments: count(&|it| it.is_damaged),
                repaired: self.log.repaired.load(Relaxed),
                is_full,
            })
        })
    }
}
