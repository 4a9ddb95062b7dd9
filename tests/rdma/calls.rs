//! Calls and their handlers.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rmi::rdma::{Call, ErrorKind, Outcome};
use rmi::sync::queue::{Select, select};

use crate::rig::*;

#[test]
fn a_handler_runs_on_the_callers_counterpart_or_on_the_chosen_shard() {
    setup().run(|node| {
        let remote = Setup {
            reactors: 3,
            ..setup()
        }
        .remote();
        let peer = remote.connect(node);
        let pairs = Vec::from_iter(
            peer.links()
                .iter()
                .map(|link| (link.reactor, link.peer_reactor)),
        );
        assert_eq!(
            (peer.reactors(), &pairs[..]),
            (3, &[(0, 0), (1, 1), (0, 2)][..])
        );
        let from_1 = rmi::scope(|s| s.spawn_on(1, || peer.call(WHERE, b"")).join());
        assert_eq!(*from_1.unwrap().unwrap(), [1]);
        let mut from_0 = [0, 1].map(|_| peer.call(WHERE, b"").unwrap()[0]);
        from_0.sort_unstable();
        assert_eq!(from_0, [0, 2]);
        assert_eq!(
            [0, 1, 2, 7].map(|shard| peer.shard(shard).call(WHERE, b"").unwrap()[0]),
            [0, 1, 2, 1]
        );
    });
}

#[test]
fn a_handlers_failure_reaches_its_caller_and_nobody_else() {
    setup().run_pair(|node, peer, _| {
        let too_long = Order::Answer(peer.max_message() + 1);
        for (order, text) in [
            (Order::Fail, "on fire"),
            (Order::Panic, "fell over"),
            (too_long, "max_message"),
        ] {
            let error = order.start(peer).wait().unwrap_err();
            assert_eq!(
                (error.kind(), error.outcome()),
                (ErrorKind::HandlerFailed, Outcome::Handled)
            );
            assert_mentions(error, &[text]);
        }
        assert_eq!(
            failure(peer.call(999, b"")),
            (ErrorKind::NoHandler, Outcome::NotSent)
        );
        assert_eq!(Order::Answer(3).give(peer), [0, 1, 2]);

        let other = setup().node();
        let back = other.connect(node.local_addrs()[0]).unwrap();
        node.serve(7, |_| Ok(vec![7])).unwrap();
        assert_mentions(
            node.serve(7, |_| Ok(vec![8])).unwrap_err(),
            &["served already"],
        );
        assert_eq!(*back.call(7, b"").unwrap(), [7]);
        assert!(node.stop_serving(7) && !node.stop_serving(7));
        assert_eq!(failure(back.call(7, b"")).0, ErrorKind::NoHandler);
    });
}

#[test]
fn the_first_two_of_three_replies_can_be_selected() {
    setup().run(|node| {
        let remote = Setup {
            nodes: 3,
            ..setup()
        }
        .remote();
        let peers = [0, 1, 2].map(|index| node.connect(&remote.addresses[index]).unwrap());
        let calls = [0, 1, 2].map(|index| peers[index].start_call(HOLD, &[index as u8]));
        let mut select = Select::new();
        calls.iter().for_each(|call| _ = select.recv(call));
        for expected in [2, 0] {
            Order::Release.give(&peers[expected]);
            let chosen = select.select();
            let index = chosen.index();
            assert_eq!(*chosen.recv(&calls[index]).unwrap(), [expected as u8]);
            select.remove(index);
        }
        assert!(!calls[1].is_finished());
    });
}

#[test]
fn a_late_call_says_whether_it_was_sent_and_runs_at_most_once() {
    // The window lets one call through at a time.
    Setup {
        window: 1,
        ..setup()
    }
    .run_pair(|_, peer, _| {
        let held = peer.timeout(100 * SHORT).start_call(HOLD, b"first");
        let late = select! { recv(held) -> result => result };
        assert_eq!(failure(late), (ErrorKind::TimedOut, Outcome::Unknown));
        assert_eq!(
            failure(peer.timeout(SHORT).call(HOLD, b"second")),
            (ErrorKind::TimedOut, Outcome::NotSent)
        );
        Order::Release.give(peer);
        assert_eq!(*peer.call(HOLD, b"third").unwrap(), *b"third");
        assert_eq!(Order::CountHeld.give(peer), [2]);
    });
}

