//! Who may serve, who is promoted, and what a catch-up copies.

use rmi::block::{BlockDevice, ErrorKind, Fault, Operation, WriteOptions, conformance};
use rmi::sim::{Simulation, random};
use rmi_mirror::{DATA_START, Mirror, State};
use rmi_testkit::process::assert_mentions;

use crate::pair::*;

#[test]
fn either_node_keeps_the_contract_of_a_device() {
    check(|sides| {
        sides
            .iter()
            .for_each(|side| side.run(|mirror| conformance::check(mirror).assert_passed()));
        assert_identical(&sides);
    });
}

#[test]
fn overlapping_writes_from_both_nodes_land_in_one_order() {
    check(|sides| {
        let storm = |mirror: &Mirror| {
            let write = || {
                let bytes = vec![random(0..256) as u8; 512 * random(1..32) as usize];
                mirror
                    .write(512 * random(0..16), (&bytes).into(), WriteOptions::new())
                    .unwrap();
            };
            rmi::scope(|s| (0..30).for_each(|_| drop(s.spawn(write))));
        };
        rmi::scope(|s| {
            sides
                .iter()
                .for_each(|side| drop(s.spawn(move || side.run(storm))))
        });
        assert_identical(&sides);
        assert_eq!(sides[0].status().state, State::Owner);
    });
}

#[test]
fn a_catch_up_copies_only_what_changed_even_after_the_owners_crash() {
    check(|sides| {
        let [owner, follower] = &sides;
        owner.write(9 * REGION, 1).unwrap();
        wait_until_clean(&sides);
        follower.crash();
        owner.wait_for(State::Alone);
        [0, 512, 5 * REGION]
            .into_iter()
            .for_each(|offset| owner.write(offset, 2).unwrap());
        owner.crash();
        assert_eq!(
            (owner.label().state, owner.label().dirty),
            (State::Ahead, 2 * REGION)
        );

        owner.start();
        follower.start();
        assert_eq!(owner.read(512).unwrap(), 2);
        wait_until_mirrored(&sides);
        assert_eq!(owner.status().copied, 2 * REGION);
        assert_identical(&sides);
    });
}

#[test]
fn a_restarted_owner_serves_nothing_until_it_hears_its_peer_or_its_operator() {
    check(|sides| {
        sides[0].write(0, 1).unwrap();
        sides.iter().for_each(Side::crash);
        sides[0].start();
        assert_mentions(
            &sides[0].read(0).unwrap_err().to_string(),
            &["may no longer be the owner"],
        );
        // The follower may have lost what was not flushed, and may yet be promoted.
        assert!(sides[0].run(BlockDevice::flush).is_err());
        assert_mentions(&sides[0].promote(false).unwrap_err(), &["--force"]);
        sides[0].promote(true).unwrap();
        assert_eq!(sides[0].read(0).unwrap(), 1);
        sides[1].start();
        wait_until_mirrored(&sides);
        assert_eq!(sides[0].status().copied, REGION);
    });
}

#[test]
fn a_follower_that_was_away_is_not_promoted_without_force() {
    check(|sides| {
        let [owner, follower] = &sides;
        follower.stop();
        owner.write(0, 1).unwrap();
        owner.crash();
        follower.start();
        let refusal = follower.promote(false).unwrap_err();
        assert_mentions(
            &refusal,
            &["cannot prove", "acknowledged writes", "--force"],
        );
        assert!(follower.read(0).is_err() && follower.run(BlockDevice::flush).is_err());
        owner.start();
        assert_eq!(follower.read(0).unwrap(), 1);
    });
}

#[test]
fn a_follower_whose_owner_stopped_cleanly_needs_no_force() {
    check(|sides| {
        let [old, new] = &sides;
        let cached = |it: &Mirror| it.write(0, (&[1; 512]).into(), WriteOptions::new());
        old.run(cached).unwrap();
        old.stop();
        new.run(BlockDevice::flush).unwrap();
        new.promote(false).unwrap();
        assert_eq!(new.read(0).unwrap(), 1);
        new.write(0, 2).unwrap();
        old.start();
        assert_eq!(old.read(0).unwrap(), 2);
    });
}

