//! A device that fails on request.

mod cache;
mod fault;

use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cache::{Cache, Change, Content};
use fastrand::Rng;
use fault::Effect;
pub use fault::{Fault, Operation};
use rmi_io::{Bufs, BufsMut};
use rmi_runtime::CancelToken;
use rmi_sync::{Mutex, RwLock};

use super::{BlockDevice, Durability, Error, ErrorKind, Info, Result, WriteOptions, ZeroOptions};

/// A disk for tests, with injected [`Fault`]s and a write cache that a power cut destroys.
///
/// The inner device plays the medium. Changes reach it at a flush, with forced unit access, or when
/// 256 MiB or 16,384 of them are waiting; dropping the device loses the rest. The same seed and the
/// same order of requests give the same faults.
/// Any method but `new`, `get_ref` and `info` may park.
///
/// ```
/// # use rmi_block::block;
/// use block::{BlockDevice, ErrorKind, Fault, FaultyDevice, MemoryDevice, Operation, WriteOptions};
///
/// let disk = FaultyDevice::new(MemoryDevice::new(1 << 20, 512)?, 42);
/// disk.inject(Fault::error(ErrorKind::NoSpace).on([Operation::Write]).times(1));
/// let write = |offset| disk.write(offset, (&[1; 512]).into(), WriteOptions::new());
/// assert_eq!(write(0).unwrap_err().kind(), ErrorKind::NoSpace);
///
/// write(0)?;
/// disk.flush()?;
/// write(512)?; // This one may be lost.
/// disk.cut_power()?;
/// disk.restore_power();
/// let mut sector = [0; 512];
/// disk.read(0, (&mut sector).into())?;
/// assert_eq!(sector, [1; 512]);
/// # Ok::<(), block::Error>(())
/// ```
pub struct FaultyDevice<D> {
    medium: D,
    plan: Mutex<Plan>,
    /// `None` while the power is off. It is held across calls of the medium.
    cache: RwLock<Option<Cache>>,
    /// Power cuts so far. It changes under the cache's lock.
    cuts: AtomicU64,
}

struct Plan {
    faults: Vec<Fault>,
    rng: Rng,
    strikes: u64,
}

/// What is still to be done to a request, after its delays and errors.
#[derive(Default)]
struct Harm {
    /// The places in the request, and the bits.
    flips: Vec<(usize, u8)>,
    /// The places on the medium, and the bits.
    rot: Vec<(u64, u8)>,
    /// Where a write lands, if not where it should.
    misdirected_to: Option<u64>,
    is_ignored: bool,
    loses_cache: bool,
    cuts_power: bool,
    /// A request that is in flight during a cut fails, even if the power is back in time.
    cuts_before: u64,
}

impl Harm {
    fn corrupt(&self, mut bytes: BufsMut<'_>) {
        for &(place, bit) in &self.flips {
            let mut rest = bytes.reborrow().split_at(place).1;
            rest.iter_mut()
                .take(1)
                .for_each(|segment| segment[0] ^= bit);
        }
    }
}

/// Another offset where the request fits, if there is one.
fn elsewhere(info: &Info, request: &Range<u64>, rng: &mut Rng) -> Option<u64> {
    let block = u64::from(info.block_size);
    let others = (info.size - (request.end - request.start)) / block;
    let offset = (others > 0).then(|| rng.u64(..others) * block)?;
    Some(if offset < request.start {
        offset
    } else {
        offset + block
    })
}

fn power_is_off() -> Error {
    Error::new(ErrorKind::Offline, "the device's power has been cut")
}

impl<D: BlockDevice> FaultyDevice<D> {
    /// A device without faults, whose random choices follow from `seed`. Never parks.
    pub fn new(medium: D, seed: u64) -> Self {
        let plan = Plan {
            faults: Vec::new(),
            rng: Rng::with_seed(seed),
            strikes: 0,
        };
        Self {
            medium,
            plan: Mutex::new(plan),
            cache: RwLock::new(Some(Cache::default())),
            cuts: AtomicU64::new(0),
        }
    }

    /// The medium, which holds what would survive any power cut.
    pub fn get_ref(&self) -> &D {
        &self.medium
    }

    /// Adds a fault. Several may strike one request.
    pub fn inject(&self, fault: Fault) {
        self.plan.lock().faults.push(fault);
    }

    /// Removes every fault.
    pub fn clear_faults(&self) {
        self.plan.lock().faults.clear();
    }

    /// How many times a fault has struck.
    pub fn strikes(&self) -> u64 {
        self.plan.lock().strikes
    }

    /// Cuts the power. Each change that is not yet durable is lost, kept, or torn between sectors
    /// of 512 bytes or one block, and those that are kept land in any order. Requests in
    /// flight, and those that come before the power is restored, fail with `Offline`. Parks.
    ///
    /// # Errors
    /// If the medium fails.
    pub fn cut_power(&self) -> Result<()> {
        self.crash(&mut self.cache.write())
    }

    /// Ends a power cut. Parks.
    pub fn restore_power(&self) {
        self.cache.write().get_or_insert_default();
    }

    fn crash(&self, cache: &mut Option<Cache>) -> Result<()> {
        self.cuts.fetch_add(1, Relaxed);
        let mut rng = self.plan.lock().rng.fork();
        cache
            .take()
            .map_or(Ok(()), |mut cache| cache.crash(&self.medium, &mut rng))
    }

