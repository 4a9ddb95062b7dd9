//! The fault-injecting device.

use std::collections::BTreeSet;

use rmi::CancelToken;
use rmi::block::{
    BlockDevice, ErrorKind, Fault, FaultyDevice, MemoryDevice, Operation, Result, WriteOptions,
    conformance,
};

use crate::support::*;

type Disk = FaultyDevice<MemoryDevice>;

fn disk(seed: u64) -> Disk {
    FaultyDevice::new(MemoryDevice::new(1 << 20, 512).unwrap(), seed)
}

fn write(disk: &Disk, sector: u64, count: usize, mark: u8) -> Result<()> {
    disk.write(
        sector * 512,
        (&vec![mark; count * 512]).into(),
        WriteOptions::new(),
    )
}

fn read(disk: &impl BlockDevice, count: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; count * 512];
    disk.read(0, (&mut bytes).into()).map(|()| bytes)
}

/// One mark for each sector, which must be whole.
fn marks(disk: &impl BlockDevice, count: usize) -> Vec<u8> {
    let mark = |sector: &[u8]| (assert_eq!(sector, [sector[0]; 512]), sector[0]).1;
    read(disk, count).unwrap().chunks(512).map(mark).collect()
}

fn power_cycle(disk: Disk) -> Disk {
    disk.cut_power().unwrap();
    disk.restore_power();
    disk
}

#[test]
fn without_faults_it_conforms_and_is_durable() {
    run(2, || {
        conformance::check(&disk(0)).assert_passed();
        (0..10).for_each(|seed| {
            conformance::check_durability(disk(seed), power_cycle).assert_passed()
        });
    });
}

#[test]
fn an_error_strikes_only_the_requests_that_it_names() {
    let _limit = time_limit();
    let (disk, fault) = (disk(0), Fault::error(ErrorKind::NoSpace));
    disk.inject(
        fault
            .on([Operation::Write])
            .within(1024..1025)
            .after(1)
            .times(2),
    );
    write(&disk, 0, 2, 1)
        .and(write(&disk, 2, 1, 2))
        .and(disk.flush())
        .unwrap();
    for _ in 0..2 {
        assert_eq!(
            write(&disk, 0, 4, 9).unwrap_err().kind(),
            ErrorKind::NoSpace
        );
        assert_eq!(marks(&disk, 4), [1, 1, 2, 0]);
    }
    write(&disk, 2, 1, 3).unwrap();
    assert_eq!(disk.strikes(), 2);
    disk.inject(Fault::error(ErrorKind::Io));
    assert!(disk.flush().is_err() && disk.discard(0, 512).is_err());
    disk.clear_faults();
    disk.flush().unwrap();
}

#[test]
fn a_seed_repeats_its_faults() {
    let _limit = time_limit();
    let failures = |seed| {
        let disk = disk(seed);
        disk.inject(Fault::error(ErrorKind::Io).probability(0.25));
        Vec::from_iter((0..400).filter(|_| read(&disk, 1).is_err()))
    };
    assert_eq!(failures(1), failures(1));
    assert_ne!(failures(1), failures(2));
    assert!((60..140).contains(&failures(1).len()));
    assert_mentions(
        panic_of(|| Fault::corruption().probability(f64::NAN)),
        &["from 0 to 1"],
    );
}

#[test]
fn a_delay_holds_only_its_request_and_can_be_cancelled() {
    run(1, || {
        let (disk, token) = (disk(0), CancelToken::new());
        disk.inject(Fault::delay(LONG).on([Operation::Read]));
        rmi::scope(|s| {
            let slow = s.spawn(|| token.run(|| read(&disk, 1)));
            yield_until(|| disk.strikes() == 1);
            write(&disk, 0, 1, 1).and(disk.flush()).unwrap();
            token.cancel();
            assert_eq!(
                slow.join().unwrap().unwrap_err().kind(),
                ErrorKind::Cancelled
            );
        });
    });
}

#[test]
fn corruption_flips_one_bit_for_one_read_or_for_good() {
    let _limit = time_limit();
    let disk = disk(0);
    let flipped = || {
        let bytes = read(&disk, 4).unwrap();
        assert!(
            bytes[..700]
                .iter()
                .chain(&bytes[800..])
                .all(|&byte| byte == 0)
        );
        bytes.iter().map(|byte| byte.count_ones()).sum::<u32>()
    };
    disk.inject(Fault::corruption().within(700..800).times(1));
    assert_eq!([flipped(), flipped()], [1, 0]);
    disk.inject(Fault::corruption().within(700..800).times(1));
    disk.flush().and(write(&disk, 0, 4, 0)).unwrap();
    assert_eq!([flipped(), flipped()], [1, 1]);
}

#[test]
fn a_power_cut_loses_tears_and_reorders_what_is_not_flushed() {
    let _limit = time_limit();
    let after_a_cut = |seed| {
        let disk = disk(seed);
        write(&disk, 0, 4, 1).and(disk.flush()).unwrap();
        write(&disk, 1, 2, 2).and(write(&disk, 2, 2, 3)).unwrap();
        assert_eq!(
            (marks(&disk, 4), marks(disk.get_ref(), 4)),
            (vec![1, 2, 3, 3], vec![1; 4])
        );
        marks(&power_cycle(disk), 4)
    };
    let outcomes = BTreeSet::from_iter((0..400).map(after_a_cut));
    assert!(
        outcomes
            .iter()
            .all(|marks| marks[0] == 1 && !marks.contains(&0))
    );
    let (lost, kept, torn) = ([1, 1, 1, 1], [1, 2, 3, 3], [1, 2, 1, 1]);
    let (only_the_later, swapped) = ([1, 1, 3, 3], [1, 2, 2, 3]);
    for outcome in [lost, kept, torn, only_the_later, swapped] {
        assert!(
            outcomes.contains(&outcome[..]),
            "{outcome:?} is not in {outcomes:?}"
        );
    }
    assert_eq!(after_a_cut(7), after_a_cut(7));
}