#[test]
fn a_clean_stop_proves_nothing_once_the_owner_has_run_again() {
    check(|sides| {
        let [owner, follower] = &sides;
        owner.stop();
        owner.start();
        wait_until_mirrored(&sides);
        owner.machine.partition(&follower.machine);
        owner.write(0, 1).unwrap();
        assert_mentions(&follower.promote(false).unwrap_err(), &["--force"]);
    });
}

#[test]
fn a_follower_is_never_promoted_by_itself_and_the_old_owner_then_follows() {
    check(|sides| {
        let [old, new] = &sides;
        old.write(0, 1).unwrap();
        old.crash();
        assert_eq!(new.read(0).unwrap_err().kind(), ErrorKind::Offline);
        assert!(new.promote(false).is_err());
        new.promote(true).unwrap();
        new.write(0, 2).unwrap();
        old.start();
        assert_eq!(old.read(0).unwrap(), 2);
        wait_until_mirrored(&sides);
        assert_eq!(
            (old.status().state, old.status().epoch),
            (State::Follower, 2)
        );
        assert_eq!(new.status().copied, REGION);
        assert_identical(&sides);
    });
}

#[test]
fn a_promotion_during_a_catch_up_is_told_to_wait_and_never_to_force() {
    check(|sides| {
        let [owner, follower] = &sides;
        follower.stop();
        owner.write(0, 1).unwrap();
        // The promotion then often begins while the last step of the catch-up stores the label.
        follower.disk.inject(Fault::delay(TIMEOUT / 20));
        follower.start();
        wait_until(|| follower.status(), |it| it.is_serving);
        let refusals = Vec::from_iter(std::iter::from_fn(|| follower.promote(false).err()));
        assert!(!refusals.is_empty());
        for refusal in refusals {
            assert_mentions(&refusal, &["try again"]);
        }
        assert_eq!(follower.read(0).unwrap(), 1);
    });
}

#[test]
fn a_living_owner_hands_over_under_writes_and_none_fails() {
    check(|sides| {
        rmi::scope(|s| {
            for (offset, side) in [0, 512].into_iter().zip(&sides) {
                s.spawn(move || (1..=40).for_each(|byte| side.write(offset, byte).unwrap()));
            }
            rmi::sleep(TIMEOUT / 8);
            sides[1].promote(false).unwrap();
        });
        wait_until_mirrored(&sides);
        assert_eq!(sides[1].status().state, State::Owner);
        assert_eq!(
            [sides[1].read(0).unwrap(), sides[0].read(512).unwrap()],
            [40, 40]
        );
    });
}

#[test]
fn a_follower_that_knows_itself_stale_refuses_to_serve_or_be_promoted() {
    check(|sides| {
        let [owner, follower] = &sides;
        follower.crash();
        (0..SIZE)
            .step_by(REGION as usize)
            .for_each(|offset| owner.write(offset, 1).unwrap());
        owner
            .disk
            .inject(Fault::delay(TIMEOUT / 4).on([Operation::Read]));
        follower.start();
        follower.wait_for(State::Stale);
        owner.crash();
        follower.crash();
        follower.start();
        assert_eq!(follower.read(0).unwrap_err().kind(), ErrorKind::Offline);
        assert_mentions(
            &follower.promote(false).unwrap_err(),
            &["lacks changes", "--force"],
        );
        follower.promote(true).unwrap();
        assert_eq!(follower.read(SIZE - REGION).unwrap(), 0);
    });
}

