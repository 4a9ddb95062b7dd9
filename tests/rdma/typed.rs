//! Typed services: their errors, bulk data, deadlines, and peers that are named or local.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rmi::io::IoBuf;
use rmi::rdma::{Access, CallError, ErrorKind, Node, Outcome, Peer, Service};
use rmi::sync::queue::{self, select};
use rmi::{CancelToken, Handle};
use serde::{Deserialize, Serialize};

use crate::rig::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Refusal {
    Full { free: u64 },
}

/// Gives its data back reversed, cut to the length that it is asked for.
const REVERSE: Service<usize, String, Refusal> = Service::new(20, "reverse");
const WAIT: Service<(), (), ()> = Service::new(21, "wait");

fn provide_reverse(node: &Node) {
    let reverse = |len: usize, call: &mut rmi::rdma::Context<'_>| {
        let mut data = call.take_data();
        let free = data.len() as u64;
        data.reverse();
        data.truncate(len);
        call.reply_with(data);
        (len as u64 <= free)
            .then(|| format!("{free} bytes"))
            .ok_or(Refusal::Full { free })
    };
    node.provide(REVERSE, reverse).unwrap();
}

/// Runs `test` with a provider, as a peer of another node and then as its own.
fn near_and_far(test: impl Fn(&Node, &Peer) + Send + Sync) {
    setup().run(|node| {
        let provider = || setup().builder('b').build(&Handle::current()).unwrap();
        let far = provider();
        test(&far, &node.connect(far.local_addrs()[0]).unwrap());
        let near = provider();
        test(&near, &near.local());
        assert!(near.peers().is_empty() && near.local().links().is_empty() && near.bounces() == 0);
    });
}

#[track_caller]
fn transport<T: std::fmt::Debug, E: std::fmt::Debug>(
    result: Result<T, CallError<E>>,
) -> rmi::rdma::Error {
    match result {
        Err(CallError::Transport(error)) => error,
        other => panic!("{other:?}"),
    }
}

#[test]
fn bulk_data_of_every_size_goes_both_ways_and_the_handlers_own_error_comes_back() {
    near_and_far(|provider, peer| {
        provide_reverse(provider);
        for (len, back) in [
            (0, 0),
            (1, 1),
            (8191, 8191),
            (8192, 8192),
            (8193, 100),
            (300_000, 299_999),
        ] {
            let (data, mut room) = (IoBuf::from(&pattern(len, 3)[..]), vec![9; len + 1]);
            let expected = Vec::from_iter(data.iter().rev().take(back).copied());
            let request = REVERSE.with(&back).data(&data);
            assert_eq!(
                request.call_into(peer, &mut room).unwrap(),
                (format!("{len} bytes"), back)
            );
            assert!(room[..back] == expected && room[back] == 9, "{len}");
            let started = request.room(len).start(peer);
            let answer = select! { recv(started) -> answer => answer.unwrap() };
            assert!(*answer.data == *expected, "{len}");
        }
        let refused = REVERSE.with(&9000).data(&[0; 8500]).call(peer).unwrap_err();
        assert!(matches!(
            refused,
            CallError::Service(Refusal::Full { free: 8500 })
        ));

        let cramped = transport(REVERSE.with(&3).data(b"abc").call_into(peer, &mut [0; 2]));
        assert_eq!(
            (cramped.kind(), cramped.outcome()),
            (ErrorKind::HandlerFailed, Outcome::Handled)
        );
        assert_mentions(cramped, &["room for 2"]);
        let huge = transport(
            REVERSE
                .with(&0)
                .data(&vec![0; peer.max_message() + 1])
                .call(peer),
        );
        assert_eq!(
            (huge.kind(), huge.outcome()),
            (ErrorKind::InvalidInput, Outcome::NotSent)
        );
    });
}

#[test]
fn bulk_data_from_8_kib_is_not_in_the_message() {
    setup().run(|node| {
        let (lengths, seen) = queue::unbounded();
        node.serve(REVERSE.tag(), move |request| {
            Ok(lengths.send(request.len()).map(|()| Vec::new())?)
        })
        .unwrap();
        for len in [8191, 8192] {
            let error = transport(REVERSE.with(&0).data(&vec![0; len]).call(&node.local()));
            assert_mentions(error, &["plain call", "`reverse`"]);
        }
        assert!(matches!(
            Vec::from_iter(seen.try_iter())[..],
            [(8191..), (..100)]
        ));
    });
}