#[test]
fn a_forced_write_survives_alone() {
    let _limit = time_limit();
    let disk = disk(0);
    write(&disk, 0, 3, 1).unwrap();
    disk.write(512, (&[2; 512]).into(), WriteOptions::new().with_fua(true))
        .unwrap();
    assert_eq!(
        (marks(&disk, 3), marks(disk.get_ref(), 3)),
        (vec![1, 2, 1], vec![0, 2, 0])
    );
    disk.flush().unwrap();
    assert_eq!(marks(disk.get_ref(), 3), [1, 2, 1]);
}

#[test]
fn a_planned_power_cut_fails_everything_until_the_power_is_back() {
    let _limit = time_limit();
    let disk = disk(0);
    disk.inject(Fault::power_cut().after(2));
    write(&disk, 0, 1, 1).and(disk.flush()).unwrap();
    for outcome in [
        write(&disk, 1, 1, 2),
        disk.flush(),
        read(&disk, 1).map(drop),
    ] {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Offline);
    }
    disk.restore_power();
    assert_eq!(marks(&disk, 1), [1]);
}

#[test]
fn the_cache_is_bounded() {
    let _limit = time_limit();
    let disk = disk(0);
    write(&disk, 0, 1, 1).unwrap();
    (0..16_384).for_each(|_| write(&disk, 1, 1, 2).unwrap());
    assert_eq!(marks(disk.get_ref(), 2), [1, 0]);
}

#[test]
fn a_request_in_flight_fails_even_if_the_power_is_back_before_it_ends() {
    run(1, || {
        let disk = disk(0);
        disk.inject(Fault::delay(50 * SHORT).times(3));
        rmi::scope(|s| {
            let requests = [
                s.spawn(|| disk.flush()),
                s.spawn(|| write(&disk, 0, 1, 1)),
                s.spawn(|| read(&disk, 1).map(drop)),
            ];
            yield_until(|| disk.strikes() == 3);
            disk.cut_power().unwrap();
            disk.restore_power();
            for request in requests {
                assert_eq!(
                    request.join().unwrap().unwrap_err().kind(),
                    ErrorKind::Offline
                );
            }
        });
        assert_eq!((disk.strikes(), marks(&disk, 1)), (3, vec![0]));
    });
}

#[test]
fn rot_stays_until_the_sector_is_written_again() {
    let (_limit, disk) = (time_limit(), disk(1));
    write(&disk, 0, 3, 0).unwrap();
    disk.inject(Fault::rot().within(512..1024).times(1));
    let rotten = read(&disk, 3).unwrap();
    let bits = |bytes: &[u8]| bytes.iter().map(|it| it.count_ones()).sum::<u32>();
    assert_eq!((bits(&rotten), bits(&rotten[512..1024])), (1, 1));
    let disk = power_cycle(disk);
    assert_eq!(read(&disk, 3).unwrap(), rotten);
    write(&disk, 1, 1, 7).unwrap();
    assert_eq!(marks(&disk, 3), [0, 7, 0]);
}

#[test]
fn an_ignored_request_succeeds_and_does_nothing() {
    let (_limit, disk) = (time_limit(), disk(1));
    write(&disk, 0, 1, 1).unwrap();
    disk.inject(Fault::ignored());
    write(&disk, 0, 2, 2).and_then(|()| disk.flush()).unwrap();
    assert_eq!(
        (marks(&disk, 2), marks(disk.get_ref(), 2)),
        (vec![1, 0], vec![0, 0])
    );
}

#[test]
fn a_misdirected_write_lands_whole_at_any_other_place() {
    let _limit = time_limit();
    let outcomes = BTreeSet::from_iter((0..40).map(|seed| {
        let disk = FaultyDevice::new(MemoryDevice::new(2048, 512).unwrap(), seed);
        disk.inject(Fault::misdirection());
        write(&disk, 1, 2, 1).unwrap();
        marks(&disk, 4)
    }));
    assert_eq!(outcomes, [vec![0, 0, 1, 1], vec![1, 1, 0, 0]].into());
}

#[test]
fn a_flush_that_loses_the_cache_fails_once_and_no_later_one_brings_the_data_back() {
    let _limit = time_limit();
    let outcomes = BTreeSet::from_iter((0..40).map(|seed| {
        let disk = disk(seed);
        write(&disk, 0, 2, 1).and_then(|()| disk.flush()).unwrap();
        write(&disk, 1, 1, 2).unwrap();
        disk.inject(Fault::lost_cache().times(1));
        assert_eq!(disk.flush().unwrap_err().kind(), ErrorKind::Io);
        disk.flush().unwrap();
        marks(&disk, 2)
    }));
    assert_eq!(outcomes, [vec![1, 1], vec![1, 2]].into());
}
