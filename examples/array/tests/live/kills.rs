//! `kill -9` under fio, with etcd to choose the next owner.

use std::thread;

use rmi_array::{Health, Status};
use rmi_testkit::process::Signal;

use crate::nodes::Nodes;

/// Each round overwrites one of these, of 1 MiB.
const REGIONS: usize = 3;

/// Writes a round's own pattern for about half a second, and reads it back.
fn fio(uri: &str, round: usize) -> String {
    format!(
        "fio --name=round --ioengine=nbd --uri='{uri}' --offset={}M --size=1M --rw=randwrite --iodepth=16 --rate_iops=,500 \
         --verify=crc32c --verify_pattern='\"round {round} at \"%o' --verify_fatal=1 --verify_state_save=0",
        round % REGIONS
    )
}

fn written(status: &Status) -> Option<(u64, u64)> {
    Some((status.epoch, status.space?.client_writes))
}

#[test]
#[ignore = "needs etcd; scripts/test runs it"]
fn needs_etcd_for_50_kills_that_lose_nothing_under_fio() {
    let nodes = &Nodes::within(700).formatted("16M");
    let (_etcd, option) = nodes.start_etcd();
    let options = format!("{option} --timeout 1 --memory 1M");
    let mut processes = nodes.start_all(&options);
    nodes.run(0, "create home --size 1G");
    let mut uris = [0, 1, 2].map(|number| nodes.export(number, "home"));

    let (mut kills, mut failovers) = (0, 0);
    for round in 0.. {
        let before = nodes.wait_until(0, |it| it.health == Health::Healthy);
        let victim = (before.owner + usize::from(round % 5 == 4)) % 3;
        let survivor = (victim + 1 + round % 2) % 3;
        thread::scope(|s| {
            let writer = s.spawn(|| nodes.place.run(&fio(&uris[survivor], round)));
            nodes.wait_until(survivor, |it| {
                written(it) != written(&before) || writer.is_finished()
            });
            processes[victim].end(Signal::KILL);
            kills += usize::from(!writer.is_finished());
        });
        failovers += usize::from(
            nodes
                .wait_until(survivor, |it| it.health == Health::Degraded)
                .owner
                != before.owner,
        );

        // Now and then the others die too, while they alone have the latest writes.
        let dead = Vec::from_iter((0..3).filter(|&it| it == victim || round % 10 == 7));
        dead.iter()
            .filter(|&&it| it != victim)
            .for_each(|&it| _ = processes[it].end(Signal::KILL));
        dead.iter()
            .for_each(|&it| processes[it] = nodes.start(it, &options));
        dead.iter()
            .for_each(|&it| uris[it] = nodes.export(it, "home"));
        let check = |earlier| fio(&uris[victim], earlier) + " --verify_only --rate_iops=0\n";
        nodes.place.run(&String::from_iter(
            (0..=round).rev().take(REGIONS).map(check),
        ));
        if kills == 50 {
            break;
        }
    }
    assert!(failovers >= 35, "only {failovers} failovers took place");
    nodes.wait_until(0, |it| it.health == Health::Healthy);
    nodes.run(0, "scrub");
}
