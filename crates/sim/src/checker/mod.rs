//! Random requests to a device, with every read checked against the contract.

mod history;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use history::{History, Kind, Tick, stamp};
use rmi_block::block::{BlockDevice, Durability, Info, Result, WriteOptions, ZeroOptions};
use rmi_runtime::raw::simulation::machine;
use rmi_runtime::{CancelToken, now};

use crate::{Machine, assert_simulated, random};

const LONGEST_REQUEST_SECTORS: u64 = 16;
const PAUSE_AFTER_AN_ERROR: Duration = Duration::from_millis(1);

/// Drives a [`BlockDevice`] from many threads, through crashes, and panics at a read that its contract
/// does not allow. It keeps its records outside every machine, and clones share them.
///
/// It overwrites the bytes that it is given, and nothing else may change them. A short range finds more,
/// since its requests overlap more often. Requests may fail, and what a failed change covered is not
/// checked until it is written again.
///
/// ```
/// # use rmi_sim as sim;
/// # use rmi_runtime as rmi;
/// use std::time::Duration;
///
/// sim::Simulation::new().seeds(0..10).check(|| {
///     let (machine, checker) = (sim::Machine::new("store"), sim::Checker::new(0..64 << 10));
///     let disk = machine.add_disk(1 << 20, 512);
///     for _ in 0..3 {
///         let (own, disk) = (checker.clone(), disk.clone());
///         machine.start(2, move || own.drive(&disk, 4, u64::MAX));
///         rmi::sleep(Duration::from_micros(sim::random(0..5000)));
///         checker.crash(&machine);
///     }
///     checker.verify(&disk);
/// });
/// ```
#[derive(Clone)]
pub struct Checker {
    bytes: Range<u64>,
    began: Instant,
    records: Arc<Mutex<Records>>,
}

#[derive(Default)]
struct Records {
    history: History,
    sector_bytes: Option<u64>,
    /// Each crash whose requests may still land: until when, the machine, and the moment of the crash.
    crashes: Vec<(Instant, usize, Tick)>,
}

/// The checker's range on one device. A sector is the fewest blocks that hold 512 bytes.
struct Layout {
    sector_bytes: u64,
    sectors: Range<u64>,
    longest: u64,
}

impl Layout {
    fn offset_and_len(&self, sectors: &Range<u64>) -> (u64, u64) {
        let len = (sectors.end - sectors.start) * self.sector_bytes;
        (sectors.start * self.sector_bytes, len)
    }
}

impl Checker {
    /// A checker for these bytes of a device. Never parks.
    ///
    /// # Panics
    /// Outside a simulation.
    #[track_caller]
    pub fn new(bytes: Range<u64>) -> Self {
        assert_simulated("Checker::new");
        Self {
            bytes,
            began: now(),
            records: Arc::default(),
        }
    }

    /// Parks while each of `threads` threads makes `requests` requests, or until the caller's token is
    /// cancelled. Several machines may do this at once, each through its own view of one volume.
    ///
    /// # Panics
    /// At a wrong read, and if the device does not have the checker's range.
    #[track_caller]
    pub fn drive(&self, device: &(impl BlockDevice + ?Sized), threads: usize, requests: u64) {
        let (layout, token) = (self.begin(&device.info()), CancelToken::current());
        let client = || {
            for _ in (0..requests).take_while(|_| !token.is_cancelled()) {
                match self.make_a_request(device, &layout) {
                    Ok(()) => rmi_runtime::yield_now(),
                    Err(_) => rmi_runtime::sleep(PAUSE_AFTER_AN_ERROR),
                }
            }
        };
        rmi_runtime::scope(|s| (0..threads).for_each(|_| drop(s.spawn(client))));
    }

    /// Reads and checks all of the range that has a known content. Parks.
    ///
    /// # Panics
    /// As [`drive`](Self::drive) does, and if a read fails.
    #[track_caller]
    pub fn verify(&self, device: &(impl BlockDevice + ?Sized)) {
        let layout = self.begin(&device.info());
        for sector in layout.sectors.clone() {
            let is_known = self.records().history.visible(sector, Tick::MAX).is_some();
            if is_known && let Err(error) = self.read(device, &layout, sector..sector + 1) {
                panic!("sector {sector} could not be read: {error}");
            }
        }
    }

    /// [Crashes](Machine::crash) a machine, and from then on accepts the loss of every change that was not
    /// durable. The changes that it had under way must not land on top of later ones. Never parks.
    #[track_caller]
    pub fn crash(&self, machine: &Machine) {
        self.crash_client(machine, Duration::ZERO);
    }

