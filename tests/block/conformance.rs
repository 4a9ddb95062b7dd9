//! The conformance suite finds planted bugs.

use rmi::block::{
    BlockDevice, Durability, ErrorKind, Extent, FaultyDevice, Info, MemoryDevice, Result,
    WriteOptions, ZeroOptions, conformance,
};
use rmi::io::{Bufs, BufsMut};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    None,
    LeavesTheBuffer,
    UsesOnlyTheFirstSegment,
    ChecksNoRange,
    DiscardsTooMuch,
    RacesOnItsPages,
    HidesItsCache,
    ZeroesAndRefuses,
    Panics,
    IgnoresReadOnly,
    ClaimsToFlush,
    IgnoresFlush,
    IgnoresFua,
    ForcesOnlyTheStart,
}

/// It uses the trait's own `write_zeroes`, under a small limit on transfers.
struct Planted(Bug, FaultyDevice<MemoryDevice>);

fn planted(bug: Bug) -> Planted {
    Planted(
        bug,
        FaultyDevice::new(MemoryDevice::new(256 << 10, 512).unwrap(), 1),
    )
}

impl BlockDevice for Planted {
    fn info(&self) -> Info {
        let info = self.1.info().with_max_transfer(8192);
        match self.0 {
            Bug::IgnoresReadOnly => info.with_read_only(true),
            Bug::ClaimsToFlush => info.with_durability(Durability::Unflushable),
            _ => info,
        }
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
        if self.0 == Bug::ChecksNoRange && offset >= self.info().size {
            return Ok(());
        }
        self.info().check_read(offset, into.len())?;
        match self.0 {
            Bug::LeavesTheBuffer => Ok(()),
            Bug::UsesOnlyTheFirstSegment => {
                let first = into.iter_mut().next().unwrap_or_default();
                self.1.read(offset, first.into())
            }
            _ => self.1.read(offset, into),
        }
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info()
            .with_read_only(false)
            .check_write(offset, from.len())?;
        let drops_fua =
            self.0 == Bug::IgnoresFua || self.0 == Bug::ForcesOnlyTheStart && offset > 192 << 10;
        if self.0 == Bug::RacesOnItsPages && from.len() == 512 {
            let (mut page, start) = (vec![0; 4096], offset / 4096 * 4096);
            self.1.read(start, (&mut page).into())?;
            rmi::yield_now();
            from.copy_to_slice(&mut page[(offset - start) as usize..][..512]);
            return self.1.write(start, (&page).into(), options);
        }
        self.1
            .write(offset, from, options.with_fua(options.fua && !drops_fua))
    }

    fn flush(&self) -> Result<()> {
        assert!(self.0 != Bug::Panics, "planted");
        if self.0 == Bug::IgnoresFlush {
            Ok(())
        } else {
            self.1.flush()
        }
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info().check_change(offset, len)?;
        match self.0 {
            Bug::DiscardsTooMuch => {
                let far = (offset + 8 * len).min(self.info().size - len);
                self.write_zeroes(far, len, Default::default())
            }
            _ => Ok(()),
        }
    }

    fn write_zeroes_quickly(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        if self.0 == Bug::ZeroesAndRefuses {
            self.write_zeroes(offset, len, options)?;
        }
        Err(ErrorKind::Unsupported.into())
    }

    fn extent_at(&self, offset: u64, len: u64) -> Result<Extent> {
        match self.0 {
            Bug::HidesItsCache => {
                self.1.get_ref().discard(0, self.info().size)?;
                self.1.get_ref().extent_at(offset, len)
            }
            _ => self.1.extent_at(offset, len),
        }
    }
}

fn power_cycle(device: Planted) -> Planted {
    device.1.cut_power().unwrap();
    device.1.restore_power();
    device
}

#[test]
fn a_sound_device_passes_and_hears_what_was_skipped() {
    run(2, || {
        let device: Box<dyn BlockDevice> = Box::new(planted(Bug::None));
        let report = conformance::check(&*device);
        report.assert_passed();
        assert_eq!(
            Vec::from_iter(report.skipped().map(|(_, why)| why)),
            ["the device is writable"]
        );
        conformance::check_durability(planted(Bug::None), power_cycle).assert_passed();
    });
}

#[test]
fn each_planted_bug_fails_the_check_that_is_named_for_it() {
    run(2, || {
        for (bug, check) in [
            (Bug::LeavesTheBuffer, "fills its buffer"),
            (Bug::UsesOnlyTheFirstSegment, "scatter lists"),
            (Bug::ChecksNoRange, "past the end"),
            (Bug::DiscardsTooMuch, "a discard"),
            (Bug::RacesOnItsPages, "at once"),
            (Bug::HidesItsCache, "holes and zeroes"),
            (Bug::ZeroesAndRefuses, "quick zeroes"),
            (Bug::Panics, "flush"),
            (Bug::IgnoresReadOnly, "read-only"),
            (Bug::ClaimsToFlush, "flush"),
        ] {
            let report = conformance::check(&planted(bug));
            assert!(
                report.failures().any(|(name, _)| name.contains(check)),
                "{bug:?}:\n{report}"
            );
            assert_mentions(panic_of(|| report.assert_passed()), &["FAILED"]);
        }
    });
}

#[test]
fn a_crash_shows_a_flush_or_a_forced_write_that_does_nothing() {
    run(1, || {
        for (bug, way) in [
            (Bug::IgnoresFlush, "after"),
            (Bug::IgnoresFua, "WriteWithFua"),
            (Bug::ForcesOnlyTheStart, "WriteWithFua"),
        ] {
            assert_mentions(
                conformance::check_durability(planted(bug), power_cycle),
                &["FAILED", way],
            );
        }
    });
}

#[test]
fn a_suite_that_could_not_run_has_not_passed() {
    run(1, || {
        let tiny = MemoryDevice::new(512, 512).unwrap();
        assert_mentions(conformance::check(&tiny), &["FAILED", "larger device"]);
        let volatile = MemoryDevice::new(1 << 20, 512).unwrap();
        assert!(!conformance::check_durability(volatile, |device| device).passed());
    });
}
