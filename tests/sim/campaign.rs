//! Streams of messages and calls between two nodes, while links, ports and machines fail.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rmi::io::IoBuf;
use rmi::rdma::{CallError, ErrorKind, Event, Message, Node, NodeBuilder, Outcome, Peer, Service};
use rmi::sim::{self, Machine, Simulation};
use rmi::sync::Mutex;
use rmi::{CancelToken, Handle};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_millis(500);
const STREAMS: u16 = 4;
/// Gives its data back.
const ECHO: Service<u64, u64, ()> = Service::new(1, "echo");

/// What one end of a stream has seen.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Seen {
    Message(u64),
    Gap,
}

/// What both machines write down. It outlasts their crashes.
#[derive(Default)]
struct Record {
    /// By the sender's side, and by tag.
    sent: [[Vec<Seen>; STREAMS as usize]; 2],
    received: [[Vec<Seen>; STREAMS as usize]; 2],
    handled: BTreeSet<u64>,
    never_sent: BTreeSet<u64>,
    failed_calls: usize,
    downs: usize,
    next_number: u64,
    is_over: bool,
}

type Shared = Arc<std::sync::Mutex<Record>>;

fn settings() -> NodeBuilder {
    let ports = Node::builder()
        .listen("0.0.0.0:7000")
        .listen("0.0.0.0:7001");
    ports.key("a key of sixteen bytes")
}

fn body(number: u64) -> Vec<u8> {
    let len = [8, 8, 200, 9000, 30_000][number as usize % 5];
    number.to_le_bytes().repeat(len / 8)
}

/// The next number of any message or call, after a pause, until the run is over.
fn next_number(record: &Shared) -> Option<u64> {
    rmi::sleep(Duration::from_micros(
        sim::random(0..2) * sim::random(0..200_000),
    ));
    let mut record = record.lock().unwrap();
    record.next_number += 1;
    (!record.is_over).then_some(record.next_number)
}

fn send(side: usize, tag: u16, peer: &Peer, record: &Shared) {
    let note = |seen| record.lock().unwrap().sent[side][usize::from(tag)].push(seen);
    while let Some(number) = next_number(record) {
        match peer.send(tag, &body(number)) {
            Ok(()) => note(Seen::Message(number)),
            Err(error) if error.is_gap() => note(Seen::Gap),
            Err(error) if error.outcome() == Outcome::NotSent => {
                _ = record.lock().unwrap().never_sent.insert(number)
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::PeerDown),
        }
    }
    if let Err(error) = peer.flush(tag) {
        assert!(error.is_gap(), "{error}");
        note(Seen::Gap);
    }
}

fn receive(side: usize, tag: u16, record: &Shared, next: impl Fn() -> rmi::rdma::Result<Message>) {
    let note = |seen| record.lock().unwrap().received[1 - side][usize::from(tag)].push(seen);
    loop {
        match next() {
            Ok(message) => {
                let number = u64::from_le_bytes(message[..8].try_into().unwrap());
                assert!(*message == body(number));
                note(Seen::Message(number));
            }
            Err(error) if error.is_gap() => note(Seen::Gap),
            Err(error) if error.kind() == ErrorKind::PeerDown => rmi::sleep(SHORT),
            Err(_) => return,
        }
    }
}

fn call(peer: &Peer, record: &Shared) {
    while let Some(number) = next_number(record) {
        let (data, mut back) = (body(number), IoBuf::new(30_000));
        match ECHO.with(&number).data(&data).call_into(peer, &mut back) {
            Ok((reply, len)) => assert!(reply == number && back[..len] == data),
            Err(CallError::Service(())) => panic!("the handler has no error"),
            Err(CallError::Transport(error)) => {
                let mut record = record.lock().unwrap();
                record.failed_calls += 1;
                record
                    .never_sent
                    .extend((error.outcome() == Outcome::NotSent).then_some(number));
            }
        }
    }
}

