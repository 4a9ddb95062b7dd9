//! Disks that fail, and blocks that go bad.

use std::ops::Range;

use rmi::block::{BlockDevice, ErrorKind, Fault, Operation, WriteOptions};
use rmi_mirror::{DATA_START, Mirror, State};
use rmi_testkit::process::assert_mentions;

use crate::pair::*;

const DATA: Range<u64> = DATA_START..DATA_START + SIZE;
const CHECKSUMS: Range<u64> = DATA.end..DATA.end + 4096;

fn write_and_flush(side: &Side, byte: u8) -> rmi::block::Result<()> {
    side.run(move |mirror: &Mirror| {
        mirror.write(0, (&[byte; 512]).into(), WriteOptions::new())?;
        mirror.flush()
    })
}

fn restart(sides: &[Side; 2]) {
    sides.iter().for_each(Side::stop);
    sides.iter().for_each(Side::start);
    wait_until_mirrored(sides);
}

#[test]
fn a_follower_whose_disk_fails_is_left_behind_and_caught_up_later() {
    check(|sides| {
        let [owner, follower] = &sides;
        let fault = Fault::error(ErrorKind::Io).within(DATA);
        follower.disk.inject(fault.times(4));
        owner.write(0, 1).unwrap();
        assert_eq!(
            [owner.status().state, follower.status().state],
            [State::Ahead, State::Stale]
        );
        wait_until_mirrored(&sides);
        assert_identical(&sides);
    });
}

#[test]
fn a_follower_whose_disk_is_full_says_so_and_serves_its_clients() {
    check(|sides| {
        let [owner, follower] = &sides;
        let full = Fault::error(ErrorKind::NoSpace).on([Operation::Write]);
        follower.disk.inject(full.within(DATA));
        for byte in 1..=12 {
            follower.write(0, byte).unwrap();
            assert_eq!(follower.read(0).unwrap(), byte);
            rmi::sleep(TIMEOUT / 4);
        }
        owner.wait_for_problem("on the peer west:7000, the disk west");
        follower.wait_for_problem("the disk west");
        follower.disk.clear_faults();
        wait_until_mirrored(&sides);
        assert_eq!(follower.status().problem, None);
        assert_identical(&sides);
    });
}

#[test]
fn an_error_on_the_owners_disk_reaches_a_client_of_either_node_and_names_the_disk() {
    check(|sides| {
        for (side, node) in sides.iter().zip(["on this node", "on the peer east:7000"]) {
            let fault = Fault::error(ErrorKind::NoSpace).within(DATA);
            sides[0].disk.inject(fault.times(1));
            let error = side.write(0, 1).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NoSpace);
            assert_mentions(&error.to_string(), &[node, "the disk east"]);
            rmi::sleep(TIMEOUT);
            wait_until_mirrored(&sides);
            assert_identical(&sides);
        }
    });
}

#[test]
fn a_copy_whose_flush_has_failed_once_no_longer_counts() {
    check(|sides| {
        // First the follower's, and then the owner's.
        for (bad, byte) in [(1, 1), (0, 2)] {
            let (bad, good) = (&sides[bad], &sides[1 - bad]);
            (bad.disk).inject(Fault::error(ErrorKind::Io).on([Operation::Flush]).times(1));
            write_and_flush(&sides[0], byte).unwrap();
            assert!(matches!(good.status().state, State::Alone | State::Ahead));
            assert_eq!(bad.status().state, State::Stale);
            good.wait_for_problem("on the peer");
            assert_mentions(&bad.promote(true).unwrap_err(), &["could not flush"]);
            // Its clients are still served, from the other copy.
            bad.write(512, byte).unwrap();
            assert_eq!(bad.read(0).unwrap(), byte);

            sides.iter().for_each(Side::crash);
            bad.start();
            assert!(bad.read(0).is_err() && bad.promote(false).is_err());
            good.start();
            wait_until_mirrored(&sides);
            assert_eq!(bad.raw(DATA_START, 1024), [byte; 1024]);
        }
    });
}