#[test]
fn a_request_that_was_withdrawn_half_sent_never_runs_and_a_dropped_one_does() {
    setup().run_pair(|_, peer, remote| {
        Order::Release.give(peer);
        remote.freeze();
        let long = pattern(1 << 20, 0);
        assert_eq!(
            failure(peer.timeout(20 * SHORT).call(HOLD, &long)),
            (ErrorKind::TimedOut, Outcome::NotSent)
        );
        assert_eq!(
            failure(peer.timeout(20 * SHORT).send(MIRROR, &long)),
            (ErrorKind::TimedOut, Outcome::NotSent)
        );
        remote.thaw();
        drop::<Call>(peer.start_call(HOLD, b"dropped"));
        assert_eq!(*peer.call(HOLD, b"next").unwrap(), *b"next");
        assert_eq!(Order::CountHeld.give(peer), [2]);
        peer.send(MIRROR, b"next").unwrap();
        assert_eq!(*peer.recv(MIRROR).unwrap(), *b"next");
    });
}

#[test]
fn three_nodes_call_one_another_at_depth_1024_with_pools_of_64_threads() {
    let small = Setup {
        threads: 64,
        ..setup()
    };
    small.run(|node| {
        node.serve(ECHO, |request| Ok(request.into_vec())).unwrap();
        let remotes = [small.remote(), small.remote()];
        let peers = remotes.each_ref().map(|remote| remote.connect(node));
        let others = |index: usize| {
            vec![
                node.local_addrs()[0].to_string(),
                remotes[1 - index].addresses[0].clone(),
            ]
        };
        let storms = [0, 1].map(|index| Order::Storm(others(index)).start(&peers[index]));
        crate::remote::storm(&peers);
        storms
            .into_iter()
            .for_each(|storm| assert!(storm.wait().unwrap().is_empty()));
    });
}

#[test]
fn no_handler_begins_while_a_windows_worth_of_replies_waits_for_a_slow_caller() {
    const REPLY: usize = 256 << 10;
    Setup {
        reactors: 1,
        ..setup()
    }
    .run(|node| {
        let (begun, runtime) = (
            Arc::new(AtomicUsize::new(0)),
            blocking(|| crate::support::builder(1).build().unwrap()),
        );
        let count = Arc::clone(&begun);
        node.serve(ECHO, move |_| {
            Ok((count.fetch_add(1, SeqCst), vec![0; REPLY]).1)
        })
        .unwrap();
        let caller = setup().builder('b').build(runtime.handle()).unwrap();
        let peer = caller.connect(node.local_addrs()[0]).unwrap();
        let (resume, held) = std::sync::mpsc::channel::<()>();
        let calls = runtime.handle().spawn(move || {
            let calls = [(); 24].map(|()| peer.start_call(ECHO, b""));
            peer.send(9, b"among the requests").unwrap();
            // Holds the reactor, so that no more credits come back.
            held.recv().unwrap();
            calls.map(|call| call.wait().unwrap().len())
        });
        node.inbox(9).recv().unwrap();
        rmi::sleep(30 * SHORT);
        assert!(begun.load(SeqCst) < 12, "{begun:?}");
        resume.send(()).unwrap();
        assert_eq!(calls.join().unwrap(), [REPLY; 24]);
    });
}

#[test]
fn what_a_handler_holds_may_park_when_it_is_dropped() {
    setup().run(|node| {
        let (dropped, farewell) = rmi::sync::queue::bounded(0);
        let held = crate::support::OnDrop(move || dropped.send(()).unwrap());
        node.serve(7, move |_| Ok(vec![size_of_val(&held) as u8]))
            .unwrap();
        let other = setup().node();
        let peer = other.connect(node.local_addrs()[0]).unwrap();
        peer.call(7, b"").unwrap();
        node.stop_serving(7);
        farewell.recv().unwrap();
        assert_eq!(failure(peer.call(7, b"")).0, ErrorKind::NoHandler);
    });
}
