//! What happens to real processes and files.

use rmi_array::Health;
use rmi_testkit::nbd;
use rmi_testkit::process::{Signal, assert_mentions};

use crate::nodes::{Nodes, wait_for};
use crate::noise;

const MIB: usize = 1 << 20;

#[test]
fn a_disk_that_is_truncated_in_use_is_replaced_and_then_stands_in_for_another() {
    let nodes = Nodes::within(120).formatted("16M");
    let (mut processes, data) = (nodes.start_all(""), noise("", MIB));
    nodes.run(0, "create home --size 1G");
    let mut home = nodes.client(0, "home");
    assert_eq!(home.write(0, &data), 0);
    nodes.place.run(": >2");
    let status = nodes.wait_until(0, |it| it.health == Health::Degraded);
    assert_mentions(&status.to_string(), &["its disk has failed"]);
    assert_eq!(home.write(MIB as u64, &data[1..=8192]), 0);

    processes[2].stop();
    nodes
        .place
        .run("\"$RMI\" format 2 --pool tank --number 2 --of 3 --size 16M");
    processes[2] = nodes.start(2, "");
    nodes.wait_until(0, |it| it.health == Health::Healthy);
    processes[1].end(Signal::KILL);
    assert!(home.read(0, MIB).unwrap() == data);
    assert!(home.read(MIB as u64, 8192).unwrap() == data[1..=8192]);
}

#[test]
fn an_owner_that_was_paused_during_a_promotion_serves_the_new_data() {
    let nodes = Nodes::within(120).formatted("8M");
    let processes = nodes.start_all("");
    nodes.run(0, "create home --size 1G");
    let [mut old, mut new] = [0, 1].map(|number| nodes.client(number, "home"));
    assert_eq!(old.write(0, &[1; 4096]), 0);
    processes[0].signal(Signal::STOP);
    nodes.run(1, "promote");
    assert_eq!(new.write(0, &[2; 4096]), 0);

    old.send(&nbd::request(nbd::READ, 1, 0, 4096));
    processes[0].signal(Signal::CONT);
    assert_eq!((old.reply(), old.receive(4096)), ((1, 0), vec![2; 4096]));
    assert_eq!(
        nodes.wait_until(0, |it| it.health == Health::Healthy).owner,
        1
    );
}

#[test]
fn a_node_that_is_alone_says_why_it_serves_nothing_and_still_stops() {
    let nodes = Nodes::within(120).formatted("8M");
    let mut processes = nodes.start_all("--patience 3");
    nodes.run(0, "create home --size 1G");
    let mut home = nodes.client(0, "home");
    processes[1..]
        .iter_mut()
        .for_each(|it| _ = it.end(Signal::KILL));
    assert_eq!(home.write(0, &[1; 4096]), nbd::EIO);
    let status = nodes.wait_until(0, |it| it.health == Health::Offline);
    assert_mentions(&status.to_string(), &["and it needs 2"]);
    assert_mentions(&nodes.refusal("promote"), &["and it needs 2"]);
    processes[0].stop();
}

#[test]
#[ignore = "needs etcd; scripts/test runs it"]
fn needs_etcd_and_goes_on_while_that_is_away() {
    let nodes = Nodes::within(120).formatted("8M");
    let (mut etcd, option) = nodes.start_etcd();
    let mut processes = nodes.start_all(&format!("{option} --timeout 1"));
    nodes.run(0, "create home --size 1G");
    nodes.run(2, "promote");
    let mut home = nodes.client(1, "home");
    etcd.end(Signal::KILL);
    nodes.run(0, "promote");
    assert_eq!(home.write(0, &[2; 4096]), 0);
    assert_eq!(
        nodes.wait_until(1, |it| it.health == Health::Healthy).owner,
        0
    );
    nodes.run(2, "promote");
    rmi_testkit::eventually(|| {
        processes
            .iter()
            .all(|it| it.log().contains("no automatic failover"))
    });
    assert_eq!(home.write(0, &[1; 4096]), 0);

    let _etcd = nodes.start_etcd();
    processes[2].end(Signal::KILL);
    assert_eq!(home.read(0, 4096).unwrap(), [1; 4096]);
    assert_ne!(
        nodes
            .wait_until(1, |it| it.health == Health::Degraded)
            .owner,
        2
    );
}

#[test]
fn a_scrub_names_the_volume_that_has_lost_a_block() {
    let nodes = Nodes::within(120).formatted("8M");
    let (mut processes, data) = (nodes.start_all(""), noise("", 16 * 4096));
    nodes.run(0, "create home --size 1G");
    assert_eq!(nodes.client(0, "home").write(MIB as u64, &data), 0);
    processes.iter_mut().for_each(|it| it.stop());
    // The first segment has the first slot of every disk, so this spoils a whole row.
    let paths = ["0", "1", "2"].map(|it| nodes.place.path(it));
    let images = paths.each_ref().map(|it| std::fs::read(it).unwrap());
    let find = |image: &Vec<u8>| {
        image
            .chunks(4096)
            .position(|page| *page == data[8 * 4096..][..4096])
    };
    let page = images.iter().find_map(find).unwrap();
    for (path, mut image) in paths.iter().zip(images) {
        image[page * 4096..][..4096].fill(0xEE);
        std::fs::write(path, image).unwrap();
    }

    let _processes = nodes.start_all("");
    let said = nodes.refusal("scrub >&2");
    assert_mentions(
        &said,
        &["damaged", "8.00 KiB of home, the first at byte 10"],
    );
}

#[test]
fn a_long_write_whose_client_has_left_does_not_land_on_top_of_a_later_one() {
    let nodes = Nodes::within(120).formatted("32M");
    let mut processes = nodes.start_all("");
    nodes.run(0, "create home --size 1G");
    let uri = nodes.export(1, "home");
    let (mut old, mut new) = (nbd::Client::connect(&uri), nbd::Client::connect(&uri));
    let data = noise("", 4 * MIB);
    processes[0].end(Signal::KILL);
    old.send(&nbd::request(nbd::WRITE, 1, 0, data.len()));
    old.send(&data);
    // A flush needs no owner, and its reply shows that the node has taken the write.
    old.send(&nbd::request(nbd::FLUSH, 3, 0, 0));
    assert_eq!(old.reply(), (3, 0));
    drop(old);
    nodes.wait_until(1, |it| it.health == Health::Offline);
    new.send(&nbd::request(nbd::WRITE, 2, 3 * MIB as u64, 4096));
    new.send(&[7; 4096]);
    nodes.run(2, "promote");
    assert_eq!(new.reply(), (2, 0));
    wait_for(|| {
        (new.read(4 * MIB as u64 - 512, 512).unwrap() == data[4 * MIB - 512..]).then_some(())
    });
    let expected = [&data[..3 * MIB], &[7; 4096], &data[3 * MIB + 4096..]].concat();
    assert!(new.read(0, 4 * MIB).unwrap() == expected);
}
