//! Disks that die, rot, are replaced, or go back in time.

use std::num::NonZeroU64;

use rmi::block::{ErrorKind, Fault, Operation};
use rmi_array::{Array, Health, Layout, Loss, Order, Outcome, Store};
use rmi_testkit::process::assert_mentions;

use crate::rig::*;

const SLOTS: u64 = 512 << 10;

fn with_data(pool: &Pool) {
    pool[0].create("one", 1000);
    pool[0].write("one", 0, 1..=300).unwrap();
}

fn spoil_all_slots(member: &Member) {
    member.overwrite(
        SLOTS,
        &vec![0xEE; (member.shape.disk_bytes() - SLOTS) as usize],
    );
}

/// Kills `victims` for good, and checks the data through a survivor, which is promoted.
fn survive(pool: &Pool, victims: &[usize], blocks: u64) {
    victims.iter().for_each(|&it| pool[it].crash());
    let survivor = &pool[(0..).find(|it| !victims.contains(it)).unwrap()];
    survivor.promote();
    survivor.assert_holds("one", 0, 1..=blocks);
    survivor.write("one", 900, [900]).unwrap();
    survivor.audit();
}

fn replace(pool: &Pool, victims: &[usize]) {
    for member in victims.iter().map(|&it| &pool[it]) {
        member.replace_disk();
        member.start();
    }
    pool.wait_until_healthy();
}

#[test]
fn each_node_in_turn_can_be_lost_and_replaced() {
    check(|pool| {
        with_data(&pool);
        for victim in 0..3 {
            survive(&pool, &[victim], 300);
            replace(&pool, &[victim]);
        }
        pool[2].assert_holds("one", 0, 1..=300);
    });
}

#[test]
fn four_plus_two_survives_the_loss_of_two_and_not_of_three() {
    check_with(Layout::FourPlusTwo, 6, |pool| {
        with_data(&pool);
        survive(&pool, &[0, 3], 300);
        replace(&pool, &[0, 3]);
        survive(&pool, &[1, 5], 300);
        pool[2].crash();
        assert_eq!(
            pool[0].read("one", 0, 1).unwrap_err().kind(),
            ErrorKind::Offline
        );
        assert_mentions(&pool[0].status().problem.unwrap(), &["it has 3", "needs 4"]);
    });
}

#[test]
fn five_nodes_share_the_stripes_of_two_plus_one() {
    check_with(Layout::TwoPlusOne, 5, |pool| {
        pool[0].create("one", 2000);
        pool[0].write("one", 0, 1..=1800).unwrap();
        survive(&pool, &[0], 800);
        replace(&pool, &[0]);
        survive(&pool, &[4], 800);
    });
}

#[test]
fn what_is_written_while_a_node_is_away_is_on_both_of_the_others() {
    check(|pool| {
        with_data(&pool);
        pool[2].crash();
        // These blocks are known already, but the pool no longer has their parity.
        pool[1]
            .write("one", 300, (301..=310).chain(1..=10))
            .unwrap();
        pool[1].crash();
        pool[1].replace_disk();
        assert_eq!(
            pool[0].write("one", 999, [999]).unwrap_err().kind(),
            ErrorKind::Offline
        );
        pool[2].start();
        pool[2].assert_holds("one", 0, (1..=310).chain(1..=10));
    });
}

#[test]
fn a_node_that_was_away_catches_up_on_what_it_missed_and_a_blank_one_is_rebuilt_at_its_rate() {
    check(|mut pool| {
        pool.0[0].settings.repair_rate = NonZeroU64::new(256 << 10).unwrap();
        pool.cut_all_power();
        pool[0].create("one", 1000);
        pool[0].write("one", 0, 1..=800).unwrap();
        let time_to_heal = |is_blank| {
            pool[0].settled_space();
            pool[2].crash();
            pool[1].write("one", 800, 801..=810).unwrap();
            if is_blank {
                pool[2].replace_disk();
            }
            let began = rmi::now();
            pool[2].start();
            if is_blank {
                assert!(pool[0].wait_for(Health::Rebuilding).nodes[2].suspect_shards > 10);
                pool[2].assert_holds("one", 700, 701..=810);
                pool[2].write("one", 810, [811]).unwrap();
                assert!(pool[0].status().rebuild.is_some());
            }
            pool.wait_until_healthy();
            (rmi::now() - began).as_secs_f64()
        };
        let (away, blank) = (time_to_heal(false), time_to_heal(true));
        assert!(away < 3.0 && (6.0..12.0).contains(&blank), "{away} {blank}");
        survive(&pool, &[1], 811);
    });
}

