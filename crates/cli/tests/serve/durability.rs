//! What has been acknowledged is kept.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::thread;

use libc::{SYS_fdatasync, SYS_io_uring_setup};
use rmi_testkit::kernel::{confined, unsynced_pages};
use rmi_testkit::nbd::*;
use rustix::process::Signal;

use crate::served::*;

const SERVE: &str = "$SERVE --file disk --size 32M $NBD";
const BLOCKS: u64 = 8192;

fn block(round: u64, index: u64) -> Vec<u8> {
    (round << 32 | index).to_be_bytes().repeat(512)
}

/// Streams writes, ends the server in their midst, and returns the blocks that were acknowledged.
fn write_until(server: &Served, signal: Signal, round: u64) -> Vec<u64> {
    let Client(mut socket) = server.client();
    let mut sending = socket.try_clone().unwrap();
    let sender = thread::spawn(move || {
        let write = |index| {
            [
                request(WRITE, index, index * 4096, 4096),
                block(round, index),
            ]
            .concat()
        };
        drop((0..BLOCKS).try_for_each(|index| sending.write_all(&write(index))));
    });
    let (mut acknowledged, mut reply) = (Vec::new(), [0; 16]);
    let signal_at = fastrand::Rng::with_seed(round).usize(1..2000);
    while socket.read_exact(&mut reply).is_ok() {
        match u32::from_be_bytes(reply[4..8].try_into().unwrap()) {
            0 => acknowledged.push(u64::from_be_bytes(reply[8..].try_into().unwrap())),
            error => assert_eq!((error, signal), (ESHUTDOWN, Signal::TERM)),
        }
        if acknowledged.len() == signal_at && reply[4..8] == [0; 4] {
            server.signal(signal);
        }
    }
    sender.join().unwrap();
    assert!(acknowledged.len() >= signal_at);
    acknowledged
}

#[test]
fn every_acknowledged_write_is_in_the_file_after_a_kill_or_a_stop() {
    let place = ServeSandbox::new();
    for round in 1..=12 {
        let signal = if round % 3 == 0 {
            Signal::TERM
        } else {
            Signal::KILL
        };
        let forbidden = (round % 2 == 0).then_some(SYS_io_uring_setup);
        // After a kill, the socket and the lock of the dead server must not be in the way.
        let mut server = confined(forbidden.as_slice(), || place.serve(SERVE));
        let acknowledged = write_until(&server, signal, round);
        assert_eq!(
            server.child.wait().unwrap().success(),
            signal == Signal::TERM
        );
        let bytes = fs::read(place.path("disk")).unwrap();
        for index in acknowledged {
            assert!(
                bytes[index as usize * 4096..][..4096] == block(round, index),
                "block {index}"
            );
        }
    }
}

#[test]
fn a_flush_or_fua_is_answered_with_the_outcome_of_the_kernels_sync() {
    let place = ServeSandbox::new();
    for (command, len) in [
        (FLUSH, 0),
        (WRITE | FUA, 512),
        (WRITE_ZEROES | FUA, 512),
        (TRIM | FUA, 512),
    ] {
        let mut server = confined(&[SYS_io_uring_setup, SYS_fdatasync], || place.serve(SERVE));
        let mut client = server.client();
        assert_eq!(client.write(0, &[1; 512]), 0);
        let payload = vec![2; if command == WRITE | FUA { len } else { 0 }];
        assert_eq!(client.call(command, 0, len, &payload), EIO);
        assert_eq!(server.end(Signal::TERM).code(), Some(1));
        assert_mentions(&server.log(), &["could not flush", "writes may be lost"]);
    }
}

#[test]
#[ignore = "needs Linux 6.5 and a local disk; scripts/test runs it"]
fn needs_cachestat_to_see_no_dirty_page_after_a_flush_fua_or_a_stop() {
    for forbidden in [None, Some(SYS_io_uring_setup)] {
        let place = ServeSandbox::new();
        let mut server = confined(forbidden.as_slice(), || place.serve(SERVE));
        let (mut client, mut other) = (server.client(), server.client());
        let (file, bytes) = (File::open(place.path("disk")).unwrap(), vec![1; 4 << 20]);
        // Anything else on the machine may sync the file too.
        let dirty = |client: &mut Client| {
            rmi_testkit::eventually(|| client.write(0, &bytes) == 0 && unsynced_pages(&file) > 0);
        };
        dirty(&mut client);
        assert_eq!(
            (other.call(FLUSH, 0, 0, &[]), unsynced_pages(&file)),
            (0, 0)
        );
        assert_eq!(
            (
                client.call(WRITE | FUA, 0, bytes.len(), &bytes),
                unsynced_pages(&file)
            ),
            (0, 0)
        );
        dirty(&mut client);
        server.stop();
        assert_eq!(unsynced_pages(&file), 0);
    }
}
