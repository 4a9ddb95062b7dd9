//! Requests and their replies.

use std::net::Shutdown;
use std::sync::Arc;

use rmi::block::{ErrorKind, Fault, FaultyDevice, MemoryDevice};
use rmi::nbd::Server;
use rmi_testkit::nbd::*;

use crate::rig::*;
use crate::support::*;

#[test]
fn each_command_reaches_the_device_with_its_flags() {
    let rig = Rig::new();
    let mut client = rig.client();
    for (command, len, calls) in [
        (WRITE, 512, &["write 1024 512"][..]),
        (WRITE | FUA, 512, &["write 1024 512 fua"]),
        (TRIM, 64 << 20, &["discard 1024 67108864"]),
        (TRIM | FUA, 512, &["discard 1024 512", "flush"]),
        (WRITE_ZEROES, 512, &["zeroes 1024 512 may_discard"]),
        (WRITE_ZEROES | NO_HOLE | FUA, 512, &["zeroes 1024 512 fua"]),
        (READ | FUA, 0, &[]),
        (WRITE, 0, &[]),
    ] {
        let payload = vec![1; if command & 0xFFFF == WRITE { len } else { 0 }];
        assert_eq!(client.call(command, 1024, len, &payload), 0);
        assert_eq!(rig.spy.take_calls(), calls);
    }
    assert_eq!(
        (client.call(FLUSH, 0, 0, &[]), rig.spy.take_calls()),
        (0, vec!["flush".into()])
    );
}

#[test]
fn a_bad_request_gets_the_protocols_error_and_keeps_the_stream_in_step() {
    let rig = Rig::new();
    let mut client = rig.client();
    for (command, offset, len, error) in [
        (READ, SIZE, 512, EINVAL),
        (TRIM, SIZE - 512, 1024, EINVAL),
        (WRITE, SIZE - 512, 1024, ENOSPC),
        (WRITE_ZEROES, SIZE, 512, ENOSPC),
        (WRITE, u64::MAX - 511, 1024, ENOSPC),
        (READ, u64::MAX - 511, 1024, EINVAL),
        (READ, 1, 512, EINVAL),
        (WRITE, 0, 100, EINVAL),
        (READ, 0, (32 << 20) + 512, EINVAL),
        (READ, 0, u32::MAX as usize, EINVAL),
        (WRITE, 0, (32 << 20) + 512, EINVAL),
        (WRITE | NO_HOLE, 0, 512, EINVAL),
        (TRIM | FAST_ZERO, 0, 512, EINVAL),
        (FLUSH, 512, 0, EINVAL),
        (CACHE | NO_HOLE, 0, 512, EINVAL),
        (BLOCK_STATUS, 0, 512, EINVAL),
        (0xFFFF, 0, 0, EINVAL),
    ] {
        let payload = vec![1; if command & 0xFFFF == WRITE { len } else { 0 }];
        assert_eq!(
            client.call(command, offset, len, &payload),
            error,
            "{command:#x} {offset} {len}"
        );
    }
    assert_eq!(rig.spy.call_count(), 0);
    assert_served(&mut client);
}

#[test]
fn a_read_only_export_refuses_every_change() {
    let spy = Spy::new(|info| info);
    let rig = Rig::with(Server::builder().export_read_only("view", Arc::clone(&spy)));
    let mut client = Client::greet(&rig.uri).go("view");
    assert_eq!(client.write(0, &[1; 512]), EPERM);
    assert_eq!(
        [TRIM, WRITE_ZEROES].map(|command| client.call(command, 0, 512, &[])),
        [EPERM; 2]
    );
    assert_eq!(client.read(0, 512), Ok(vec![0; 512]));
    assert_eq!(spy.take_calls(), ["read 0 512"]);
}

#[test]
fn long_requests_are_split_to_the_devices_limit() {
    let spy = Spy::new(|info| info.with_max_transfer(1024));
    let rig = Rig::custom(builder(1), Server::builder(), spy, false);
    let (mut client, bytes) = (
        rig.client(),
        Vec::from_iter((0..1536).map(|it| (it % 251) as u8)),
    );
    assert_eq!(client.call(WRITE | FUA, 512, bytes.len(), &bytes), 0);
    assert_eq!(client.read(512, bytes.len()), Ok(bytes));
    let calls = [
        "write 512 1024",
        "write 1536 512",
        "flush",
        "read 512 1024",
        "read 1536 512",
    ];
    assert_eq!(rig.spy.take_calls(), calls);
}

