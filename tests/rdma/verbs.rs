//! What only an adapter has.

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rmi::Handle;
use rmi::io::IoBuf;
use rmi::rdma::{Access, ErrorKind, Node, NodeBuilder, Port, Service, Transport};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::rig::*;

#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_peers_to_agree_on_the_smaller_mtu_and_to_lose_one_port() {
    Setup {
        ports: 2,
        ..impatient()
    }
    .run_pair(|node, peer, _| {
        let mtus = || Vec::from_iter(peer.links().iter().map(|link| link.mtu.unwrap()));
        eventually(|| mtus() == [4096, 4096, 1024, 1024]);
        let (events, memory) = (node.events(), exposed_by(peer, 20_000, Access::Read));
        let works = || {
            let mut buffer = IoBuf::new(memory.len());
            peer.read(&memory, 0, &mut buffer).unwrap();
            assert!(*peer.call(ECHO, &buffer).unwrap() == *pattern(memory.len(), 0));
        };
        let cut = cut_link(0);
        eventually(|| mtus() == [1024, 1024]);
        (0..4).for_each(|_| works());
        drop(cut);
        eventually(|| mtus().len() == 4);
        (0..4).for_each(|_| works());
        assert_eq!(events.try_iter().count(), 1);
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_a_link_that_carries_no_probe_never_to_count_as_up() {
    impatient().run(|node| {
        let (remote, _cut) = (impatient().remote(), cut_link(0));
        assert_eq!(
            failure(node.connect(&remote.addresses[0])).0,
            ErrorKind::PeerDown
        );
        assert!(node.peers().is_empty());
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_the_gid_of_the_local_address_to_be_chosen_logged_and_overridden() {
    let log = rmi_testkit::alone(|| {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .init();
        // Entry 0 is link-local, 1 has the first address, 2 is a gap, and 3 has the one listened on.
        let runtime = crate::support::builder(1).build().unwrap();
        runtime.block_on(|| {
            shell("ip address add 10.7.8.1/24 dev a0; ip address add 10.7.9.1/24 dev a0");
            let gid_3 =
                || fs::read_to_string("/sys/class/infiniband/rxe_a0/ports/1/gids/3").unwrap();
            eventually(|| gid_3().contains("0a07:0901"));
            shell("ip address del 10.7.8.1/24 dev a0");
            let keyed = || Node::builder().key([1; 16]).receive_slots(16);
            let server = keyed()
                .listen("10.7.9.1:0")
                .build(&Handle::current())
                .unwrap();
            let gid_of = |client: rmi::rdma::NodeBuilder| {
                let client = client.build(&Handle::current())?;
                Ok::<_, rmi::rdma::Error>(
                    client.connect(server.local_addrs()[0])?.links()[0].gid_index,
                )
            };
            assert_eq!(gid_of(keyed()).unwrap(), Some(3));
            assert_eq!(
                gid_of(keyed().port(Port::new("rxe_a0").gid_index(1))).unwrap(),
                Some(1)
            );
            assert_mentions(
                gid_of(keyed().port(Port::new("rxe_a0").gid_index(2))).unwrap_err(),
                &["no GID 2", "10.7.9.1"],
            );
            assert_mentions(
                gid_of(keyed().transport(Transport::Tcp)).unwrap_err(),
                &["same transport"],
            );
            assert_mentions(
                gid_of(keyed().receive_slots(16_384)).unwrap_err(),
                &["allows at most"],
            );
            shell("ip address del 10.7.9.1/24 dev a0");
        });
    });
    assert_mentions(
        log,
        &["using GID 3 (10.7.9.1, RoCE v2) on port 1 of rxe_a0"],
    );
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_too_little_locked_memory_to_be_named_and_the_set_up_undone() {
    rmi_testkit::alone(|| {
        let limit = |bytes| {
            setrlimit(
                Resource::Memlock,
                Rlimit {
                    current: Some(bytes),
                    maximum: Some(8 << 20),
                },
            )
            .unwrap()
        };
        limit(64 << 10);
        // Root may lock any amount. The threads that start from here on are nobody's.
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65_534)).unwrap();
        let runtime = crate::support::builder(2).build().unwrap();
        let build = || {
            setup()
                .builder('a')
                .receive_slots(256)
                .build(runtime.handle())
        };
        let pinned = || {
            fs::read_to_string("/proc/self/status")
                .unwrap()
                .lines()
                .find(|it| it.starts_with("VmPin"))
                .unwrap()
                .to_owned()
        };
        let before = pinned();
        // With the second limit, one reactor has its slots and the other fails.
        for bytes in [64 << 10, 3 << 20] {
            limit(bytes);
            let error = build().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert_mentions(
                error,
                &["2097152 bytes", &format!("is {bytes} bytes"), "ulimit -l"],
            );
            rmi_testkit::eventually(|| pinned() == before);
        }
        limit(8 << 20);
        let (node, buffer) = (build().unwrap(), IoBuf::new(2 << 20));
        limit(64 << 10);
        let (error, buffer) = node.expose(buffer, Access::Read).unwrap_err().into_parts();
        assert_eq!(
            (error.kind(), buffer.len()),
            (ErrorKind::Unavailable, 2 << 20)
        );
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_the_service_level_and_the_partition_key_to_be_set() {
    setup().run(|node| {
        let build = |port| {
            Node::builder()
                .receive_slots(16)
                .port(port)
                .build(&Handle::current())
        };
        let other = build(Port::new("rxe_b0").service_level(5).partition_key(0x7fff)).unwrap();
        node.serve(ECHO, |request| Ok(request.into_vec())).unwrap();
        let peer = other.connect(node.local_addrs()[0]).unwrap();
        assert_eq!(*peer.call(ECHO, b"in").unwrap(), *b"in");
        let link = peer.links().remove(0);
        assert_eq!(
            (link.service_level, link.partition_key),
            (Some(5), Some(0xffff))
        );
        let missing = build(Port::new("rxe_b0").partition_key(0x8001)).unwrap_err();
        assert_mentions(missing, &["no partition key 0x8001", "ffff"]);
    });
}

/// The numbers that the kernel has given to the memory regions of `rxe_a0`.
fn regions() -> Vec<String> {
    let list = || {
        std::process::Command::new("rdma")
            .args(["resource", "show", "mr", "dev", "rxe_a0"])
            .output()
    };
    let list = String::from_utf8(blocking(list).unwrap().stdout).unwrap();
    let number = |line: &str| {
        line.split_whitespace()
            .skip_while(|it| *it != "mrn")
            .nth(1)
            .unwrap()
            .to_owned()
    };
    list.lines().map(number).collect()
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_bulk_data_to_be_exposed_by_windows_whose_old_keys_never_work_again() {
    const FILL: Service<u8, (), ()> = Service::new(20, "fill");
    setup().run(|node| {
        let other = setup().builder('b').build(&Handle::current()).unwrap();
        let fill = |byte, call: &mut rmi::rdma::Context<'_>| {
            call.reply_with(IoBuf::from(&[byte; 8192][..]));
            Ok(())
        };
        other.provide(FILL, fill).unwrap();
        let (peer, mut buffer) = (
            node.connect(other.local_addrs()[0]).unwrap(),
            IoBuf::new(8192),
        );
        let fill = |buffer: &mut IoBuf, byte| {
            FILL.with(&byte).call_into(&peer, &mut *buffer).unwrap();
            assert!(**buffer == [byte; 8192]);
        };
        fill(&mut buffer, 0);
        let before = regions();
        (1..20).for_each(|byte| fill(&mut buffer, byte));
        // This one binds the same window, so nothing has been registered for it either.
        let old = node.with_exposed(&mut buffer, Access::Write, |remote| {
            (remote.clone(), regions())
        });
        let (old, during) = old.unwrap();
        assert_eq!((before.is_empty(), during), (false, before));

        // More exposures than a window has keys.
        (0..=140).for_each(|byte| fill(&mut buffer, byte));
        let back = other.peers().remove(0);
        let exposure = node.expose(buffer, Access::Write).unwrap();
        assert_eq!(
            failure(back.write(&old, 0, &IoBuf::new(8))).0,
            ErrorKind::AccessDenied
        );
        assert!(*exposure.revoke() == [140; 8192]);
    });
}

/// A pair of devices that a test may remove, as `rxe_a2` and `rxe_b2`.
fn spare_link() -> impl Sized {
    shell(
        "ip link add a2 type veth peer b2
         ip address add 10.7.2.1/24 dev a2; ip address add 10.7.2.2/24 dev b2
         for end in a2 b2; do ip link set $end up; rdma link add rxe_$end type rxe netdev $end; done",
    );
    crate::support::OnDrop(|| shell("ip link delete a2"))
}

/// Runs `mishaps` under a load of messages, calls and transfers. They get the links that are up, each as
/// its port and its entry in the GID table.
fn under_load(mishaps: impl FnOnce(&dyn Fn() -> Vec<(usize, u8)>) + Send) {
    setup().run(|_| {
        let (_spare, is_over) = (spare_link(), AtomicBool::new(false));
        let build = |side| {
            let ports = [0, 2].map(|path| Port::new(format!("rxe_{side}{path}")));
            let settings = Node::builder()
                .listen("127.0.0.1:0")
                .receive_slots(32)
                .peer_timeout(LONG);
            ports
                .into_iter()
                .fold(settings, NodeBuilder::port)
                .build(&Handle::current())
                .unwrap()
        };
        let (near, far) = (build('a'), build('b'));
        far.serve(ECHO, |request| Ok(request.into_vec())).unwrap();
        let (peer, inbox) = (near.connect(far.local_addrs()[0]).unwrap(), far.inbox(9));
        let links = || {
            Vec::from_iter(
                peer.links()
                    .iter()
                    .map(|link| (link.port, link.gid_index.unwrap())),
            )
        };
        eventually(|| links().len() == 4);
        let (events, expected) = (near.events(), pattern(20_000, 0));
        let memory = far
            .expose(IoBuf::from(&expected[..]), Access::Read)
            .unwrap();
        let round = |count: u32| {
            let mut buffer = IoBuf::new(expected.len());
            peer.send(9, &count.to_le_bytes()).unwrap();
            peer.read(memory.remote(), 0, &mut buffer).unwrap();
            assert!(*peer.call(ECHO, &buffer).unwrap() == *expected);
            assert_eq!(*inbox.recv().unwrap(), count.to_le_bytes());
        };
        rmi::scope(|s| {
            // Its lane is on the spare port.
            s.spawn_on(1, || {
                (0..).take_while(|_| !is_over.load(SeqCst)).for_each(round)
            });
            let _stop = crate::support::OnDrop(|| is_over.store(true, SeqCst));
            mishaps(&links);
        });
        // New memory is registered with the devices that are left.
        let exposure = near.expose(IoBuf::new(5 << 20), Access::Write).unwrap();
        far.peers()[0].write(exposure.remote(), 0, b"on").unwrap();
        assert_eq!(exposure.revoke()[..2], *b"on");
        assert_eq!(events.try_iter().count(), 1);
    });
}

/// The timeout is far longer than these take, so only the adapter's events can break the links.
#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_links_to_follow_a_port_that_goes_down_and_up_and_a_gid_that_changes() {
    under_load(|links| {
        shell("ip link set a2 down");
        eventually(|| matches!(links()[..], [(0, _), (0, _)]));
        shell("ip link set a2 up");
        eventually(|| links().len() == 4);
        let [.., (_, before)] = links()[..] else {
            panic!("no link is up")
        };
        shell("ip address add 10.7.3.1/24 dev a2; ip address del 10.7.2.1/24 dev a2");
        eventually(
            || matches!(links()[..], [_, _, (1, first), (1, second)] if first != before && second != before),
        );
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_a_node_to_live_on_with_its_other_port_when_a_device_is_removed() {
    under_load(|links| {
        shell("rdma link delete rxe_a2");
        eventually(|| matches!(links()[..], [(0, _), (0, _)]));
    });
}