/// One node. Stream `i` is sent from reactor `i`, so the nodes have 4 reactors or 5.
fn run_node(side: usize, record: Shared) {
    let node = settings()
        .peer_timeout(TIMEOUT)
        .tag_window(20_000)
        .peer_memory(1 << 20);
    let (node, own) = (node.build(&Handle::current()).unwrap(), Arc::clone(&record));
    let echo = move |number, call: &mut rmi::rdma::Context<'_>| {
        assert!(
            own.lock().unwrap().handled.insert(number),
            "call {number} ran twice"
        );
        rmi::sleep(Duration::from_micros(sim::random(0..20_000)));
        let data = call.take_data();
        call.reply_with(data);
        Ok(number)
    };
    node.provide(ECHO, echo).unwrap();
    let (events, peer) = (
        node.events(),
        node.peer(format!("side{}:7000", 1 - side)).unwrap(),
    );
    let (node, peer, record, stop) = (&node, &peer, &record, CancelToken::current());
    peer.wait_until_up(LONG).unwrap();
    rmi::scope(|s| {
        for tag in 0..STREAMS {
            s.spawn_on(tag.into(), move || send(side, tag, peer, record));
            s.spawn(move || match tag % 2 {
                0 => receive(side, tag, record, || peer.recv(tag)),
                _ => receive(side, tag, record, || node.inbox(tag).recv()),
            });
            s.spawn_on(tag.into(), || call(peer, record));
        }
        while !stop.wait_timeout(10 * SHORT) {
            record.lock().unwrap().downs += events
                .try_iter()
                .filter(|it| matches!(it, Event::Down(_)))
                .count();
        }
    });
}

/// Every message that is missing lies at a gap of both its sender and its receiver.
fn check_stream(sent: &[Seen], received: &[Seen], never_sent: &BTreeSet<u64>) {
    let number = |seen: &Seen| {
        if let Seen::Message(number) = *seen {
            Some(number)
        } else {
            None
        }
    };
    let arrived = Vec::from_iter(received.iter().filter_map(number));
    assert!(arrived.is_sorted_by(|a, b| a < b), "{arrived:?}");
    assert!(!arrived.iter().any(|it| never_sent.contains(it)));
    for (place, lost) in sent
        .iter()
        .enumerate()
        .filter_map(|(place, it)| Some((place, number(it)?)))
    {
        if arrived.binary_search(&lost).is_ok() {
            continue;
        }
        let is_later_arrival =
            |seen: &&Seen| number(seen).is_some_and(|it| it > lost && arrived.contains(&it));
        let mut until_next = sent[place..].iter().take_while(|it| !is_later_arrival(it));
        assert!(
            until_next.any(|it| *it == Seen::Gap),
            "the sender of {lost} was not told: {sent:?}"
        );
        let before = received.iter().take_while(|it| !is_later_arrival(it));
        assert_eq!(
            before.last(),
            Some(&Seen::Gap),
            "the receiver of {lost} was not told: {received:?}"
        );
    }
}

/// Runs two nodes under `mishap`, which may restart a side, and then checks what they have seen.
fn run_under(mishap: fn(&[Machine; 2], &dyn Fn(usize))) -> Record {
    let (machines, record) = (
        [0, 1].map(|side| Machine::new(&format!("side{side}"))),
        Shared::default(),
    );
    let start = |side: usize| {
        let record = Arc::clone(&record);
        machines[side].start(4 + sim::random(0..2) as usize, move || {
            run_node(side, record)
        });
    };
    let restart = |side: usize| {
        machines[side].crash();
        // What a process has lost of its own, it is not told.
        let mut record = record.lock().unwrap();
        record.sent[side]
            .iter_mut()
            .for_each(|it| it.push(Seen::Gap));
        record.received[1 - side]
            .iter_mut()
            .for_each(|it| it.push(Seen::Gap));
        drop(record);
        start(side);
    };
    (0..2).for_each(start);
    machines[0].set_delay(
        &machines[1],
        Duration::ZERO..=Duration::from_micros(1 << sim::random(4..14)),
    );
    rmi::sleep(4 * TIMEOUT);
    for _ in 0..8 {
        mishap(&machines, &restart);
        rmi::sleep(Duration::from_millis(sim::random(0..400)));
    }
    rmi::sleep(6 * TIMEOUT);
    record.lock().unwrap().is_over = true;
    rmi::sleep(4 * TIMEOUT);
    let record = std::mem::take(&mut *record.lock().unwrap());
    machines.iter().for_each(Machine::crash);
    for (sent, received) in record
        .sent
        .as_flattened()
        .iter()
        .zip(record.received.as_flattened())
    {
        assert!(
            matches!(received.last(), Some(Seen::Message(_))),
            "the stream did not come back: {received:?}"
        );
        check_stream(sent, received, &record.never_sent);
    }
    assert!(record.handled.is_disjoint(&record.never_sent));
    record
}

