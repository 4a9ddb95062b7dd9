//! Structured replies, block status, fast zeroes and `CACHE`.

use std::sync::Arc;

use rmi::block::{Durability, MemoryDevice};
use rmi::nbd::Server;
use rmi_testkit::nbd::*;

use crate::rig::*;
use crate::support::*;

const MIB: usize = 1 << 20;
const HOLE: u32 = 3;

fn error_chunk(error: u32) -> (u16, Vec<u8>) {
    (CHUNK_ERROR, [&error.to_be_bytes()[..], &[0, 0]].concat())
}

/// The default export is sparse memory.
fn on_memory(test: impl FnOnce(&mut Client)) {
    let (_limit, runtime) = (time_limit(), builder(2).build().unwrap());
    let server = Server::builder().export("", MemoryDevice::new(1 << 40, 512).unwrap());
    let listener = rmi::nbd::Listener::bind("127.0.0.1:0").unwrap();
    let server = server.runtime(runtime.handle()).start(listener).unwrap();
    test(&mut Client::connect_structured(&server.uri("")));
}

/// The length and the flags of each extent.
fn map(client: &mut Client, flags: u32, offset: u64, len: usize) -> Vec<(usize, u32)> {
    let chunks = client.chunks(BLOCK_STATUS | flags, offset, len);
    let [(CHUNK_BLOCK_STATUS, data)] = &chunks[..] else {
        panic!("{chunks:?}")
    };
    let words = Vec::from_iter(
        data.as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_be_bytes(word)),
    );
    words[1..]
        .chunks(2)
        .map(|pair| (pair[0] as usize, pair[1]))
        .collect()
}

#[test]
fn a_read_comes_as_one_chunk_and_its_error_as_another() {
    let rig = Rig::new();
    let mut client = Client::connect_structured(&rig.uri);
    assert_eq!(client.write(1024, &[7; 512]), 0);
    let data = [&1024u64.to_be_bytes()[..], &[7; 512]].concat();
    for flags in [0, DF] {
        assert_eq!(
            client.chunks(READ | flags, 1024, 512),
            [(CHUNK_OFFSET_DATA, data.clone())]
        );
    }
    assert_eq!(client.chunks(READ, 0, 0), [(CHUNK_NONE, vec![])]);
    assert_eq!(client.chunks(READ, SIZE, 512), [error_chunk(EINVAL)]);
    assert_eq!(client.chunks(READ, PANICS, 512), [error_chunk(EIO)]);
}

#[test]
fn a_read_in_pieces_has_a_chunk_for_each_and_fails_without_ending_the_connection() {
    let rig = Rig::with(Server::builder().max_bytes_in_flight(32 * MIB));
    let mut hog = rig.client();
    hog.send(&request(READ, 1, SLOW, 20 * MIB));
    rig.wait_for_calls(1);
    let mut client = Client::connect_structured(&rig.uri);
    let bytes = Vec::from_iter((0..MIB).map(|index| (index / 509) as u8));
    assert_eq!(client.write(0, &bytes), 0);

    let chunks = client.chunks(READ, 0, MIB);
    assert_eq!(chunks.len(), 4);
    for (index, (kind, data)) in chunks.into_iter().enumerate() {
        let at = index * MIB / 4;
        let expected = [&(at as u64).to_be_bytes()[..], &bytes[at..][..MIB / 4]].concat();
        assert!(kind == CHUNK_OFFSET_DATA && data == expected);
    }
    let whole = client.chunks(READ | DF, 0, MIB);
    assert!(whole.len() == 1 && whole[0].1[8..] == bytes);

    let failed = client.chunks(READ, PANICS - MIB as u64 / 2, MIB);
    assert_eq!((failed.len(), &failed[2]), (3, &error_chunk(EIO)));
    assert_eq!(client.write(0, &[1; 512]), 0);
    rig.spy.gate.write(()).unwrap();
}

#[test]
fn block_status_shows_what_was_written_and_trimmed() {
    on_memory(|client| {
        assert_eq!(client.write(MIB as u64, &vec![1; 3 * MIB]), 0);
        assert_eq!(client.call(TRIM, 2 * MIB as u64, MIB, &[]), 0);
        let expected = [
            (MIB, HOLE),
            (MIB, 0),
            (MIB, HOLE),
            (MIB, 0),
            (3000 * MIB, HOLE),
        ];
        assert_eq!(map(client, 0, 0, 3004 * MIB), expected);
        assert_eq!(map(client, REQ_ONE, 512, 8 * MIB), [(MIB - 512, HOLE)]);
        assert_eq!(map(client, 0, MIB as u64, 512), [(512, 0)]);
        for (offset, len) in [(0, 0), (1 << 40, 512), (1, 512)] {
            assert_eq!(
                client.chunks(BLOCK_STATUS, offset, len),
                [error_chunk(EINVAL)]
            );
        }
    });
}

