//! A full pool, cleaning, and a restart's reading.

use rmi::block::{BlockDevice, ErrorKind, Fault, Operation, WriteOptions};
use rmi::sim::random;
use rmi_array::{Health, Order};

use crate::rig::*;

/// Writes new blocks until the pool is full, and returns how many it has taken for sure.
fn fill(member: &Member, volume: &'static str, first_number: u64) -> u64 {
    let write = |place| {
        member
            .write(
                volume,
                place,
                first_number + place..first_number + place + 32,
            )
            .err()
    };
    let (taken, error) = (0..)
        .step_by(32)
        .find_map(|place| Some((place, write(place)?)))
        .unwrap();
    assert_eq!(error.kind(), ErrorKind::NoSpace, "{error}");
    taken
}

/// Overwrites places of a volume at random, from eight threads, and returns the number that each then has.
fn overwrite(member: &Member, volume: &'static str, places: u64, times: u64) -> Vec<u64> {
    member.run(move |array| {
        let (volume, numbers) = (
            array.open(volume).unwrap(),
            std::sync::Mutex::new(vec![0; places as usize]),
        );
        let work = |thread: u64| {
            for turn in 0..places * times / 8 {
                let (place, number) = (
                    random(0..places / 8) * 8 + thread,
                    1 << 32 | turn << 3 | thread,
                );
                volume
                    .write(
                        place * BLOCK,
                        (&blocks([number])).into(),
                        WriteOptions::new(),
                    )
                    .unwrap();
                numbers.lock().unwrap()[place as usize] = number;
            }
        };
        rmi::scope(|s| (0..8).for_each(|thread| drop(s.spawn(move || work(thread)))));
        numbers.into_inner().unwrap()
    })
}

#[test]
fn a_full_pool_refuses_writes_and_still_reads_overwrites_discards_and_deletes() {
    check(|pool| {
        ["one", "two"]
            .iter()
            .for_each(|name| pool[0].create(name, 1 << 20));
        let taken = fill(&pool[1], "one", 1);
        let space = pool[0].status().space.unwrap();
        assert!(
            space.used <= space.capacity && taken * BLOCK > space.capacity * 85 / 100,
            "{space:?}"
        );
        assert_eq!(
            pool[0].write("two", 0, [1 << 20]).unwrap_err().kind(),
            ErrorKind::NoSpace
        );
        assert!(
            pool[2]
                .status()
                .problem
                .unwrap()
                .contains("no room for writes")
        );
        pool.cut_all_power();
        pool[2].assert_holds("one", 0, 1..=taken);
        let numbers = overwrite(&pool[0], "one", taken, 1);
        pool[2].assert_holds(
            "one",
            0,
            (1..)
                .zip(numbers)
                .map(|(first, last)| if last == 0 { first } else { last }),
        );
        pool[2]
            .run(|array| array.open("one")?.discard(0, 200 * BLOCK))
            .unwrap();
        assert!(fill(&pool[0], "two", 1 << 20) >= 160);
        pool[1].order(Order::Delete("one".into())).unwrap();
        pool[0].settled_space();
        assert!(fill(&pool[0], "two", 1 << 21) >= taken - 32);
        pool[0].audit();
    });
}

#[test]
fn a_full_pool_that_loses_a_node_can_still_be_read_and_emptied() {
    check(|pool| {
        ["one", "two"]
            .iter()
            .for_each(|name| pool[0].create(name, 1 << 20));
        let taken = fill(&pool[1], "one", 1);
        pool[2].crash();
        // Narrow segments take more room, so overwriting fails too in the end.
        fill(&pool[1], "one", 1 << 20);
        pool[1].assert_holds("one", taken - 32, taken - 31..=taken);
        pool[1].order(Order::Delete("one".into())).unwrap();
        pool[1].settled_space();
        pool[1].write("two", 0, 1..=300).unwrap();
        assert_eq!(pool[0].audit(), 300);
    });
}

#[test]
fn overwritten_space_comes_back() {
    check(|pool| {
        pool[0].create("one", 1000);
        let numbers = overwrite(&pool[0], "one", 1000, 3);
        let space = pool[0].settled_space();
        // This pool's segments are tiny, so its two open ones and its frames' headers count for much.
        assert!(
            space.raw_used < space.compressed * 3 / 2 * 135 / 100,
            "{space:?}"
        );
        pool[1].assert_holds("one", 0, numbers);
        pool[0].order(Order::Delete("one".into())).unwrap();
        assert!(pool[0].settled_space().raw_used <= 9 * (64 << 10));
        assert_eq!(pool[0].audit(), 0);
    });
}

#[test]
fn a_restart_reads_the_log_and_not_the_data() {
    check(|pool| {
        pool[0].create("one", 1100);
        pool[0].write("one", 0, 1..=1100).unwrap();
        pool[0].settled_space();
        pool.iter().for_each(Member::crash);
        // The first slots have the oldest blocks.
        let old_data = 512 << 10..(512 + 4 * 64) << 10;
        pool.iter().for_each(|it| {
            it.disk.inject(
                Fault::delay(100 * TIMEOUT)
                    .on([Operation::Read])
                    .within(old_data.clone()),
            )
        });
        pool.iter().for_each(Member::start);
        pool[0].wait_for(Health::Healthy);
        pool[1].assert_holds("one", 1000, 1001..=1100);
    });
}

#[test]
fn disks_that_run_out_of_space_are_still_read_and_used_again_later() {
    check(|pool| {
        pool[0].create("one", 1000);
        pool[0].write("one", 0, 1..=100).unwrap();
        pool[2].disk.set_space(Some(0));
        pool[1].write("one", 100, 101..=200).unwrap();
        pool.iter().for_each(|it| it.disk.set_space(Some(0)));
        assert_eq!(
            pool[1].write("one", 200, 201..=500).unwrap_err().kind(),
            ErrorKind::NoSpace
        );
        pool.cut_all_power();
        pool[2].assert_holds("one", 0, 1..=200);
        pool.iter().for_each(|it| it.disk.set_space(None));
        pool.wait_until_healthy();
        pool[1].write("one", 200, 201..=500).unwrap();
        assert_eq!(pool[0].audit(), 500);
    });
}
