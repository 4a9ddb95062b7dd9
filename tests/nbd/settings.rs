//! Addresses, listeners and the builder.

use std::io::ErrorKind;

use rmi::block::MemoryDevice;
use rmi::nbd::{Address, Listener, Server};

use crate::support::*;

fn disk(block: u32) -> MemoryDevice {
    MemoryDevice::new(u64::from(block) * 16, block).unwrap()
}

#[test]
fn addresses_default_to_loopback_and_to_nbds_port() {
    let _limit = time_limit();
    for (text, meaning) in [
        ("unix:a:b/c", "unix:a:b/c"),
        ("2000", "127.0.0.1:2000"),
        (":2000", "127.0.0.1:2000"),
        ("localhost", "localhost:10809"),
        ("127.0.0.2", "127.0.0.2:10809"),
        ("::1", "[::1]:10809"),
        ("[::1]", "[::1]:10809"),
        ("[::1]:0", "[::1]:0"),
    ] {
        assert_eq!(text.parse::<Address>().unwrap().to_string(), meaning);
    }
    for (text, cause) in [
        ("", "empty"),
        ("unix:", "path is missing"),
        ("/tmp/socket", "needs `unix:`"),
        ("nbd://localhost", "URI"),
        ("localhost:70000", "65535"),
        ("localhost:", "65535"),
    ] {
        assert_mentions(text.parse::<Address>().unwrap_err(), &[cause, "unix:PATH"]);
    }
}

#[test]
fn uris_are_escaped() {
    run(1, || {
        let folder = tempfile::tempdir().unwrap();
        let start = |address: &str| {
            Server::builder()
                .export("", disk(1))
                .start(Listener::bind(address)?)
        };
        let base = folder.path().display();
        let unix = start(&format!("unix:{base}/a b&c")).unwrap();
        assert_eq!(
            unix.uri("é?"),
            format!("nbd+unix:///%C3%A9%3F?socket={base}/a%20b%26c")
        );
        let tcp = start("0").unwrap();
        let address = tcp.address();
        assert!(matches!(address, Address::Tcp(host, 1..) if host == "127.0.0.1"));
        assert_eq!(
            [tcp.uri(""), tcp.uri("a")],
            [format!("nbd://{address}"), format!("nbd://{address}/a")]
        );
    });
}

#[test]
fn only_a_dead_servers_socket_is_replaced() {
    let _limit = time_limit();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let bind = || Listener::bind_addr(&Address::Unix(path.clone()));
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let live = bind().unwrap();
    assert_mentions(bind().unwrap_err(), &["another server is listening"]);

    std::fs::remove_file(&path)
        .and(std::fs::write(&path, "precious"))
        .unwrap();
    drop(live);
    let error = bind().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);
    assert_mentions(error, &["not a socket"]);
    assert_eq!(std::fs::read(&path).unwrap(), b"precious");
    assert_mentions(
        Listener::bind(format!("unix:{}", "x".repeat(108))).unwrap_err(),
        &["107 bytes"],
    );
}

#[test]
fn bad_settings_are_named() {
    let listener = || Listener::bind("127.0.0.1:0").unwrap();
    let valid = || Server::builder().export("a", disk(512));
    assert_mentions(
        valid().start(listener()).unwrap_err(),
        &["not part of an rmi runtime"],
    );
    run(1, || {
        for (builder, text) in [
            (Server::builder(), "no export"),
            (valid().export("a", disk(512)), "another of that name"),
            (valid().export("x".repeat(4097), disk(512)), "4096 bytes"),
            (valid().export("b", disk(520)), "power of two"),
            (valid().max_connections(0), "max_connections is 0"),
            (valid().max_connections(usize::MAX), "max_threads"),
            (
                valid().max_requests_per_connection(0),
                "max_requests_per_connection",
            ),
            (valid().max_bytes_in_flight(1 << 20), "at least 33554432"),
            (
                valid().handshake_timeout(Default::default()),
                "handshake_timeout",
            ),
        ] {
            assert_mentions(builder.start(listener()).unwrap_err(), &[text]);
        }
    });
}
