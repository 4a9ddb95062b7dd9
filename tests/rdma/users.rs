//! Whom a node without a key trusts.

use std::thread;

use rmi::Runtime;
use rmi::rdma::{ErrorKind, Node, NodeBuilder, Transport};
use rustix::process::Uid;

use crate::rig::*;
use crate::support::{builder, time_limit};

/// A runtime whose OS threads, and so whose sockets, belong to `user`, and a node on it.
fn node_of(user: u32, settings: NodeBuilder) -> (Node, Runtime) {
    let start = move || {
        rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
        let runtime = builder(1).build().unwrap();
        let settings = settings.transport(Transport::Tcp).peer_timeout(LONG);
        let node = settings.listen("127.0.0.1:0").build(runtime.handle());
        let node = node.unwrap();
        node.serve(ECHO, |request| Ok(request.to_vec())).unwrap();
        (node, runtime)
    };
    thread::spawn(start).join().unwrap()
}

#[test]
#[ignore = "needs root; scripts/test runs it"]
fn needs_root_to_see_a_keyless_node_refuse_other_users_both_ways() {
    let _limit = time_limit();
    let call = |(from, runtime): &(Node, Runtime), to: &(Node, Runtime)| {
        let reply = runtime.block_on(|| from.connect(to.0.local_addrs()[0])?.call(ECHO, b"in"));
        reply.map(|reply| assert_eq!(*reply, *b"in"))
    };
    let (plain, open) = (Node::builder, || {
        Node::builder().allow_unauthenticated(true)
    });
    let (own, stranger) = (node_of(1234, plain()), node_of(5678, open()));
    for (from, to) in [(&stranger, &own), (&own, &stranger)] {
        let error = call(from, to).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused);
        assert_mentions(error, &["different users", "key"]);
    }
    assert!(own.0.peers().is_empty() && stranger.0.peers().is_empty());

    call(&node_of(1234, plain()), &own).unwrap();
    call(&node_of(0, open()), &own).unwrap();
    call(&node_of(1234, open()), &stranger).unwrap();
    let keyed = || Node::builder().key("k".repeat(16));
    call(&node_of(1234, keyed()), &node_of(5678, keyed())).unwrap();
}