fn diverge(sides: &[Side; 2]) {
    let [old, new] = sides;
    old.machine.partition(&new.machine);
    old.write(0, 1).unwrap();
    new.promote(true).unwrap();
    new.write(REGION, 2).unwrap();
    old.machine.heal(&new.machine);
    old.wait_for(State::Diverged);
    old.crash();
    old.start();
    rmi::sleep(5 * TIMEOUT);

    assert_mentions(&old.read(0).unwrap_err().to_string(), &["diverged"]);
    sides
        .iter()
        .for_each(|side| assert_mentions(&side.status().problem.unwrap(), &["diverged"]));
    assert_eq!(
        [old.raw(DATA_START, 512)[0], new.raw(DATA_START, 512)[0]],
        [1, 0]
    );
    assert!(old.promote(false).is_err() && new.run(Mirror::discard_changes).is_err());
}

#[test]
fn diverged_copies_stay_apart_until_the_operator_discards_one() {
    check(|sides| {
        diverge(&sides);
        sides[0].run(Mirror::discard_changes).unwrap();
        wait_until_mirrored(&sides);
        assert_eq!(
            [sides[0].read(0).unwrap(), sides[0].read(REGION).unwrap()],
            [0, 2]
        );
        assert_eq!(sides[1].status().copied, 2 * REGION);
        assert_identical(&sides);
    });
}

#[test]
fn the_operator_may_keep_the_old_owners_copy_instead() {
    check(|sides| {
        diverge(&sides);
        sides[0].promote(true).unwrap();
        sides[1].wait_for(State::Diverged);
        sides[1].run(Mirror::discard_changes).unwrap();
        wait_until_mirrored(&sides);
        assert_eq!(
            [sides[1].read(0).unwrap(), sides[1].read(REGION).unwrap()],
            [1, 0]
        );
        assert_identical(&sides);
    });
}

#[test]
fn an_old_owner_that_learns_of_the_promotion_acknowledges_nothing_alone() {
    check(|sides| {
        let [old, new] = &sides;
        // The new owner hears nothing, but its answers arrive as soon as the silence ends.
        old.machine.mute(&new.machine);
        new.promote(true).unwrap();
        old.machine.heal(&new.machine);
        old.wait_for(State::Follower);
        old.write(0, 3).unwrap();
        assert_eq!(new.read(0).unwrap(), 3);
        assert_identical(&sides);
    });
}

#[test]
fn a_follower_with_a_wrong_address_for_its_owner_is_not_made_stale() {
    check(|[_owner, mut follower]| {
        follower.crash();
        follower.peer = "esat";
        follower.start();
        rmi::sleep(5 * TIMEOUT);
        assert_eq!(follower.status().state, State::Follower);
    });
}

#[test]
fn two_volumes_of_one_name_leave_each_other_alone() {
    let _limit = rmi_testkit::time_limit();
    Simulation::new().seeds(0..3).check(|| {
        let sides = [
            Side::new("east", "west", true),
            Side::new("west", "east", true),
        ];
        sides.iter().for_each(Side::start);
        sides.iter().for_each(|side| side.promote(true).unwrap());
        sides[0].write(0, 1).unwrap();
        rmi::sleep(5 * TIMEOUT);
        assert_mentions(&sides[1].status().peer, &["another volume"]);
        assert_eq!(sides[1].read(0).unwrap(), 0);
    });
}

#[test]
fn a_limited_catch_up_takes_its_time_and_does_not_hold_clients_up() {
    check(|mut sides| {
        sides.iter().for_each(Side::stop);
        sides[0].catch_up_rate = std::num::NonZeroU64::new(SIZE / 4);
        sides.iter().for_each(Side::start);
        wait_until_mirrored(&sides);
        let [owner, follower] = &sides;
        follower.stop();
        (0..SIZE)
            .step_by(REGION as usize)
            .for_each(|offset| owner.write(offset, 1).unwrap());
        let began = rmi::now();
        follower.start();
        follower.wait_for(State::Stale);
        owner.write(0, 2).unwrap();
        assert!(rmi::now() - began < 2 * TIMEOUT);
        wait_until_mirrored(&sides);
        assert!((7 * TIMEOUT..11 * TIMEOUT).contains(&(rmi::now() - began)));
        assert_identical(&sides);
    });
}