#[test]
fn the_longest_payload_passes_between_connections_on_both_families() {
    let bytes = Vec::from_iter(0..251).repeat(140_000)[..32 << 20].to_vec();
    for is_tcp in [false, true] {
        let rig = Rig::custom(builder(2), Server::builder(), Spy::new(|info| info), is_tcp);
        let (mut writer, mut reader) = (rig.client(), rig.client());
        assert_eq!(writer.write(512, &bytes), 0);
        assert!(reader.read(512, bytes.len()).unwrap() == bytes);
    }
}

#[test]
fn requests_may_arrive_a_byte_at_a_time() {
    let rig = Rig::new();
    let mut client = rig.client();
    for byte in [request(WRITE, 1, 0, 512), vec![9; 512]].concat() {
        client.send(&[byte]);
        std::thread::yield_now();
    }
    assert_eq!(
        (client.reply(), client.read(0, 512)),
        ((1, 0), Ok(vec![9; 512]))
    );
}

#[test]
fn a_slow_request_is_overtaken() {
    let rig = Rig::new();
    let mut client = rig.client();
    client.send(&request(READ, 1, SLOW, 512));
    assert_served(&mut client);
    rig.spy.gate.write(()).unwrap();
    assert_eq!(client.reply(), (1, 0));
}

#[test]
fn a_devices_error_or_panic_fails_that_request_alone() {
    let faulty = Arc::new(FaultyDevice::new(MemoryDevice::new(SIZE, 512).unwrap(), 0));
    let rig = Rig::with(Server::builder().export("faulty", Arc::clone(&faulty)));
    let mut client = rig.client();
    assert_eq!(client.read(PANICS, 512), Err(EIO));
    assert_served(&mut client);

    let mut client = Client::greet(&rig.uri).go("faulty");
    for (kind, code) in [(ErrorKind::NoSpace, ENOSPC), (ErrorKind::Corrupted, EIO)] {
        faulty.inject(Fault::error(kind).times(3));
        assert_eq!(
            (client.write(0, &[1; 512]), client.read(0, 512)),
            (code, Err(code))
        );
        assert_eq!(client.call(FLUSH, 0, 0, &[]), code);
        assert_served(&mut client);
    }
}

#[test]
fn a_write_past_the_end_of_a_device_that_has_shrunk_finds_no_space() {
    let shrunk = FaultyDevice::new(MemoryDevice::new(SIZE, 512).unwrap(), 0);
    shrunk.inject(Fault::error(ErrorKind::OutOfRange));
    let rig = Rig::with(Server::builder().export("shrunk", shrunk));
    let mut client = Client::greet(&rig.uri).go("shrunk");
    assert_eq!(client.write(0, &[1; 512]), ENOSPC);
    assert_eq!(
        [WRITE_ZEROES, TRIM].map(|command| client.call(command, 0, 512, &[])),
        [ENOSPC, EINVAL]
    );
    assert_eq!(client.read(0, 512), Err(EINVAL));
}

#[test]
fn a_device_that_skips_its_buffer_shows_nobody_elses_data() {
    let rig = Rig::new();
    let mut client = rig.client();
    assert_served(&mut client);
    assert_eq!(client.read(LAZY, 4096), Ok(vec![0; 4096]));
}

#[test]
fn earlier_requests_are_answered_however_the_requests_end() {
    let endings = [
        request(DISC, 0, 0, 0),
        vec![0xEE; 28],
        request(READ, 2, 0, 512)[..9].to_vec(),
        vec![],
    ];
    for (index, ending) in endings.iter().enumerate() {
        let rig = Rig::custom(
            builder(1),
            Server::builder(),
            Spy::new(|info| info),
            index % 2 == 1,
        );
        let mut client = rig.client();
        client.send(&[&request(READ, 1, SLOW, 512), &ending[..]].concat());
        if ending.len() < 28 {
            client.0.shutdown(Shutdown::Write).unwrap();
        }
        rig.wait_for_calls(1);
        rig.spy.gate.write(()).unwrap();
        assert_eq!(
            (client.reply(), client.bytes_until_hang_up()),
            ((1, 0), 512)
        );
        rig.wait_for_connections(0);
    }
}

#[test]
fn writes_before_a_disconnect_are_made_though_nobody_reads_their_replies() {
    let rig = Rig::with(Server::builder().max_requests_per_connection(1));
    let writes = [request(WRITE, 2, 0, 512), vec![1; 512]]
        .concat()
        .repeat(100);
    rig.client()
        .send(&[request(READ, 1, SLOW, 512), writes, request(DISC, 3, 0, 0)].concat());
    rig.spy.gate.write(()).unwrap();
    rig.wait_for_connections(0);
    assert_eq!(rig.spy.call_count(), 101);
}