#[test]
fn a_bad_shard_is_repaired_by_a_read_or_a_scrub_and_two_give_an_error() {
    check(|pool| {
        with_data(&pool);
        spoil_all_slots(&pool[1]);
        pool[2].assert_holds("one", 0, 1..=100);
        let by_reads = pool[0].status().repaired;
        assert!(by_reads > 0 && pool[0].scrub().repaired > by_reads);
        spoil_all_slots(&pool[2]);
        let scrubbed = pool[0].scrub();
        assert_eq!(
            (scrubbed.health, pool[0].scrub().repaired),
            (Health::Healthy, scrubbed.repaired)
        );

        pool[0].settled_space();
        let lost = blocks([150]);
        let (home, offset) = (0..3)
            .find_map(|it| {
                Some((
                    it,
                    pool[it]
                        .image()
                        .chunks(4096)
                        .position(|page| page == lost)?
                        * 4096,
                ))
            })
            .unwrap();
        [home, (home + 1) % 3]
            .iter()
            .for_each(|&it| pool[it].overwrite(offset as u64, &[0xEE; 512]));
        assert_eq!(
            pool[1].read("one", 149, 1).unwrap_err().kind(),
            ErrorKind::Corrupted
        );
        assert_eq!(pool[0].scrub().health, Health::Damaged);
        pool[0]
            .order(Order::Snapshot("one".into(), "copy".into()))
            .unwrap();
        pool[0].create("other", 1 << 30);
        pool[0].write("other", 1 << 29, 1..=9).unwrap();
        let unreadable =
            Vec::from_iter((140..160).filter(|&it| pool[1].read("one", it, 1).is_err()));
        let loss = |volume: &str| Loss {
            volume: volume.into(),
            offset: unreadable[0] * BLOCK,
            bytes: unreadable.len() as u64 * BLOCK,
        };
        let Outcome::Audit(audit) = pool[1].order(Order::Check).unwrap() else {
            panic!("that is no audit")
        };
        assert_eq!(audit.losses, [loss("copy"), loss("one")]);
        pool[1].assert_holds("one", 0, 1..=140);
        // Writing the same bytes again must not make a reference to the lost ones.
        pool[1].write("one", 140, 141..=160).unwrap();
        pool[2].assert_holds("one", 0, 1..=300);
    });
}

#[test]
fn a_frame_that_missed_a_full_disk_does_not_make_the_loss_of_another_fatal() {
    check(|pool| {
        with_data(&pool);
        pool[2].disk.set_space(Some(0));
        pool[0].write("one", 300, 301..=303).unwrap();
        pool[0].write("one", 303, 304..=306).unwrap();
        assert_eq!(pool[0].scrub().damaged_segments, 0);
        pool[0].crash();
        pool[1].promote();
        pool[1].assert_holds("one", 0, 1..=306);
    });
}

