//! `kill -9` and partitions under checked writes. The nodes have a network namespace to themselves.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use rmi_testkit::eventually;
use rmi_testkit::nbd::{self, Client};
use rmi_testkit::process::Signal;

use crate::{COMPARE, create, field, node, place, wait_until_mirrored};

const BLOCK: usize = 4096;
/// Each of four writers has this many blocks to itself. All of them overwrite the next 8.
const SHARE: usize = 250;

struct Model {
    versions: AtomicU64,
    acknowledged: Vec<AtomicU64>,
    /// The acknowledgements that each node has given.
    counts: [AtomicU64; 2],
    is_paused: AtomicBool,
}

impl Model {
    /// Ends with the round, or with its connection.
    fn write(&self, Client(mut socket): Client, writer: usize) -> io::Result<()> {
        while !self.is_paused.load(SeqCst) {
            let is_own = fastrand::u8(..4) > 0;
            let area = if is_own {
                writer * SHARE..(writer + 1) * SHARE
            } else {
                4 * SHARE..4 * SHARE + 8
            };
            let first = fastrand::usize(area.clone());
            let blocks = first..area.end.min(first + fastrand::usize(1..8));
            let version = self.versions.fetch_add(1, SeqCst) + 1;
            let bytes = version.to_le_bytes().repeat(blocks.len() * BLOCK / 8);
            let mut reply = [0; 16];
            socket.write_all(&nbd::request(
                nbd::WRITE,
                0,
                (first * BLOCK) as u64,
                bytes.len(),
            ))?;
            socket.write_all(&bytes)?;
            socket.read_exact(&mut reply)?;
            assert_eq!(reply[4..8], [0; 4], "a write failed on a node that lives");
            self.counts[writer / 2].fetch_add(1, SeqCst);
            if is_own {
                self.acknowledged[blocks]
                    .iter()
                    .for_each(|block| block.store(version, SeqCst));
            }
        }
        Ok(())
    }

    fn wait_for_writes(&self, side: usize) {
        let goal = self.counts[side].load(SeqCst) + fastrand::u64(3..20);
        eventually(|| self.counts[side].load(SeqCst) >= goal);
    }

    fn check(&self, mut client: Client, round: usize) {
        let bytes = client.read(0, 4 * SHARE * BLOCK).unwrap();
        for (block, (bytes, acknowledged)) in
            bytes.chunks(BLOCK).zip(&self.acknowledged).enumerate()
        {
            let (version, acknowledged) =
                (*bytes.first_chunk().unwrap(), acknowledged.load(SeqCst));
            let found = u64::from_le_bytes(version);
            assert!(
                found >= acknowledged,
                "round {round}: block {block} has {found}, after {acknowledged}"
            );
            assert!(
                bytes == version.repeat(BLOCK / 8),
                "round {round}: block {block} is mixed"
            );
        }
    }
}

#[test]
#[ignore = "needs a network namespace; scripts/test runs it"]
fn needs_network_for_50_kills_and_partitions_that_lose_no_acknowledged_write() {
    let place = place(400);
    let network =
        place.serve("exec unshare -Urn sh -c 'ip link set lo up; echo ready; exec cat >/dev/null'");
    let inside = format!(
        "exec nsenter --target {} --user --net --preserve-credentials",
        network.child.id()
    );
    let start = |side| {
        let arguments = node(side, [7001, 7002]);
        place.serve_as(
            &format!("log{side}"),
            &format!("{inside} \"$RMI\" {arguments} --timeout 0.5"),
        )
    };
    create(&place);
    let mut nodes = [start(0), start(1)];
    let model = &Model {
        versions: AtomicU64::new(0),
        acknowledged: Vec::from_iter((0..4 * SHARE).map(|_| AtomicU64::new(0))),
        counts: Default::default(),
        is_paused: AtomicBool::new(false),
    };

    let mut promotions = 0;
    for round in 0..50 {
        let owner = wait_until_mirrored(&place);
        let follower = 1 - owner;
        model.is_paused.store(false, SeqCst);
        let writers = Vec::from_iter((0..4).map(|writer| (writer, nodes[writer / 2].client())));
        thread::scope(|s| {
            writers
                .into_iter()
                .for_each(|(writer, client)| drop(s.spawn(move || model.write(client, writer))));
            (0..2).for_each(|side| model.wait_for_writes(side));
            match round % 5 {
                0 => {
                    place.run(&format!("{inside} ip link set lo down"));
                    eventually(|| field(&place, owner, "state") == "ahead");
                    model.wait_for_writes(owner);
                    place.run(&format!("{inside} ip link set lo up"));
                }
                1 => {
                    nodes[follower].end(Signal::KILL);
                    model.wait_for_writes(owner);
                    nodes[follower] = start(follower);
                }
                2 => {
                    nodes[owner].end(Signal::KILL);
                    nodes[owner] = start(owner);
                }
                3 => {
                    nodes[owner].end(Signal::KILL);
                    // On a slow machine the owner may have lost its follower before it was killed.
                    let promote = || {
                        place
                            .try_run(&format!("\"$RMI\" promote --force {follower}"))
                            .status
                            .success()
                    };
                    let states = [owner, follower].map(|side| field(&place, side, "state"));
                    if states == ["owner", "follower"] && promote() {
                        promotions += 1;
                        model.wait_for_writes(follower);
                    }
                    nodes[owner] = start(owner);
                }
                _ => {
                    nodes[follower].end(Signal::KILL);
                    model.wait_for_writes(owner);
                    nodes[owner].end(Signal::KILL);
                    nodes = [start(0), start(1)];
                }
            }
            wait_until_mirrored(&place);
            model.is_paused.store(true, SeqCst);
        });
        model.check(nodes[round % 2].client(), round);
        wait_until_mirrored(&place);
        place.run(COMPARE);
    }
    assert!(
        promotions >= 5,
        "only {promotions} of 10 failovers took place"
    );
    nodes.iter_mut().for_each(|node| node.stop());
    place.run(COMPARE);
}