#[test]
fn a_device_that_knows_of_no_holes_is_all_data() {
    let rig = Rig::new();
    assert_eq!(
        map(&mut Client::connect_structured(&rig.uri), 0, 0, MIB),
        [(MIB, 0)]
    );
}

#[test]
fn contexts_are_listed_and_hold_only_for_the_export_that_they_were_set_for() {
    let other = Arc::new(MemoryDevice::new(1 << 20, 512).unwrap());
    let rig = Rig::with(Server::builder().export("other", other));
    let mut client = Client::greet(&rig.uri);
    let mut kinds =
        |option, data: &[u8]| Vec::from_iter(client.ask(option, data).into_iter().map(|it| it.0));
    let (list, set, allocation) = (
        OPT_LIST_META_CONTEXT,
        OPT_SET_META_CONTEXT,
        ["base:allocation"],
    );
    assert_eq!(kinds(set, &contexts("", &allocation)), [REP_ERR_INVALID]);
    assert_eq!(kinds(OPT_STRUCTURED_REPLY, b"x"), [REP_ERR_INVALID]);
    assert_eq!(kinds(OPT_STRUCTURED_REPLY, b""), [REP_ACK]);
    for wanted in [&[][..], &["base:"], &["qemu:x", "base:allocation"]] {
        assert_eq!(
            kinds(list, &contexts("", wanted)),
            [REP_META_CONTEXT, REP_ACK]
        );
    }
    assert_eq!(kinds(set, &contexts("", &["base:"])), [REP_ACK]);
    assert_eq!(
        kinds(set, &contexts("missing", &allocation)),
        [REP_ERR_UNKNOWN]
    );
    assert_eq!(
        kinds(set, &contexts("", &allocation)[..9]),
        [REP_ERR_INVALID]
    );
    assert_eq!(
        kinds(set, &contexts("other", &allocation)),
        [REP_META_CONTEXT, REP_ACK]
    );
    assert_eq!(
        client.go("").chunks(BLOCK_STATUS, 0, 512),
        [error_chunk(EINVAL)]
    );

    let mut plain = rig.client();
    assert_eq!(plain.call(BLOCK_STATUS, 0, 512, &[]), EINVAL);
    assert_eq!(plain.call(READ | DF, 0, 512, &[]), EINVAL);
}

#[test]
fn a_fast_zero_is_done_or_refused_with_nothing_changed() {
    on_memory(|client| {
        assert_eq!(client.write(0, &[1; 512]), 0);
        assert_eq!(client.call(WRITE_ZEROES | FAST_ZERO, 0, 1 << 30, &[]), 0);
        assert_eq!(map(client, 0, 0, MIB), [(MIB, HOLE)]);
    });
    let rig = Rig::new();
    assert_eq!(
        rig.client().call(WRITE_ZEROES | FAST_ZERO, 0, MIB, &[]),
        ENOTSUP
    );
    assert_eq!((rig.spy.call_count(), rig.server.stats().failures), (0, 0));
}

#[test]
fn cache_reads_its_range_in_pieces_and_sends_no_data() {
    let spy = Spy::new(|info| info.with_durability(Durability::OnFlush));
    let rig = Rig::custom(builder(2), Server::builder(), spy, false);
    let mut client = rig.client();
    assert_eq!(client.call(CACHE, 512, (256 << 10) + 512, &[]), 0);
    assert_eq!(rig.spy.take_calls(), ["read 512 262144", "read 262656 512"]);
    assert_eq!(client.call(CACHE, SIZE, 512, &[]), EINVAL);
    assert_served(&mut client);
    let stats = rig.server.stats();
    assert_eq!(
        (stats.reads, stats.writes, stats.bytes_written),
        (3, 1, 4096)
    );
    assert_eq!(client.call(CACHE, 0, 64 << 20, &[]), 0);
    assert_eq!(rig.server.stats().bytes_read - stats.bytes_read, 32 << 20);
}
