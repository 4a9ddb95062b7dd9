//! A client that misbehaves harms only itself.

use std::io::Write;

use rmi::nbd::{Listener, Server};
use rmi_testkit::eventually;
use rmi_testkit::nbd::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::*;
use crate::support::*;

const LONGEST: usize = 32 << 20;

#[test]
fn a_client_that_vanishes_leaves_nothing_behind() {
    let rig = Rig::with(
        Server::builder()
            .max_bytes_in_flight(LONGEST)
            .stall_timeout(2 * LONG),
    );
    let partial_write = [request(WRITE, 1, 0, LONGEST), vec![7; 100_000]].concat();
    for last_words in [
        &partial_write[..10],
        &partial_write,
        &request(READ, 1, 0, LONGEST),
    ] {
        rig.client().send(last_words);
        drop(Client::dial(&rig.uri));
        rig.wait_for_connections(0);
    }
    // All of the memory is free again, and no part of the write has landed.
    assert!(rig.client().read(0, LONGEST).unwrap() == vec![0; LONGEST]);
}

#[test]
fn a_request_outlives_its_client_uncancelled() {
    let rig = Rig::new();
    rig.client().send(&request(READ, 1, SLOW, 512));
    rig.wait_for_calls(1);
    assert_served(&mut rig.client());
    rig.wait_for_connections(1);
    rig.spy.gate.write(()).unwrap();
    rig.wait_for_connections(0);
    assert!(!rig.spy.take_calls().contains(&"cancelled".to_owned()));
}

#[test]
fn a_connection_has_only_so_many_requests_in_flight() {
    let rig = Rig::with(Server::builder().max_requests_per_connection(5));
    let mut client = rig.client();
    client.send(&request(READ, 1, SLOW, 512).repeat(50));
    rig.wait_for_calls(5);
    assert_served(&mut rig.client());
    assert_eq!(rig.spy.call_count(), 5 + 2);
    rig.spy.gate.write(()).unwrap();
    (0..50).for_each(|_| assert_eq!((client.reply(), client.receive(512).len()), ((1, 0), 512)));
}

#[test]
fn a_client_that_never_reads_holds_bounded_memory_and_no_stack() {
    let rig = Rig::custom(
        builder(1).max_threads(16),
        Server::builder(),
        Spy::new(|info| info),
        false,
    );
    let mut deaf = rig.client();
    deaf.0.set_write_timeout(Some(20 * SHORT)).unwrap();
    while deaf.0.write_all(&request(READ, 1, 0, 1 << 20)).is_ok() {}
    rig.wait_for_calls(64);
    assert_served(&mut rig.client());
    assert_eq!(rig.spy.call_count(), 64 + 2);
    // Nobody needed its memory, so it can still catch up.
    (0..100).for_each(|_| {
        assert_eq!(
            (deaf.reply(), deaf.receive(1 << 20).len()),
            ((1, 0), 1 << 20)
        )
    });
}

#[test]
fn a_client_that_sits_on_memory_is_dropped_when_another_needs_it() {
    let unread_reply = request(READ, 1, 0, LONGEST);
    let unsent_payload = [request(WRITE, 1, 0, LONGEST), vec![1; 1 << 20]].concat();
    for (hoarding, calls) in [(unread_reply, 1), (unsent_payload, 0)] {
        let server = Server::builder()
            .max_bytes_in_flight(LONGEST)
            .stall_timeout(10 * SHORT);
        let rig = Rig::with(server);
        let (mut hoarder, mut other) = (rig.client(), rig.client());
        hoarder.send(&hoarding);
        rig.wait_for_calls(calls);
        assert_served(&mut other);
        assert_eq!(rig.server.connections(), 2);
        assert!(other.read(1 << 20, 1 << 20).unwrap() == vec![0; 1 << 20]);
        rig.wait_for_connections(1);
        assert!(hoarder.bytes_until_hang_up() < LONGEST);
    }
}

#[test]
fn a_vast_write_is_refused_without_waiting_for_it() {
    let rig = Rig::with(Server::builder().stall_timeout(SHORT));
    for len in [u32::MAX as usize, LONGEST + 512] {
        let mut client = rig.client();
        assert_eq!(client.call(WRITE, 0, len, &[]), EINVAL);
        assert_eq!(client.bytes_until_hang_up(), 0);
    }
}

#[test]
fn connections_past_the_limit_are_closed_until_one_ends() {
    let rig = Rig::with(Server::builder().max_connections(2));
    let (mut first, second) = (rig.client(), Client::greet(&rig.uri));
    assert!(Client::try_greet(&rig.uri, 3).is_none());
    assert_served(&mut first);
    drop(second);
    rig.wait_for_connections(1);
    assert_served(&mut rig.client());
}

#[test]
fn a_handshake_has_a_deadline_however_busy_it_is() {
    let rig = Rig::with(Server::builder().handshake_timeout(10 * SHORT));
    assert!(Client::dial(&rig.uri).bytes_until_hang_up() <= 18);
    let mut chatty = Client::dial(&rig.uri);
    drop(chatty.0.write_all(&[0, 0, 0, 3]));
    eventually(|| chatty.0.write_all(&option(OPT_LIST, 0, &[])).is_err());
    rig.wait_for_connections(0);
}

#[test]
fn a_server_that_gets_no_stack_does_not_claim_to_have_started() {
    // An emulator keeps such a limit from the kernel.
    if std::env::var_os("RMI_TEST_EMULATOR").is_some() {
        return;
    }
    rmi_testkit::alone(|| {
        let runtime = builder(1).build().unwrap();
        let server = Server::builder().export("", Spy::new(|info| info));
        let listener = Listener::bind("127.0.0.1:0").unwrap();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let used = status
            .split_once("VmSize:")
            .unwrap()
            .1
            .split_whitespace()
            .next();
        let used_kib: u64 = used.unwrap().parse().unwrap();
        let limit = Rlimit {
            current: Some((used_kib << 10) + (8 << 20)),
            ..getrlimit(Resource::As)
        };
        setrlimit(Resource::As, limit).unwrap();
        let outcome = server.runtime(runtime.handle()).start(listener);
        assert_mentions(outcome.unwrap_err(), &["could not start", "stacks"]);
    });
}

#[test]
fn the_smallest_pool_serves_a_deep_queue() {
    let rig = Rig::custom(
        builder(2).max_threads(4),
        Server::builder(),
        Spy::new(|info| info),
        false,
    );
    let mut client = rig.client();
    client.send(&request(FLUSH, 1, 0, 0).repeat(500));
    (0..500).for_each(|_| assert_eq!(client.reply(), (1, 0)));
}

#[test]
fn a_slow_client_is_kept_while_nobody_else_waits() {
    let rig = Rig::with(
        Server::builder()
            .max_bytes_in_flight(LONGEST)
            .stall_timeout(SHORT),
    );
    let mut client = rig.client();
    client.send(&request(READ, 1, 0, LONGEST).repeat(2));
    std::thread::sleep(20 * SHORT);
    (0..2).for_each(|_| {
        assert_eq!(
            (client.reply(), client.receive(LONGEST).len()),
            ((1, 0), LONGEST)
        )
    });
    client.send(&request(WRITE, 2, SIZE, 512));
    std::thread::sleep(20 * SHORT);
    client.send(&[0; 512]);
    assert_eq!(client.reply(), (2, ENOSPC));
}
