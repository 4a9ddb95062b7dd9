//! Options.

use rmi::block::{Durability, MemoryDevice};
use rmi::nbd::Server;
use rmi_testkit::nbd::*;

use crate::rig::*;
use crate::support::*;

fn export_info(size: u64, flags: u16) -> (u32, Vec<u8>) {
    (
        REP_INFO,
        [&[0, 0], &size.to_be_bytes()[..], &flags.to_be_bytes()].concat(),
    )
}

fn block_info(sizes: [u32; 3]) -> (u32, Vec<u8>) {
    (
        REP_INFO,
        [&[0, 3], sizes.map(u32::to_be_bytes).as_flattened()].concat(),
    )
}

const ACK: (u32, Vec<u8>) = (REP_ACK, Vec::new());
/// Flush, FUA, trim, write-zeroes, multi-conn, cache and fast zero.
const WRITABLE: u16 = 0b1101_0110_1101;

#[test]
fn info_list_and_go_describe_each_export() {
    let (small, unsure) = (
        MemoryDevice::new(1000, 1),
        Spy::new(|it| it.with_durability(Durability::Unflushable)),
    );
    let rig = Rig::with(
        Server::builder()
            .export_read_only("é 1", small.unwrap())
            .export("u", unsure),
    );
    let mut client = Client::greet(&rig.uri);
    let entry = |name: &str| {
        (
            REP_SERVER,
            [&[0, 0, 0, name.len() as u8], name.as_bytes()].concat(),
        )
    };
    assert_eq!(
        client.ask(OPT_LIST, &[]),
        [entry("é 1"), entry("u"), entry(""), ACK]
    );
    assert_eq!(
        client.ask(OPT_INFO, &query("", &[])),
        [
            export_info(SIZE, WRITABLE),
            block_info([512, 4096, 32 << 20]),
            ACK
        ]
    );
    assert_eq!(
        client.ask(OPT_INFO, &query("u", &[]))[0],
        export_info(SIZE, WRITABLE & !0b1100)
    );
    let name = (REP_INFO, "\0\x01é 1".into());
    assert_eq!(
        client.ask(OPT_GO, &query("é 1", &[999, 1, 3])),
        [
            export_info(1000, 0b101_0000_1111),
            block_info([1, 4096, 32 << 20]),
            name,
            ACK
        ]
    );
    assert_served(&mut rig.client());
    assert_eq!(client.read(997, 3), Ok(vec![0; 3]));
}

#[test]
fn export_name_works_with_and_without_the_zeroes() {
    let rig = Rig::new();
    for (flags, zeroes) in [(3, 0), (1, 124), (0, 124)] {
        let mut client = Client::try_greet(&rig.uri, flags).unwrap();
        client.send(&option(OPT_EXPORT_NAME, 0, &[]));
        assert_eq!(client.receive(10), export_info(SIZE, WRITABLE).1[2..]);
        assert_eq!(client.receive(zeroes), vec![0; zeroes]);
        assert_served(&mut client);
    }
}

#[test]
fn a_bad_option_is_refused_and_the_talk_goes_on() {
    let rig = Rig::new();
    let mut client = Client::greet(&rig.uri);
    let extended_headers = 11;
    for (option, data, answer) in [
        (OPT_STARTTLS, vec![], REP_ERR_UNSUP),
        (extended_headers, vec![], REP_ERR_UNSUP),
        (u32::MAX, vec![1; 100], REP_ERR_UNSUP),
        (99, vec![1; 100_000], REP_ERR_UNSUP),
        (OPT_LIST, vec![0], REP_ERR_INVALID),
        (OPT_LIST, vec![0; 100_000], REP_ERR_INVALID),
        (OPT_GO, vec![], REP_ERR_INVALID),
        (OPT_GO, vec![0xFF; 6], REP_ERR_INVALID),
        (OPT_GO, [query("", &[3]), vec![0]].concat(), REP_ERR_INVALID),
        (OPT_INFO, query("", &[3])[..7].to_vec(), REP_ERR_INVALID),
        (OPT_GO, query(&"\u{1}".repeat(4096), &[]), REP_ERR_UNKNOWN),
        (OPT_GO, query(&"x".repeat(100_000), &[]), REP_ERR_TOO_BIG),
    ] {
        let replies = client.ask(option, &data);
        assert_eq!(
            (replies.len(), replies[0].0),
            (1, answer),
            "option {option}"
        );
        assert!(replies[0].1.len() <= 4096 && !replies[0].1.contains(&0));
    }
    let unknown = client.ask(OPT_GO, &query("nope", &[])).remove(0).1;
    assert_mentions(
        String::from_utf8(unknown).unwrap(),
        &["no export named \"nope\""],
    );
    assert_served(&mut client.go(""));
}

#[test]
fn abort_is_acknowledged() {
    let rig = Rig::new();
    for ignored in [7, 100_000] {
        let mut client = Client::greet(&rig.uri);
        assert_eq!(client.ask(OPT_ABORT, &vec![1; ignored]), [ACK]);
        assert_eq!(client.bytes_until_hang_up(), 0);
    }
}

#[test]
fn what_cannot_be_answered_ends_the_connection() {
    let rig = Rig::with(Server::builder().handshake_timeout(2 * LONG));
    for (flags, bytes) in [
        (7, vec![]),
        (1 << 16 | 3, vec![]),
        (3, b"GET / HTTP/1.1\r\n".to_vec()),
        (0, option(OPT_LIST, 0, &[])),
        (3, option(OPT_EXPORT_NAME, 4, b"nope")),
        (3, option(OPT_EXPORT_NAME, 1 << 20, &[])),
    ] {
        let mut client = Client::try_greet(&rig.uri, flags).unwrap();
        client.send(&bytes);
        assert_eq!(client.bytes_until_hang_up(), 0);
    }
    let mut client = Client::greet(&rig.uri);
    client.send(&option(OPT_GO, u32::MAX as usize, &[]));
    assert_eq!(client.answers(OPT_GO)[0].0, REP_ERR_TOO_BIG);
    assert_eq!(client.bytes_until_hang_up(), 0);
    assert_served(&mut rig.client());
}
