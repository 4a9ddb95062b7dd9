//! What an operator's accidents do to real processes and files.

use std::os::unix::fs::{FileExt, MetadataExt};

use rmi_testkit::eventually;
use rmi_testkit::nbd::{self, FUA};
use rmi_testkit::process::{Sandbox, Served, Signal, assert_mentions, free_port};

use crate::{COMPARE, create, field, node, place, wait_until_mirrored};

struct Pair {
    place: Sandbox,
    ports: [u16; 2],
}

impl Pair {
    fn new() -> Self {
        let (place, ports) = (place(90), [free_port(), free_port()]);
        Self { place, ports }
    }

    fn start(&self, side: usize) -> Served {
        let arguments = node(side, self.ports);
        let script = format!("exec \"$RMI\" {arguments} --timeout 2 --patience 20");
        self.place.serve_as(&format!("log{side}"), &script)
    }

    /// Both nodes are in step, and the first block holds 1.
    fn start_new(&self) -> [Served; 2] {
        create(&self.place);
        let nodes = [self.start(0), self.start(1)];
        write(&nodes[0], 1);
        wait_until_mirrored(&self.place);
        nodes
    }

    /// The output of a command that must fail.
    #[track_caller]
    fn refusal(&self, arguments: &str) -> String {
        let output = self.place.try_run(&format!("\"$RMI\" {arguments}"));
        assert_eq!(output.status.code(), Some(1), "{arguments}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    fn corrupt(&self, side: usize, offset: u64) {
        let path = self.place.path(&side.to_string());
        let image = std::fs::File::options().write(true).open(path).unwrap();
        image.write_all_at(b"rot", (1 << 20) + offset).unwrap();
    }
}

#[track_caller]
fn write(node: &Served, byte: u8) {
    let status = node.client().call(nbd::WRITE | FUA, 0, 4096, &[byte; 4096]);
    assert_eq!(status, 0);
}

#[track_caller]
fn assert_holds(node: &Served, byte: u8) {
    assert!(node.client().read(0, 4096).unwrap() == [byte; 4096]);
}

#[test]
fn a_paused_owner_times_its_operator_out_and_then_answers_from_the_new_owner() {
    let pair = Pair::new();
    let [old, new] = pair.start_new();
    let [mut reader, mut writer] = [old.client(), old.client()];
    old.signal(Signal::STOP);
    std::thread::scope(|s| {
        s.spawn(|| assert_mentions(&pair.refusal("status 0"), &["hung"]));
        s.spawn(|| assert_mentions(&pair.refusal("promote --force 0"), &["nothing was changed"]));
        assert_mentions(&pair.refusal("promote 1"), &["cannot prove", "--force"]);
        pair.place.run("\"$RMI\" promote --force 1");
        write(&new, 2);
    });

    // With the new owner out of reach too, the old one has only its own clock to warn it.
    new.signal(Signal::STOP);
    reader.send(&nbd::request(nbd::READ, 1, 0, 4096));
    writer.send(&[nbd::request(nbd::WRITE | FUA, 2, 4096, 512), vec![3; 512]].concat());
    old.signal(Signal::CONT);
    eventually(|| field(&pair.place, 0, "peer").starts_with("lost"));
    assert_eq!(field(&pair.place, 0, "serving"), "no");
    new.signal(Signal::CONT);

    assert_eq!([reader.reply(), writer.reply()], [(1, 0), (2, 0)]);
    assert!(reader.receive(4096) == [2; 4096]);
    assert!(new.client().read(4096, 512).unwrap() == [3; 512]);
    assert_eq!(wait_until_mirrored(&pair.place), 1);
}

#[test]
fn an_owner_that_was_alone_before_its_pause_carries_on_after_it() {
    let pair = Pair::new();
    let [owner, mut follower] = pair.start_new();
    follower.stop();
    write(&owner, 2);
    // The time that `status` waits for a hung node is the pause.
    eventually(|| field(&pair.place, 0, "peer").starts_with("lost"));
    std::thread::sleep(std::time::Duration::from_millis(500));
    owner.signal(Signal::STOP);
    pair.refusal("status 0");
    owner.signal(Signal::CONT);
    assert_holds(&owner, 2);
}

#[test]
fn an_owner_whose_image_is_lost_under_it_serves_from_the_other_copy() {
    for mishap in [
        "truncate -s 1M 0",
        "size=$(stat -c %s 0); truncate -s 1M 0; truncate -s $size 0",
        "rm 0",
    ] {
        let pair = Pair::new();
        let [mut old, new] = pair.start_new();
        pair.place.run(mishap);
        assert_holds(&old, 1);
        write(&old, 2);
        assert_holds(&new, 2);
        assert_mentions(
            &field(&pair.place, 0, "problem"),
            &["the disk 0 has failed"],
        );
        old.end(Signal::TERM);
        pair.refusal(&node(0, pair.ports));

        pair.place
            .run("rm -f 0; \"$RMI\" create 0 --name vol --size 4M --region-size 64K");
        let old = pair.start(0);
        assert_eq!(wait_until_mirrored(&pair.place), 1);
        assert_holds(&old, 2);
        pair.place.run(COMPARE);
    }
}

#[test]
#[ignore = "needs user namespaces; scripts/test runs it"]
fn needs_namespace_for_a_full_disk_that_fails_only_the_write() {
    let pair = Pair::new();
    create(&pair.place);
    pair.place.run("head -c 32 /dev/urandom >key");
    // The copy moves to a file system of 3 MiB that only its node sees.
    let arguments = node(0, pair.ports).replace("serve 0", "serve small/0 --control 0.sock");
    let owner = pair.place.serve(&format!(
        "mkdir small; exec unshare -Urm sh -ec 'mount -t tmpfs -o size=3M none small
         cp --sparse=always 0 small; exec \"$RMI\" {arguments} --key-file key'",
    ));
    let arguments = node(1, pair.ports);
    let follower =
        (pair.place).serve_as("log1", &format!("exec \"$RMI\" {arguments} --key-file key"));
    write(&owner, 1);
    assert_eq!(
        owner.client().write(4096, &vec![2; 4000 << 10]),
        nbd::ENOSPC
    );
    wait_until_mirrored(&pair.place);
    assert!(follower.client().read(0, 4 << 20).is_ok());
    write(&follower, 3);
    assert_holds(&owner, 3);
    pair.place.run("\"$RMI\" verify 1");
}

#[test]
fn a_backup_of_the_running_owner_is_not_served_when_it_is_restored() {
    let pair = Pair::new();
    let mut nodes = pair.start_new();
    pair.place.run("cp 0 backup");
    write(&nodes[0], 2);
    nodes.iter_mut().for_each(Served::stop);
    pair.place.run("cp backup 0");

    let nodes = [pair.start(0), pair.start(1)];
    assert_eq!(nodes[0].client().read(0, 512), Err(nbd::EIO));
    assert_mentions(&field(&pair.place, 0, "problem"), &["restored backup"]);
    pair.place
        .run("\"$RMI\" promote --force 1; \"$RMI\" discard 0");
    assert_holds(&nodes[0], 2);
}

#[test]
fn verify_repairs_a_bad_block_and_fails_for_one_that_both_copies_have_lost() {
    let pair = Pair::new();
    let nodes = pair.start_new();
    pair.corrupt(0, 0);
    pair.corrupt(1, 3 << 20);
    let report = pair.place.run("\"$RMI\" verify 1 | tr -s ' '");
    assert_mentions(&report, &["4194304 bytes", "owner: 512", "follower: 512"]);
    pair.place.run(COMPARE);
    assert_holds(&nodes[1], 1);

    (0..2).for_each(|side| pair.corrupt(side, 512));
    assert_mentions(
        &pair.refusal("verify 0"),
        &["512..1024", "write them again"],
    );
    assert_eq!(nodes[0].client().read(0, 4096), Err(nbd::EIO));
}

#[test]
fn a_catch_up_copies_the_data_and_not_the_size() {
    let pair = Pair::new();
    let create = |side: &str| {
        let options = "--name vol --size 1T --region-size 64M";
        pair.place.run(&format!("\"$RMI\" create {side} {options}"))
    };
    _ = (create("0 --owner"), create("1"));
    let [owner, mut follower] = [pair.start(0), pair.start(1)];
    wait_until_mirrored(&pair.place);
    assert_eq!(field(&pair.place, 0, "copied"), "0 bytes");

    write(&owner, 1);
    follower.stop();
    pair.place.run("rm 1");
    create("1");
    let _follower = pair.start(1);
    wait_until_mirrored(&pair.place);
    assert_eq!(field(&pair.place, 0, "copied"), "67108864 bytes");
    assert!(pair.place.path("1").metadata().unwrap().blocks() < 16 << 11);
}

#[test]
fn files_of_format_1_grow_and_get_checksums() {
    let pair = Pair::new();
    for (side, state) in [("0", 1), ("1", 4)] {
        let numbers = [1u64, 1, 2, 4, 4 << 20, 64 << 10].map(u64::to_le_bytes);
        let front: [&[u8]; 5] = [
            b"RMIMIROR\x01\0\0\0",
            &[state, 0, 0, 0],
            &[0xab; 16],
            numbers.as_flattened(),
            b"\0\x02\0\0vol",
        ];
        let mut label = front.concat();
        label.resize(4092, 0);
        label.extend(crc32c::crc32c(&label).to_le_bytes());
        label.resize(512 << 10, 0);
        let image = [&label[..], &label, &vec![7; 4 << 20]].concat();
        std::fs::write(pair.place.path(side), image).unwrap();
    }
    assert_eq!(field(&pair.place, 0, "state"), "owner");
    let nodes = [pair.start(0), pair.start(1)];
    wait_until_mirrored(&pair.place);
    eventually(|| (0..2).all(|side| field(&pair.place, side, "checked") == "all blocks"));
    pair.corrupt(0, 100);
    assert!(nodes[0].client().read(0, 4 << 20).unwrap() == vec![7; 4 << 20]);
    pair.place.run(COMPARE);
}
