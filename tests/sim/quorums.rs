//! Calls to several peers, in virtual time.

use std::sync::Arc;
use std::time::Duration;

use rmi::io::IoBuf;
use rmi::rdma::{CallError, ErrorKind, Fate, Node, Outcome, Peer, Replies, Service};
use rmi::sim::{Machine, Simulation};
use rmi::sync::Mutex;
use rmi::{CancelToken, Handle};

use crate::support::*;

/// By replica: how many milliseconds it takes, or `None` to refuse. From 1,000 to 2,000 it takes 1,000 less, and fails.
/// It gives the data back.
const STORE: Service<[Option<u64>; 3], usize, String> = Service::new(1, "store");

struct Cluster {
    machines: [Machine; 3],
    peers: [Peer; 3],
    /// Each replica that has finished, and whether it was cancelled.
    log: Arc<Mutex<Vec<(usize, bool)>>>,
    _node: Node,
}

fn check(test: fn(Cluster)) {
    let _limit = time_limit();
    Simulation::new().seeds(0..8).check(move || {
        let settings = Node::builder()
            .key("a key of sixteen bytes")
            .peer_memory(1 << 20);
        let (node, log) = (
            settings.clone().build(&Handle::current()).unwrap(),
            Arc::new(Mutex::new(Vec::new())),
        );
        let peers = [0, 1, 2].map(|index| node.peer(format!("r{index}:7000")).unwrap());
        let machines = [0, 1, 2].map(|index| {
            let (machine, settings, log) = (
                Machine::new(&format!("r{index}")),
                settings.clone(),
                Arc::clone(&log),
            );
            let store = move |times: [Option<u64>; 3], call: &mut rmi::rdma::Context<'_>| {
                let time = times[index].ok_or("it is full")?;
                if (1000..2000).contains(&time) {
                    rmi::sleep(Duration::from_millis(time - 1000));
                    return Err("it failed late".to_owned());
                }
                let was_cancelled =
                    CancelToken::current().wait_timeout(Duration::from_millis(time));
                log.lock().push((index, was_cancelled));
                let data = call.take_data();
                call.reply_with(if call.room() > 0 {
                    data
                } else {
                    IoBuf::default()
                });
                Ok(index)
            };
            machine.start(2, move || {
                let node = settings
                    .listen("0.0.0.0:7000")
                    .build(&Handle::current())
                    .unwrap();
                node.provide(STORE, store).unwrap();
                CancelToken::current().wait();
            });
            machine
        });
        peers
            .iter()
            .for_each(|peer| peer.wait_until_up(LONG).unwrap());
        test(Cluster {
            machines,
            peers,
            log,
            _node: node,
        });
    });
}

fn fates(replies: &Replies<usize, String>) -> Vec<String> {
    let word = |(_, fate): (&Peer, &Fate<usize, String>)| match fate {
        Fate::Replied(answer) => answer.reply.to_string(),
        Fate::Failed(CallError::Service(why)) => why.clone(),
        Fate::Failed(CallError::Transport(why)) => format!("{:?} {:?}", why.kind(), why.outcome()),
        other => format!("{other:?}"),
    };
    replies.iter().map(word).collect()
}

#[test]
fn a_quorum_returns_at_the_kth_reply_and_the_others_go_on_with_their_own_copy() {
    check(
        |Cluster {
             peers, log, _node, ..
         }| {
            let (mut data, began) = (vec![5; 20_000], rmi::now());
            let request = STORE.with(&[Some(10), Some(900), Some(20)]);
            let mut replies = request.data(&data).room(20_000).quorum(&peers, 2).unwrap();
            assert!(rmi::now() - began < 3 * SHORT);
            assert_eq!(fates(&replies), ["0", "Pending", "2"]);
            data.fill(6);
            replies.wait_for_rest();
            assert!(
                replies
                    .into_answers()
                    .filter(|(_, it)| *it.data == [5; 20_000])
                    .count()
                    == 3
            );

            drop(request.data(&data).room(20_000).quorum(&peers, 1).unwrap());
            rmi::sleep(100 * SHORT);
            assert_eq!(log.lock()[3..], [(0, false), (2, false), (1, false)]);
        },
    );
}

