//! Slow links, pauses and full disks, and what a seed repeats.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rmi::Handle;
use rmi::block::{BlockDevice, DeviceId, ErrorKind, Fault, WriteOptions};
use rmi::io::IoBuf;
use rmi::rdma::{Access, Node, Peer};
use rmi::sim::{self, Machine, Simulation};

use crate::support::*;

fn check(test: fn()) {
    let _limit = time_limit();
    Simulation::new().seeds(0..10).check(test);
}

/// A machine that answers calls on tag 1 with nothing.
fn connect_to_a_server() -> (Machine, Node, Peer) {
    let (settings, server) = (
        Node::builder().key("a key of sixteen bytes"),
        Machine::new("server"),
    );
    let listening = settings.clone().listen("0.0.0.0:7000");
    server.start(2, move || {
        let node = listening.build(&Handle::current()).unwrap();
        node.serve(1, |_| Ok(vec![])).unwrap();
        rmi::CancelToken::current().wait();
    });
    let node = settings.build(&Handle::current()).unwrap();
    let peer = node.connect_timeout("server:7000", LONG).unwrap();
    (server, node, peer)
}

#[test]
fn the_connections_of_a_link_share_its_bandwidth() {
    check(|| {
        let (server, _node, peer) = connect_to_a_server();
        let time_of_a_megabyte = || {
            let (began, send) = (rmi::now(), || {
                (0..50).for_each(|_| drop(peer.call(1, &[7; 10_000]).unwrap()))
            });
            rmi::scope(|s| (0..2).for_each(|reactor| drop(s.spawn_on(reactor, send))));
            (rmi::now() - began).as_millis()
        };
        server.set_bandwidth(&Machine::main(), Some(2_000_000));
        assert!((500..550).contains(&time_of_a_megabyte()));
        server.set_bandwidth(&Machine::main(), None);
        assert!(time_of_a_megabyte() < 50);
    });
}

#[test]
fn a_paused_machine_does_nothing_and_then_goes_on_where_it_was() {
    check(|| {
        let ((server, _node, peer), ticks) = (connect_to_a_server(), Arc::new(AtomicU64::new(0)));
        let own = Arc::clone(&ticks);
        let ticker = server.start(1, move || {
            (0..100).for_each(|_| (rmi::sleep(SHORT), _ = own.fetch_add(1, Relaxed)).0)
        });
        rmi::sleep(5 * SHORT);
        server.pause();
        let (before, began) = (ticks.load(Relaxed), rmi::now());
        rmi::scope(|s| {
            let call = s.spawn(|| peer.call(1, b"").map(|_| rmi::now() - began));
            rmi::sleep(20 * SHORT);
            assert_eq!(ticks.load(Relaxed), before);
            server.resume();
            assert!((20 * SHORT..22 * SHORT).contains(&call.join().unwrap().unwrap()));
        });
        ticker.join().unwrap();
        server.pause();
        server.crash();
        assert_eq!(server.start(1, || 7).join().unwrap(), 7);
    });
}

#[test]
fn a_full_disk_takes_only_overwrites_until_space_is_freed() {
    check(|| {
        let disk = Machine::main().add_disk(1 << 20, 512);
        let write = |page: u64, pages: usize| {
            let outcome = disk.write(
                page * 4096,
                (&vec![1; pages * 4096]).into(),
                WriteOptions::new(),
            );
            outcome.map_err(|it| it.kind())
        };
        write(10, 2).unwrap();
        disk.set_space(Some(3 * 4096));
        disk.inject(Fault::error(ErrorKind::Io).times(1));
        assert_eq!(write(50, 1), Err(ErrorKind::Io));
        assert_eq!(
            [write(11, 3), write(11, 2), write(0, 1), write(10, 3)],
            [
                Err(ErrorKind::NoSpace),
                Ok(()),
                Err(ErrorKind::NoSpace),
                Ok(())
            ]
        );
        disk.discard(10 * 4096 + 512, 2 * 4096 - 512).unwrap();
        assert_eq!(
            [write(0, 1), write(1, 1)],
            [Ok(()), Err(ErrorKind::NoSpace)]
        );
        disk.set_space(None);
        write(100, 100).unwrap();
    });
}

#[test]
fn a_seed_gives_the_same_ids_and_remote_buffers_each_time() {
    let _limit = time_limit();
    let run = |seed| {
        let made = Simulation::new().run(seed, || {
            let node = Node::builder().build(&Handle::current()).unwrap();
            let _held = IoBuf::new(4096);
            let exposed = node.expose(IoBuf::new(4096), Access::Read).unwrap();
            let thread = rmi::spawn(|| rmi::current().id()).join().unwrap();
            (
                thread,
                format!(
                    "{thread:?} {} {:?}",
                    DeviceId::random(),
                    exposed.remote().to_bytes()
                ),
            )
        });
        made.unwrap()
    };
    let (first, other, again) = (run(1), run(2), run(1));
    assert_eq!(first.1, again.1);
    assert_ne!(first.1, other.1);
    // They are still two threads.
    assert_ne!(first.0, again.0);
    assert!(!sim::is_simulated() && DeviceId::random() != DeviceId::random());
}

#[test]
fn a_long_transfer_on_a_slow_link_leaves_room_for_another_reactors_calls() {
    check(|| {
        let (server, _node, peer) = connect_to_a_server();
        server.set_bandwidth(&Machine::main(), Some(100_000));
        rmi::scope(|s| {
            let long =
                Vec::from_iter((0..30).map(|_| s.spawn_on(0, || peer.call(1, &[7; 10_000]))));
            s.spawn_on(1, || {
                rmi::sleep(10 * SHORT);
                let began = rmi::now();
                peer.call(1, b"").unwrap();
                assert!(rmi::now() - began < 5 * SHORT);
            });
            long.into_iter()
                .for_each(|it| drop(it.join().unwrap().unwrap()));
        });
    });
}

#[test]
fn a_failure_says_which_machine_is_paused() {
    let _limit = time_limit();
    let failure = Simulation::new().run(0, || {
        let machine = Machine::new("frozen");
        let thread = machine.start(1, || rmi::sleep(SHORT));
        machine.pause();
        thread.join().unwrap();
    });
    assert_mentions(failure.unwrap_err(), &["Machine `frozen` is paused."]);
}