#[test]
fn a_flush_fails_if_no_copy_could_do_it() {
    check(|sides| {
        for side in &sides {
            (side.disk).inject(Fault::error(ErrorKind::Io).on([Operation::Flush]));
        }
        assert!(write_and_flush(&sides[0], 1).is_err());
        assert!(sides.iter().all(|it| it.run(BlockDevice::flush).is_err()));
    });
}

#[test]
fn an_owner_whose_disk_dies_hands_over_and_no_request_fails() {
    check(|sides| {
        rmi::scope(|s| {
            for (offset, side) in [0, 512].into_iter().zip(&sides) {
                s.spawn(move || {
                    for byte in 1..=20 {
                        side.write(offset, byte).unwrap();
                        assert_eq!(side.read(offset).unwrap(), byte);
                    }
                });
            }
            rmi::sleep(TIMEOUT / 8);
            sides[0].disk.cut_power();
        });
        assert!(sides[1].status().state.is_owner());
        sides[0].wait_for_problem("the disk east has failed");
    });
}

#[test]
fn a_bad_block_or_checksum_on_the_owner_is_read_from_the_follower_and_rewritten() {
    check(|sides| {
        let [owner, follower] = &sides;
        owner.write(0, 1).unwrap();
        owner.corrupt(0);
        owner.corrupt(REGION);
        assert_eq!(
            [owner.read(0).unwrap(), follower.read(REGION).unwrap()],
            [1, 0]
        );
        assert_eq!(owner.status().repaired, 1024);
        assert_identical(&sides);

        for range in [DATA, CHECKSUMS] {
            restart(&sides);
            (owner.disk).inject(
                Fault::error(ErrorKind::Io)
                    .on([Operation::Read])
                    .within(range),
            );
            assert_eq!(owner.read(0).unwrap(), 1);
            owner.disk.clear_faults();
        }
        owner.overwrite(CHECKSUMS.start, &[0; 4096]);
        restart(&sides);
        assert_eq!(owner.read(0).unwrap(), 1);
        assert_eq!(owner.verify().unrepaired, []);
    });
}

#[test]
fn a_catch_up_does_not_copy_a_bad_block_over_a_good_one() {
    for_both_kinds_of_end(|sides, end| {
        let [owner, follower] = &sides;
        owner.write(512, 1).unwrap();
        follower.stop();
        owner.write(0, 2).unwrap();
        owner.corrupt(512);
        let error = owner.read(512).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupted);
        assert_mentions(&error.to_string(), &["512..1024", "the disk east"]);
        end(owner);
        sides.iter().for_each(Side::start);
        wait_until_mirrored(&sides);
        assert_eq!([owner.read(0).unwrap(), owner.read(512).unwrap()], [2, 1]);
        assert_identical(&sides);
    });
}

fn for_both_kinds_of_end(scenario: fn([Side; 2], fn(&Side))) {
    let _limit = rmi_testkit::time_limit();
    for end in [Side::stop, Side::crash] {
        let simulation = rmi::sim::Simulation::new().seeds(0..3);
        simulation.check(move || scenario(pair(), end));
    }
}

#[test]
fn a_block_that_only_a_bad_copy_had_is_reported_until_it_is_written_again() {
    check(|sides| {
        let [owner, follower] = &sides;
        owner.write(0, 1).unwrap();
        follower.stop();
        owner.write(0, 2).unwrap();
        owner.write(512, 3).unwrap();
        owner.corrupt(0);
        follower.start();
        owner.wait_for_problem("bytes 0..512");
        rmi::sleep(3 * TIMEOUT);
        // The follower's older block is neither served nor overwritten.
        assert_eq!(follower.read(0).unwrap_err().kind(), ErrorKind::Corrupted);
        assert_eq!(
            follower.raw(DATA_START, 1024),
            [[1; 512], [3; 512]].concat()
        );
        assert!(follower.promote(false).is_err());

        follower.write(0, 4).unwrap();
        wait_until_mirrored(&sides);
        assert_eq!(owner.status().problem, None);
    });
}