#[test]
fn a_quorum_that_cannot_be_reached_fails_at_once_and_says_what_became_of_each() {
    check(
        |Cluster {
             peers,
             machines,
             _node,
             ..
         }| {
            let lost = STORE
                .with(&[None, Some(900), None])
                .quorum(&peers, 2)
                .unwrap_err();
            assert_eq!(
                fates(lost.replies()),
                ["it is full", "Pending", "it is full"]
            );
            assert_mentions(
                lost,
                &[
                    "0 of 3 peers replied, and 2 had to",
                    "r0:7000: it is full",
                    "r1:7000: no reply yet",
                ],
            );

            let late = STORE
                .with(&[Some(0), Some(900), Some(900)])
                .timeout(5 * SHORT)
                .quorum(&peers, 2);
            assert_eq!(
                fates(late.unwrap_err().replies()),
                ["0", "TimedOut Unknown", "TimedOut Unknown"]
            );

            let (token, all) = (CancelToken::new(), STORE.with(&[Some(900); 3]));
            let cancelled = rmi::scope(|s| {
                s.spawn(|| (rmi::sleep(SHORT), token.cancel()));
                token.run(|| all.quorum(&peers, 2))
            });
            assert_eq!(
                fates(cancelled.unwrap_err().replies()),
                ["Cancelled Unknown"; 3]
            );

            let twice = [peers[0].clone(), peers[0].clone()];
            assert_mentions(all.quorum(&twice, 2).unwrap_err(), &["twice"]);
            assert_mentions(all.quorum(&peers, 4).unwrap_err(), &["from 1 to the 3"]);

            machines[1].crash();
            assert_eq!(
                fates(all.quorum(&peers, 3).unwrap_err().replies()),
                ["0", "PeerDown Unknown", "2"]
            );
        },
    );
}

#[test]
fn a_slow_replica_holds_no_quorum_up_and_is_lent_a_bounded_amount() {
    check(|Cluster { peers, _node, .. }| {
        let (data, began) = (IoBuf::new(64 << 10), rmi::now());
        let request = STORE.with(&[Some(0), Some(3_600_000), Some(0)]).data(&data);
        let rounds =
            Vec::from_iter((0..10).map(|_| fates(&request.quorum(&peers, 2).unwrap()).remove(1)));
        assert!(rmi::now() - began < 10 * SHORT);
        assert_eq!(rounds, [&["Pending"; 4][..], &["Busy NotSent"; 6]].concat());

        let late = request.timeout(SHORT).quorum(&peers, 3).unwrap_err();
        assert_eq!(fates(late.replies()), ["0", "TimedOut NotSent", "2"]);

        // One that is needed is waited for.
        let slow = STORE.with(&[Some(100), None, None]).data(&data);
        let started = [(); 4].map(|()| slow.start(&peers[0]));
        let CallError::Transport(busy) = slow.no_wait().start(&peers[0]).wait().unwrap_err() else {
            panic!("it ran")
        };
        assert_eq!(
            (busy.kind(), busy.outcome()),
            (ErrorKind::Busy, Outcome::NotSent)
        );
        assert_eq!(fates(&slow.quorum(&peers[..1], 1).unwrap()), ["0"]);
        assert!(started.into_iter().all(|call| call.wait().is_ok()));
    });
}

#[test]
fn a_hedge_asks_the_next_peer_after_its_delay_or_a_failure_and_cancels_the_loser() {
    check(
        |Cluster {
             peers, log, _node, ..
         }| {
            let hedge = |times| {
                let began = rmi::now();
                let replies = STORE.with(&times).hedge(&peers, 5 * SHORT);
                let fates = fates(&replies.unwrap_or_else(|it| it.into_replies()));
                (fates.join(", "), (rmi::now() - began).as_millis() / 10)
            };
            assert_eq!(hedge([Some(20); 3]), ("0, NotAsked, NotAsked".into(), 2));
            assert_eq!(
                hedge([Some(900), Some(20), Some(20)]),
                ("Cancelled Unknown, 1, NotAsked".into(), 7)
            );
            rmi::sleep(SHORT);
            assert_eq!(*log.lock(), [(0, false), (1, false), (0, true)]);
            assert_eq!(
                hedge([None, Some(20), None]),
                ("it is full, 1, NotAsked".into(), 2)
            );
            assert_eq!(
                hedge([Some(80), None, None]),
                ("0, it is full, it is full".into(), 8)
            );
            assert_eq!(
                hedge([Some(1061), Some(900), Some(20)]),
                ("it failed late, Cancelled Unknown, 2".into(), 8)
            );
            assert_eq!(
                hedge([None; 3]),
                ("it is full, it is full, it is full".into(), 0)
            );
        },
    );
}
