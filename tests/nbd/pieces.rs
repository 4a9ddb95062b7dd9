//! While other clients hold all of the shared memory, long requests are served in pieces.

use std::sync::Arc;
use std::time::Duration;

use rmi::block::{ErrorKind, Fault, FaultyDevice, MemoryDevice};
use rmi::nbd::{Server, ServerBuilder};
use rmi_testkit::nbd::*;

use crate::rig::*;
use crate::support::*;

const LONGEST: usize = 32 << 20;
const PIECE: usize = 256 << 10;

/// Nobody is ever dropped, so a request that waited for the hoarder would wait for good.
fn hoarded(server: ServerBuilder) -> (Rig, Client) {
    let server = server.max_bytes_in_flight(LONGEST);
    let rig = Rig::with(server.stall_timeout(Duration::MAX));
    let mut hoarder = rig.client();
    hoarder.send(&request(READ, 1, 0, LONGEST));
    assert_eq!(hoarder.reply(), (1, 0));
    rig.spy.take_calls();
    (rig, hoarder)
}

fn pattern(len: usize) -> Vec<u8> {
    let mut block = [0; 4099];
    fastrand::Rng::with_seed(1).fill(&mut block);
    block.repeat(len / block.len() + 1)[..len].to_vec()
}

#[test]
fn many_clients_that_never_read_hold_up_nobody() {
    let (rig, _hoarder) = hoarded(Server::builder());
    let _deaf = Vec::from_iter((0..64).map(|_| {
        let mut client = rig.client();
        client.send(&request(READ, 1, 0, LONGEST).repeat(2));
        assert_eq!(client.reply(), (1, 0));
        client
    }));
    let (mut client, bytes) = (rig.client(), pattern(LONGEST));
    assert_eq!(client.write(512, &bytes), 0);
    assert!(client.read(512, LONGEST).unwrap() == bytes);
    assert_eq!(rig.server.connections(), 66);
}

#[test]
fn a_write_in_pieces_is_flushed_once_and_only_for_fua() {
    let (rig, _hoarder) = hoarded(Server::builder());
    let (mut client, bytes) = (rig.client(), pattern(PIECE + 512));
    let pieces = ["write 0 262144", "write 262144 512"];
    assert_eq!(client.write(0, &bytes), 0);
    assert_eq!(rig.spy.take_calls(), pieces);
    assert_eq!(client.call(WRITE | FUA, 0, bytes.len(), &bytes), 0);
    assert_eq!(rig.spy.take_calls(), [&pieces[..], &["flush"]].concat());
}

#[test]
fn replies_in_pieces_do_not_mix_with_others() {
    let (rig, _hoarder) = hoarded(Server::builder());
    let (mut client, bytes) = (rig.client(), pattern(4 * PIECE));
    assert_eq!(client.write(0, &bytes), 0);
    let lens = [4 * PIECE, 0, 512, PIECE + 512, 0, PIECE, 3 * PIECE];
    let read = |index: usize| request(READ, index as u64, 0, lens[index]);
    client.send(&Vec::from_iter((0..lens.len()).flat_map(read)));
    for _ in lens {
        let (cookie, error) = client.reply();
        let len = lens[cookie as usize];
        assert!(error == 0 && client.receive(len) == bytes[..len]);
    }
}

#[test]
fn a_piece_that_fails_is_never_taken_for_a_success() {
    let disk = Arc::new(FaultyDevice::new(MemoryDevice::new(SIZE, 512).unwrap(), 0));
    let bad = PIECE as u64;
    disk.inject(Fault::error(ErrorKind::Io).within(bad..bad + 512));
    let (rig, _hoarder) = hoarded(Server::builder().export("faulty", disk));
    let mut client = Client::greet(&rig.uri).go("faulty");
    assert_eq!(client.write(0, &pattern(4 * PIECE)), EIO);
    assert_eq!(client.read(bad, 2 * PIECE), Err(EIO));
    assert_served(&mut client);
    // The reply has begun, so only a disconnection can tell the client.
    assert_eq!(client.call(READ, 0, 2 * PIECE, &[]), 0);
    assert_eq!(client.bytes_until_hang_up(), PIECE);
}

#[test]
fn a_stop_lets_requests_in_pieces_finish() {
    let (rig, hoarder) = hoarded(Server::builder());
    let (mut reader, mut writer, bytes) = (rig.client(), rig.client(), pattern(8 * PIECE));
    writer.send(&[&request(WRITE, 1, 0, bytes.len()), &bytes[..PIECE]].concat());
    rig.wait_for_calls(1);
    assert_eq!(reader.call(READ, 64 << 20, bytes.len(), &[]), 0);
    let path = rig.uri.split_once("?socket=").unwrap().1;
    std::thread::scope(|scope| {
        let stopping = scope.spawn(|| rig.server.shutdown(LONG));
        rmi_testkit::eventually(|| !std::path::Path::new(path).exists());
        writer.send(&bytes[PIECE..]);
        assert_eq!(writer.reply(), (1, 0));
        assert!(reader.receive(bytes.len()) == vec![0; bytes.len()]);
        drop(hoarder);
        stopping.join().unwrap().unwrap();
    });
}
