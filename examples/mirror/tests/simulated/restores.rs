//! Copies that go back in time, or are made anew.

use rmi::block::{BlockDevice, Fault, Operation};
use rmi::sim::Simulation;
use rmi_mirror::{DATA_START, Mirror, Replica, Shape, State};
use rmi_testkit::process::assert_mentions;

use crate::pair::*;

/// Copies a running side's disk, writes 5 to the first sector, and crashes both sides. `between`
/// comes before the write.
fn restore_after_a_write(sides: &[Side; 2], side: usize, between: fn(&[Side; 2])) {
    sides[0].write(0, 4).unwrap();
    let backup = sides[side].image();
    between(sides);
    sides[0].write(0, 5).unwrap();
    sides.iter().for_each(Side::crash);
    sides[side].overwrite(0, &backup);
}

fn another_session(sides: &[Side; 2]) {
    sides[1].crash();
    sides[1].start();
    rmi::sleep(2 * TIMEOUT);
    wait_until_mirrored(sides);
}

const INTERVALS: [fn(&[Side; 2]); 3] = [|_| (), wait_until_clean, another_session];

#[test]
fn a_restored_owner_serves_nothing_and_does_not_overwrite_its_follower() {
    check(|mut sides| {
        for between in INTERVALS {
            restore_after_a_write(&sides, 0, between);
            let [restored, good] = &sides;
            restored.start();
            assert!(restored.read(0).is_err() && restored.promote(false).is_err());
            good.start();
            restored.wait_for(State::Diverged);
            restored.run(Mirror::discard_changes).unwrap();
            good.wait_for_problem("neither");
            assert!(good.read(0).is_err() && restored.promote(false).is_err());
            good.promote(true).unwrap();
            assert_eq!(restored.read(0).unwrap(), 5);
            wait_until_mirrored(&sides);
            assert_identical(&sides);
            sides.reverse();
        }
    });
}

#[test]
fn a_restored_follower_is_caught_up_and_cannot_be_promoted_before() {
    check(|sides| {
        for between in INTERVALS {
            restore_after_a_write(&sides, 1, between);
            sides[1].start();
            assert!(sides[1].promote(false).is_err());
            sides[0].start();
            wait_until_mirrored(&sides);
            assert_eq!(sides[1].read(0).unwrap(), 5);
            assert_identical(&sides);
        }
    });
}

#[test]
fn a_follower_that_is_older_than_the_map_or_replaced_is_copied_whole() {
    check(|sides| {
        for is_replaced in [false, true] {
            let backup = sides[1].image();
            sides[0].write(0, 5 + u8::from(is_replaced)).unwrap();
            wait_until_clean(&sides);
            sides[1].crash();
            sides[1].overwrite(0, &backup);
            if is_replaced {
                sides[1].create_anew(false);
            }
            sides[1].start();
            rmi::sleep(2 * TIMEOUT);
            wait_until_mirrored(&sides);
            assert_eq!(sides[0].status().copied, SIZE);
            assert_identical(&sides);
        }
    });
}

#[test]
fn an_owner_that_is_restored_in_a_catch_up_does_not_undo_what_it_had_copied() {
    check(|sides| {
        let [owner, follower] = &sides;
        follower.crash();
        owner.wait_for(State::Alone);
        let backup = owner.image();
        (0..16).for_each(|region| owner.write(region * REGION, 1).unwrap());
        let data = DATA_START..DATA_START + SIZE;
        let slow = Fault::delay(TIMEOUT / 4).on([Operation::Read]);
        owner.disk.inject(slow.within(data).times(4));
        follower.start();
        wait_until(|| follower.raw(DATA_START, 512)[0], |&byte| byte == 1);
        owner.crash();
        owner.overwrite(0, &backup);
        owner.start();
        owner.wait_for(State::Diverged);
        assert_eq!(follower.raw(DATA_START, 512), [1; 512]);
        assert!(sides.iter().all(|side| side.promote(false).is_err()));
    });
}

#[test]
fn a_backup_that_is_promoted_by_force_overwrites_a_newer_copy_only_after_a_discard() {
    check(|sides| {
        restore_after_a_write(&sides, 0, |_| ());
        let [restored, newer] = &sides;
        restored.start();
        restored.promote(true).unwrap();
        (0..4).for_each(|_| restored.write(REGION, 6).unwrap());
        newer.start();
        newer.wait_for(State::Diverged);
        assert_eq!(newer.raw(DATA_START, 512), [5; 512]);
        newer.run(Mirror::discard_changes).unwrap();
        wait_until_mirrored(&sides);
        assert_eq!(newer.read(0).unwrap(), 4);
        assert_identical(&sides);
    });
}

#[test]
fn an_image_that_is_copied_over_a_running_owner_is_noticed() {
    check(|sides| {
        let [old, new] = &sides;
        old.write(0, 4).unwrap();
        let backup = old.image();
        old.write(0, 5).unwrap();
        old.overwrite(0, &backup);
        old.write(512, 6).unwrap();
        assert_eq!([old.read(0).unwrap(), new.read(512).unwrap()], [5, 6]);
        old.wait_for_problem("overwritten");
    });
}

#[test]
fn such_an_image_is_noticed_when_checksums_are_read_from_it() {
    let _limit = rmi_testkit::time_limit();
    Simulation::new().seeds(0..3).check(|| {
        // A discard of a whole page of checksums drops that from the cache.
        let shape = Shape::new("test", 512 << 10, 512, None).unwrap();
        let mut sides = [("east", "west"), ("west", "east")].map(|(a, b)| Side::new(a, b, false));
        for (side, is_owner) in sides.iter_mut().zip([true, false]) {
            side.disk = side.machine.add_disk(shape.disk_size(), 512);
            Replica::create_on_zeroes(side.disk.clone(), shape.clone(), is_owner).unwrap();
            side.start();
        }
        wait_until_mirrored(&sides);
        let owner = &sides[0];
        owner.write(0, 4).unwrap();
        let backup = owner.raw(0, shape.disk_size());
        let discard = |it: &Mirror| it.discard(0, 512 << 10).and_then(|()| it.flush());
        owner.run(discard).unwrap();
        owner.overwrite(0, &backup);
        assert_eq!(owner.read(0).unwrap(), 0);
    });
}

#[test]
fn an_owner_that_is_created_anew_does_not_serve_its_empty_volume() {
    check(|sides| {
        let [lost, good] = &sides;
        lost.write(0, 5).unwrap();
        sides.iter().for_each(Side::crash);
        lost.create_anew(true);
        lost.start();
        assert!(lost.read(0).is_err());
        good.start();
        assert!(lost.read(0).is_err() && lost.promote(false).is_err() && good.read(0).is_err());
        for advice in [
            lost.status().problem.unwrap(),
            lost.promote(false).unwrap_err(),
        ] {
            assert_mentions(&advice, &["another volume", "without `--owner`"]);
            assert!(!advice.contains("--force"), "{advice}");
        }

        lost.crash();
        lost.create_anew(false);
        lost.start();
        good.promote(true).unwrap();
        assert_eq!(lost.read(0).unwrap(), 5);
    });
}

#[test]
fn an_old_image_of_the_owner_on_the_followers_disk_is_not_served() {
    check(|sides| {
        let clone = sides[0].image();
        sides[0].write(0, 5).unwrap();
        sides.iter().for_each(Side::crash);
        sides[1].overwrite(0, &clone);
        sides.iter().for_each(Side::start);
        assert!(sides.iter().all(|side| side.read(0).is_err()));
        sides[0].promote(true).unwrap();
        assert_eq!(sides[0].read(0).unwrap(), 5);
    });
}