/// Resets some links, or all, or fails a port for longer than the timeout.
fn break_links(machines: &[Machine; 2]) {
    if sim::random(0..3) > 0 {
        (0..1 << sim::random(0..6)).for_each(|_| _ = machines[0].reset_connection(&machines[1]));
        return;
    }
    // The other port must be up by then.
    rmi::sleep(3 * TIMEOUT);
    let port = 7000 + sim::random(0..2) as u16;
    machines.iter().for_each(|it| it.block_port(port, true));
    rmi::sleep(TIMEOUT * sim::random(1..4) as u32);
    machines.iter().for_each(|it| it.block_port(port, false));
    rmi::sleep(3 * TIMEOUT);
}

fn campaign(run: fn()) {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(600));
    Simulation::new().seeds(0..40).check(run);
}

#[test]
fn over_links_and_ports_that_fail_every_message_and_call_arrives_once_and_nobody_gets_an_error() {
    campaign(|| {
        let record = run_under(|machines, _| break_links(machines));
        assert_eq!(
            (record.downs, record.failed_calls, record.never_sent.len()),
            (0, 0, 0)
        );
        assert!(record.sent == record.received && record.handled.len() > 100);
        assert!(!record.sent.as_flattened().concat().contains(&Seen::Gap));
    });
}

#[test]
fn through_partitions_and_restarts_each_lost_message_is_at_a_gap_that_both_sides_were_told_of() {
    campaign(|| {
        run_under(|machines, restart| {
            let side = sim::random(0..2) as usize;
            match sim::random(0..5) {
                0 => break_links(machines),
                1 => restart(side),
                2 => machines[side].mute(&machines[1 - side]),
                _ => machines[0].partition(&machines[1]),
            }
            rmi::sleep(Duration::from_millis(sim::random(300..1200)));
            machines[0].heal(&machines[1]);
        });
    });
}

#[test]
fn sixteen_nodes_of_40_reactors_on_two_ports_connect_and_carry_calls_with_the_defaults() {
    const NODES: usize = 16;
    const REACTORS: usize = 40;
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(600));
    Simulation::new().seeds(0..1).check(|| {
        let (done, answered) = (
            Arc::new(rmi::sync::Barrier::new(NODES)),
            Arc::new(Mutex::new(0)),
        );
        let machines = Vec::from_iter((0..NODES).map(|index| Machine::new(&format!("n{index}"))));
        let start = |machine: &Machine| {
            let (done, answered) = (Arc::clone(&done), Arc::clone(&answered));
            machine.start(REACTORS, move || {
                let node = settings().build(&Handle::current()).unwrap();
                node.provide(ECHO, |_, _| Ok(rmi::current_reactor().unwrap() as u64))
                    .unwrap();
                let peers = Vec::from_iter(
                    (0..NODES).map(|index| node.peer(format!("n{index}:7000")).unwrap()),
                );
                while peers.iter().map(|it| it.links().len()).sum::<usize>()
                    < (NODES - 1) * REACTORS * 2
                {
                    rmi::sleep(SHORT);
                }
                let call_all = || {
                    let replies = ECHO.with(&0).quorum(&peers, NODES).unwrap();
                    let own = rmi::current_reactor().unwrap() as u64;
                    *answered.lock() += replies.answers().filter(|it| it.1.reply == own).count();
                };
                rmi::scope(|s| {
                    (0..REACTORS).for_each(|reactor| drop(s.spawn_on(reactor, call_all)))
                });
                done.wait();
                std::mem::forget(node);
            })
        };
        Vec::from_iter(machines.iter().map(start))
            .into_iter()
            .for_each(|it| it.join().unwrap());
        assert_eq!(*answered.lock(), NODES * NODES * REACTORS);
        machines.iter().for_each(Machine::crash);
    });
}
