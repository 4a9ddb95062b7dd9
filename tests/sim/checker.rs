//! The checker passes a right device, and finds each kind of wrong one.

use std::sync::Arc;
use std::time::Duration;

use rmi::block::{self, BlockDevice, ErrorKind, Fault, Info, Operation, WriteOptions};
use rmi::io::{Bufs, BufsMut};
use rmi::sim::{self, Checker, Disk, Machine, Simulation};
use rmi::sync::RangeLock;

use crate::support::*;

const SIZE: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    AcknowledgesBeforeTheSecondCopy,
    FlushesOneCopy,
    DropsFua,
    /// Each copy may then end with another of two overlapping writes. No read can prove that wrong.
    TakesNoLock,
    HidesAFailedWrite,
}

/// Two copies, either of which serves a read.
#[derive(Clone)]
struct Twins {
    disks: [Disk; 2],
    order: Arc<RangeLock>,
    bug: Option<Bug>,
}

impl BlockDevice for Twins {
    fn info(&self) -> Info {
        self.disks[0].info()
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> block::Result<()> {
        self.disks[sim::random(0..2) as usize].read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> block::Result<()> {
        let has = |bug| self.bug == Some(bug);
        let _turn =
            (!has(Bug::TakesNoLock)).then(|| self.order.write(offset..offset + from.len() as u64));
        let options = options.with_fua(options.fua && !has(Bug::DropsFua));
        self.disks[0].write(offset, from, options)?;
        let (second, bytes) = (self.disks[1].clone(), from.to_vec());
        let second = rmi::spawn(move || second.write(offset, (&bytes).into(), options));
        if has(Bug::AcknowledgesBeforeTheSecondCopy) {
            return Ok(());
        }
        let outcome = second.join().unwrap();
        if has(Bug::HidesAFailedWrite) {
            Ok(())
        } else {
            outcome
        }
    }

    fn flush(&self) -> block::Result<()> {
        let copies = if self.bug == Some(Bug::FlushesOneCopy) {
            1
        } else {
            2
        };
        self.disks[..copies].iter().try_for_each(Disk::flush)
    }
}

fn drive_twins(bug: Option<Bug>, fault: Fault) {
    let (machine, checker) = (Machine::new("store"), Checker::new(0..SIZE));
    let disks = [0, 1].map(|_| machine.add_disk(SIZE, 512));
    disks[1].inject(fault);
    let start = || Twins {
        disks: disks.clone(),
        order: Arc::default(),
        bug,
    };
    for _ in 0..4 {
        let (checker_there, twins) = (checker.clone(), start());
        machine.start(2, move || checker_there.drive(&twins, 4, u64::MAX));
        rmi::sleep(Duration::from_micros(sim::random(2000..8000)));
        checker.crash(&machine);
    }
    disks[1].clear_faults();
    checker.verify(&start());
    assert!(checker.sectors_checked() > 50);
}

fn errors() -> Fault {
    Fault::error(ErrorKind::Io).probability(0.02)
}

#[test]
fn a_right_device_passes_through_crashes_and_errors() {
    let _limit = time_limit();
    for bug in [None, Some(Bug::TakesNoLock)] {
        Simulation::new()
            .seeds(0..30)
            .check(move || drive_twins(bug, errors()));
    }
}

#[test]
fn a_disk_of_any_block_size_passes_while_its_clients_outlive_its_power_cuts() {
    let _limit = time_limit();
    Simulation::new().seeds(0..30).check(|| {
        let block = [1, 512, 520, 4096][sim::random(0..4) as usize];
        let disk = Machine::main().add_disk(520 * 4096, block);
        let checker = Checker::new(5000..60_000);
        rmi::scope(|s| {
            s.spawn(|| checker.drive(&disk, 6, 40));
            for _ in 0..3 {
                rmi::sleep(Duration::from_micros(sim::random(0..3000)));
                disk.cut_power();
                checker.allow_loss();
                disk.restore_power();
            }
        });
        checker.verify(&disk);
    });
}

#[track_caller]
fn assert_found(bug: Option<Bug>, fault: Fault, words: &str) {
    let failure = Simulation::new().try_check(move || drive_twins(bug, fault.clone()));
    let cause = failure.expect_err(&format!("{bug:?} was not found")).cause;
    assert_mentions(
        &cause,
        &["a read of sectors", words, "It may hold only:\n  request"],
    );
    assert!(cause.lines().count() < 20, "{cause}");
}

#[test]
fn each_planted_bug_is_found() {
    let _limit = time_limit();
    for bug in [
        Bug::AcknowledgesBeforeTheSecondCopy,
        Bug::FlushesOneCopy,
        Bug::DropsFua,
        Bug::HidesAFailedWrite,
    ] {
        assert_found(Some(bug), errors(), "it found");
    }
}

#[test]
fn each_silent_fault_of_a_disk_is_found() {
    let _limit = time_limit();
    for (fault, words) in [
        (Fault::rot(), "bytes that no request wrote"),
        (Fault::ignored().on([Operation::Write]), "it found"),
        (Fault::misdirection(), "it found"),
        // The layer goes on after a failed flush, as if the next one made up for it.
        (Fault::lost_cache(), "it found"),
    ] {
        assert_found(None, fault.after(5).probability(0.1), words);
    }
}

/// A client crashes while a slow disk elsewhere has its writes, and another client takes over.
fn fail_over(grace: Duration) {
    struct Remote(Disk, rmi::Handle, Duration);

    impl BlockDevice for Remote {
        fn info(&self) -> Info {
            self.0.info()
        }

        fn read(&self, offset: u64, into: BufsMut<'_>) -> block::Result<()> {
            self.0.read(offset, into)
        }

        fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> block::Result<()> {
            let (disk, bytes, delay) = (self.0.clone(), from.to_vec(), self.2);
            let write = move || {
                (
                    rmi::sleep(delay),
                    disk.write(offset, (&bytes).into(), options),
                )
                    .1
            };
            self.1.spawn(write).join().unwrap()
        }

        fn flush(&self) -> block::Result<()> {
            self.0.flush()
        }
    }

    let (client, checker) = (Machine::new("client"), Checker::new(0..SIZE));
    let disk = Machine::main().add_disk(SIZE, 512);
    let (own, remote) = (
        checker.clone(),
        Remote(disk.clone(), rmi::Handle::current(), 3 * SHORT),
    );
    client.start(1, move || own.drive(&remote, 4, u64::MAX));
    rmi::sleep(SHORT);
    checker.crash_client(&client, grace);
    checker.drive(&disk, 2, 300);
}

#[test]
fn a_crashed_clients_write_may_land_only_during_its_grace() {
    let _limit = time_limit();
    let simulation = Simulation::new().seeds(0..10);
    simulation.check(|| fail_over(3 * SHORT));
    let failure = simulation.try_check(|| fail_over(Duration::ZERO));
    assert_mentions(
        failure.unwrap_err().cause,
        &["old data", "cut off by a crash"],
    );
}
