//! Settings, connecting, and refusing.

use std::io::{Read, Write};
use std::time::Duration;

use rmi::Handle;
use rmi::net::{TcpListener, TcpStream};
use rmi::rdma::{ErrorKind, Node, NodeBuilder, Port, Transport};

use crate::rig::*;

fn keyed(key: &str) -> Setup {
    Setup {
        key: Some(key.repeat(16)),
        ..impatient()
    }
}

#[test]
fn only_a_node_with_the_same_key_gets_in() {
    keyed("a").run_pair(|node, peer, remote| {
        for (other, text) in [(keyed("b"), "different keys"), (setup(), "has none")] {
            let error = other
                .node()
                .connect_timeout(&remote.addresses[0], LONG)
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Refused);
            assert_mentions(error, &[&remote.addresses[0], text]);
        }
        assert_mentions(
            node.connect(setup().node().local_addrs()[0]).unwrap_err(),
            &["has none"],
        );
        assert_eq!(*peer.call(ECHO, b"in").unwrap(), *b"in");
    });
}

#[test]
fn garbage_silence_a_trickle_and_a_replay_get_a_bounded_refusal() {
    keyed("a").run_pair(|node, peer, remote| {
        let address = &remote.addresses[0];
        // A handshake that the remote node has accepted, as an eavesdropper would have it.
        let tap = TcpListener::bind("127.0.0.1:0").unwrap();
        let tap_address = tap.local_addr().unwrap();
        let recorded = rmi::scope(|s| {
            s.spawn(|| drop(node.connect(tap_address)));
            let (mut dialer, mut acceptor) = (
                tap.accept().unwrap().0,
                TcpStream::connect(address).unwrap(),
            );
            let (mut greetings, mut intro) = ([[0; 43]; 2], vec![0; 4096]);
            dialer.read_exact(&mut greetings[0]).unwrap();
            acceptor.write_all(&greetings[0]).unwrap();
            acceptor.read_exact(&mut greetings[1]).unwrap();
            dialer.write_all(&greetings[1]).unwrap();
            let len = dialer.read(&mut intro).unwrap();
            acceptor.write_all(&intro[..len]).unwrap();
            assert!(acceptor.read(&mut [0; 4096]).unwrap() > 34);
            [&greetings[0][..], &intro[..len]].concat()
        });
        let future = [&b"rmi-rdma\x09\x09\x01"[..], &[0; 32]].concat();
        let cases = [
            (&b"GET / HTTP/1.1\r\n\r\n"[..], 0),
            (b"", 0),
            (&future, 43),
            (&recorded, 45),
        ];
        rmi::scope(|s| {
            for (bytes, answer_len) in cases {
                s.spawn(move || {
                    let (mut stranger, mut answer) =
                        (TcpStream::connect(address).unwrap(), Vec::new());
                    stranger.write_all(bytes).unwrap();
                    drop(stranger.read_to_end(&mut answer));
                    assert_eq!(answer.len(), answer_len);
                });
            }
            let mut slow = TcpStream::connect(address).unwrap();
            let drip = |byte: &u8| {
                (
                    rmi::sleep(Duration::from_millis(500)),
                    slow.write_all(&[*byte]),
                )
                    .1
            };
            assert!(recorded.iter().try_for_each(drip).is_err());
        });
        assert!(peer.call(ECHO, b"").is_ok());
    });
}

#[test]
fn a_failed_connect_says_why() {
    impatient().run(|node| {
        let stranger = TcpListener::bind("127.0.5.3:0").unwrap();
        let address = stranger.local_addr().unwrap();
        rmi::scope(|s| {
            let answered = s.spawn(|| {
                stranger
                    .accept()
                    .inspect(|(it, _)| (&*it).write_all(b"SSH-2.0-OpenSSH\r\n").unwrap())
            });
            assert_mentions(node.connect(address).unwrap_err(), &["no rmi node"]);
            drop(answered.join());
        });
        assert_mentions(node.connect(address).unwrap_err(), &["silent"]);
        drop(stranger);
        assert_eq!(
            failure(node.connect_timeout(address, 5 * SHORT)).0,
            ErrorKind::PeerDown
        );
        assert_mentions(node.connect("127.0.0.1").unwrap_err(), &["HOST:PORT"]);
        assert_mentions(
            node.connect(node.local_addrs()[0]).unwrap_err(),
            &["itself"],
        );
        let twins = [0, 1].map(|_| {
            Setup {
                name: "twin".to_owned(),
                ..setup()
            }
            .node()
        });
        assert_mentions(
            twins[0].connect(twins[1].local_addrs()[0]).unwrap_err(),
            &["both nodes are named"],
        );
        assert!(node.peers().is_empty());
    });
}

