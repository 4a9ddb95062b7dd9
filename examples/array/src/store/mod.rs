//! One node's disk. It reads and writes pages for the owner that has the newest epoch.

mod label;
pub(crate) mod services;

use std::sync::{Arc, OnceLock};

pub(crate) use label::{Epoch, Label, PoolId};
use rmi::block::{self, BlockDevice, Durability, ErrorKind, WriteOptions};
use rmi::io::IoBuf;
use rmi::sync::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use services::{Attachment, Session};

use crate::failure::{Failure, Result};
use crate::shape::{LABEL_BYTES, PAGE, Shape};

const LONGEST_TRANSFER: usize = 1 << 20;

/// A formatted disk.
pub struct Store {
    device: Box<dyn BlockDevice>,
    pub(crate) shape: Shape,
    pub(crate) node: usize,
    /// Each request holds it for reading, so that an attachment waits for those of the last session.
    session: RwLock<Option<Session>>,
    /// As the disk has it.
    label: Mutex<Label>,
    /// Held while the label is written or compared with the disk's.
    labelling: Mutex<()>,
    /// Why the disk is out of use. It may have dropped data that it had taken.
    failure: OnceLock<String>,
}

/// How a disk stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub shape: Shape,
    pub node: usize,
    pub promised: Epoch,
    /// `None` for a blank disk.
    pub pool: Option<PoolId>,
    pub failure: Option<String>,
}

fn read_all(device: &dyn BlockDevice, offset: u64, into: &mut [u8]) -> block::Result<()> {
    let step = device.info().transfer_size(LONGEST_TRANSFER);
    let mut parts = (offset..).step_by(step).zip(into.chunks_mut(step));
    parts.try_for_each(|(at, part)| device.read(at, part.into()))
}

/// Returns when the bytes are durable.
fn write_all(device: &dyn BlockDevice, offset: u64, from: &[u8]) -> block::Result<()> {
    let (step, durable) = (
        device.info().transfer_size(LONGEST_TRANSFER),
        WriteOptions::new().with_fua(true),
    );
    let mut parts = (offset..).step_by(step).zip(from.chunks(step));
    parts.try_for_each(|(at, part)| device.write(at, part.into(), durable))
}

fn check_fit(device: &dyn BlockDevice, needed: u64) -> Result<()> {
    let info = device.info();
    Err(Failure::invalid(
        if !PAGE.is_multiple_of(info.block_size as usize) {
            format!(
                "its blocks of {} bytes do not divide a page of {PAGE}",
                info.block_size
            )
        } else if info.durability == Durability::Unflushable {
            "it cannot make writes durable".to_owned()
        } else if info.size < needed {
            format!(
                "it has {} bytes and needs {needed}, so it is too small or has been truncated",
                info.size
            )
        } else {
            return Ok(());
        },
    ))
}

impl Store {
    /// Makes `device` the blank disk of a pool's node. Parks.
    ///
    /// # Errors
    /// If the disk will not do, or does not start and end with zeroes and `force` is false.
    pub fn format(
        device: &dyn BlockDevice,
        shape: &Shape,
        node: usize,
        force: bool,
    ) -> block::Result<()> {
        if node >= shape.nodes {
            return Err(Failure::invalid(format!(
                "the nodes are numbered from 0 to {}",
                shape.nodes - 1
            ))
            .into());
        }
        check_fit(device, shape.disk_bytes())?;
        // File systems, partition tables and RAID sets keep their signatures in these places.
        let mut bytes = IoBuf::try_new(4 * LABEL_BYTES as usize)?;
        for offset in [
            0,
            (device.info().size - bytes.len() as u64) / PAGE as u64 * PAGE as u64,
        ] {
            if !force
                && (read_all(device, offset, &mut bytes).is_err()
                    || bytes.chunks(PAGE).any(|it| *it != [0; PAGE]))
            {
                let what = match Label::read(device) {
                    Ok(Some((label, _))) => format!("node {} of {}", label.node, label.shape),
                    _ => "data".to_owned(),
                };
                return Err(
                    Failure::invalid(format!("it holds {what}; `--force` destroys that")).into(),
                );
            }
        }
        // This also gives the labels their space on a thin disk.
        bytes.fill(0);
        write_all(device, 0, &bytes[..2 * LABEL_BYTES as usize])?;
        let label = Label {
            shape: shape.clone(),
            node,
            revision: 0,
            promised: Epoch::default(),
            root: None,
        };
        label.write(device, [0, 1])
    }

    /// Opens a disk that has been formatted, and mends its label if one copy is bad. Parks.
    ///
    /// # Errors
    /// If it has no label, a damaged one or a newer one, or is too small.
    pub fn open(device: impl BlockDevice) -> block::Result<Self> {
        let unformatted = || Failure::invalid("it has no array's label; `array format` makes one");
        let has_room = device.info().size >= 2 * LABEL_BYTES;
        let found = has_room.then(|| Label::read(&device)).transpose()?;
        let (label, are_newest) = found.flatten().ok_or_else(unformatted)?;
        check_fit(&device, label.shape.disk_bytes())?;
        // If only the process has died, what it wrote last may still be in a cache.
        device.flush()?;
        label.write(&device, (0..2).filter(|&copy| !are_newest[copy as usize]))?;
        Ok(Self {
            device: Box::new(device),
            shape: label.shape.clone(),
            node: label.node,
            session: RwLock::new(None),
            label: Mutex::new(label),
            labelling: Mutex::new(()),
            failure: OnceLock::new(),
        })
    }

    /// What its pool's disks have in common.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The number of its node.
    pub fn node(&self) -> usize {
        self.node
    }

