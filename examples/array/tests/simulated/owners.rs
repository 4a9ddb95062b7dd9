//! Moving the owner, and fencing the old one.

use rmi::block::{BlockDevice, ErrorKind, WriteOptions};
use rmi_array::{Array, Health};
use rmi_testkit::process::assert_mentions;

use crate::rig::*;

#[test]
fn without_an_election_only_the_operator_moves_the_owner() {
    check(|pool| {
        pool[0].create("one", 10);
        pool[0].write("one", 0, [1]).unwrap();
        pool[0].crash();
        assert_eq!(
            pool[1].read("one", 0, 1).unwrap_err().kind(),
            ErrorKind::Offline
        );
        assert_mentions(
            &pool[1].status().problem.unwrap(),
            &["start node 0", "array promote"],
        );
        pool[2].run(Array::promote).unwrap();
        pool[1].write("one", 0, [2]).unwrap();
        pool[0].start();
        pool[0].assert_holds("one", 0, [2]);
        assert_eq!(pool.wait_until_healthy().owner, 2);
    });
}

#[test]
fn an_owner_that_is_cut_off_or_paused_neither_writes_nor_serves_old_data() {
    check(|mut pool| {
        // Long enough that the old owner does not find out by the silence.
        pool.0[0].settings.timeout = 100 * TIMEOUT;
        pool.cut_all_power();
        pool[0].create("one", 100);
        for (round, pauses) in [(1, false), (2, true)] {
            pool[0].promote();
            pool[0].write("one", 0, (1..=8).chain([0])).unwrap();
            pool.wait_until_healthy();
            let volume = std::sync::Arc::new(pool[0].run(|array| array.open("one").unwrap()));
            if pauses {
                pool[0].machine.pause();
            }
            pool.isolate(0, true);
            pool[1].promote();
            pool[2]
                .write("one", 0, 100 * round..100 * round + 9)
                .unwrap();
            pool[0].machine.resume();
            // It has a third of those blocks on its own disk, and needs none for the hole or for a write of zeroes to that.
            let failures = pool[0].run(move |_| {
                let try_one = |place: u64| match place {
                    9 => volume.discard(8 * BLOCK, BLOCK).is_err(),
                    10 => volume
                        .write(0, (&blocks([1])).into(), WriteOptions::new())
                        .is_err(),
                    _ => volume.read(place * BLOCK, (&mut [0; 4096]).into()).is_err(),
                };
                rmi::scope(|s| {
                    std::array::from_fn::<_, 11, _>(|it| s.spawn(move || try_one(it as u64)))
                        .map(|it| it.join().unwrap())
                })
            });
            assert_eq!(failures, [true; 11]);
            pool.isolate(0, false);
            pool[0].assert_holds("one", 0, 100 * round..100 * round + 9);
        }
    });
}

#[test]
fn a_living_owner_is_replaced_under_writes_and_none_fails() {
    check(|pool| {
        pool[0].create("one", 10);
        rmi::scope(|s| {
            for (place, member) in (0..).zip(pool.iter()) {
                s.spawn(move || {
                    (1..=30).for_each(|number| member.write("one", place, [number]).unwrap())
                });
            }
            for owner in [1, 2, 0] {
                rmi::sleep(TIMEOUT / 4);
                pool[owner].run(Array::promote).unwrap();
            }
        });
        pool[1].assert_holds("one", 0, [30; 3]);
    });
}

#[test]
fn an_elected_node_takes_over_and_one_that_has_lost_does_not() {
    check(|pool| {
        pool[0].create("one", 10);
        pool[0].run(|array| array.set_elected(false, 100 * TIMEOUT));
        pool[1].run(|array| array.set_elected(true, 2 * TIMEOUT));
        wait_until(
            || pool[2].status(),
            |it| (it.owner, it.health) == (1, Health::Healthy),
        );
        // When the election falls silent, the owner stays.
        rmi::sleep(10 * TIMEOUT);
        pool[0].write("one", 0, [1]).unwrap();
        assert_eq!(pool[0].status().owner, 1);
    });
}

#[test]
fn a_write_that_waits_for_an_owner_does_not_land_on_top_of_a_later_one() {
    check(|pool| {
        pool[0].create("one", 1 << 20);
        let open = || std::sync::Arc::new(pool[1].run(|array| array.open("one").unwrap()));
        let connections = [(open(), 100), (open(), 200)];
        let discarder = open();
        pool[0].crash();
        pool[1].spawn(move |_| discarder.discard(0, BLOCK << 20).unwrap());
        rmi::sleep(TIMEOUT / 10);
        for (volume, first) in connections {
            for place in 0..20 {
                let (volume, bytes) = (volume.clone(), blocks([first + place]));
                pool[1].spawn(move |_| {
                    volume
                        .write(place * BLOCK, (&bytes).into(), WriteOptions::new())
                        .unwrap()
                });
                rmi::sleep(TIMEOUT / 40);
            }
        }
        pool[2].promote();
        rmi::sleep(2 * TIMEOUT);
        pool[2].assert_holds("one", 0, 200..220);
    });
}
