//! A volume as its clients see it, on any node.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rmi::block::{
    self, BlockDevice, Durability, ErrorKind, Extent, ExtentKind, Info, WriteOptions, ZeroOptions,
};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::sync::{RangeGuard, RangeLock};

use super::services::{EXTENT, READ_VOLUME, WRITE_VOLUME};
use super::{LONGEST_REQUEST, Owner, Shared};
use crate::catalog::{Id, VolumeInfo};
use crate::failure::{Failure, Result};
use crate::pool::Change;
use crate::shape::PAGE;

/// One request zeroes at most this much beyond a hole, so that it ends well within its deadline.
const LONGEST_ZEROING: u64 = 32 << 20;

/// A volume that this node has open, however often.
pub struct Opened {
    pub id: Id,
    pub name: String,
    /// It grows when the node hears that the volume has.
    pub size: AtomicU64,
    /// Overlapping changes land in the order of their arrival. Otherwise one that waits for an owner could land
    /// on top of what its client writes after giving up and connecting again.
    changing: RangeLock,
}

/// A volume or a snapshot. A change is durable when it returns, so a flush has nothing to do.
pub struct Volume {
    shared: Arc<Shared>,
    opened: Arc<Opened>,
    info: Info,
}

impl Shared {
    pub(super) fn open_volumes(&self) -> Vec<Arc<Opened>> {
        let mut opened = self.opened.lock();
        opened.retain(|it| it.strong_count() > 0);
        opened.iter().filter_map(|it| it.upgrade()).collect()
    }

    fn note_open(&self, found: &VolumeInfo) -> Arc<Opened> {
        let mut all = self.opened.lock();
        let known = all
            .iter()
            .filter_map(|it| it.upgrade())
            .find(|it| it.id == found.id);
        let opened = known.unwrap_or_else(|| {
            let opened = Arc::new(Opened {
                id: found.id,
                name: found.name.clone(),
                size: AtomicU64::new(0),
                changing: RangeLock::new(),
            });
            all.push(Arc::downgrade(&opened));
            opened
        });
        opened.size.fetch_max(found.size, Relaxed);
        opened
    }

    pub(super) fn refresh_volumes(&self) {
        let names = Vec::from_iter(self.open_volumes().iter().map(|it| it.name.clone()));
        names
            .iter()
            .filter_map(|name| self.find(name).ok())
            .for_each(|found| self.note_size(&found));
    }

    pub(super) fn note_size(&self, found: &VolumeInfo) {
        for opened in self.open_volumes().iter().filter(|it| it.id == found.id) {
            opened.size.fetch_max(found.size, Relaxed);
        }
    }
}

impl Volume {
    pub(super) fn new(shared: &Arc<Shared>, found: &VolumeInfo) -> Result<Self> {
        let opened = shared.note_open(found);
        let info = Info::new(found.uuid.parse()?, found.size, 512)
            .with_preferred_block_size(PAGE as u32)
            .with_durability(Durability::OnWrite)
            .with_read_only(found.is_snapshot);
        Ok(Self {
            shared: Arc::clone(shared),
            opened,
            info,
        })
    }

    fn read_piece(&self, offset: u64, mut into: BufsMut<'_>) -> block::Result<()> {
        let (id, len, patience) = (
            self.opened.id,
            into.len(),
            self.shared.cluster.settings.patience,
        );
        let bytes = || offset..offset + len as u64;
        Ok(self.shared.submit(|ticket, owner| match owner {
            Owner::Here(pool) => pool
                .read(ticket, id, bytes())
                .map(|data| into.copy_from_slice(&data)),
            Owner::There(peer) => match READ_VOLUME
                .with(&(ticket, id, bytes()))
                .timeout(patience)
                .call_into(peer, into.reborrow())?
            {
                ((), got) if got == len => Ok(()),
                _ => Err(Failure::NotNow("a reply has the wrong length".into())),
            },
        })?)
    }

