//! Crashes, disks and the network.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rmi::block::{self, BlockDevice, Fault, WriteOptions, conformance};
use rmi::io::IoBuf;
use rmi::rdma::{self, ErrorKind, Event, Node, RemoteBuf};
use rmi::sim::{self, Disk, Machine, Simulation};
use rmi::{CancelToken, Handle};

use crate::support::*;

const STORE: u16 = 1;
const PAGE: usize = 8192;

/// Counts up in a sector, and says how far it has got.
fn crash_a_counter(flushes: bool) {
    let (machine, drops) = (Machine::new("store"), Drops::default());
    let (disk, promised) = (machine.add_disk(1 << 20, 512), Arc::new(AtomicU8::new(0)));
    for _ in 0..3 {
        let (disk, promised, held) = (disk.clone(), Arc::clone(&promised), drops.value());
        machine.start(2, move || {
            let (_held, mut sector) = (held, [0; 512]);
            disk.read(0, (&mut sector).into()).unwrap();
            assert!(
                sector[0] >= promised.load(Relaxed),
                "a promised write was lost"
            );
            for count in sector[0] + 1.. {
                disk.write(
                    0,
                    (&[count; 512]).into(),
                    WriteOptions::new().with_fua(flushes),
                )
                .unwrap();
                promised.store(count, Relaxed);
            }
        });
        rmi::sleep(Duration::from_micros(sim::random(0..2000)));
        machine.crash();
    }
    assert_eq!(drops.count(), 0);
}

#[test]
fn a_crash_runs_no_destructor_and_keeps_only_what_was_flushed() {
    let _limit = time_limit();
    sim::check(|| crash_a_counter(true));
    let failure = Simulation::new()
        .try_check(|| crash_a_counter(false))
        .unwrap_err();
    assert_mentions(
        failure,
        &[
            "a promised write was lost",
            "on machine `store`, thread",
            "`store` crashed at",
        ],
    );
}

#[test]
fn a_disk_conforms_and_has_delays_and_faults() {
    let _limit = time_limit();
    Simulation::new().seeds(0..2).check(|| {
        let disk = Machine::new("store").add_disk(4 << 20, 512);
        conformance::check(&disk).assert_passed();
        disk.set_delay(LONG..=LONG);
        disk.inject(Fault::error(block::ErrorKind::NoSpace).times(1));
        let began = rmi::now();
        assert_eq!(disk.flush().unwrap_err().kind(), block::ErrorKind::NoSpace);
        assert!(rmi::now() - began >= LONG);
        disk.cut_power();
        assert_eq!(disk.flush().unwrap_err().kind(), block::ErrorKind::Offline);
    });
}

fn node() -> rdma::NodeBuilder {
    Node::builder().key("a key of sixteen bytes")
}

/// Fetches a page from whoever asks, stores it, and answers with its first byte.
fn serve(disk: Disk) {
    let node = node()
        .listen("0.0.0.0:7000")
        .build(&Handle::current())
        .unwrap();
    let store = move |request: rdma::Message| {
        let mut page = IoBuf::new(PAGE);
        request
            .peer()
            .read(&RemoteBuf::from_bytes(&request)?, 0, &mut page)?;
        disk.write(0, page.bufs(), WriteOptions::new().with_fua(true))
            .unwrap();
        Ok(vec![page[0]])
    };
    node.serve(STORE, store).unwrap();
    CancelToken::current().wait();
}

