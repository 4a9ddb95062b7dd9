//! Peers that die, fall silent, restart and leave.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rmi::io::IoBuf;
use rmi::rdma::{Access, ErrorKind, Event, Outcome};

use crate::rig::*;

#[test]
fn a_peer_that_is_killed_mid_transfer_fails_its_callers_and_is_found_again_after_a_restart() {
    impatient().run(|node| {
        let events = node.events();
        // An address that nothing else takes in between, as it might a port of 127.0.0.1.
        let mut remote = Setup {
            listen: vec!["127.0.5.1:0".to_owned()],
            ..impatient()
        }
        .remote();
        let peer = remote.connect(node);
        let (memory, incarnation) = (
            exposed_by(&peer, 256 << 10, Access::ReadWrite),
            peer.incarnation(),
        );
        let (held, rounds) = (peer.start_call(HOLD, b""), AtomicUsize::new(0));
        eventually(|| Order::CountHeld.give(&peer) == [1]);
        rmi::scope(|s| {
            let transfer = || {
                let mut buffer = IoBuf::new(memory.len());
                while peer
                    .read(&memory, 0, &mut buffer)
                    .and_then(|()| peer.write(&memory, 0, &buffer))
                    .is_ok()
                {
                    assert!(*buffer == *pattern(memory.len(), 0));
                    rounds.fetch_add(1, SeqCst);
                }
            };
            (0..4).for_each(|index| drop(s.spawn_on(index % 2, transfer)));
            eventually(|| rounds.load(SeqCst) >= 4);
            remote.kill();
        });
        assert_eq!(
            failure(held.wait()),
            (ErrorKind::PeerDown, Outcome::Unknown)
        );
        assert_eq!(
            [events.recv().unwrap(), events.recv().unwrap()],
            [Event::Up(peer.clone()), Event::Down(peer.clone())]
        );
        assert_eq!(
            failure(peer.call(ECHO, b"")),
            (ErrorKind::PeerDown, Outcome::NotSent)
        );
        assert_eq!(failure(peer.wait_until_up(SHORT)).0, ErrorKind::PeerDown);

        let _again = Setup {
            listen: remote.addresses.clone(),
            reactors: 1,
            ..impatient()
        }
        .remote();
        assert_eq!(
            [events.recv().unwrap(), events.recv().unwrap()],
            [Event::Restarted(peer.clone()), Event::Up(peer.clone())]
        );
        assert!(peer.incarnation() != incarnation && peer.reactors() == 1);
        assert_eq!(Order::CountHeld.give(&peer), [0]);
        assert_mentions(peer.read(&memory, 0, &mut [0]).unwrap_err(), &["restart"]);
    });
}

#[test]
fn a_named_node_that_dials_in_is_known_again_after_a_restart() {
    setup().run(|node| {
        let events = node.events();
        let named = Setup {
            name: "east".to_owned(),
            ..setup()
        };
        let visit = || {
            named
                .node()
                .connect(node.local_addrs()[0])
                .unwrap()
                .send(9, b"hello")
                .unwrap()
        };
        visit();
        let Event::Up(peer) = events.recv().unwrap() else {
            panic!("no Up")
        };
        assert_eq!(events.recv().unwrap(), Event::Down(peer.clone()));
        assert_eq!(*peer.recv(9).unwrap(), *b"hello");
        assert_mentions(peer.recv(9).unwrap_err(), &["east", "closed"]);
        visit();
        assert_eq!(events.recv().unwrap(), Event::Restarted(peer.clone()));
        assert_eq!(peer.name().unwrap(), "east");
    });
}

#[test]
fn a_mute_peer_ends_a_lone_recv_and_a_healthy_one_is_served_meanwhile() {
    Setup {
        slots: Some(16),
        ..impatient()
    }
    .run(|node| {
        let remotes = [impatient().remote(), impatient().remote()];
        let [mute, healthy] = remotes.each_ref().map(|remote| remote.connect(node));
        let events = node.events();
        remotes[0].freeze();
        rmi::scope(|s| {
            let waiting = s.spawn_on(1, || mute.recv(9));
            let stuck = s.spawn_on(0, || mute.send(9, &pattern(1 << 20, 0)));
            while !waiting.is_finished() {
                assert_eq!(
                    healthy.call(ECHO, &pattern(20_000, 0)).unwrap().len(),
                    20_000
                );
                rmi::sleep(SHORT);
            }
            let error = waiting.join().unwrap().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerDown);
            assert_mentions(error, &["silent"]);
            assert_eq!(
                failure(stuck.join().unwrap()),
                (ErrorKind::PeerDown, Outcome::NotSent)
            );
        });
        remotes[0].thaw();
        mute.wait_until_up(LONG).unwrap();
        // The healthy peer's idle link has lived on keepalives.
        assert_eq!(
            Vec::from_iter(events.try_iter().skip(2)),
            [Event::Down(mute.clone()), Event::Up(mute.clone())]
        );
    });
}