#[test]
fn nodes_that_declare_a_service_differently_get_a_clear_error() {
    #[derive(Debug, Serialize, Deserialize)]
    enum Old {
        Get,
    }
    #[derive(Debug, Serialize, Deserialize)]
    enum New {
        Get,
        Put,
    }
    near_and_far(|provider, peer| {
        provider
            .provide(Service::<Old, u8, ()>::new(20, "store"), |_, _| Ok(7))
            .unwrap();
        let grown = Service::<New, u8, ()>::new(20, "store");
        assert_eq!(grown.call(peer, &New::Get).unwrap(), 7);
        let refusals = [
            (
                transport(grown.version(2).call(peer, &New::Get)),
                "version 2 of `store`",
                "version 1 of `store`",
            ),
            (transport(REVERSE.call(peer, &0)), "`reverse`", "`store`"),
            (
                transport(grown.call(peer, &New::Put)),
                "cannot read the request",
                "differently",
            ),
            (
                transport(
                    Service::<(New, u8), u8, ()>::new(20, "store").call(peer, &(New::Get, 1)),
                ),
                "left over",
                "differently",
            ),
        ];
        for (error, ours, theirs) in refusals {
            assert_eq!(
                (error.kind(), error.outcome()),
                (ErrorKind::Incompatible, Outcome::NotSent)
            );
            assert_mentions(error, &[ours, theirs]);
        }
        let misread =
            transport(Service::<New, (u8, u8), ()>::new(20, "store").call(peer, &New::Get));
        assert_eq!(
            (misread.kind(), misread.outcome()),
            (ErrorKind::Incompatible, Outcome::Handled)
        );
        assert_mentions(peer.call(20, b"raw").unwrap_err(), &["only typed calls"]);
        assert_eq!(transport(WAIT.call(peer, &())).kind(), ErrorKind::NoHandler);
    });
}

#[test]
fn the_callers_deadline_cancellation_and_loss_reach_the_handlers_token() {
    near_and_far(|provider, peer| {
        let ((begin, begun), (end, ended)) = (queue::unbounded(), queue::unbounded());
        let wait = move |(), call: &mut rmi::rdma::Context<'_>| {
            begin.send(call.deadline()).unwrap();
            CancelToken::current().wait();
            end.send(rmi::now()).map_err(drop)
        };
        provider.provide(WAIT, wait).unwrap();

        // Nobody waits for this one, so only the handler's node can see its deadline pass.
        let deadline = rmi::now() + 100 * SHORT;
        drop(WAIT.with(&()).deadline(deadline).start(peer));
        assert!((deadline..deadline + LONG).contains(&begun.recv().unwrap().unwrap()));
        assert!(ended.recv().unwrap() >= deadline);

        let token = CancelToken::new();
        rmi::scope(|s| {
            let caller = s.spawn(|| token.run(|| transport(WAIT.call(peer, &()))));
            assert_eq!(begun.recv().unwrap(), None);
            assert!(ended.is_empty());
            token.cancel();
            let error = caller.join().unwrap();
            assert_eq!(
                (error.kind(), error.outcome()),
                (ErrorKind::Cancelled, Outcome::Unknown)
            );
            ended.recv().unwrap();
        });

        let started = WAIT.with(&()).start(peer);
        begun.recv().unwrap();
        match *peer == provider.local() {
            true => started.cancel(),
            false => provider.peers()[0].disconnect(),
        }
        ended.recv().unwrap();
        assert_eq!(transport(started.wait()).outcome(), Outcome::Unknown);
    });
}

