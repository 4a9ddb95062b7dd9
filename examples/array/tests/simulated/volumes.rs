//! Volumes, snapshots and clones, on a healthy pool.

use rmi::block::{BlockDevice, ErrorKind, ExtentKind, WriteOptions, conformance};
use rmi_array::{Order, Outcome};
use rmi_testkit::process::assert_mentions;

use crate::rig::*;

#[test]
fn a_volume_conforms_on_the_owner_and_on_another_node() {
    check(|pool| {
        pool[1].create("one", 256);
        for member in &pool[..2] {
            member.run(|array| conformance::check(&array.open("one").unwrap()).assert_passed());
        }
        pool[2].audit();
    });
}

#[test]
fn like_blocks_are_stored_once_text_is_compressed_and_zeroes_take_nothing() {
    check(|pool| {
        ["one", "two"]
            .iter()
            .for_each(|name| pool[0].create(name, 1 << 30));
        pool[0]
            .write("one", 0, (1..=100).chain([0; 50]).chain(1..=100))
            .unwrap();
        pool[1].write("two", 1 << 29, 51..=150).unwrap();
        let space = pool[2].status().space.unwrap();
        assert_eq!(
            [space.logical, space.unique, space.compressed],
            [300 * BLOCK, 150 * BLOCK, 150 * BLOCK]
        );
        let text =
            Vec::from_iter((0..4096).flat_map(|line| format!("line {line:10}\n").into_bytes()));
        pool[2].run(move |array| {
            let (two, mut found) = (array.open("two").unwrap(), vec![0; text.len()]);
            two.write(512, (&text).into(), WriteOptions::new())
                .and(two.read(512, (&mut found).into()))
                .unwrap();
            assert!(found == text);
            let hole = two.extent_at(17 * BLOCK, 1 << 41).unwrap();
            assert_eq!(
                (hole.kind, hole.len),
                (ExtentKind::Hole, ((1 << 29) - 17) * BLOCK)
            );
        });
        assert!(pool[2].status().space.unwrap().compressed < 158 * BLOCK);
        pool[2]
            .run(|array| {
                array
                    .open("two")
                    .and_then(|it| it.discard(0, it.info().size))
            })
            .unwrap();
        assert_eq!(pool[0].audit(), 100);
        pool[1].assert_holds("one", 0, (1..=100).chain([0; 50]).chain(1..=100));
    });
}

#[test]
fn snapshots_and_clones_go_their_own_ways_and_outlive_their_source() {
    check(|pool| {
        pool[0].create("one", 100);
        pool[0].write("one", 0, 1..=100).unwrap();
        let written = pool[0].status().space.unwrap().disk_writes;
        let [one, frozen, copy] = ["one", "frozen", "copy"].map(String::from);
        pool[1]
            .order(Order::Snapshot(one.clone(), frozen.clone()))
            .unwrap();
        pool[2]
            .order(Order::Clone(frozen.clone(), copy.clone()))
            .unwrap();
        assert!(pool[0].status().space.unwrap().disk_writes - written < 64 << 10);
        assert_eq!(
            pool[0].write("frozen", 0, [7]).unwrap_err().kind(),
            ErrorKind::ReadOnly
        );
        assert_eq!(
            pool[0].write("copy", 100, [7]).unwrap_err().kind(),
            ErrorKind::OutOfRange
        );
        pool[0].order(Order::Grow(copy.clone(), 1 << 40)).unwrap();
        pool[0].write("one", 10, [201, 0]).unwrap();
        pool[1].write("copy", 99, [301, 302]).unwrap();
        pool.cut_all_power();
        pool[2].assert_holds("one", 0, (1..=10).chain([201, 0]).chain(13..=100));
        pool[2].assert_holds("frozen", 0, 1..=100);
        [one, frozen]
            .into_iter()
            .for_each(|name| drop(pool[0].order(Order::Delete(name)).unwrap()));
        pool[2].assert_holds("copy", 0, (1..=99).chain([301, 302, 0]));
        pool[0].settled_space();
        assert_eq!(pool[0].audit(), 101);
        let Outcome::Volumes(all) = pool[1].order(Order::List).unwrap() else {
            panic!("that is no list")
        };
        assert_eq!(
            Vec::from_iter(all.iter().map(|it| (&*it.name, it.size, it.used))),
            [("copy", 1 << 40, 101 * BLOCK)]
        );
    });
}

#[test]
fn an_order_that_will_not_do_is_explained_and_changes_nothing() {
    check(|pool| {
        pool[0].create("one", 10);
        let open = pool[2].run(|array| array.open("one").unwrap());
        for (order, cause) in [
            (Order::Create("one".into(), BLOCK), "already"),
            (Order::Create("a b".into(), BLOCK), "letters"),
            (Order::Create("two".into(), 1000), "multiple of 4096"),
            (Order::Create("two".into(), 0), "multiple of 4096"),
            (Order::Grow("one".into(), BLOCK), "cannot shrink"),
            (
                Order::Snapshot("absent".into(), "two".into()),
                "no volume \"absent\"",
            ),
            (Order::Delete("absent".into()), "no volume"),
            (Order::Delete("one".into()), "node 2 exports `one`"),
        ] {
            assert_mentions(&pool[1].order(order).unwrap_err().to_string(), &[cause]);
        }
        pool[0]
            .order(Order::Grow("one".into(), 20 * BLOCK))
            .unwrap();
        wait_until(|| open.info().size, |&size| size == 20 * BLOCK);
        assert!(
            matches!(pool[1].order(Order::List).unwrap(), Outcome::Volumes(all) if all.len() == 1)
        );
    });
}