#[test]
fn a_link_that_breaks_with_64_operations_posted_fails_each_once_and_is_made_again() {
    impatient().run_pair(|_, peer, remote| {
        let memory = exposed_by(peer, 4096, Access::ReadWrite);
        let silence = remote.silence();
        let transfer = |index: usize| {
            let mut buffer = IoBuf::from(&pattern(4096, 0)[..]);
            if index.is_multiple_of(2) {
                peer.read(&memory, 0, &mut buffer)
            } else {
                peer.write(&memory, 0, &buffer)
            }
        };
        let all = || {
            rmi::scope(|s| {
                let threads =
                    Vec::from_iter((0..64).map(|index| s.spawn_on(0, move || transfer(index))));
                Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
            })
        };
        assert_eq!(
            Vec::from_iter(all().into_iter().map(failure)),
            [(ErrorKind::PeerDown, Outcome::Unknown); 64]
        );
        eventually(|| !peer.is_up());
        drop(silence);
        peer.wait_until_up(LONG).unwrap();
        assert!(all().iter().all(Result::is_ok));
    });
}

#[test]
fn dropping_a_node_ends_every_wait_on_it_and_frees_its_address() {
    setup().run(|_| {
        let (node, remote) = (
            Setup {
                listen: vec!["127.0.5.2:0".to_owned()],
                ..setup()
            }
            .node(),
            setup().remote(),
        );
        let (peer, inbox, events) = (remote.connect(&node), node.inbox(8), node.events());
        let (address, held) = (
            node.local_addrs()[0].to_string(),
            peer.start_call(HOLD, b""),
        );
        rmi::scope(|s| {
            let waits = [s.spawn(|| peer.recv(9)), s.spawn(|| inbox.recv())];
            eventually(|| Order::CountHeld.give(&peer) == [1]);
            drop(node);
            assert_eq!(
                waits.map(|it| failure(it.join().unwrap()).0),
                [ErrorKind::Closed; 2]
            );
        });
        assert_eq!(held.wait().unwrap_err().outcome(), Outcome::Unknown);
        assert_eq!(
            failure(peer.send(9, b"")),
            (ErrorKind::Closed, Outcome::NotSent)
        );
        assert_eq!(events.iter().count(), 2);
        Setup {
            listen: vec![address],
            ..setup()
        }
        .node();
    });
}

#[test]
fn a_runtime_shuts_down_under_a_node_that_is_being_called() {
    setup().run(|node| {
        let runtime = blocking(|| setup().runtime().build().unwrap());
        let other = setup().builder('b').build(runtime.handle()).unwrap();
        other.serve(ECHO, |request| Ok(request.into_vec())).unwrap();
        let peer = node.connect(other.local_addrs()[0]).unwrap();
        let back = other.connect(node.local_addrs()[0]).unwrap();
        let (inbox, events) = (other.inbox(8), other.events());
        let waiting = runtime.handle().spawn({
            let back = back.clone();
            move || back.recv(9)
        });
        rmi::scope(|s| {
            s.spawn(|| while peer.timeout(100 * SHORT).call(ECHO, b"").is_ok() {});
            blocking(move || runtime.shutdown(LONG)).unwrap();
        });
        assert_eq!(failure(waiting.join().unwrap()).0, ErrorKind::Cancelled);
        let later = [
            back.send(9, b""),
            inbox.recv().map(drop),
            other.connect(node.local_addrs()[0]).map(drop),
            other.serve(9, |_| Ok(Vec::new())),
        ];
        assert_eq!(
            later.map(|result| failure(result).0),
            [ErrorKind::Closed; 4]
        );
        assert_eq!(events.iter().count(), 2);
    });
}

#[test]
fn a_disconnected_peer_stays_down_until_it_is_connected_again() {
    setup().run_pair(|node, peer, remote| {
        peer.disconnect();
        assert_mentions(
            peer.wait_until_up(20 * SHORT).unwrap_err(),
            &["disconnected"],
        );
        assert!(node.peers().is_empty());
        assert_eq!(remote.connect(node), *peer);
        assert_eq!(*peer.call(ECHO, b"back").unwrap(), *b"back");
    });
}

#[test]
fn a_name_moves_to_a_new_address_but_is_refused_to_a_second_live_node() {
    impatient().run(|node| {
        let named = Setup {
            name: "db".to_owned(),
            ..impatient()
        };
        let (first, second) = (named.node(), named.node());
        let peer = node.connect(first.local_addrs()[0]).unwrap();
        first
            .connect(node.local_addrs()[0])
            .unwrap()
            .send(9, b"old")
            .unwrap();
        let (events, old) = (node.events(), peer.incarnation());
        assert_mentions(
            node.connect(second.local_addrs()[0]).unwrap_err(),
            &["another node named `db`"],
        );
        let dialed = second.connect_timeout(node.local_addrs()[0], 100 * SHORT);
        assert_mentions(dialed.unwrap_err(), &["another node named `db`"]);
        assert_eq!(events.try_iter().count(), 1);

        drop(first);
        assert_eq!(
            node.connect_timeout(second.local_addrs()[0], LONG).unwrap(),
            peer
        );
        assert_eq!(peer.addr(), second.local_addrs()[0]);
        assert!(peer.recv(9).unwrap().incarnation() == old && peer.incarnation() != old);
    });
}