#[test]
fn a_lost_header_costs_no_other_row_even_across_a_rebuild() {
    check(|pool| {
        with_data(&pool);
        pool[0].settled_space();
        pool[2].crash();
        pool[2].replace_disk();
        // Those of the frames with 20 blocks or more.
        let is_header =
            |page: &[u8]| (20..32u32).any(|count| page[4..8] == (count * 4096).to_le_bytes());
        let mut spoiled = 0;
        for member in &pool[..2] {
            for (number, _) in member
                .image()
                .chunks(4096)
                .enumerate()
                .filter(|it| is_header(it.1))
            {
                member.overwrite(number as u64 * 4096, &[0xEE; 4096]);
                spoiled += 1;
            }
        }
        pool[2].start();
        wait_until(
            || pool[0].status(),
            |it| it.repaired > 0 && it.rebuild.is_none(),
        );
        pool[0].settled_space();
        let lost = Vec::from_iter((0..300).filter(|&place| pool[0].read("one", place, 1).is_err()));
        assert!(spoiled > 2 && lost.len() <= spoiled, "{spoiled} {lost:?}");
        lost.into_iter()
            .for_each(|place| pool[0].write("one", place, [place + 1]).unwrap());
        pool.wait_until_healthy();
        survive(&pool, &[0], 300);
    });
}

#[test]
fn a_disk_that_fails_a_write_or_is_overwritten_is_out_of_use_and_its_node_still_serves() {
    check(|pool| {
        with_data(&pool);
        pool[0]
            .disk
            .inject(Fault::error(ErrorKind::Io).on([Operation::Write]).times(1));
        pool[0].write("one", 300, 301..=310).unwrap();
        assert_mentions(
            pool[1].wait_for(Health::Degraded).nodes[0]
                .problem
                .as_ref()
                .unwrap(),
            &["disk has failed", "restart"],
        );
        pool[0].assert_holds("one", 0, 1..=310);
        pool[0].crash();
        pool[0].start();
        pool.wait_until_healthy();

        let backup = pool[1].image();
        pool[0].write("one", 310, 311..=400).unwrap();
        pool[1].overwrite(0, &backup);
        rmi::sleep(2 * TIMEOUT);
        assert_mentions(
            pool[1].status().nodes[1].problem.as_ref().unwrap(),
            &["changed by another program"],
        );
        pool[1].assert_holds("one", 0, 1..=400);
    });
}

#[test]
fn a_restored_backup_is_caught_up_even_if_it_is_the_owners() {
    check(|pool| {
        with_data(&pool);
        for restored in [1, 0] {
            let (backup, first) = (pool[restored].image(), 400 - 100 * restored as u64);
            pool[2]
                .write("one", first, first + 1..=first + 100)
                .unwrap();
            pool[restored].crash();
            pool[restored].overwrite(0, &backup);
            pool[restored].start();
            pool[restored].assert_holds("one", 0, 1..=first + 100);
            pool.wait_until_healthy();
        }
        survive(&pool, &[2], 500);
    });
}

#[test]
fn a_disk_with_writes_that_the_others_have_forgotten_is_left_alone() {
    check(|pool| {
        with_data(&pool);
        pool[2].crash();
        let backup = pool[1].image();
        pool[0].write("one", 300, 301..=400).unwrap();
        pool[..2].iter().for_each(Member::crash);
        pool[1].overwrite(0, &backup);
        pool[1..].iter().for_each(Member::start);
        pool[1].promote();
        let before = pool[0].image();
        pool[0].start();
        let is_told = |it: &Option<String>| {
            it.as_ref()
                .is_some_and(|it| it.contains("writes that the pool has lost"))
        };
        wait_until(|| pool[1].status().nodes.remove(0).problem, is_told);
        assert!(pool[0].image()[SLOTS as usize..] == before[SLOTS as usize..]);
    });
}

#[test]
fn damage_to_the_log_keeps_the_pool_closed_until_the_missing_node_is_back() {
    check(|pool| {
        with_data(&pool);
        pool[0].write("one", 300, [301]).unwrap();
        rmi::sleep(2 * TIMEOUT);
        pool.iter().for_each(Member::crash);
        spoil_all_slots(&pool[1]);
        pool[..2].iter().for_each(Member::start);
        assert_mentions(
            &pool[1].read("one", 300, 1).unwrap_err().to_string(),
            &["log cannot be read", "start the nodes [2]"],
        );
        pool[2].start();
        pool[1].assert_holds("one", 0, 1..=301);
    });
}

