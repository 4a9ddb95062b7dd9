//! Simulated disks.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rmi_block::block::{
    BlockDevice, DeviceId, ErrorKind, Fault, FaultyDevice, Info, MemoryDevice, Result,
    WriteOptions, ZeroOptions,
};
use rmi_io::{Bufs, BufsMut};
use rmi_runtime::raw::simulation::random_below;
use rmi_runtime::raw::simulation::without_preemption;

const LONGEST_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);

/// A [`Machine`](crate::Machine)'s disk: a `FaultyDevice` in memory, whose requests take a while and
/// so overtake each other. Clones are the same disk. Its requests park, and no other method does.
#[derive(Clone)]
pub struct Disk(Arc<Parts>);

struct Parts {
    device: FaultyDevice<MemoryDevice>,
    delay: Mutex<RangeInclusive<Duration>>,
    space: Mutex<Space>,
}

/// The storage behind a thin disk.
#[derive(Default)]
struct Space {
    /// Those that have been written, and not freed since.
    pages: BTreeSet<u64>,
    most_pages: Option<u64>,
}

impl Space {
    const PAGE: u64 = 4096;

    fn pages_touching(offset: u64, len: u64) -> Range<u64> {
        let first = offset / Self::PAGE;
        first..if len == 0 {
            first
        } else {
            (offset + len).div_ceil(Self::PAGE)
        }
    }

    fn has_room_for(&self, pages: &Range<u64>) -> bool {
        let new = pages.clone().filter(|it| !self.pages.contains(it)).count();
        new == 0
            || self
                .most_pages
                .is_none_or(|most| (self.pages.len() + new) as u64 <= most)
    }

    fn free(&mut self, offset: u64, len: u64) {
        let first = offset.div_ceil(Self::PAGE);
        let whole = first..first.max((offset + len) / Self::PAGE);
        self.pages.extract_if(whole, |_| true).for_each(drop);
    }
}

#[track_caller]
pub(crate) fn checked(delay: RangeInclusive<Duration>) -> RangeInclusive<Duration> {
    assert!(
        !delay.is_empty() && *delay.end() <= LONGEST_DELAY,
        "the delay {delay:?} is an empty range, or over a year"
    );
    delay
}

impl Disk {
    #[track_caller]
    pub(crate) fn new(name: &str, size: u64, block_size: u32) -> Self {
        let memory = match MemoryDevice::new(size, block_size) {
            Ok(memory) => memory.with_id(DeviceId::from_name(name)),
            Err(error) => panic!("disk {name} could not be made: {error}"),
        };
        Self(Arc::new(Parts {
            device: FaultyDevice::new(memory, crate::random(0..u64::MAX)),
            delay: Mutex::new(Duration::from_micros(10)..=Duration::from_micros(200)),
            space: Mutex::default(),
        }))
    }

    /// Sets the range of a request's time. The default is 10 to 200 µs.
    #[track_caller]
    pub fn set_delay(&self, delay: RangeInclusive<Duration>) {
        *self.0.delay.lock().unwrap_or_else(PoisonError::into_inner) = checked(delay);
    }

    /// Makes it a thin disk with this many bytes behind it, or with no limit, as at first. A write takes whole
    /// pages of 4 KiB, and fails with `NoSpace` if there are too few. A discard frees them, as do zeroes that
    /// may discard. Zeroes take none.
    pub fn set_space(&self, bytes: Option<u64>) {
        self.space().most_pages = bytes.map(|it| it / Space::PAGE);
    }

    fn space(&self) -> MutexGuard<'_, Space> {
        self.0.space.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a fault, such as errors, lost writes, rot or a power cut.
    pub fn inject(&self, fault: Fault) {
        without_preemption(|| self.0.device.inject(fault));
    }

    /// Removes every fault.
    pub fn clear_faults(&self) {
        without_preemption(|| self.0.device.clear_faults());
    }

    /// Cuts the power of the disk alone. What was not flushed is lost, kept or torn, and requests
    /// fail until the power is restored.
    pub fn cut_power(&self) {
        without_preemption(|| self.0.device.cut_power()).expect("memory does not fail");
    }

    /// Ends a power cut.
    pub fn restore_power(&self) {
        without_preemption(|| self.0.device.restore_power());
    }

    /// The request takes effect at some moment of its time.
    fn request(&self, act: impl FnOnce(&FaultyDevice<MemoryDevice>) -> Result<()>) -> Result<()> {
        let share = || random_below(1025) as f64 / 1024.0;
        let delay = self
            .0
            .delay
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        let time = *delay.start() + (*delay.end() - *delay.start()).mul_f64(share());
        let before = time.mul_f64(share());
        rmi_runtime::sleep(before);
        let outcome = without_preemption(|| act(&self.0.device));
        rmi_runtime::sleep(time.saturating_sub(before));
        outcome
    }
}

impl BlockDevice for Disk {
    fn info(&self) -> Info {
        self.0.device.info()
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.request(|device| device.read(offset, into))
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.request(|device| {
            device.info().check_write(offset, from.len())?;
            let pages = Space::pages_touching(offset, from.len() as u64);
            if !self.space().has_room_for(&pages) {
                return Err(ErrorKind::NoSpace.into());
            }
            device.write(offset, from, options)?;
            self.space().pages.extend(pages);
            Ok(())
        })
    }

    fn flush(&self) -> Result<()> {
        self.request(|device| device.flush())
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.request(|device| {
            device
                .discard(offset, len)
                .map(|()| self.space().free(offset, len))
        })
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.request(|device| {
            device.write_zeroes(offset, len, options)?;
            if options.may_discard {
                self.space().free(offset, len);
            }
            Ok(())
        })
    }

    fn reset(&self) -> Result<()> {
        self.request(|device| device.reset())
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Disk").field(&self.info()).finish()
    }
}