    /// Parks until the earlier changes of these bytes have ended.
    fn take_turn(&self, bytes: Range<u64>) -> Result<RangeGuard<'_>> {
        let (lock, patience) = (&self.opened.changing, self.shared.cluster.settings.patience);
        let stuck = || {
            Failure::new(
                ErrorKind::Offline,
                "an earlier change of these bytes has not ended",
            )
        };
        lock.try_write_for(bytes, patience).ok_or_else(stuck)
    }

    /// It is the caller's turn.
    fn change(&self, bytes: Range<u64>, data: Option<&[u8]>) -> block::Result<()> {
        let (change, patience) = (
            Change {
                volume: self.opened.id,
                bytes,
            },
            self.shared.cluster.settings.patience,
        );
        Ok(self.shared.submit(|ticket, owner| match owner {
            Owner::Here(pool) => pool.write(ticket, &change, data),
            Owner::There(peer) => {
                let request = (ticket, change.clone());
                Ok(WRITE_VOLUME
                    .with(&request)
                    .data(data.unwrap_or_default())
                    .timeout(patience)
                    .call(peer)?)
            }
        })?)
    }
}

impl BlockDevice for Volume {
    fn info(&self) -> Info {
        self.info.with_size(self.opened.size.load(Relaxed))
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> block::Result<()> {
        self.info().check_read(offset, into.len())?;
        into.chunks_at(offset, LONGEST_REQUEST)
            .try_for_each(|(at, piece)| self.read_piece(at, piece))
    }

    /// It takes any length, so that all the pieces of a long write share one turn.
    fn write(&self, offset: u64, from: Bufs<'_>, _: WriteOptions) -> block::Result<()> {
        self.info().check_write(offset, from.len())?;
        let _turn = self.take_turn(offset..offset + from.len() as u64)?;
        from.chunks_at(offset, LONGEST_REQUEST)
            .try_for_each(|(at, piece)| {
                let bytes = at..at + piece.len() as u64;
                match piece.as_slice() {
                    Some(data) => self.change(bytes, Some(data)),
                    None => self.change(bytes, Some(&IoBuf::from(piece))),
                }
            })
    }

    fn flush(&self) -> block::Result<()> {
        Ok(())
    }

    fn write_zeroes(&self, offset: u64, len: u64, _: ZeroOptions) -> block::Result<()> {
        self.info().check_change(offset, len)?;
        let (mut start, end) = (offset, offset + len);
        let _turn = self.take_turn(start..end)?;
        while start < end {
            let first = (end - start > LONGEST_ZEROING)
                .then(|| self.extent_at(start, end - start))
                .transpose()?;
            let hole = first
                .filter(|it| it.kind == ExtentKind::Hole)
                .map_or(0, |it| it.len);
            let stop = end.min(start + hole + LONGEST_ZEROING);
            self.change(start..stop, None)?;
            start = stop;
        }
        Ok(())
    }

    fn write_zeroes_quickly(
        &self,
        offset: u64,
        len: u64,
        options: ZeroOptions,
    ) -> block::Result<()> {
        self.write_zeroes(offset, len, options)
    }

    fn discard(&self, offset: u64, len: u64) -> block::Result<()> {
        self.write_zeroes(offset, len, ZeroOptions::new())
    }

    fn extent_at(&self, offset: u64, len: u64) -> block::Result<Extent> {
        self.info().check_range(offset, len)?;
        let (id, bytes, patience) = (
            self.opened.id,
            || offset..offset + len,
            self.shared.cluster.settings.patience,
        );
        let (len, is_data) = self.shared.submit(|ticket, owner| match owner {
            _ if len == 0 => Ok((0, true)),
            Owner::Here(pool) => pool.extent(ticket, id, bytes()),
            Owner::There(peer) => Ok(EXTENT
                .with(&(ticket, id, bytes()))
                .timeout(patience)
                .call(peer)?),
        })?;
        Ok(Extent::new(
            if is_data {
                ExtentKind::Data
            } else {
                ExtentKind::Hole
            },
            len,
        ))
    }
}