/// Returns when each step ended.
fn survive_a_partition_and_a_crash(reactors: usize) -> Vec<Duration> {
    let (client, server) = (Machine::main(), Machine::new("server"));
    let disk = server.add_disk(1 << 20, 512);
    let boot = {
        let (server, disk) = (server.clone(), disk.clone());
        move || {
            let disk = disk.clone();
            server.start(reactors, || serve(disk));
        }
    };
    boot();
    let own = client.clone();
    let script = move || {
        let (began, node) = (rmi::now(), node().build(&Handle::current()).unwrap());
        let (events, peer) = (
            node.events(),
            node.connect_timeout("server:7000", LONG).unwrap(),
        );
        let mut times = Vec::new();
        let mut store = |byte: u8| {
            let reply =
                node.with_readable(&[byte; PAGE], |remote| peer.call(STORE, &remote.to_bytes()));
            times.push(rmi::now() - began);
            reply
                .unwrap()
                .map(|reply| reply[0])
                .map_err(|error| error.kind())
        };
        assert_eq!(
            (store(1), peer.addr().ip(), peer.links().len()),
            (Ok(1), server.address(), reactors)
        );

        own.set_delay(&server, SHORT..=SHORT);
        let before = rmi::now();
        assert_eq!(store(2), Ok(2));
        assert!(rmi::now() - before >= 4 * SHORT);

        own.partition(&server);
        assert_eq!(store(3), Err(ErrorKind::PeerDown));
        events.iter().find(|it| matches!(it, Event::Down(_)));
        own.heal(&server);
        peer.wait_until_up(LONG).unwrap();
        assert_eq!(store(4), Ok(4));

        server.crash();
        rmi::sleep(Duration::from_millis(sim::random(0..10_000)));
        boot();
        events.iter().find(|it| matches!(it, Event::Restarted(_)));
        peer.wait_until_up(LONG).unwrap();
        let mut sector = [0; 512];
        disk.read(0, (&mut sector).into()).unwrap();
        assert_eq!((sector[0], store(5)), (4, Ok(5)));
        assert_mentions(
            node.connect("nobody:1").unwrap_err(),
            &["no machine `nobody`"],
        );
        times
    };
    client.start(reactors, script).join().unwrap()
}

#[test]
fn rdma_survives_partitions_and_crashes_and_repeats_exactly() {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(240));
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    rmi_testkit::alone(|| {
        let before = descriptors();
        for (seeds, reactors) in [(0..30, 2), (30..31, 40)] {
            for seed in seeds {
                let run = || {
                    Simulation::new()
                        .run(seed, move || survive_a_partition_and_a_crash(reactors))
                        .unwrap()
                };
                assert_eq!(run(), run());
            }
        }
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn a_receiver_is_told_of_messages_that_were_all_lost_and_so_is_every_thread_that_flushes() {
    let _limit = time_limit();
    Simulation::new().seeds(0..10).check(|| {
        let (near, far) = (Machine::main(), Machine::new("far"));
        let receiver = far.start(2, || {
            let node = node()
                .listen("0.0.0.0:7000")
                .build(&Handle::current())
                .unwrap();
            let told = node.inbox(1).recv().unwrap_err();
            [
                told.peer().unwrap().recv(2).unwrap_err().is_gap(),
                told.is_gap(),
            ]
        });
        let node = node().build(&Handle::current()).unwrap();
        let peer = node.connect_timeout("far:7000", LONG).unwrap();
        rmi::sleep(SHORT);
        near.partition(&far);
        rmi::scope(|s| {
            for (reactor, tag) in [(0, 1), (1, 2)] {
                let peer = &peer;
                s.spawn_on(reactor, move || peer.send(tag, b"lost"))
                    .join()
                    .unwrap()
                    .unwrap();
                for _ in 0..2 {
                    s.spawn_on(reactor, move || {
                        assert!(peer.flush(tag).unwrap_err().is_gap())
                    });
                }
            }
        });
        rmi::sleep(LONG);
        near.heal(&far);
        assert_eq!(receiver.join().unwrap(), [true; 2]);
    });
}

#[test]
fn an_address_gives_another_peer_once_a_node_of_another_name_has_taken_it() {
    let _limit = time_limit();
    Simulation::new().seeds(0..4).check(|| {
        let (far, own) = (
            Machine::new("far"),
            node().build(&Handle::current()).unwrap(),
        );
        let [first, second] = ["one", "two"].map(|name| {
            far.start(1, move || {
                let _node = node()
                    .name(name)
                    .listen("0.0.0.0:7000")
                    .build(&Handle::current())
                    .unwrap();
                CancelToken::current().wait();
            });
            rmi::sleep(LONG);
            let peer = own.peer("far:7000").unwrap();
            peer.wait_until_up(LONG).unwrap();
            far.crash();
            peer
        });
        assert_eq!([first, second].map(|it| it.to_string()), ["one", "two"]);
    });
}
