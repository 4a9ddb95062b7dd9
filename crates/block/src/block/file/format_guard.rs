//! Telling an image in some format from a raw disk whose user has stored such an image in it.
//!
//! The two can have the same bytes. So before a change leaves a known header or footer in a raw
//! disk, the fingerprint of that sector goes into the disk's [mark](raw_mark). An open refuses a
//! header that the mark does not list, such as one that another program has put there since.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rmi_io::raw::off_reactor;
use rmi_io::{Bufs, IoBuf};
use rmi_runtime::CancelToken;
use rmi_sync::Mutex;

use super::formats::{End, SPAN, recognise};
use super::{FileDevice, raw_mark};
use crate::block::{BlockDevice, DeviceId, Error, ErrorKind, Result};

pub(super) struct FormatGuard {
    size: u64,
    /// The file's own, whatever the device's is.
    id: DeviceId,
    /// What the mark lists. It is held during a change to either end of the disk.
    vouched: Mutex<Vec<DeviceId>>,
}

fn ends(size: u64) -> [(End, Range<u64>); 2] {
    let span = size.min(SPAN as u64);
    [(End::Head, 0..span), (End::Tail, size - span..size)]
}

/// With the size, so that it does not fit a real image that has the same header.
fn fingerprint(size: u64, bytes: &[u8]) -> DeviceId {
    DeviceId::from_name([&size.to_be_bytes(), bytes].concat())
}

impl FormatGuard {
    /// Refuses a file that is not raw. Blocks.
    pub(super) fn new(file: &File, size: u64, id: DeviceId) -> io::Result<Self> {
        let vouched = raw_mark::load(file.as_fd(), id);
        for (end, range) in ends(size) {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            // A disk with a bad sector here is still of use.
            if file.read_exact_at(&mut bytes, range.start).is_ok()
                && let Some(format) = recognise(end, &bytes)
                && !vouched.contains(&fingerprint(size, &bytes))
            {
                let message = format!(
                    "it is {}, and not a raw disk; {}, or if these bytes are the disk's own, say \
                     so with the `raw` option (`rmi serve --raw`)",
                    format.name, format.remedy
                );
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
        }
        let vouched = Mutex::new(vouched);
        Ok(Self { size, id, vouched })
    }

    /// Whether a change to `range` has to go through [`change`](Self::change).
    #[inline]
    pub(super) fn covers(&self, range: &Range<u64>) -> bool {
        range.start < SPAN as u64 || range.end + SPAN as u64 > self.size
    }

    /// Calls `apply`, which puts `data`, or else zeroes, in `range`. Whether it does, fails, or is
    /// lost in a crash, the disk can be opened again.
    #[cold]
    pub(super) fn change(
        &self,
        device: &FileDevice,
        range: Range<u64>,
        data: Option<Bufs<'_>>,
        apply: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut vouched = self.vouched.lock();
        let mut needed = Vec::new();
        for (end, sector) in ends(self.size) {
            let changed = range.start.max(sector.start)..range.end.min(sector.end);
            if changed.is_empty() {
                continue;
            }
            let len = (sector.end - sector.start) as usize;
            let mut bytes = match changed == sector {
                true => vec![0; len],
                false => read(device, &sector)?,
            };
            let part = &mut bytes[(changed.start - sector.start) as usize..];
            let part = &mut part[..(changed.end - changed.start) as usize];
            match data {
                Some(data) => {
                    let from = data.split_at((changed.start - range.start) as usize).1;
                    from.split_at(part.len()).0.copy_to_slice(part);
                }
                None => part.fill(0),
            }
            needed.extend(recognise(end, &bytes).map(|_| fingerprint(self.size, &bytes)));
        }
        if !needed.iter().all(|print| vouched.contains(print)) {
            *vouched = self.vouch(device, &vouched, needed)?;
        }
        apply()
    }

    /// Makes the mark list `prints`, and of its old ones those that the disk still needs.
    fn vouch(
        &self,
        device: &FileDevice,
        old: &[DeviceId],
        mut prints: Vec<DeviceId>,
    ) -> Result<Vec<DeviceId>> {
        // Until this, a power cut could bring back a header that is about to be forgotten.
        device.flush()?;
        for (_, sector) in ends(self.size) {
            let present = read(device, &sector).map(|bytes| fingerprint(self.size, &bytes));
            prints.extend(present.ok().filter(|print| old.contains(print)));
        }
        off_reactor(|| raw_mark::store(device.file.as_fd(), self.id, &prints)).map_err(
            |error| {
                let message = format!(
                    "the write would make the disk look like an image in another format, and the \
                 record that it is raw could not be kept: {error}; use the `raw` option"
                );
                Error::new(ErrorKind::ReadOnly, message)
            },
        )?;
        device.sync(rmi_io::fs::File::sync_all, u64::MAX)?;
        Ok(prints)
    }
}

fn read(device: &FileDevice, sector: &Range<u64>) -> Result<Vec<u8>> {
    let unit = device.alignment as u64;
    let start = sector.start / unit * unit;
    let mut blocks = IoBuf::try_unzeroed((sector.end.next_multiple_of(unit) - start) as usize)?;
    // It is part of a write, and those go on after a cancellation.
    let read = || device.file.read_exact_at(&mut blocks, start);
    let outcome = CancelToken::new().run(read);
    device.check(|watch| watch.after_read(outcome.is_err()))?;
    outcome?;
    Ok(blocks[(sector.start - start) as usize..(sector.end - start) as usize].to_vec())
}
