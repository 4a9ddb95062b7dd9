//! What only an adapter has.

use std::fs;

use rmi::Handle;
use rmi::io::IoBuf;
use rmi::rdma::{Access, ErrorKind, Node, Port, Transport};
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
