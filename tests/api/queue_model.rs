//! Seeded property tests: any sequence of calls gives what it gives on `crossbeam-channel`.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rmi::sync::{queue, spsc};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Call {
    TrySend,
    TryRecv,
    /// Blocks only if the queue's length says that it need not.
    Send,
    Recv,
    SendTimeout,
    RecvTimeout,
    /// Many messages through the queue, to wrap its ring and earn it a bias.
    Burst,
    Sizes,
    DropSender,
    DropReceiver,
    CloneSender,
    CloneReceiver,
    SelectSend,
    SelectRecv,
}

use Call::*;

fn calls(extra: &'static [Call]) -> impl Strategy<Value = Vec<Call>> {
    let common = &[
        TrySend,
        TrySend,
        TryRecv,
        Send,
        Recv,
        SendTimeout,
        RecvTimeout,
        Sizes,
    ];
    let call = prop_oneof![
        60 => prop::sample::select(&common[..]),
        20 => prop::sample::select(extra),
        2 => Just(Burst),
        1 => prop::sample::select(&[DropSender, DropReceiver][..]),
    ];
    prop::collection::vec(call, 0..150)
}

/// Plays the calls that every kind of queue has, and leaves the others to `$other`.
macro_rules! play {
    ($ends:expr, $calls:expr, |$call:ident, $senders:ident, $receivers:ident, $n:ident| $other:expr) => {{
        let (sender, receiver) = $ends;
        let (mut $senders, mut $receivers) = (vec![sender], vec![receiver]);
        let mut log: Vec<String> = Vec::new();
        for ($n, &$call) in $calls.iter().enumerate() {
            let (has_sender, has_receiver) = (!$senders.is_empty(), !$receivers.is_empty());
            log.push(match ($call, $senders.last_mut(), $receivers.last_mut()) {
                (TrySend, Some(s), _) => format!(
                    "{:?}",
                    s.try_send($n).map_err(|e| (e.is_full(), e.into_inner()))
                ),
                (TryRecv, _, Some(r)) => format!("{:?}", r.try_recv()),
                (Send, Some(s), _) if !has_receiver || !s.is_full() => {
                    format!("{:?}", s.send($n).map_err(|e| e.0))
                }
                (Recv, _, Some(r)) if !has_sender || !r.is_empty() => format!("{:?}", r.recv()),
                (SendTimeout, Some(s), _) => {
                    let sent = s.send_timeout($n, Duration::ZERO);
                    format!("{:?}", sent.map_err(|e| (e.is_timeout(), e.into_inner())))
                }
                (RecvTimeout, _, Some(r)) => format!("{:?}", r.recv_timeout(Duration::ZERO)),
                (Burst, Some(s), Some(r)) => {
                    let pass = |m| (s.try_send(m).is_ok(), r.try_recv());
                    format!("{:?}", (0..700).map(pass).last())
                }
                (Sizes, Some(s), Some(r)) => {
                    format!(
                        "{:?}",
                        (
                            s.len(),
                            r.len(),
                            s.is_empty(),
                            r.is_full(),
                            s.capacity(),
                            r.capacity()
                        )
                    )
                }
                (DropSender, ..) => format!("{}", $senders.pop().is_some()),
                (DropReceiver, ..) => format!("{}", $receivers.pop().is_some()),
                _ => $other,
            });
        }
        log
    }};
}

/// Plays every call on `$queue`, which is our module or crossbeam's.
macro_rules! play_all {
    ($queue:ident, $capacity:expr, $calls:expr) => {{
        let ends = $capacity.map_or_else($queue::unbounded, $queue::bounded);
        play!(ends, $calls, |call, senders, receivers, n| {
            match (call, senders.last().cloned(), receivers.last().cloned()) {
                (CloneSender, sender, _) => format!("{:?}", senders.extend(sender)),
                (CloneReceiver, _, receiver) => format!("{:?}", receivers.extend(receiver)),
                (SelectSend, Some(sender), _) => $queue::select! {
                    send(sender, n) -> sent => format!("{:?}", sent.map_err(|e| e.0)),
                    default => "full".to_owned(),
                },
                (SelectRecv, _, Some(receiver)) => $queue::select! {
                    recv(receiver) -> message => format!("{message:?}"),
                    default => "empty".to_owned(),
                },
                _ => String::new(),
            }
        })
    }};
}

proptest! {
    #![proptest_config(Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(0x524d49),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn mpmc_queues_match_the_model(
        capacity in prop::option::of(0..9usize),
        calls in calls(&[CloneSender, CloneReceiver, DropSender, SelectSend, SelectRecv]),
    ) {
        let ours = run(1, || play_all!(queue, capacity, calls));
        prop_assert_eq!(ours, play_all!(crossbeam_channel, capacity, calls));
    }

    #[test]
    fn spsc_queues_match_the_model(
        capacity in prop_oneof![0..9usize, 60..70usize],
        calls in calls(&[TrySend, Send]),
    ) {
        let ours = run(1, || play!(spsc::bounded(capacity), calls, |call, s, r, n| String::new()));
        let model = crossbeam_channel::bounded(capacity);
        prop_assert_eq!(ours, play!(model, calls, |call, s, r, n| String::new()));
    }
}