#[test]
fn a_request_whose_caller_left_while_it_waited_for_a_thread_never_runs() {
    near_and_far(|provider, peer| {
        let (class, runs) = (
            rmi::Class::builder("one").cap(1),
            Arc::new(AtomicUsize::new(0)),
        );
        let ((release, released), count) = (queue::unbounded(), Arc::clone(&runs));
        let wait = move |(), _: &mut rmi::rdma::Context<'_>| {
            count.fetch_add(1, SeqCst);
            released.recv().map_err(drop)
        };
        provider
            .provide_in(&class.build(&Handle::current()).unwrap(), WAIT, wait)
            .unwrap();
        provide_reverse(provider);
        let first = WAIT.with(&()).start(peer);
        eventually(|| runs.load(SeqCst) == 1);
        assert_eq!(
            transport(WAIT.with(&()).timeout(5 * SHORT).call(peer)).kind(),
            ErrorKind::TimedOut
        );
        // The cancellation is ahead of this call.
        rmi::yield_now();
        REVERSE.call(peer, &0).unwrap();
        (0..2).for_each(|_| release.send(()).unwrap());
        first.wait().unwrap();
        WAIT.call(peer, &()).unwrap();
        assert_eq!(runs.load(SeqCst), 2);
    });
}

#[test]
fn a_node_sends_to_itself_and_reads_and_writes_its_own_memory() {
    setup().run(|node| {
        let own = node.peer(node.local_addrs()[0]).unwrap();
        assert!(own == node.local() && own.is_up());
        let long = pattern(1 << 20, 1);
        own.send(9, &long).and(own.flush(9)).unwrap();
        assert!(*own.recv(9).unwrap() == long);
        node.serve(WHERE, |_| Ok(vec![rmi::current_reactor().unwrap() as u8]))
            .unwrap();
        assert_eq!(*own.shard(1).call(WHERE, b"").unwrap(), [1]);

        let (exposure, mut read) = (
            node.expose(IoBuf::new(200_000), Access::ReadWrite).unwrap(),
            vec![1; 150_002],
        );
        let memory = exposure.remote().clone();
        own.write(&memory, 7, &long[..150_000])
            .and(own.read(&memory, 6, &mut read))
            .unwrap();
        assert!(read == [&[0], &long[..150_000], &[0]].concat());
        assert_eq!(
            failure(own.read(&memory, 199_999, &mut [0; 2])).0,
            ErrorKind::AccessDenied
        );
        drop(exposure);
        assert_eq!(
            failure(own.write(&memory, 0, &[0])).0,
            ErrorKind::AccessDenied
        );
    });
}

#[test]
fn a_peer_that_is_named_before_it_starts_is_waited_for_and_is_the_one_that_dials_in() {
    impatient().run(|node| {
        // An address that nothing else takes meanwhile.
        let address = std::net::TcpListener::bind("127.0.5.4:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let peer = node.peer(address).unwrap();
        assert_eq!(
            (peer.is_up(), peer.to_string()),
            (false, address.to_string())
        );
        let early = transport(REVERSE.with(&0).timeout(20 * SHORT).call(&peer));
        assert_eq!(
            (early.kind(), early.outcome()),
            (ErrorKind::PeerDown, Outcome::NotSent)
        );
        assert_mentions(early, &["not up yet", "refused"]);
        assert_mentions(node.peer("nowhere").unwrap_err(), &["HOST:PORT"]);

        rmi::scope(|s| {
            let (sent, received) = (
                s.spawn(|| peer.timeout(LONG).send(9, b"early")),
                s.spawn(|| peer.recv(9)),
            );
            crate::support::settle();
            let late = Setup {
                listen: vec![address.to_string()],
                ..impatient()
            }
            .node();
            let back = late.peer(node.local_addrs()[0]).unwrap();
            back.timeout(LONG).send(9, b"late").unwrap();
            assert_eq!(*back.recv(9).unwrap(), *b"early");
            sent.join().unwrap().unwrap();
            assert_eq!(*received.join().unwrap().unwrap(), *b"late");
            assert_eq!(
                [node.peer(address).unwrap(), node.connect(address).unwrap()],
                [peer.clone(), peer.clone()]
            );
            assert_eq!(node.peers().len(), 1);
        });

        let stranger = Setup {
            key: Some("k".repeat(16)),
            ..setup()
        }
        .node();
        let refused = transport(
            REVERSE
                .with(&0)
                .timeout(100 * LONG)
                .call(&node.peer(stranger.local_addrs()[0]).unwrap()),
        );
        assert_eq!(refused.kind(), ErrorKind::Refused);
        assert_mentions(refused, &["has a key"]);
    });
}