#[test]
fn bad_settings_are_named() {
    setup().run(|node| {
        let tcp = || Node::builder().transport(Transport::Tcp);
        let cases: [(NodeBuilder, &str); 11] = [
            (tcp().listen("0.0.0.0:0"), "set a key"),
            (tcp().listen("127.0.0.1"), "HOST:PORT"),
            (tcp().listen(node.local_addrs()[0]), "in use"),
            (tcp().key("short"), "at least 16"),
            (tcp().receive_slots(3), "receive_slots"),
            (tcp().max_message(0), "max_message"),
            (tcp().peer_memory(4096), "peer_memory"),
            (
                Node::builder().port(Port::new("mlx5_0").service_level(16)),
                "service level",
            ),
            (tcp().peer_timeout(Duration::ZERO), "peer_timeout"),
            (tcp().port(Port::new("mlx5_0")), "the transport is tcp"),
            (
                Node::builder().port(Port::new("none")),
                if cfg!(feature = "verbs") {
                    "no RDMA device"
                } else {
                    "feature `verbs`"
                },
            ),
        ];
        for (builder, text) in cases {
            assert_mentions(builder.build(&Handle::current()).unwrap_err(), &[text]);
        }
        assert!(!format!("{:?}", tcp().key([77; 16])).contains("77"));
        assert_mentions(
            "roce".parse::<Transport>().unwrap_err(),
            &["auto, verbs or tcp"],
        );
    });
}

#[test]
fn the_automatic_choice_is_logged_and_verbs_never_falls_back() {
    let log = rmi_testkit::alone(|| {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .init();
        let runtime = crate::support::builder(1).build().unwrap();
        let build = |transport| {
            Node::builder()
                .transport(transport)
                .receive_slots(16)
                .build(runtime.handle())
        };
        match (
            build(Transport::Auto).unwrap().transport(),
            build(Transport::Verbs),
        ) {
            (Transport::Verbs, Ok(node)) => assert_eq!(node.transport(), Transport::Verbs),
            (Transport::Tcp, Err(error)) if !is_verbs() => {
                assert_mentions(error, &["cannot use the verbs transport, since"])
            }
            other => panic!("{other:?}"),
        }
    });
    assert!(
        log.contains("using the tcp transport, since") || log.contains("using the verbs transport"),
        "{log}"
    );
}

#[test]
fn nodes_that_dial_each_other_at_once_share_one_set_of_links() {
    setup().run(|node| {
        let remote = Setup {
            nodes: 4,
            ..setup()
        }
        .remote();
        let go_between = setup().node();
        for address in &remote.addresses {
            let orders = go_between.connect(address).unwrap();
            let theirs = Order::Connect(node.local_addrs()[0].to_string()).start(&orders);
            let peer = node.connect(address).unwrap();
            assert_eq!(
                (peer.links().len(), &*theirs.wait().unwrap()),
                (2, &[2][..])
            );
            assert_eq!(node.connect(address).unwrap(), peer);
            assert!(peer.call(ECHO, b"").is_ok());
        }
        assert_eq!(node.peers().len(), 4);
    });
}

#[test]
fn a_node_without_receive_slots_for_another_peer_says_so_and_takes_it_later() {
    Setup {
        slots: Some(16),
        reactors: 1,
        ..setup()
    }
    .run(|node| {
        let remote = Setup {
            nodes: 5,
            reactors: 1,
            ..setup()
        }
        .remote();
        let peers = Vec::from_iter(
            remote.addresses[..4]
                .iter()
                .map(|address| node.connect(address).unwrap()),
        );
        assert_mentions(
            node.connect(&remote.addresses[4]).unwrap_err(),
            &["raise receive_slots"],
        );
        peers[0].disconnect();
        eventually(|| node.connect(&remote.addresses[4]).is_ok());
    });
}

#[test]
fn by_default_a_reactor_adds_receive_slots_for_as_many_links_as_it_needs() {
    let default = Setup {
        slots: None,
        reactors: 1,
        ..setup()
    };
    default.run(|node| {
        let remote = Setup {
            nodes: 7,
            reactors: 10,
            slots: Some(16),
            ..setup()
        }
        .remote();
        let peers = Vec::from_iter(
            remote
                .addresses
                .iter()
                .map(|address| node.connect(address).unwrap()),
        );
        for peer in &peers {
            let answers = std::collections::BTreeSet::from_iter(
                (0..10).map(|_| peer.call(WHERE, b"").unwrap()[0]),
            );
            assert_eq!((peer.links().len(), answers.len()), (10, 10));
        }
    });
}

#[test]
fn fifteen_peers_with_two_ports_give_a_node_of_40_reactors_1200_links() {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit {
            current: files.maximum,
            ..files
        },
    )
    .unwrap();
    Setup {
        reactors: 40,
        ports: 2,
        slots: Some(128),
        ..setup()
    }
    .run(|node| {
        let remote = Setup {
            nodes: 15,
            ports: 2,
            reactors: 2,
            slots: Some(256),
            ..setup()
        }
        .remote();
        let peers = Vec::from_iter(
            remote
                .addresses
                .iter()
                .map(|address| node.connect(address).unwrap()),
        );
        eventually(|| peers.iter().map(|peer| peer.links().len()).sum::<usize>() == 1200);
        rmi::scope(|s| {
            // A reactor's calls take its two ports in turn.
            let use_every_link = || {
                peers.iter().for_each(|peer| {
                    (0..2).for_each(|it| assert_eq!(*peer.call(ECHO, &[it]).unwrap(), [it]))
                })
            };
            (0..40).for_each(|reactor| drop(s.spawn_on(reactor, use_every_link)));
        });
    });
}
