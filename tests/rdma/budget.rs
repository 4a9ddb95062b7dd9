//! What one peer can make a node hold.

use rmi::rdma::{ErrorKind, Outcome, Peer};

use crate::rig::*;

const MIB: usize = 1 << 20;

fn heap_of(peer: &Peer) -> usize {
    u64::from_le_bytes(Order::Heap.give(peer).try_into().unwrap()) as usize
}

/// Sends on ever new tags until the peer takes no more, and returns the tags that it took.
fn fill(peer: &Peer, first_tag: u16, len: usize) -> std::ops::Range<u16> {
    let message = pattern(len, 0);
    let patience = if is_verbs() { 300 * SHORT } else { 50 * SHORT };
    for tag in first_tag.. {
        match peer.timeout(patience).send(tag, &message) {
            Err(error) if error.to_string().contains("peer_memory") => {
                assert_eq!(
                    (error.kind(), error.outcome()),
                    (ErrorKind::TimedOut, Outcome::NotSent)
                );
                return first_tag..tag;
            }
            sent => sent.unwrap(),
        }
    }
    unreachable!("the tags have run out")
}

#[test]
fn unread_messages_of_any_number_of_tags_and_reconnections_stay_within_the_budget() {
    const LEN: usize = 32 << 10;
    Setup {
        memory: Some(8 * MIB),
        ..setup()
    }
    .run_pair(|node, peer, remote| {
        let (before, tags) = (heap_of(peer), fill(peer, 100, LEN));
        assert!(
            (MIB / 2..MIB + 2 * LEN).contains(&(tags.len() * LEN)),
            "{tags:?}"
        );
        assert_eq!(
            failure(peer.no_wait().send(99, &pattern(LEN, 0))),
            (ErrorKind::Busy, Outcome::NotSent)
        );
        let mut more = 0;
        for round in 1..=3 {
            peer.disconnect();
            remote.connect(node);
            more += fill(peer, 1000 * round, LEN).len();
        }
        assert!((tags.len() + more) * LEN < MIB + 2 * LEN, "{more}");
        assert!(heap_of(peer) < before + 2 * MIB);

        // Its calls still pass, and so do another peer's messages.
        assert_eq!(peer.call(ECHO, &pattern(LEN, 0)).unwrap().len(), LEN);
        let other = setup().node();
        let healthy = remote.connect(&other);
        healthy.send(MIRROR, &pattern(LEN, 1)).unwrap();
        assert_eq!(healthy.recv(MIRROR).unwrap().len(), LEN);

        // A sender that waits goes on once the old messages are received, however long its own is.
        rmi::scope(|s| {
            let parked = s.spawn_on(1, || peer.send(MIRROR, &pattern(MIB, 2)));
            tags.for_each(|tag| drop(Order::Take { tag, count: 1 }.give(peer)));
            parked.join().unwrap().unwrap();
        });
        assert!(*peer.recv(MIRROR).unwrap() == pattern(MIB, 2));
    });
}

#[test]
fn by_default_a_peer_that_floods_many_tags_adds_less_than_40_mib() {
    const LEN: usize = 256 << 10;
    setup().run_pair(|_, peer, _| {
        let (before, tags) = (heap_of(peer), fill(peer, 100, LEN));
        assert!(
            tags.len() * LEN >= 24 * MIB && heap_of(peer) < before + 40 * MIB,
            "{tags:?}"
        );
    });
}

#[test]
fn requests_that_no_handler_takes_stay_within_the_budget() {
    const LEN: usize = 32 << 10;
    Setup {
        memory: Some(2 * MIB),
        ..setup()
    }
    .run(|node| {
        let (caller, released) = (
            Setup {
                memory: Some(2 * MIB),
                ..setup()
            }
            .node(),
            rmi::CancelToken::new(),
        );
        for tag in 10..50 {
            let released = released.clone();
            node.serve(tag, move |_| Ok((released.wait(), Vec::new()).1))
                .unwrap();
        }
        let peer = caller.connect(node.local_addrs()[0]).unwrap();
        let start = |tag| {
            peer.timeout(LONG)
                .no_wait()
                .start_call(tag, &pattern(LEN, 0))
        };
        let calls = Vec::from_iter((10..50).map(start));
        released.cancel();
        let results = Vec::from_iter(calls.into_iter().map(|call| call.wait()));
        let taken = results.iter().filter(|it| it.is_ok()).count();
        assert!((1..=2 * MIB / 8 / LEN + 1).contains(&taken), "{taken}");
        assert!(
            results
                .iter()
                .flat_map(|it| it.as_ref().err())
                .all(|it| it.kind() == ErrorKind::Busy)
        );
        (10..50).for_each(|tag| drop(peer.call(tag, &pattern(LEN, 0)).unwrap()));
    });
}

#[test]
fn replies_that_all_come_at_once_are_discarded_past_the_budget_and_then_paced() {
    const LEN: usize = 128 << 10;
    let small = Setup {
        memory: Some(4 * MIB),
        window: 64 * MIB,
        reactors: 1,
        ..setup()
    };
    small.run(|node| {
        let (together, go) = (
            std::sync::Arc::new(rmi::sync::Barrier::new(33)),
            rmi::CancelToken::new(),
        );
        let ((answered, answers), (ready, released)) =
            (std::sync::mpsc::channel(), (together.clone(), go.clone()));
        let answer = move |request: rmi::rdma::Message| {
            match request[0] {
                1 => answered.send((ready.wait(), released.wait())).unwrap(),
                // Longer than several of the engine's ticks, on each of which more handlers may begin.
                2 => rmi::sleep(30 * SHORT),
                _ => return Ok(Vec::new()),
            }
            Ok(vec![0; LEN])
        };
        node.serve(ECHO, answer).unwrap();
        let runtime = blocking(|| crate::support::builder(1).build().unwrap());
        let caller = small.builder('b').build(runtime.handle()).unwrap();
        let peer = caller.connect(node.local_addrs()[0]).unwrap();
        let start = |peer: &Peer, kind: u8| [(); 32].map(|()| peer.start_call(ECHO, &[kind]));
        (0..16).for_each(|_| drop(peer.call(ECHO, &[0]).unwrap()));

        let own = peer.clone();
        let first = runtime.handle().spawn(move || {
            let calls = start(&own, 1);
            together.wait();
            go.cancel();
            // Holds the reactor, so that the replies cannot leave.
            assert_eq!(answers.iter().take(32).count(), 32);
            calls.map(|call| call.wait())
        });
        let (whole, discarded): (Vec<_>, Vec<_>) =
            first.join().unwrap().into_iter().partition(Result::is_ok);
        assert!(
            (2 * MIB / LEN..24).contains(&whole.len()),
            "{}",
            whole.len()
        );
        assert!(
            discarded
                .into_iter()
                .map(failure)
                .all(|it| it == (ErrorKind::Busy, Outcome::Handled))
        );
        assert!(
            start(&peer, 2)
                .into_iter()
                .all(|call| call.wait().unwrap().len() == LEN)
        );
    });
}