    /// Like [`crash`](Self::crash), for a machine that sends its requests to others. Those that it had under way
    /// may still land during `grace`. Never parks.
    #[track_caller]
    pub fn crash_client(&self, machine: &Machine, grace: Duration) {
        machine.crash();
        let mut records = self.records();
        records.history.note_lost_cache();
        let crash = now()
            .checked_add(grace)
            .map(|until| (until, machine.number(), records.history.tick()));
        records.crashes.extend(crash);
    }

    /// Accepts the loss of every change that is not durable yet, as when a disk's power is cut. Call it
    /// before the power is restored. Never parks.
    pub fn allow_loss(&self) {
        self.records().history.note_lost_cache();
    }

    /// How many sectors were read whose content was known. A test can make sure that it is not 0.
    /// Never parks.
    pub fn sectors_checked(&self) -> u64 {
        self.records().history.sectors_checked
    }

    fn records(&self) -> MutexGuard<'_, Records> {
        let mut records = self.records.lock().unwrap_or_else(PoisonError::into_inner);
        let Records {
            history, crashes, ..
        } = &mut *records;
        for (_, machine, crashed) in crashes.extract_if(.., |it| it.0 <= now()) {
            history.note_fence(machine, crashed);
        }
        records
    }

    #[track_caller]
    fn begin(&self, info: &Info) -> Layout {
        let sector_bytes = 512u64.next_multiple_of(info.block_size.into());
        let sectors = self.bytes.start.div_ceil(sector_bytes)..self.bytes.end / sector_bytes;
        assert!(
            !sectors.is_empty() && self.bytes.end <= info.size && !info.read_only,
            "the checker's range {:?} must hold a sector of {sector_bytes} bytes, within a writable device; it has {info:?}",
            self.bytes
        );
        let mut records = self.records();
        let before = *records.sector_bytes.get_or_insert(sector_bytes);
        assert_eq!(before, sector_bytes, "the device's block size has changed");
        let longest = info
            .max_transfer
            .map_or(u64::MAX, |it| it as u64 / sector_bytes);
        Layout {
            sector_bytes,
            sectors,
            longest: longest.clamp(1, LONGEST_REQUEST_SECTORS),
        }
    }

    fn make_a_request(&self, device: &(impl BlockDevice + ?Sized), layout: &Layout) -> Result<()> {
        let start = random(layout.sectors.clone());
        let sectors = start
            ..layout
                .sectors
                .end
                .min(start + 1 + random(0..layout.longest));
        let (kind, fua) = match random(0..32) {
            0..12 => return self.read(device, layout, sectors),
            12..14 => {
                let began = self.records().history.tick();
                return device
                    .flush()
                    .map(|()| self.records().history.note_flush(began));
            }
            14 => (Kind::Discard, false),
            15..17 => (Kind::WriteZeroes, random(0..4) == 0),
            _ => (Kind::Write, random(0..4) == 0),
        };
        let (time, (offset, len)) = (now() - self.began, layout.offset_and_len(&sectors));
        let is_durable =
            fua || kind != Kind::Discard && device.info().durability == Durability::OnWrite;
        let number = self.records().history.begin_change(
            (kind, is_durable),
            sectors.clone(),
            machine(),
            time,
        );
        let outcome = match kind {
            Kind::Discard => device.discard(offset, len),
            Kind::WriteZeroes => {
                let options = ZeroOptions::new().with_may_discard(random(0..2) == 0);
                device.write_zeroes(offset, len, options.with_fua(fua))
            }
            Kind::Write => {
                let mut bytes = vec![0; len as usize];
                for (sector, bytes) in sectors.zip(bytes.chunks_mut(layout.sector_bytes as usize)) {
                    stamp(number, sector, bytes);
                }
                device.write(offset, (&bytes).into(), WriteOptions::new().with_fua(fua))
            }
        };
        self.records().history.end_change(number, outcome.is_ok());
        outcome
    }

    fn read(
        &self,
        device: &(impl BlockDevice + ?Sized),
        layout: &Layout,
        sectors: Range<u64>,
    ) -> Result<()> {
        let (time, (offset, len)) = (now() - self.began, layout.offset_and_len(&sectors));
        // Not zeroes, which a device that leaves the buffer alone would seem to have read.
        let mut bytes = vec![0xA5; len as usize];
        let began = self.records().history.begin_read(machine());
        let outcome = device.read(offset, (&mut bytes).into());
        let history = &mut self.records().history;
        history.end_read(began);
        outcome?;
        for (sector, found) in sectors
            .clone()
            .zip(bytes.chunks(layout.sector_bytes as usize))
        {
            if let Err(finding) = history.check(sector, found, began) {
                panic!(
                    "a read of sectors {sectors:?}, of {} bytes each, began at {time:?}. In sector {sector} it found {finding}",
                    layout.sector_bytes
                );
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Checker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checker")
            .field("bytes", &self.bytes)
            .finish_non_exhaustive()
    }
}