#[test]
fn damage_before_the_logs_last_frame_is_not_taken_for_a_torn_tail() {
    check(|pool| {
        pool[0].create("one", 10);
        (0..3).for_each(|place| pool[0].write("one", place, [place + 1]).unwrap());
        pool.iter().for_each(Member::crash);
        let offset = pool
            .iter()
            .find_map(|it| it.image().chunks(4096).position(|page| page == blocks([2])))
            .unwrap()
            * 4096;
        pool.iter()
            .for_each(|it| it.overwrite(offset as u64, &[0xEE; 512]));
        pool.iter().for_each(Member::start);
        assert_mentions(
            &pool[0].read("one", 1, 1).unwrap_err().to_string(),
            &["log cannot be read", "damaged"],
        );
    });
}

#[test]
fn one_whole_label_is_enough_and_a_damaged_or_newer_one_is_refused() {
    check(|pool| {
        with_data(&pool);
        let (member, second) = (&pool[1], 256 << 10);
        let refusal = || {
            Store::open(member.disk.clone())
                .map(drop)
                .unwrap_err()
                .to_string()
        };
        member.crash();
        for copy in [0, second] {
            member.overwrite(copy, &[&member.image()[..100], &[0xEE; 412]].concat());
            Store::open(member.disk.clone()).unwrap();
        }
        let mut label = member.image()[..4096].to_vec();
        let len = 20 + u32::from_le_bytes(label[16..20].try_into().unwrap()) as usize;
        label[12] = 2;
        [0, second]
            .iter()
            .for_each(|&copy| member.overwrite(copy, &label));
        assert_mentions(&refusal(), &["neither copy", "format --force"]);
        let checksum = crc32c::crc32c(&label[12..len]);
        label[8..12].copy_from_slice(&checksum.to_le_bytes());
        member.overwrite(0, &label);
        assert_mentions(&refusal(), &["format 2", "newer"]);
    });
}

#[test]
fn a_blank_disk_that_joins_during_a_takeover_does_not_hide_the_last_write_from_the_next() {
    check(|pool| {
        pool[0].create("one", 20);
        for round in 0..12 {
            pool[0].promote();
            pool.wait_until_healthy();
            pool[0].write("one", round, [round + 1]).unwrap();
            pool.iter().for_each(Member::crash);
            pool[2].replace_disk();
            // So that the copy of the last frame is still under way when the owner is lost again.
            let slots = SLOTS..pool[1].shape.disk_bytes();
            pool[1].disk.inject(
                Fault::delay(TIMEOUT / 4)
                    .on([Operation::Write])
                    .within(slots),
            );
            pool.iter().for_each(Member::start);
            rmi::sleep(TIMEOUT / 20 * round as u32);
            pool[0].crash();
            pool[1].disk.clear_faults();
            rmi::sleep(TIMEOUT);
            drop(pool[1].run(Array::promote));
            pool[0].start();
            pool[0].promote();
            pool[0].assert_holds("one", 0, 1..=round + 1);
        }
    });
}

#[test]
fn a_blank_disk_gives_room_for_the_last_frame_while_a_client_keeps_trying() {
    check(|pool| {
        pool[0].create("one", 20);
        pool[0].write("one", 0, 1..=10).unwrap();
        pool.iter().for_each(Member::crash);
        pool[2].replace_disk();
        pool[1].disk.set_space(Some(0));
        pool[..2].iter().for_each(Member::start);
        assert_eq!(
            pool[0].write("one", 10, [11]).unwrap_err().kind(),
            ErrorKind::NoSpace
        );
        pool[0].assert_holds("one", 0, 1..=10);

        let slots = SLOTS..pool[2].shape.disk_bytes();
        pool[2].disk.inject(Fault::delay(TIMEOUT / 4).within(slots));
        pool[2].start();
        let deadline = rmi::now() + 10 * TIMEOUT;
        while pool[0].write("one", 10, [11]).is_err() {
            assert!(rmi::now() < deadline, "{:#?}", pool[0].status());
        }
        pool[2].assert_holds("one", 0, 1..=11);
    });
}
