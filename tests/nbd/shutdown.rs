//! Stopping a server.

use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;

use rmi::block::{self, Fault, FaultyDevice, MemoryDevice, Operation};
use rmi::nbd::{Address, Server};
use rmi_testkit::eventually;
use rmi_testkit::nbd::*;

use crate::rig::*;
use crate::support::*;

#[test]
fn what_has_arrived_is_served_and_flushed_and_the_rest_is_refused() {
    for is_tcp in [false, true] {
        let server = Server::builder().max_requests_per_connection(3);
        let rig = Rig::custom(builder(2), server, Spy::new(|info| info), is_tcp);
        let (mut client, mut idle, mut haggling) =
            (rig.client(), rig.client(), Client::greet(&rig.uri));
        client.send(&request(READ, 1, SLOW, 512));
        rig.wait_for_calls(1);
        let stopping = thread::spawn(move || rig.server.shutdown(LONG));
        assert_eq!(
            (idle.bytes_until_hang_up(), haggling.bytes_until_hang_up()),
            (0, 0)
        );
        eventually(|| client.call(TRIM, 0, 512, &[]) == ESHUTDOWN);
        assert_eq!(client.write(0, &[1; 512]), ESHUTDOWN);
        rig.spy.take_calls();
        rig.spy.gate.write(()).unwrap();
        assert_eq!(
            (client.reply(), client.bytes_until_hang_up()),
            ((1, 0), 512)
        );
        stopping.join().unwrap().unwrap();
        assert_eq!(rig.spy.take_calls(), ["flush"]);
    }
}

#[test]
fn requests_that_wait_in_the_socket_count_as_in_flight() {
    let rig = Rig::with(Server::builder().max_requests_per_connection(1));
    let (mut client, mut idle) = (rig.client(), rig.client());
    client.send(&request(READ, 1, SLOW, 512).repeat(2));
    rig.wait_for_calls(1);
    client.send(
        &[request(WRITE, 2, 0, 512), vec![1; 512]]
            .concat()
            .repeat(20),
    );
    let stopping = thread::spawn(move || rig.server.shutdown(LONG));
    idle.bytes_until_hang_up();
    rig.spy.gate.write(()).unwrap();
    (0..2).for_each(|_| assert_eq!((client.reply(), client.receive(512).len()), ((1, 0), 512)));
    (0..20).for_each(|_| assert_eq!(client.reply(), (2, 0)));
    stopping.join().unwrap().unwrap();
    assert_eq!(rig.spy.take_calls().last().unwrap(), "flush");
    assert_eq!(Arc::strong_count(&rig.spy), 1);
}

#[test]
fn stalled_clients_do_not_hold_up_a_shutdown() {
    let rig = Rig::with(Server::builder().stall_timeout(SHORT));
    let last_words = [
        request(READ, 1, 0, 8 << 20),
        request(WRITE, 1, 0, 512),
        vec![0x25],
    ];
    let _clients = last_words.map(|bytes| {
        let mut client = rig.client();
        client.send(&bytes);
        client
    });
    rig.server.shutdown(LONG).unwrap();
    assert_eq!(rig.spy.take_calls(), ["read 0 8388608", "flush"]);
}

#[test]
fn a_deadline_cancels_what_is_left_and_still_flushes() {
    let rig = Rig::new();
    let mut client = rig.client();
    client.send(&request(READ, 1, SLOW, 512));
    rig.wait_for_calls(1);
    let error = rig.server.shutdown(SHORT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_eq!(
        (client.reply(), client.bytes_until_hang_up()),
        ((1, ESHUTDOWN), 0)
    );
    let calls = rig.spy.take_calls();
    assert!(calls.contains(&"flush".to_owned()) && calls.contains(&"cancelled".to_owned()));
}

#[test]
fn a_failed_flush_is_reported_and_spares_the_other_exports() {
    let faulty = FaultyDevice::new(MemoryDevice::new(512, 512).unwrap(), 0);
    faulty.inject(Fault::error(block::ErrorKind::NoSpace).on([Operation::Flush]));
    let rig = Rig::with(Server::builder().export("bad", faulty));
    let error = rig.server.shutdown(LONG).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    assert_mentions(error, &["flush", "\"bad\""]);
    assert_eq!(rig.spy.take_calls(), ["flush"]);
}

#[test]
fn dropping_the_server_or_stopping_the_runtime_flushes_too() {
    for drops_server in [true, false] {
        let rig = Rig::new();
        let (mut client, Address::Unix(path)) = (rig.client(), rig.server.address().clone()) else {
            panic!("the rig uses a Unix socket");
        };
        if drops_server {
            drop(rig.server);
            eventually(|| rig.spy.call_count() == 1);
        }
        rig.runtime.shutdown(LONG).unwrap();
        assert_eq!((client.bytes_until_hang_up(), path.exists()), (0, false));
        assert_eq!(rig.spy.take_calls(), ["flush"]);
    }
}

#[test]
fn a_late_request_does_not_cost_a_tcp_client_its_replies() {
    let server = Server::builder().stall_timeout(LONG);
    let rig = Rig::custom(builder(1), server, Spy::new(|info| info), true);
    let mut client = rig.client();
    client.send(&request(READ, 1, 0, 1 << 20));
    rig.wait_for_calls(1);
    let stopping = thread::spawn(move || rig.server.shutdown(LONG));
    // Long enough for a server that would close on silence to do so.
    thread::sleep(30 * SHORT);
    client.send(&request(READ, 2, 0, 512));
    assert_eq!(
        (client.reply(), client.receive(1 << 20).len()),
        ((1, 0), 1 << 20)
    );
    stopping.join().unwrap().unwrap();
}

#[test]
fn nothing_starts_after_the_deadline() {
    let rig = Rig::with(Server::builder().max_requests_per_connection(1));
    let mut client = rig.client();
    client.send(
        &[
            request(READ, 1, SLOW, 512),
            request(WRITE, 2, 0, 512),
            vec![1; 512],
        ]
        .concat(),
    );
    rig.wait_for_calls(1);
    rig.server.shutdown(SHORT).unwrap_err();
    assert_eq!(
        [client.reply(), client.reply()],
        [(1, ESHUTDOWN), (2, ESHUTDOWN)]
    );
    assert!(
        !rig.spy
            .take_calls()
            .iter()
            .any(|call| call.starts_with("write"))
    );
}

#[test]
fn a_client_that_trickles_through_many_replies_is_stalled_too() {
    let rig = Rig::with(Server::builder().stall_timeout(60 * SHORT));
    let mut client = rig.client();
    client.send(&request(READ, 1, 0, 256 << 10).repeat(128));
    rig.wait_for_calls(128);
    let stopping = thread::spawn(move || rig.server.shutdown(LONG));
    // Each reply alone would be in time.
    let mut received = 0;
    while let Ok(moved @ 1..) = std::io::Read::read(&mut client.0, &mut [0; 32 << 10]) {
        received += moved;
        thread::sleep(6 * SHORT);
    }
    assert!(received < 16 << 20);
    stopping.join().unwrap().unwrap();
}
