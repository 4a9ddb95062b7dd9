//! What the checks share: the device, and requests whose failures explain themselves.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use crate::block::{self, BlockDevice, Info, WriteOptions};

const LEAST_BLOCKS: usize = 16;

#[derive(Clone, Debug)]
pub(super) enum Stop {
    Failed(String),
    Skipped(&'static str),
}

pub(super) type Verdict<T = ()> = Result<T, Stop>;

pub(super) fn require(holds: bool, finding: impl FnOnce() -> String) -> Verdict {
    if holds {
        Ok(())
    } else {
        Err(Stop::Failed(finding()))
    }
}

pub(super) fn succeeds(what: &str, offset: u64, len: usize, outcome: block::Result<()>) -> Verdict {
    outcome
        .map_err(|error| Stop::Failed(format!("{what} of {len} bytes at {offset} gave {error:?}")))
}

pub(super) fn compare(offset: u64, found: &[u8], expected: &[u8]) -> Verdict {
    if found == expected {
        return Ok(());
    }
    let place = found
        .iter()
        .zip(expected)
        .take_while(|(a, b)| a == b)
        .count();
    let (at, found, expected) = (offset + place as u64, found[place], expected[place]);
    Err(Stop::Failed(format!(
        "byte {at} reads as {found:#04x}, but should be {expected:#04x}"
    )))
}

pub(super) struct Bench<'a> {
    pub(super) device: &'a dyn BlockDevice,
    pub(super) info: Info,
    pub(super) block: usize,
    /// The checks use this many bytes from the start: whole blocks, and at least `LEAST_BLOCKS`.
    pub(super) area: usize,
    /// No two patterns are alike, so that stale data never passes for new.
    next_seed: AtomicU64,
}

impl<'a> Bench<'a> {
    pub(super) fn new(device: &'a dyn BlockDevice) -> Verdict<Self> {
        let info = device.info();
        info.validate()
            .map_err(|error| Stop::Failed(error.to_string()))?;
        let block = info.block_size as usize;
        let area = info.size.min(16 << 20) as usize / block * block;
        require(area >= LEAST_BLOCKS * block, || {
            format!(
                "the checks need {LEAST_BLOCKS} blocks in the first 16 MiB; use a larger device"
            )
        })?;
        Ok(Self {
            device,
            info,
            block,
            area,
            next_seed: AtomicU64::new(0),
        })
    }

    pub(super) fn needs_writing(&self) -> Verdict {
        match self.info.read_only {
            true => Err(Stop::Skipped("the device is read-only")),
            false => Ok(()),
        }
    }

    /// As many whole blocks as fit `bytes` and the area, but at least `LEAST_BLOCKS`.
    pub(super) fn span(&self, bytes: usize) -> usize {
        (bytes.min(self.area) / self.block).max(LEAST_BLOCKS) * self.block
    }

    pub(super) fn pattern(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        Rng::with_seed(self.next_seed.fetch_add(1, Relaxed)).fill(&mut bytes);
        bytes
    }

    /// Writes in as few requests as the device allows.
    pub(super) fn write(&self, offset: u64, bytes: &[u8], options: WriteOptions) -> Verdict {
        let step = self.info.transfer_size(usize::MAX);
        for (index, part) in bytes.chunks(step).enumerate() {
            let at = offset + (index * step) as u64;
            succeeds(
                "a write",
                at,
                part.len(),
                self.device.write(at, part.into(), options),
            )?;
        }
        Ok(())
    }

    /// Writes a new pattern, and returns it.
    pub(super) fn scribble(&self, offset: u64, len: usize) -> Verdict<Vec<u8>> {
        let bytes = self.pattern(len);
        self.write(offset, &bytes, WriteOptions::new())?;
        Ok(bytes)
    }

    /// Reads into a buffer that starts as a new pattern.
    pub(super) fn read(&self, offset: u64, len: usize) -> Verdict<Vec<u8>> {
        let (mut bytes, step) = (self.pattern(len), self.info.transfer_size(usize::MAX));
        for (index, part) in bytes.chunks_mut(step).enumerate() {
            let at = offset + (index * step) as u64;
            succeeds("a read", at, part.len(), self.device.read(at, part.into()))?;
        }
        Ok(bytes)
    }

    pub(super) fn expect(&self, offset: u64, expected: &[u8]) -> Verdict {
        compare(offset, &self.read(offset, expected.len())?, expected)
    }
}