#[test]
fn verify_repairs_either_copy_under_writes_and_reports_what_both_have_lost() {
    check(|sides| {
        let [owner, follower] = &sides;
        (0..4).for_each(|sector| owner.write(512 * sector, 1).unwrap());
        [0, 1536].into_iter().for_each(|at| owner.corrupt(at));
        [512, 1024, 1536]
            .into_iter()
            .for_each(|at| follower.corrupt(at));
        let findings = rmi::scope(|s| {
            s.spawn(|| (1..20).for_each(|byte| owner.write(REGION, byte).unwrap()));
            rmi::sleep(TIMEOUT / 20);
            follower.verify()
        });
        assert_eq!(
            [
                findings.compared,
                findings.repaired_on_owner,
                findings.repaired_on_follower
            ],
            [SIZE, 512, 1024]
        );
        assert_eq!((findings.damaged, findings.differing), (512, 0));
        assert_eq!(findings.unrepaired.first(), Some(&(1536..2048)));
        assert!(owner.read(1536).is_err());

        owner.write(1536, 1).unwrap();
        assert_eq!(owner.verify().unrepaired, []);
        assert_eq!(follower.raw(DATA_START, 2048), [1; 2048]);
        assert_identical(&sides);
    });
}

#[test]
fn a_failed_write_does_not_excuse_a_bad_block_beside_it() {
    check(|sides| {
        let [owner, follower] = &sides;
        owner.write(0, 1).unwrap();
        follower.stop();
        owner.corrupt(0);
        // The data lands, and its checksum does not.
        let full = Fault::error(ErrorKind::NoSpace).on([Operation::Write]);
        owner.disk.inject(full.within(CHECKSUMS).times(1));
        assert!(owner.write(512, 2).is_err());
        assert!(owner.read(512).is_ok() && owner.read(0).is_err());
        follower.start();
        wait_until_mirrored(&sides);
        assert_eq!(owner.read(0).unwrap(), 1);
    });
}

#[test]
fn data_whose_checksum_is_wiped_is_not_replaced_by_the_followers_old_zeroes() {
    check(|sides| {
        let [owner, follower] = &sides;
        follower.stop();
        owner.write(0, 1).unwrap();
        owner.stop();
        owner.overwrite(CHECKSUMS.start, &[0; 512]);
        sides.iter().for_each(Side::start);
        owner.wait_for_problem("bytes 0..512");
        assert!(owner.read(0).is_err());
        assert_eq!(owner.raw(DATA_START, 512), [1; 512]);
    });
}

#[test]
fn a_damaged_block_stays_damaged_after_a_later_crash() {
    check(|sides| {
        let [owner, follower] = &sides;
        follower.stop();
        owner.write(0, 1).unwrap();
        owner.corrupt(0);
        follower.start();
        owner.wait_for_problem("bytes 0..512");
        owner.write(512, 2).unwrap();
        rmi::sleep(5 * TIMEOUT);
        owner.crash();
        owner.start();
        assert_eq!(owner.read(0).unwrap_err().kind(), ErrorKind::Corrupted);
    });
}

#[test]
fn an_owner_whose_disk_dies_while_it_is_alone_vouches_only_for_a_current_follower() {
    for_both_kinds_of_end(|sides, end| {
        let [owner, follower] = &sides;
        owner.write(0, 1).unwrap();
        wait_until_clean(&sides);
        end(follower);
        owner.wait_for(State::Alone);
        let is_ahead = rmi::sim::random(0..2) == 0 && owner.write(0, 2).is_ok();
        owner.disk.cut_power();
        follower.start();
        follower.wait_for_problem("the disk east has failed");
        assert_eq!(follower.promote(false).is_err(), is_ahead);
        assert_eq!(owner.read(0).ok(), (!is_ahead).then_some(1));
    });
}

#[test]
fn one_unreadable_label_is_written_again() {
    check(|sides| {
        sides[1].stop();
        let fault = Fault::error(ErrorKind::Io).on([Operation::Read]);
        sides[1].disk.inject(fault.within(0..512).times(1));
        sides[1].start();
        sides[0].write(0, 1).unwrap();
        wait_until_mirrored(&sides);
        assert_identical(&sides);
    });
}