    /// It waits for no disk.
    pub(crate) fn standing(&self) -> Standing {
        let label = self.label.lock();
        Standing {
            shape: label.shape.clone(),
            node: label.node,
            promised: label.promised,
            pool: label.root.as_ref().map(|(pool, _)| *pool),
            failure: self.failure.get().cloned(),
        }
    }

    pub(crate) fn attach(&self, attachment: &Attachment) -> Result<Label> {
        let (mut session, _alone) = (self.session.write(), self.labelling.lock());
        let (label, new) = (self.label.lock().clone(), attachment.session);
        self.standing()
            .check(&attachment.shape, attachment.node, Some(attachment.pool))?;
        if new.epoch < label.promised {
            return Err(Failure::Fenced);
        } else if *session >= Some(new) {
            return Err(Failure::NotNow("a later session has begun".into()));
        }
        *session = None;
        if new.epoch > label.promised {
            self.relabel(|it| it.promised = new.epoch)?;
        }
        *session = Some(new);
        Ok(label)
    }

    /// Does `work` if `session` is the one that this store obeys.
    pub(crate) fn obey<R>(&self, session: Session, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let present = self.session.read();
        match *present == Some(session) {
            true => self.check_health().and_then(|()| work()),
            false if self.label.lock().promised > session.epoch => Err(Failure::Fenced),
            false => Err(Failure::NotNow(
                "it has restarted, or the session has ended".into(),
            )),
        }
    }

    /// Says whether every page could be read. The others are zeroes.
    pub(crate) fn read(&self, session: Session, offset: u64, into: &mut [u8]) -> Result<bool> {
        self.check_range(offset, into.len())?;
        self.obey(session, || match read_all(&*self.device, offset, into) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                Err(Failure::NotNow(error.to_string()))
            }
            Err(error) if error.kind() == ErrorKind::Offline => Err(self.fail(&error)),
            Err(_) => {
                let pages = (offset..).step_by(PAGE).zip(into.chunks_mut(PAGE));
                let read = |(at, page): (u64, &mut [u8])| {
                    read_all(&*self.device, at, page).map_err(|_| page.fill(0))
                };
                Ok(pages.map(read).filter(Result::is_err).count() == 0)
            }
        })
    }

    pub(crate) fn write(&self, session: Session, offset: u64, from: &[u8]) -> Result<()> {
        self.check_range(offset, from.len())?;
        self.obey(session, || {
            self.settle(write_all(&*self.device, offset, from))
        })
    }

    pub(crate) fn publish(&self, session: Session, pool: PoolId, root: Arc<[u8]>) -> Result<()> {
        self.obey(session, || {
            let _alone = self.labelling.lock();
            self.relabel(|label| label.root = Some((pool, root)))
        })
    }

    /// Notices a disk that has been truncated, overwritten or replaced while its node runs.
    pub(crate) fn check_label(&self) {
        let _alone = self.labelling.lock();
        let found = Label::read(&*self.device);
        match found
            .ok()
            .flatten()
            .filter(|(label, _)| *label == *self.label.lock())
        {
            _ if self.failure.get().is_some() => {}
            None => {
                drop(self.fail(&"its label is unreadable, or has been changed by another program"))
            }
            Some((label, are_newest)) => {
                let spoiled = (0..2).filter(|&copy| !are_newest[copy as usize]);
                drop(self.settle(label.write(&*self.device, spoiled)));
            }
        }
    }

    /// The caller holds `labelling`.
    fn relabel(&self, change: impl FnOnce(&mut Label)) -> Result<()> {
        let mut label = self.label.lock().clone();
        change(&mut label);
        label.revision += 1;
        label
            .write(&*self.device, [0, 1])
            .map_err(|error| self.fail(&error))?;
        *self.label.lock() = label;
        self.check_health()
    }

    /// A disk that is only full has lost nothing.
    fn settle(&self, written: block::Result<()>) -> Result<()> {
        match written {
            Err(error) if error.kind() == ErrorKind::NoSpace => Err(error.into()),
            Err(error) => Err(self.fail(&error)),
            Ok(()) => self.check_health(),
        }
    }

    fn fail(&self, cause: &dyn std::fmt::Display) -> Failure {
        if self.failure.set(cause.to_string()).is_ok() {
            tracing::error!("this node's disk has failed: {cause}");
        }
        disk_has_failed(cause)
    }

    fn check_health(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |cause| Err(disk_has_failed(cause)))
    }

    fn check_range(&self, offset: u64, len: usize) -> Result<()> {
        let end = offset.saturating_add(len as u64);
        let is_valid = offset >= 2 * LABEL_BYTES
            && end <= self.shape.disk_bytes()
            && (offset | end).is_multiple_of(PAGE as u64);
        is_valid
            .then_some(())
            .ok_or_else(|| Failure::invalid("that range is not whole pages of the slots"))
    }
}

fn disk_has_failed(cause: &dyn std::fmt::Display) -> Failure {
    Failure::NotNow(format!(
        "its disk has failed ({cause}); mend or replace that, and restart the node"
    ))
}

impl Standing {
    /// Fails unless the disk works, and is the one that was expected. A blank one suits any `pool`.
    pub fn check(&self, shape: &Shape, node: usize, pool: Option<PoolId>) -> Result<()> {
        Err(Failure::NotNow(match &self.failure {
            _ if self.shape != *shape => {
                format!("its disk is for {}, and not for {shape}", self.shape)
            }
            _ if self.node != node => format!(
                "it has the disk of node {}; check the order of `--nodes`",
                self.node
            ),
            _ if self
                .pool
                .zip(pool)
                .is_some_and(|(ours, theirs)| ours != theirs) =>
            {
                "its disk belongs to another pool of this name".to_owned()
            }
            Some(cause) => return Err(disk_has_failed(cause)),
            None => return Ok(()),
        }))
    }
}