    /// Lets the faults strike a request.
    fn suffer(&self, operation: Operation, request: &Range<u64>) -> Result<Harm> {
        let cuts_before = self.cuts.load(Relaxed);
        self.cache.read().as_ref().ok_or_else(power_is_off)?;
        let mut harm = Harm {
            cuts_before,
            ..Harm::default()
        };
        let (mut delay, mut error) = (Duration::ZERO, None);
        let mut plan = self.plan.lock();
        let Plan {
            faults,
            rng,
            strikes,
        } = &mut *plan;
        for fault in faults {
            let Some((effect, touched)) = fault.strike(operation, request, rng) else {
                continue;
            };
            *strikes += 1;
            match effect {
                Effect::Error(kind) => error = error.or(Some(kind)),
                Effect::Delay(time) => delay = delay.saturating_add(time),
                Effect::PowerCut => harm.cuts_power = true,
                Effect::Ignored => harm.is_ignored = true,
                Effect::LostCache => harm.loses_cache = true,
                Effect::Rot => harm.rot.push((rng.u64(touched), 1 << rng.u32(..8))),
                Effect::Misdirection => harm.misdirected_to = elsewhere(&self.info(), request, rng),
                Effect::Corruption => {
                    let place = (rng.u64(touched) - request.start) as usize;
                    harm.flips.push((place, 1 << rng.u32(..8)));
                }
            }
        }
        drop(plan);
        if operation == Operation::Flush && !delay.is_zero() {
            rmi_runtime::sleep(delay);
        } else if !delay.is_zero() && CancelToken::current().wait_timeout(delay) {
            return Err(ErrorKind::Cancelled.into());
        }
        match error.filter(|_| !harm.cuts_power) {
            Some(kind) => Err(Error::new(kind, format!("{kind} (an injected fault)"))),
            None => Ok(harm),
        }
    }

    fn powered<C>(&self, cache: Option<C>, harm: &Harm) -> Result<C> {
        let is_unbroken = self.cuts.load(Relaxed) == harm.cuts_before;
        cache.filter(|_| is_unbroken).ok_or_else(power_is_off)
    }

    fn spoil_medium(&self, place: u64, bit: u8) -> Result<()> {
        let (mut power, block) = (self.cache.write(), u64::from(self.info().block_size));
        // A cached change would hide the bit, and then overwrite it.
        power
            .as_mut()
            .ok_or_else(power_is_off)?
            .empty(&self.medium)?;
        let (start, mut bytes) = (place / block * block, vec![0; block as usize]);
        self.medium.read(start, (&mut bytes).into())?;
        bytes[(place - start) as usize] ^= bit;
        self.medium
            .write(start, (&bytes).into(), WriteOptions::new())
    }

    fn change(&self, range: Range<u64>, content: Content, fua: bool, harm: &Harm) -> Result<()> {
        let change = Change { range, content };
        let mut power = self.cache.write();
        let cache = self.powered(power.as_mut(), harm)?;
        if harm.cuts_power {
            cache.push(change);
            self.crash(&mut power)?;
            Err(power_is_off())
        } else if harm.is_ignored {
            Ok(())
        } else if fua {
            change.apply(&self.medium)?;
            cache.forget(&change.range);
            self.medium.flush()
        } else {
            cache.make_room(&self.medium)?;
            cache.push(change);
            Ok(())
        }
    }
}

impl<D: BlockDevice> BlockDevice for FaultyDevice<D> {
    fn info(&self) -> Info {
        match self.medium.info() {
            info if info.durability == Durability::Unflushable => info,
            info => info.with_durability(Durability::OnFlush),
        }
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
        self.info().check_read(offset, into.len())?;
        let harm = self.suffer(Operation::Read, &(offset..offset + into.len() as u64))?;
        if harm.cuts_power {
            return self.cut_power().and(Err(power_is_off()));
        }
        for &(place, bit) in &harm.rot {
            self.spoil_medium(place, bit)?;
        }
        let power = self.cache.read();
        let cache = self.powered(power.as_ref(), &harm)?;
        self.medium.read(offset, into.reborrow())?;
        cache.overlay(offset, into.reborrow());
        harm.corrupt(into);
        Ok(())
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info().check_write(offset, from.len())?;
        let range = offset..offset + from.len() as u64;
        let harm = self.suffer(Operation::Write, &range)?;
        let mut bytes = from.to_vec();
        harm.corrupt((&mut bytes).into());
        let offset = harm.misdirected_to.unwrap_or(offset);
        self.change(
            offset..offset + from.len() as u64,
            Content::Data(bytes.into(), offset),
            options.fua,
            &harm,
        )
    }

    fn flush(&self) -> Result<()> {
        let harm = self.suffer(Operation::Flush, &(0..0))?;
        if harm.cuts_power {
            return self.cut_power().and(Err(power_is_off()));
        }
        let mut power = self.cache.write();
        let cache = self.powered(power.as_mut(), &harm)?;
        if harm.loses_cache {
            let mut rng = self.plan.lock().rng.fork();
            cache.crash(&self.medium, &mut rng)?;
            let message = "the flush failed, and the cache was dropped (an injected fault)";
            return Err(Error::new(ErrorKind::Io, message));
        }
        if harm.is_ignored {
            return Ok(());
        }
        cache.empty(&self.medium)?;
        self.medium.flush()
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info().check_change(offset, len)?;
        let range = offset..offset + len;
        let harm = self.suffer(Operation::Discard, &range)?;
        self.change(range, Content::Discarded, false, &harm)
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.info().check_change(offset, len)?;
        let range = offset..offset + len;
        let harm = self.suffer(Operation::WriteZeroes, &range)?;
        self.change(
            range,
            Content::Zeroes(options.with_fua(false)),
            options.fua,
            &harm,
        )
    }

    fn reset(&self) -> Result<()> {
        self.medium.reset()
    }
}

impl<D: fmt::Debug> fmt::Debug for FaultyDevice<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FaultyDevice")
            .field("medium", &self.medium)
            .finish_non_exhaustive()
    }
}
